"""The temporary memory that some of ONNX Runtime's CPU kernels take on top of their results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from eopt.ir.elements import byte_size
from eopt.ir.graph import Graph, Node, Op, TensorType


def workspace(node: Node, graph: Graph) -> int:
    """In bytes, for a node whose operator is in `WORKSPACES`."""
    inputs, result = graph.types_of(node.inputs), graph.types_of(node.outputs[:1])
    return WORKSPACES[node.op.kind](node.op, inputs, *result) if inputs and result else 0


def _where(op: Op, inputs: Sequence[TensorType], result: TensorType) -> int:
    """It selects from each side into a tensor of its own, and then merges the two."""
    sides = (itertools.zip_longest(inputs[0].sizes[::-1], t.sizes[::-1], fillvalue=1) for t in inputs[1:])
    counts = (math.prod(b if a == 1 else a for a, b in side) for side in sides)
    return byte_size(result.dtype, sum(counts))


def _softmax(op: Op, inputs: Sequence[TensorType], result: TensorType) -> int:
    """Any axis but the last is transposed there and back."""
    is_last = op.get("legacy") or result.shape is None or op.get("axis") in (-1, len(result.shape) - 1)
    return 0 if is_last else 2 * result.nbytes


def _variadic(op: Op, inputs: Sequence[TensorType], result: TensorType) -> int:
    """More than two operands are combined in pairs."""
    return result.nbytes if len(inputs) > 2 else 0


def _patches(weight: TensorType, image: TensorType, dtype: int) -> int:
    """One group of one image, laid out as a matrix with a column for each position."""
    return byte_size(dtype, math.prod(weight.sizes[1:]) * math.prod(image.sizes[2:])) if weight.sizes else 0


def _conv_transpose(op: Op, inputs: Sequence[TensorType], result: TensorType) -> int:
    return _patches(inputs[1], inputs[0], result.dtype) if len(inputs) > 1 else 0


def _conv_integer(op: Op, inputs: Sequence[TensorType], result: TensorType) -> int:
    is_pointwise = len(inputs) < 2 or math.prod(inputs[1].sizes[2:]) == 1
    return 0 if is_pointwise else _patches(inputs[1], result, inputs[0].dtype)


# A float Conv is not here: it lays out a few columns at a time.
WORKSPACES: dict[str, Callable[[Op, Sequence[TensorType], TensorType], int]] = {
    "Where": _where,
    "ConvTranspose": _conv_transpose,
    "ConvInteger": _conv_integer,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Sum", "Mean", "Min", "Max"), _variadic),
}
