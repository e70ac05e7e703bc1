"""The arithmetic and the memory traffic of one node."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from eopt.ir.graph import Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.liveness import VIEWS


class Load(NamedTuple):
    """`flops` is the arithmetic as usually counted. `effort` is in the FLOPs that a matrix product
    does in the same time, so a transcendental function counts for many."""

    flops: float
    effort: float
    bytes_moved: float


_FREE = Load(0, 0, 0)
_COPIES = frozenset({
    "Concat", "Split", "Slice", "Gather", "GatherND", "GatherElements", "Transpose", "Expand", "Tile", "Pad",
    "ConstantOfShape", "Range", "DepthToSpace", "SpaceToDepth", "Trilu",
})  # fmt: skip
_READS_ONLY_ITS_RESULT = frozenset({"Slice", "Gather", "GatherND", "GatherElements"})
_EFFORT_PER_ELEMENT = {
    name: effort
    for effort, names in {
        25: "Sqrt Reciprocal Div Sigmoid Tanh Exp Softmax LogSoftmax IsNaN IsInf",
        60: "Transpose Erf Gelu Pow LayerNormalization RMSNormalization QuantizeLinear "
        "BitShift BitwiseAnd BitwiseOr",
        160: "Where Log Sin Cos DequantizeLinear DynamicQuantizeLinear GatherND GatherElements",
        800: "Softplus Mish Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh ScatterND Resize CumSum",
    }.items()
    for name in names.split()
}
_DEFAULT_EFFORT = 10
_EFFORT_PER_WEIGHT = 12


@memoized
def load_of(op: Op, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...]) -> Load:
    """Subgraphs are not included."""
    if op.kind in VIEWS or op.kind in ("Shape", "Size"):
        return _FREE
    written = sum(tensor.nbytes for tensor in outputs)
    if op.graphs:
        return Load(0, 0, 2 * written if op.kind == "Loop" else 0)
    read = written if op.kind in _READS_ONLY_ITS_RESULT else sum(tensor.nbytes for tensor in inputs)
    result = max((tensor.elements for tensor in outputs), default=0)
    if (products := _multiply_adds(op, inputs, result)) is not None:
        # Each weight is fetched, or packed, however few rows use it.
        return Load(
            2 * products, 2 * products + _EFFORT_PER_WEIGHT * _weight(op, inputs).elements, read + written
        )
    elements = result if op.kind in _COPIES or not inputs else max(result, inputs[0].elements)
    if op.name.endswith("Pool") and inputs and (kernel := op.get("kernel_shape")):
        elements = max(elements, result * math.prod(map(min, kernel, inputs[0].sizes[2:])))
    effort = elements * _EFFORT_PER_ELEMENT.get(op.name, 0 if op.kind in _COPIES else _DEFAULT_EFFORT)
    return Load(0 if op.kind in _COPIES else elements, effort, read + written)


def _weight(op: Op, inputs: Sequence[TensorType]) -> TensorType:
    return inputs[min(op.weight_slot, len(inputs) - 1)]


def _multiply_adds(op: Op, inputs: Sequence[TensorType], result: int) -> float | None:
    first = inputs[0].sizes if inputs else ()
    if not first or len(inputs) < 2:
        return None
    weight = _weight(op, inputs)
    if "MatMul" in op.name or op.name == "Gemm":
        return result * first[-2 if op.get("transA") and len(first) > 1 else -1]
    if op.name == "ConvTranspose":
        return inputs[0].elements * math.prod(weight.sizes[1:])
    if op.name in ("Conv", "ConvInteger", "QLinearConv", "FusedConv"):
        return result * math.prod(weight.sizes[1:])
    if op.name in ("LSTM", "GRU", "RNN") and len(inputs) > 2:
        return math.prod(first[:2]) * (weight.elements + inputs[2].elements)
    if op.name.endswith("Attention") and len(weight.sizes) > 2:
        return 2 * inputs[0].elements * weight.sizes[-2]
    if op.name == "Einsum" and isinstance(equation := op.get("equation"), str):
        terms = equation.replace(" ", "").partition("->")[0].split(",")
        pairs = (
            zip(reversed(t), reversed(i.sizes), strict=False) for t, i in zip(terms, inputs, strict=False)
        )
        return max(math.prod(dict(pair for some in pairs for pair in some).values()), result)
    return None
