"""Computes a node in tiles that hand something on, as its facts say, and compares with the whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Evaluator, Node
from eopt.ir.tiles import TiledAxis
from eopt.rules.checking import agreement
from eopt.rules.checking.slices import Mismatch, cut
from eopt.rules.checking.undefined import is_undefined

_JOINS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": np.add,
    "mean": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "norm": np.hypot,
    "log-sum-exp": np.logaddexp,
}


def compare_carried(
    evaluator: Evaluator,
    node: Node,
    operands: Sequence[Array | None],
    results: Sequence[Array | None],
    axis: int,
    tiled: TiledAxis,
) -> Mismatch | bool:
    """A mismatch, or else whether the axis was long enough to cut. The tiles differ in length."""
    first, present = next(r for r in results if r is not None), [x for x in operands if x is not None]
    pairs = list(zip(operands, tiled.axes, strict=True))
    length, *others = {x.shape[a] for x, a in pairs if x is not None and a is not None}
    if others and 1 not in (length, *others):
        return Mismatch(f"the operands differ in length along what is said to be axis {axis}", first, None)
    # Where the order matters, it decides whether a sum overflows and what becomes of an infinity.
    is_wild = tiled.rounds and not all((np.abs(x) < 1e4).all() for x in present)
    if others or length < 2 or not first.size or is_wild or is_undefined(node.op, present, first):
        return False
    bounds = sorted({0, 1, length // 2 + 1, length})
    tiles = _tiles(evaluator, node, operands, tiled, bounds)
    if tiles is None:
        return Mismatch(f"in tiles along axis {axis}, the node does not run", first, None)
    for index, wanted in enumerate(results):
        if wanted is not None:
            parts = [np.asarray(tile[index]) for tile in tiles]
            got = _joined(parts, np.diff(bounds) / length, tiled.results[index], tiled.combiner)
            if problem := _difference(wanted, got, present, tiled.rounds):
                return Mismatch(f"put together from tiles along axis {axis}: {problem}", wanted, got)
    return True


def _tiles(
    evaluator: Evaluator,
    node: Node,
    operands: Sequence[Array | None],
    tiled: TiledAxis,
    bounds: Sequence[int],
) -> list[list[Array | None]] | None:
    wanted = {index for index, name in enumerate(node.outputs) if name} | {r for r, _ in tiled.resumed}
    tiles: list[list[Array | None]] = []
    for start, stop in itertools.pairwise(bounds):
        pairs = zip(operands, tiled.axes, strict=True)
        given = {k: x if x is None or a is None else cut(x, a, start, stop) for k, (x, a) in enumerate(pairs)}
        given |= {slot: tiles[-1][result] for result, slot in tiled.resumed if tiles}
        inputs = [given.get(slot) for slot in range(max(given) + 1)]
        if not (found := evaluator.run(node.op, inputs, [i in wanted for i in range(max(wanted) + 1)])):
            return None
        tiles.append(found)
    return tiles


def _joined(parts: Sequence[Array], shares: Array, axis: int | None, combiner: str) -> Array | None:
    if axis is None and not combiner:
        return parts[-1]
    try:
        with np.errstate(all="ignore"):
            if axis is not None:
                return np.concatenate(parts, axis)
            weighted = [part * share for part, share in zip(parts, shares, strict=True) if combiner == "mean"]
            return np.asarray(reduce(_JOINS[combiner], weighted or parts)).astype(parts[0].dtype)
    except (ValueError, TypeError):
        return None


def _difference(wanted: Array, got: Array | None, operands: Sequence[Array], may_round: bool) -> str:
    if got is None:
        return "the tiles do not fit together"
    if (problem := agreement.layout_difference(wanted, got)) or agreement.same_bits(wanted, got):
        return problem
    if not agreement.same_but_rounding(wanted, got, operands):
        return "the values differ"
    return "" if may_round else "the bits differ, and no `rounds` fact says so"
