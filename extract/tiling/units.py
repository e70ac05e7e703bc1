"""Measures a region's tiled axis: its units, each tensor's elements to a unit, and the halo."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import reduce

from eopt.extract.tiling.bands import Band
from eopt.extract.tiling.cuts import Piece, pieces_made, pieces_read
from eopt.ir.graph import Graph, Node
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def by_shares(pieces: Sequence[Piece], graph: Graph) -> tuple[Dim, dict[Piece, Dim]] | None:
    spans = {(name, cut): cut.span(graph.type_of(name)) for name, cut in pieces}
    if not all(spans.values()):
        return None
    units = reduce(dims.common_factor, dict.fromkeys(spans.values()))
    return units, {piece: dims.divide(span, units) or 0 for piece, span in spans.items()}


def by_strides(members: Band, ends: Sequence[Piece], graph: Graph) -> tuple[Dim, dict[Piece, Dim]] | None:
    """A unit is the least shift that moves every window by whole strides. All `ends` have as many."""
    links: dict[Piece, list[tuple[Piece, Dim, Dim]]] = {}
    for node, slicing in members.items():
        made, read = pieces_made(node, slicing), pieces_read(node, slicing)
        first, *others = *made, *read
        links.setdefault(first, [])
        for other in others:
            sides: tuple[Dim, ...] = tuple(cut.span(graph.type_of(name)) for name, cut in (first, other))
            if slicing.window and other in read:
                sides = slicing.window.stride.denominator, slicing.window.stride.numerator
            links[first].append((other, sides[0], sides[1]))
            links.setdefault(other, []).append((first, sides[1], sides[0]))
    sliding = [piece for node, own in members.items() if own.window for piece in pieces_made(node, own)]
    steps = _in_proportion(links, sliding[0])
    if steps is None or len(steps) < len(links) or not all(isinstance(steps[p], int) for p in sliding):
        return None
    counts = {dims.divide(cut.span(graph.type_of(name)), steps[name, cut]) for name, cut in ends}
    units = counts.pop()
    return None if units is None or counts else (units, steps)


def _in_proportion(
    links: Mapping[Piece, Sequence[tuple[Piece, Dim, Dim]]], start: Piece
) -> dict[Piece, Dim] | None:
    """The least whole steps, where a link gives the other piece and the proportion of the two steps."""
    steps: dict[Piece, Dim] = {start: 1}
    pending = [start]
    while pending:
        piece = pending.pop()
        for other, own, theirs in links[piece]:
            if other in steps:
                if steps[other] * own != steps[piece] * theirs:
                    return None
                continue
            short = dims.divide(own, dims.common_factor(steps[piece] * theirs, own))
            if not isinstance(short, int):
                return None
            if short != 1:
                steps = {known: step * abs(short) for known, step in steps.items()}
            steps[other] = dims.divide(steps[piece] * theirs, own) or 0
            pending.append(other)
    return steps


def margins(
    members: Band, steps: Mapping[Piece, Dim], unpadded: Collection[Node] = ()
) -> Iterator[tuple[Node, dict[Piece, Fraction]]]:
    """After each node, the units at a cut end that are wrong in each tensor so far."""
    wrong: dict[Piece, Fraction] = {}
    for node, slicing in members.items():
        margin = max((wrong.get(piece, 0) for piece in pieces_read(node, slicing)), default=0)
        overlap = slicing.window.overlap if slicing.window and node not in unpadded else 0
        for piece in pieces_made(node, slicing):
            step = known if isinstance(known := steps[piece], int) else 1
            wrong[piece] = Fraction(math.ceil(margin * step) + overlap, step)
        yield node, wrong


def halo_of(
    members: Band, ends: Sequence[Piece], steps: Mapping[Piece, Dim], unpadded: Collection[Node] = ()
) -> int:
    *_, (_, wrong) = margins(members, steps, unpadded)
    return max((math.ceil(wrong.get(piece, 0)) for piece in ends), default=0)
