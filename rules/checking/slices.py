"""Computes one node a slice at a time, as its tiling facts say, and compares with the whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Evaluator, Node
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import converted, dtype_of
from eopt.ir.tiles import Hiding, TiledAxis, Window, without_padding
from eopt.rules.checking import agreement

# Elements dropped from the front and the back, in strides, and elements at each cut that are already wrong.
_DROPS = (1, 0, 0), (0, 1, 0), (1, 1, 0), (2, 1, 0), (1, 1, 1), (1, 0, 2), (0, 2, 2)


@dataclass(frozen=True)
class Mismatch:
    problem: str
    wanted: Array
    got: Array | None


@dataclass(frozen=True)
class _SlicedOperands:
    """A slice's operands, the span of the result that they give, and the part of it that must be right."""

    operands: list[Array | None]
    start: int
    stop: int
    trusted: slice


def compare_slices(
    evaluator: Evaluator,
    node: Node,
    operands: Sequence[Array | None],
    results: Sequence[Array | None],
    axis: int,
    tiled: TiledAxis,
) -> Mismatch | bool:
    """A mismatch, or else whether the axis was long enough to cut."""
    made = [(i, r, a) for i, (r, a) in enumerate(zip(results, tiled.results, strict=True)) if r is not None]
    sliced = [(index, result, own) for index, result, own in made if own is not None]
    (_, first, first_axis), tried = sliced[0], False
    length = first.shape[first_axis]
    window = tiled.window
    for part in _windows(operands, tiled, window, length) if window else _shares(operands, tiled, length):
        if tiled.shape_operand is not None:
            part.operands[tiled.shape_operand] = np.array(cut(first, axis, part.start, part.stop).shape)
        found = evaluator.run(node.op, part.operands, [bool(name) for name in node.outputs])
        where = f"elements {part.start} to {part.stop} of axis {axis}, computed from a slice"
        for index, result, own in sliced:
            start, stop = (end * result.shape[own] // length for end in (part.start, part.stop))
            wanted, got = cut(result, own, start, stop), found[index] if found else None
            if got is None:
                return Mismatch(f"{where}: the node does not run", wanted, None)
            if problem := agreement.layout_difference(wanted, got):
                return Mismatch(f"{where}: {problem}", wanted, got)
            kept = [array[(slice(None),) * own + (part.trusted,)] for array in (wanted, got)]
            if not agreement.same_bits(*kept):
                if not agreement.same_but_rounding(kept[0], kept[1], [x for x in operands if x is not None]):
                    return Mismatch(f"{where}: the values differ", wanted, got)
                if not tiled.rounds and not _has_own_kernel(node, got):
                    return Mismatch(f"{where}: the bits differ, and no `rounds` fact says so", wanted, got)
        tried = True
    return (window and window.reaches and _unpadded(evaluator, node, operands, first, axis, tiled)) or tried


def _unpadded(
    evaluator: Evaluator,
    node: Node,
    operands: Sequence[Array | None],
    whole: Array,
    axis: int,
    tiled: TiledAxis,
) -> Mismatch | None:
    """Computes the first and the last element from what the window is said to reach, and no padding."""
    x, own, window = operands[0], tiled.axes[0], tiled.window
    if x is None or own is None or not (window and window.reaches and whole.size):
        return None
    (before, after), stride, length = window.reaches, math.ceil(window.stride), whole.shape[axis]
    padded = np.pad(x, [(before, after + length * stride) if at == own else (0, 0) for at in range(x.ndim)])
    for place in (0, length - 1):
        rows = cut(padded, own, place * stride, (place + 1) * stride + before + after)
        found = evaluator.run(without_padding(node.op, axis), [rows, *operands[1:]], [True])
        wanted, got = cut(whole, axis, place, place + 1), found[0] if found else None
        is_alike = got is not None and not agreement.layout_difference(wanted, got)
        present = [operand for operand in operands if operand is not None]
        is_tame = all(np.isfinite(operand).all() for operand in present)
        if is_tame and not (
            got is not None and is_alike and agreement.same_but_rounding(wanted, got, present)
        ):
            return Mismatch(f"element {place} of axis {axis} differs without padding", wanted, got)
    return None


def impossible_axis(
    operands: Sequence[Array | None], results: Sequence[Array | None], axis: int, tiled: TiledAxis
) -> Mismatch | None:
    def lacks(arrays: Sequence[Array | None], axes: Sequence[int | None]) -> bool:
        pairs = zip(arrays, axes, strict=True)
        return any(a is not None and not (x is not None and 0 <= a < x.ndim) for x, a in pairs)

    first = next(result for result in results if result is not None)
    if lacks(operands, tiled.axes):
        return Mismatch(f"axis {axis} is said to come from an axis that the operand lacks", first, None)
    if lacks(results, tiled.results):
        return Mismatch(f"axis {axis} is said to tile, but not all of the results have it", first, None)
    return None


def compare_order(operand: Array, result: Array) -> Mismatch | bool:
    if operand.dtype == result.dtype and operand.size == result.size:  # noqa: SIM102
        if agreement.same_bits(operand.ravel(), result.ravel()):
            return True
    return Mismatch("it is said to regroup, but has other elements or another order", operand, result)


def compare_unhidden(
    evaluator: Evaluator, node: Node, operands: Sequence[Array | None], hiding: Hiding
) -> Mismatch | bool:
    """Hides the first and the last element, and computes the node with them and without."""
    whole, wanted = list(operands), [bool(name) for name in node.outputs]
    if (mask := whole[hiding.mask]) is None or mask.dtype != bool or mask.shape[-1:] < (3,):
        return False
    whole[hiding.mask] = mask = mask.copy()
    mask[..., [0, -1]], mask[..., 1] = False, True
    part = list(whole)
    for slot, axis in ((hiding.mask, mask.ndim - 1), *hiding.axes):
        if (x := whole[slot]) is None or not (0 <= axis < x.ndim and np.isfinite(x).all()):
            return False
        part[slot] = cut(x, axis, 1, x.shape[axis] - 1)
    (expected, *_), (got, *_) = (evaluator.run(node.op, some, wanted) or [None] for some in (whole, part))
    if expected is None or (
        got is not None
        and not agreement.layout_difference(expected, got)
        and agreement.same_but_rounding(expected, got, [x for x in operands if x is not None])
    ):
        return expected is not None
    return Mismatch(
        "without the elements that its mask is said to hide, it gives something else", expected, got
    )


def _has_own_kernel(node: Node, result: Array) -> bool:
    """A product with one row or column rounds in its own way. The extractor knows, so no fact says it."""
    return node.op.kind in traits.ROW_KERNEL and 1 in result.shape[-2:]


def cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def _shares(operands: Sequence[Array | None], tiled: TiledAxis, length: int) -> Iterator[_SlicedOperands]:
    pairs = list(zip(operands, tiled.axes, strict=True))
    common = math.gcd(length, *(x.shape[a] for x, a in pairs if x is not None and a is not None))
    counts = [count for count in range(2, common + 1) if common % count == 0]
    for count in dict.fromkeys([*counts[:1], *counts[-1:]]) if length else ():
        for index in dict.fromkeys([0, 1, count - 1]):
            pieces = [x if x is None or a is None else np.split(x, count, a)[index] for x, a in pairs]
            share = length // count
            yield _SlicedOperands(pieces, index * share, (index + 1) * share, slice(None))


def _windows(
    operands: Sequence[Array | None], tiled: TiledAxis, window: Window, length: int
) -> Iterator[_SlicedOperands]:
    reads, writes = window.stride.numerator, window.stride.denominator
    for front, back, spoiled in _DROPS:
        start, stop = front * writes, length - back * writes
        margin = window.overlap + math.ceil(spoiled / window.stride)
        trusted = slice(margin * bool(front), stop - start - margin * bool(back))
        pieces, is_long = list(operands), True
        for slot, (x, axis) in enumerate(zip(operands, tiled.axes, strict=True)):
            if x is not None and axis is not None:
                pieces[slot] = piece = cut(
                    x, axis, front * reads, max(x.shape[axis] - back * reads, 0)
                ).copy()
                wrong, size = converted(77, dtype_of(x)), piece.shape[axis]
                cut(piece, axis, 0, spoiled * bool(front))[...] = wrong
                cut(piece, axis, max(size - spoiled * bool(back), 0), size)[...] = wrong
                is_long &= size - spoiled * (bool(front) + bool(back)) > window.overlap * window.stride
        # A tile's overlap is wider than the padding, so there is always something right to pad with.
        if is_long and trusted.start < trusted.stop and all(x is None or x.size for x in pieces):
            yield _SlicedOperands(pieces, start, stop, trusted)
