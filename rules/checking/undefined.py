"""Where ONNX leaves a result open, and the runtime's depends on the kernel that it picks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Op
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import is_float
from eopt.ir.ops.records import RECORDS

_SMALL_INTEGER = 100


def is_hazardous(op: Op, operands: Sequence[Array | None]) -> bool:
    """On an empty image or weight, the runtime may hang or give garbage."""
    is_empty = any(array is not None and 0 in array.shape[slot == 0 :] for slot, array in enumerate(operands))
    return is_empty and (op.kind in traits.LAYER or op.kind not in RECORDS)


def is_undefined(op: Op, operands: Sequence[Array], result: Array) -> bool:
    if not operands or (operands[0].dtype.kind not in "iu" and not is_float(operands[0])):
        return False
    first = operands[0]
    if op.kind in ("Max", "Min"):
        return _has_both_zeros(np.concatenate([operand.ravel() for operand in operands]))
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


def _has_both_zeros(array: Array) -> bool:
    """0.0 and -0.0 share a place in the order, so either may win."""
    return len(set(np.signbit(array[array == 0]).tolist())) > 1
