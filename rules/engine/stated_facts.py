"""Makes the tiling facts of one node out of the rows that rules stated about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from eopt.ir.tiles import COMBINERS, Hiding, Resumed, TiledAxis, TileFacts, Window
from eopt.rules.language.operators import string_code

_COMBINERS = {string_code(how): how for how in COMBINERS}

# By relation, its rows without the node's own class. Tensors are classes, and 0 is an omitted one.
Stated: TypeAlias = Mapping[str, Sequence[tuple[Any, ...]]]


class Results(NamedTuple):
    """Which of its results a node has. The usual facts speak of the first alone, unless they `are_alike`.

    `rank` is that of the first, if the node has it.
    """

    present: tuple[bool, ...]
    are_alike: bool
    rank: int | None


class NodeRows(NamedTuple):
    """All that `facts_from` needs to know of one node."""

    stated: Stated
    operands: Sequence[int]
    results: Results


def facts_from(stated: Stated, operands: Sequence[int], results: Results) -> TileFacts:
    """An axis passes only if the facts account for every operand and every result."""
    spelled = next((slot for slot, o in enumerate(operands) if (o,) in stated.get("spells-shape", ())), None)
    named = {row[0] for relation in ("carries", "shares", "slides") for row in stated.get(relation, ())}
    named = {
        axis for axis in (*named, *range(results.rank or 0)) if results.rank is None or axis < results.rank
    }
    tiled_axes = {}
    mentioned: set[int] = set()
    for axis in sorted(named, key=lambda axis: (axis < 0, abs(axis))):
        axes, window = _operand_axes(stated, axis)
        if spelled is not None:
            axes.setdefault(operands[spelled], None)
        resumed = tuple(
            sorted(Resumed(*row) for row in _along(stated, "eopt/resumes", axis) if min(row) >= 0)
        )
        axes |= {operands[slot]: None for _, slot in resumed if slot < len(operands)}
        mentioned.update(axes)
        combiner = "".join([_COMBINERS.get(how, "") for (how,) in _along(stated, "eopt/combines", axis)][:1])
        own = _result_axes(stated, axis, results, resumed, combiner)
        if own is not None and all(operand in axes for operand in operands):
            sliced = tuple(axes[operand] if operand else None for operand in operands)
            if (spelled is not None and axis >= 0) or any(to is not None for to in sliced):
                rounds = (axis,) in stated.get("rounds", ())
                tiled_axes[axis] = TiledAxis(
                    sliced, own, window, spelled, rounds, combiner * (axis < 0), resumed
                )
    regroups = bool(operands) and (operands[0],) in stated.get("regroups", ())
    unaccounted = tuple(slot for slot, operand in enumerate(operands) if operand and operand not in mentioned)
    return TileFacts(tiled_axes, regroups, unaccounted, _hiding(stated.get("eopt/hides", ()), operands))


def _along(stated: Stated, relation: str, axis: int) -> list[tuple[Any, ...]]:
    return [row[1:] for row in stated.get(relation, ()) if row[0] == axis]


def _operand_axes(stated: Stated, axis: int) -> tuple[dict[int, int | None], Window | None]:
    """Of several windows, the one with the least overlap holds."""
    axes: dict[int, int | None] = {0: None}
    axes |= {operand: None for (operand,) in _along(stated, "shares", axis)}
    axes |= dict(_along(stated, "carries", axis))
    window, reaches = None, next((row for row in _along(stated, "eopt/reaches", axis) if min(row) >= 0), None)
    for operand, to, reads, writes, overlap in sorted(
        _along(stated, "slides", axis), key=lambda row: -row[-1]
    ):
        if axis >= 0 and reads > 0 and writes > 0 and overlap >= 0:
            axes[operand], window = to, Window(Fraction(reads, writes), overlap, reaches)
    return axes, window


def _result_axes(
    stated: Stated, axis: int, results: Results, resumed: Sequence[Resumed], combiner: str
) -> tuple[int | None, ...] | None:
    axes: dict[int, int | None] = dict(_along(stated, "eopt/sliced", axis))
    if axis >= 0:
        alike = range(len(results.present) if results.are_alike else 1)
        axes |= dict.fromkeys([*alike, *(result for (result,) in _along(stated, "eopt/along", axis))], axis)
    elif combiner:
        axes[0] = None
    axes |= {result: None for result, _ in resumed}
    if not all(index in axes for index, is_present in enumerate(results.present) if is_present):
        return None
    return tuple(axes[index] if is_present else None for index, is_present in enumerate(results.present))


def _hiding(rows: Sequence[tuple[Any, ...]], operands: Sequence[int]) -> Hiding | None:
    slots = {operand: slot for slot, operand in enumerate(operands) if operand}
    found = sorted((slots[mask], slots[x], axis) for mask, x, axis in rows if mask in slots and x in slots)
    return Hiding(found[0][0], tuple(row[1:] for row in found if row[0] == found[0][0])) if found else None
