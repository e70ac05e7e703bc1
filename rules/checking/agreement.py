"""What each contract asks of two results. `eopt.ir.closeness` compares them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from eopt.ir.closeness import Standard, gap
from eopt.ir.constants import Array
from eopt.ir.ops.random_data import is_float

# The error that counts as rounding, relative to the largest number involved, by bytes a float.
_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-6}
# How much further than a nudge to its inputs moves a result, other rounding may move it.
_SENSITIVITY_MARGIN = 8


_TINY = float(np.finfo(np.float64).smallest_subnormal)


def layout_difference(wanted: Array, got: Array) -> str:
    return (problem := gap(wanted, got, depth="shapes").problem) and f"the result {problem}"


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if is_float(array) else array


def same_bits(wanted: Array, got: Array) -> bool:
    """Any NaN equals any other, but 0.0 is not -0.0."""
    return not gap(_widened(wanted), _widened(got), Standard(0, signed_zeros=True, magnitude=_TINY)).problem


def tolerance(arrays: Iterable[Array]) -> float:
    return max((_TOLERANCES[array.itemsize] for array in arrays if is_float(array)), default=0.0)


def same_but_rounding(
    wanted: Array, got: Array, operands: Sequence[Array], nudged: Sequence[Array] = ()
) -> bool:
    """`nudged` are the wanted result on slightly other inputs, which show where it is ill-conditioned.

    Reordering a sum can turn an infinity into NaN, so all that is not finite counts as one value.
    """
    first, second = _widened(wanted), _widened(got)
    with np.errstate(all="ignore"):
        excused = ~np.isfinite(first) & ~np.isfinite(second) if is_float(wanted) else np.False_
        for other in map(_widened, nudged):
            if is_float(wanted):
                excused |= np.isfinite(first) & (
                    abs(second - first) <= _SENSITIVITY_MARGIN * abs(other - first)
                )
            else:
                excused |= other != first
    sizes = [np.abs(_widened(array)) for array in (wanted, *operands) if is_float(array)]
    # A mask's huge fill says nothing of the other elements.
    scale = max([_TINY, *(float(size.max(initial=0, where=size < 1e4)) for size in sizes)])
    standard = Standard(tolerance([wanted, *operands]), magnitude=scale)
    return not gap(np.asarray(first), np.where(excused, first, second), standard).problem


def nudge(array: Array, random: np.random.Generator) -> Array:
    if not is_float(array):
        return array
    # Steps of one length would leave two equal numbers equal, and so miss that they cancel.
    steps = tolerance([array]) / 16 * random.uniform(0.75, 1.5, array.shape)
    with np.errstate(all="ignore"):
        return np.asarray(array * (1 + steps * random.choice([-1, 1], array.shape))).astype(array.dtype)
