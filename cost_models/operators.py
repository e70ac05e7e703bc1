"""The arithmetic and the memory traffic of one node."""

from __future__ import annotations

from typing import NamedTuple

from eopt.ir.graph import Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of


class Load(NamedTuple):
    """`flops` is the arithmetic as usually counted. `effort` is in the FLOPs that a matrix product
    does in the same time, so a transcendental function counts for many."""

    flops: float
    effort: float
    bytes_moved: float


_FREE = Load(0, 0, 0)
_DEFAULT_EFFORT = 10
_EFFORT_PER_WEIGHT = 12


@memoized
def load_of(op: Op, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...]) -> Load:
    """Subgraphs are not included."""
    if op.kind in traits.VIEW or op.kind in traits.READS_SHAPE:
        return _FREE
    written = sum(tensor.nbytes for tensor in outputs)
    if op.graphs:
        return Load(0, 0, 2 * written if op.kind == "Loop" else 0)
    read = written if op.kind in traits.PICK else sum(tensor.nbytes for tensor in inputs)
    result = max((tensor.elements for tensor in outputs), default=0)
    known = record_of(op.kind)
    has_operands = len(inputs) > known.weight_slot and inputs[0].sizes
    if has_operands and (products := known.multiply_adds(op, inputs, result)) is not None:
        # Each weight is fetched, or packed, however few rows use it.
        effort = 2 * products + _EFFORT_PER_WEIGHT * inputs[known.weight_slot].elements
        return Load(2 * products, effort, read + written)
    elements, copies = known.visits(op, inputs, result) if inputs else result, op.kind in traits.COPY
    effort = elements * (known.effort or (0 if copies else _DEFAULT_EFFORT))
    return Load(0 if copies else elements, effort, read + written)
