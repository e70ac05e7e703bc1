"""Where ONNX leaves a result open, and the runtime's depends on the kernel that it picks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array
from eopt.ir.graph import Op
from eopt.ir.onnx.schemas import LEGACY
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import is_float
from eopt.ir.ops.records import RECORDS

_SMALL_INTEGER = 100
_INTEGER_PRODUCTS = "MatMulInteger", "QLinearMatMul"
_PRECISIONS = "precision", "softmax_precision", "stash_type"
_WIDE_ENOUGH = TensorProto.UNDEFINED, TensorProto.FLOAT, TensorProto.DOUBLE


def is_hazardous(op: Op, operands: Sequence[Array | None]) -> bool:
    """On an empty image or weight, the runtime may hang or give garbage."""
    if _is_invalid_unnoticed(op, [() if array is None else array.shape for array in operands]):
        return True
    is_empty = any(array is not None and 0 in array.shape[slot == 0 :] for slot, array in enumerate(operands))
    is_fragile = (
        op.kind in traits.LAYER or op.kind in _INTEGER_PRODUCTS or op.domain or op.kind not in RECORDS
    )
    return is_empty and bool(is_fragile)


def _is_invalid_unnoticed(op: Op, shapes: Sequence[tuple[int, ...]]) -> bool:
    """These kernels take it on trust that the shapes of their operands fit together."""
    match op.name, shapes:
        case "GatherND", [data, indices]:
            return data[: (batch := op.get("batch_dims", 0))] != indices[:batch]
        case "GroupNormalization", [x, scale, bias]:
            return not op.get(LEGACY) and not x[1:2] == scale == bias
        case "MultiHeadAttention", [_, _, (_, _, width), _, _, _, _, (_, _, _, cached), *_]:
            return bool(width != cached * op.get("num_heads", 1))
        case "RotaryEmbedding", [(_, _, _, width), *_]:
            return bool((op.get("rotary_embedding_dim") or width) % 2)
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", [x, (samples, _, _), *_]:
            return len(x) != 3 or samples not in (1, x[0])
    return False


def is_undefined(op: Op, operands: Sequence[Array], result: Array) -> bool:
    if op.kind == "Concat":  # the kernel takes an empty operand of any shape, and leaves its place unwritten
        return sum(operand.size for operand in operands) != result.size
    if not operands or (operands[0].dtype.kind not in "iu" and not is_float(operands[0])):
        return False
    first = operands[0]
    if op.kind in ("Max", "Min"):
        return _has_both_zeros(np.concatenate([operand.ravel() for operand in operands]))
    if op.kind == "Relu" and first.dtype == np.float16:  # the rank decides the kernel, and so a zero's sign
        return bool(np.signbit(first[first == 0]).any())
    if op.kind in traits.RANKING:
        return bool(np.isnan(first).any()) or _has_both_zeros(first)
    if op.kind == "DynamicQuantizeLinear":
        return not np.isfinite(first).all()
    if op.kind == "LogSoftmax" and first.dtype == np.float64:  # the kernel makes numbers out of NaN
        return not np.isfinite(first).all()
    if result.dtype.kind not in "iu":
        return False
    wide, limits = first.astype(np.float64), np.iinfo(result.dtype)
    if op.kind in traits.REDUCTION or op.kind == "Pow":  # these saturate or go through floats
        return bool((np.abs(wide) > _SMALL_INTEGER).any())
    if op.kind in traits.CONVERSION and is_float(first):
        return not ((wide > limits.min - 1.0) & (wide < limits.max + 1.0)).all()
    return op.kind == "QuantizeLinear" and bool(np.isnan(wide).any())


def takes_size_for_copy(target: Array, result: Array) -> bool:
    """Whether a Reshape of an empty tensor kept an axis where a computed size happened to be 0."""
    return not result.size and any(
        kept and not size for size, kept in zip(target.flat, result.shape, strict=True)
    )


def rounds_coarsely(op: Op) -> bool:
    """Whether it computes in a narrow type inside, whose error the types of its tensors do not tell."""
    return any(name in _PRECISIONS and value not in _WIDE_ENOUGH for name, value in op.attributes)


def _has_both_zeros(array: Array) -> bool:
    """0.0 and -0.0 share a place in the order, so either may win."""
    return len(set(np.signbit(array[array == 0]).tolist())) > 1
