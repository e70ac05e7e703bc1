"""How far two results of ONNX Runtime are apart: tensors, sequences, maps and empty optionals."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from eopt.ir.constants import Array

# The error allowed in floats, by their width in bytes. Every other type must be equal.
TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_CHUNK_ELEMENTS = 1 << 20  # keeps the temporaries small beside a large output

# How much of two results is compared. Each depth includes those before it.
Depth: TypeAlias = Literal["types", "shapes", "values"]


@dataclass(frozen=True)
class Gap:
    """`error` is relative to the result's magnitude, and infinite where no number describes the gap."""

    error: float = 0.0
    problem: str = ""  # empty if the results count as equal


@dataclass(frozen=True)
class Standard:
    """`tolerance` replaces the default of every float type.

    Errors are relative to `magnitude`, or else to the result's own, which is at least `floor`.
    """

    tolerance: float | None = None
    floor: float = 0.0
    signed_zeros: bool = False
    magnitude: float | None = None


_USUAL = Standard()


def gap(wanted: Any, got: Any, standard: Standard = _USUAL, depth: Depth = "values") -> Gap:
    if type(wanted) is not type(got):
        return Gap(math.inf, f"is {type(got).__name__} instead of {type(wanted).__name__}")
    if isinstance(wanted, list):
        if len(wanted) != len(got) and depth != "types":
            return Gap(math.inf, f"has {len(got)} items instead of {len(wanted)}")
        return _widest(gap(one, other, standard, depth) for one, other in zip(wanted, got, strict=False))
    if isinstance(wanted, dict):
        if depth != "values":
            return Gap()
        if wanted.keys() != got.keys():
            return Gap(math.inf, "has other keys")
        values = np.array(list(wanted.values())), np.array([got[key] for key in wanted])
        # Python has widened the map's float32 values.
        tolerance = TOLERANCES[4] if standard.tolerance is None else standard.tolerance
        return _array_gap(*values, replace(standard, tolerance=tolerance), depth)
    return Gap() if wanted is None else _array_gap(np.asarray(wanted), np.asarray(got), standard, depth)


def _widest(gaps: Iterable[Gap]) -> Gap:
    return max(gaps, key=lambda found: (bool(found.problem), found.error), default=Gap())


def _array_gap(wanted: Array, got: Array, standard: Standard, depth: Depth) -> Gap:
    if wanted.dtype != got.dtype:
        return Gap(math.inf, f"has type {got.dtype} instead of {wanted.dtype}")
    if wanted.ndim != got.ndim or (wanted.shape != got.shape and depth != "types"):
        return Gap(math.inf, f"has shape {list(got.shape)} instead of {list(wanted.shape)}")
    if depth != "values":
        return Gap()
    if wanted.dtype.kind != "f":
        unequal = np.count_nonzero(wanted != got)
        return Gap(math.inf, f"differs in {unequal} of {wanted.size} elements") if unequal else Gap()
    error = _float_error(wanted, got, standard.magnitude or _magnitude(wanted, standard.floor))
    allowed = TOLERANCES[wanted.itemsize] if standard.tolerance is None else standard.tolerance
    if error is None:
        return Gap(math.inf, "has NaN or infinity in other places")
    if (
        standard.signed_zeros
        and not error
        and ((np.signbit(wanted) != np.signbit(got)) & (wanted == 0)).any()
    ):
        return Gap(0, "has zeros of another sign")
    return Gap(error, f"is off by {error:.1e} of its magnitude (allowed: {allowed:.0e})" * (error > allowed))


def _magnitude(array: Array, floor: float) -> float:
    # Masks fill with a value near the type's limit, which says nothing of the other elements' scale.
    fill = float(np.finfo(array.dtype).max) / 4
    sizes = (np.abs(chunk) for chunk in _chunks(array))
    return max([floor, *(float(size.max(initial=0, where=size < fill)) for size in sizes)]) or 1.0


def _float_error(wanted: Array, got: Array, magnitude: float) -> float | None:
    """None if the elements that are not finite differ."""
    error = 0.0
    for one, other in zip(_chunks(wanted), _chunks(got), strict=True):
        finite = np.isfinite(one) & np.isfinite(other)
        if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
            return None
        with np.errstate(all="ignore"):
            relative = np.abs(one - other) / np.maximum(np.abs(one), magnitude)
        error = max(error, float(relative.max(initial=0, where=finite)))
    return error


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        yield flat[start : start + _CHUNK_ELEMENTS].astype(np.float64)
