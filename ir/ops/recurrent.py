"""Recurrent layers."""

from __future__ import annotations

import math

from eopt.ir.graph import Op
from eopt.ir.ops import traits
from eopt.ir.ops.records import Operator, Shapes, Types, microsoft, record
from eopt.ir.ops.site import Site


@record("GRU-22 LSTM-22 RNN-22", length_slot=4)
@record(microsoft("DynamicQuantizeLSTM"), traits.QUANTIZES_INSIDE, length_slot=4)
class Recurrent(Operator):
    def shape(self, site: Site) -> Shapes:
        first, second, _ = site.shape()
        directions = 2 if site.op.get("direction") == "bidirectional" else 1
        hidden = site.op.get("hidden_size") or site.shape(2)[-1]
        if site.op.get("layout"):
            return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
        return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return math.prod(inputs[0].sizes[:2]) * sum(weight.elements for weight in inputs[1:3])
