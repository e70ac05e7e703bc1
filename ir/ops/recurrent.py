"""Recurrent layers."""

from __future__ import annotations

import math

from onnx import TensorProto

from eopt.ir.elements import byte_size
from eopt.ir.graph import Op, RawAttribute, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.records import Operator, Shapes, Types, Values, microsoft, record
from eopt.ir.ops.site import Site

_EFFORT_PER_GATE, _EFFORT_PER_WEIGHT = 60, 10
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_ACTIVATIONS = {"GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}


def _hidden_size(op: Op, inputs: Types) -> int:
    """The recurrent weight's other axis is a multiple of it."""
    return int(op.get("hidden_size") or min(inputs[2].sizes[1:]))


@record(
    "GRU-22 LSTM-22 RNN-22",
    traits.LAYER,
    attributes="""activation_alpha activation_beta activations clip direction hidden_size input_forget layout
        linear_before_reset""",
    length_slot=4,
)
@record(microsoft("DynamicQuantizeLSTM"), traits.LAYER, traits.QUANTIZES_INSIDE, length_slot=4)
class Recurrent(Operator):
    def read(self, values: Values) -> Values:
        """Some exporters spell out the default activations, a list of strings that no rule could match."""
        given, ways = values.get("activations"), 1 + (values.get("direction") == "bidirectional")
        if (
            isinstance(given, RawAttribute)
            and given.proto().strings == _ACTIVATIONS.get(self.name, []) * ways
        ):
            return {name: value for name, value in values.items() if name != "activations"}
        return values

    def shape(self, site: Site) -> Shapes:
        first, second, _ = site.shape()
        directions = 2 if site.op.get("direction") == "bidirectional" else 1
        hidden = site.op.get("hidden_size") or site.shape(2)[-1]
        if site.op.get("layout"):
            return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
        return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return math.prod(inputs[0].sizes[:2]) * sum(weight.elements for weight in inputs[1:3])

    def overhead(self, op: Op, inputs: Types, result: TensorType, has_stored_weight: bool) -> float:
        """The gates' activations, and the recurrent weight that each step reads again."""
        gates = math.prod(inputs[0].sizes[:2]) * inputs[2].elements // _hidden_size(op, inputs)
        return float(_EFFORT_PER_GATE * gates + _EFFORT_PER_WEIGHT * inputs[0].sizes[0] * inputs[2].elements)

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The gates of all steps, a few states, and the operand and result backwards."""
        (steps, batch, width), hidden, direction = (
            inputs[0].sizes,
            _hidden_size(op, inputs),
            op.get("direction"),
        )
        if (gates := _GATES[self.name]) == 1:  # both directions share one buffer
            return byte_size(inputs[0].dtype, steps * batch * hidden)
        one_way = batch * hidden * (steps * gates + gates + 1)
        backwards = 0 if direction in (None, "forward") else steps * batch * (width + hidden)
        floats = one_way * (1 + (direction == "bidirectional")) + backwards
        return byte_size(inputs[0].dtype, floats) + inputs[0].elements * (
            self.kind in traits.QUANTIZES_INSIDE
        )

    def draw(self, draft: Draft) -> None:
        x, [hidden] = draft.first([3]), draft.shape([1])
        ways = 1 + (draft.attribute("direction", "forward", "reverse", "bidirectional") == "bidirectional")
        width = draft.attribute("hidden_size", hidden) * _GATES[self.name]
        if self.kind in traits.QUANTIZES_INSIDE:
            draft.all_of(
                1, *(Request(TensorProto.INT8, (ways, size, width)) for size in (x.shape[2], hidden))
            )
            draft.all_of(
                8,
                *[Request.of([0.01] * ways, TensorProto.FLOAT), Request.of([0] * ways, TensorProto.INT8)] * 2,
            )
        else:
            draft.all_of(1, x.like((ways, width, x.shape[2])), x.like((ways, width, hidden)))
            draft.operand(3, x.like((ways, 2 * width)))
            draft.operand(4, Request.of([x.shape[0]] * x.shape[1], TensorProto.INT32), chance=0.3)
            for slot in (5, 6)[: 1 + (self.name == "LSTM")]:
                draft.operand(slot, x.like((ways, x.shape[1], hidden)))
