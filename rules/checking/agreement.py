"""Whether two results count as equal under each contract."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.ops.random_data import is_float

# The error that counts as rounding, relative to the largest number involved, by bytes a float.
_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-6}
# How much further than a nudge to its inputs moves a result, other rounding may move it.
_SENSITIVITY_MARGIN = 8


def layout_difference(wanted: Array, got: Array) -> str:
    if wanted.dtype != got.dtype:
        return f"the type is {got.dtype} instead of {wanted.dtype}"
    return f"the shape is {list(got.shape)} instead of {list(wanted.shape)}" * (wanted.shape != got.shape)


def same_bits(wanted: Array, got: Array) -> bool:
    """Any NaN equals any other, but 0.0 is not -0.0."""
    if not is_float(wanted):
        return bool(np.array_equal(wanted, got))
    first, second = wanted.astype(np.float64), got.astype(np.float64)
    same = (first == second) & (np.signbit(first) == np.signbit(second))
    return bool((same | (np.isnan(first) & np.isnan(second))).all())


def tolerance(arrays: Iterable[Array]) -> float:
    return max((_TOLERANCES[array.itemsize] for array in arrays if is_float(array)), default=0.0)


def same_but_rounding(
    wanted: Array, got: Array, operands: Sequence[Array], nudged: Sequence[Array] = ()
) -> bool:
    """`nudged` are the wanted result on slightly other inputs, which show where it is ill-conditioned.

    Reordering a sum can turn an infinity into NaN, so all that is not finite counts as one value.
    """
    if not is_float(wanted):
        unsteady = np.any([other != wanted for other in nudged], axis=0)
        return bool(((wanted == got) | unsteady).all())
    first, second = wanted.astype(np.float64), got.astype(np.float64)
    sizes = [np.abs(array.astype(np.float64)) for array in (wanted, *operands) if is_float(array)]
    # A mask's huge fill says nothing of the other elements.
    scale = max(size.max(initial=0, where=size < 1e4) for size in sizes)
    with np.errstate(all="ignore"):
        allowed = tolerance([wanted, *operands]) * np.maximum(np.abs(first), scale)
        for other in nudged:
            moved = np.abs(other.astype(np.float64) - first)
            allowed = np.maximum(allowed, _SENSITIVITY_MARGIN * np.nan_to_num(moved, nan=0))
        finite = np.isfinite(first)
        return bool(np.where(finite, np.abs(first - second) <= allowed, ~np.isfinite(second)).all())


def nudge(array: Array, random: np.random.Generator) -> Array:
    if not is_float(array):
        return array
    step = tolerance([array]) / 16
    with np.errstate(all="ignore"):
        return np.asarray(array * (1 + step * random.choice([-1, 1], array.shape))).astype(array.dtype)
