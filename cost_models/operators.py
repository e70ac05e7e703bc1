"""The arithmetic and the memory traffic of one node."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from onnx import TensorProto

from eopt.ir.graph import MOST_COUNTED, UNKNOWN, Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.ops import traits
from eopt.ir.ops.formulas import declared_amount
from eopt.ir.ops.records import MANY_LANES, UNFIT_OPERANDS, record_of, workspace_of


class Load(NamedTuple):
    """`flops` is the arithmetic as usually counted. `effort` is in the FLOPs that a matrix product
    does in the same time, so a transcendental function counts for many. `lanes` is the most threads
    that the kernel can keep busy."""

    flops: float
    effort: float
    bytes_moved: float
    lanes: float = MANY_LANES


_FREE = Load(0, 0, 0)
_DEFAULT_EFFORT = 10
# Copying whole rows takes this share of the time that an elementwise kernel takes for as many bytes.
ROW_COPY_SHARE = 0.5
# Each weight of a product is fetched, however few rows use it.
_EFFORT_PER_WEIGHT = 12
# A kernel that fetches ahead while it computes takes about this for a byte, be it in the cache or not.
_EFFORT_PER_HIDDEN_BYTE = 4
# For one multiplication or addition, by the type of a product's weight.
_PRODUCT_EFFORTS: dict[int, float] = {
    TensorProto.DOUBLE: 3,
    TensorProto.INT64: 40,
    TensorProto.INT32: 12,
    TensorProto.INT8: 0.45,
    TensorProto.UINT8: 0.45,
}
# Most functions have no vectorized kernel for doubles.
_DOUBLES_SLOWER, _SCALAR_EFFORT = 8, 1000


@memoized
def load_of(
    op: Op, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...], has_stored_weight: bool = True
) -> Load:
    """Subgraphs are not included."""
    if op.kind in traits.VIEW or op.kind in traits.READS_SHAPE:
        return _FREE
    written = sum(tensor.nbytes for tensor in outputs)
    if op.graphs:
        return Load(0, 0, 2 * written if op.kind == "Loop" else 0)
    read = written if op.kind in traits.PICK else sum(tensor.nbytes for tensor in inputs)
    moved: float = read + written + 2 * workspace_of(op, inputs, outputs)
    moved *= ROW_COPY_SHARE if op.kind in traits.COPIES_ROWS else 1
    formula = op.declaration.work if op.declaration else None
    if formula is not None and (work := declared_amount(formula, op, inputs, outputs)) is not None:
        return Load(work, work, moved)
    known, elements = record_of(op.kind), max((tensor.elements for tensor in outputs), default=0)
    effort, is_copy = known.effort, op.kind in traits.COPY
    with suppress(*UNFIT_OPERANDS):
        if (products := known.multiply_adds(op, inputs, elements)) is not None:
            return _product_load(
                op, inputs, outputs[0], has_stored_weight, min(products, MOST_COUNTED), moved
            )
    with suppress(*UNFIT_OPERANDS):
        elements, effort = min(known.visits(op, inputs, elements), MOST_COUNTED), known.effort_on(op, inputs)
        if inputs[0].dtype == TensorProto.DOUBLE and op.kind in traits.APPROXIMATED:
            effort = max(effort, min(effort * _DOUBLES_SLOWER, _SCALAR_EFFORT))
    return Load(0 if is_copy else elements, elements * (effort or (0 if is_copy else _DEFAULT_EFFORT)), moved)


def _product_load(
    op: Op,
    inputs: tuple[TensorType, ...],
    result: TensorType,
    is_stored: bool,
    multiply_adds: float,
    moved: float,
) -> Load:
    known = record_of(op.kind)
    weight = inputs[known.weight_slot] if known.weight_slot < len(inputs) else UNKNOWN
    effort = 2 * multiply_adds * (known.effort or _PRODUCT_EFFORTS.get(weight.dtype, 1))
    lanes = MANY_LANES
    with suppress(*UNFIT_OPERANDS):
        lanes = min(known.lanes(op, inputs), MANY_LANES)
        effort += min(known.overhead(op, inputs, result, is_stored), MOST_COUNTED)
    if is_stored and op.kind in traits.HIDES_TRAFFIC:
        effort, moved = effort + _EFFORT_PER_HIDDEN_BYTE * moved, 0
    return Load(2 * multiply_adds, effort + _EFFORT_PER_WEIGHT * weight.elements, moved, lanes)
