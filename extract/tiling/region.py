"""A region: nodes that run once for each tile, with everything needed to slice and join their data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Band, data_slots
from eopt.extract.tiling.cuts import Cut
from eopt.extract.tiling.masks import hiding_worth_using
from eopt.ir.builder import Sources, resized
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import Hiding

Piece = tuple[str, Cut]


@dataclass(frozen=True, eq=False)
class Region:
    """The tiled axis has `units`; each tensor has its own number of elements, a step, to a unit.

    A tile drops whole units from the front and the back of every tensor. The `halo` units at an end
    that was cut come out wrong. `companions` are computed whole in each tile, to stay fused.
    `sources` are the tensors whose shapes give the sizes. `hiding` nodes leave out what their mask hides.
    """

    graph: Graph
    members: Band
    companions: tuple[Node, ...]
    inputs: tuple[Piece, ...]
    outputs: tuple[Piece, ...]
    units: Dim
    steps: Mapping[Piece, Dim]
    halo: int
    sources: Mapping[str, TensorType]
    hiding: Mapping[Node, Hiding]

    def tile_type(self, piece: Piece, width: Dim) -> TensorType:
        name, cut = piece
        tensor = self.graph.type_of(name)
        dropped = (self.units - width) * self.steps[piece] * cut.outer
        return resized(tensor, cut.axis, (tensor.shape or ())[cut.axis] - dropped)


def region_of(
    part: Sequence[Node], band: Band, scheduled: ScheduledGraph, ambient: Mapping[str, TensorType]
) -> Region | None:
    """None if these nodes cannot be tiled by themselves."""
    graph, context = scheduled.graph, scheduled.context
    members = {node: band[node] for node in part}
    made = [(name, slicing.cut) for node, slicing in members.items() for name in node.writes]
    read = [slot for node, slicing in members.items() for slot in data_slots(node, slicing)]
    inputs = tuple(
        dict.fromkeys((n, cut) for n, cut in read if cut and graph.producers.get(n) not in members)
    )
    outputs = tuple(
        (name, cut)
        for name, cut in made
        if name in graph.outputs or any(reader not in members for reader in graph.consumers.get(name, ()))
    )
    companions = _companions([name for name, cut in read if cut is None], members, scheduled)
    if companions is None or not outputs:
        return None
    if any(cut.outer != 1 or name in scheduled.protected for name, cut in (*inputs, *outputs)):
        return None
    dtypes = {graph.type_of(name).dtype for name, _ in outputs}
    if not all(context.can_run(kind, dtype) for kind in ("Slice", "Concat", "Transpose") for dtype in dtypes):
        return None
    windowed = any(slicing.window for slicing in members.values())
    measured = (
        _by_strides(members, [*inputs, *made], outputs, graph)
        if windowed
        else _by_shares([*inputs, *made], graph)
    )
    if measured is None or dims.estimate(measured[0]) < 2:
        return None
    units, steps = measured
    outside = [name for name, _ in read if graph.producers.get(name) not in members]
    # Asking a tensor for its shape would keep it from being fused.
    inner = {name for node in companions for name in node.writes}
    outside += [name for node in companions for name in node.inputs if name]
    sources = {n: graph.type_of(n) for n in outside if n not in scheduled.protected and n not in inner}
    sources.update(ambient)
    spelled = [name for node, slicing in members.items() if slicing.shape_operand for name in node.writes]
    shapes = graph.types_of([*spelled, *(name for name, _ in (*inputs, *outputs))])
    extents = [(graph.type_of(name).shape or ())[cut.axis] for name, cut in (*inputs, *made)]
    scaled = {units, *steps.values(), *extents, *(cut.outer for _, cut in made)}
    at_hand, copied = Sources(sources), {dim for tensor in shapes for dim in tensor.shape or ()}
    if not (all(map(at_hand.can_compute_with, scaled)) and all(map(at_hand.can_spell, copied))):
        return None
    halo = _halo(members, outputs, steps) if windowed else 0
    hiding = {node: found for node in members if (found := hiding_worth_using(node, members[node], graph))}
    return Region(graph, members, companions, inputs, outputs, units, steps, halo, sources, hiding)


def _companions(whole: list[str], members: Band, scheduled: ScheduledGraph) -> tuple[Node, ...] | None:
    """The producers that must come along, or None if one cannot."""
    graph, found = scheduled.graph, set[Node]()

    def is_free_inside(name: str) -> bool:
        """Left outside, it would be computed, where the product that reads it now does without."""
        is_free = name in scheduled.read_through and name not in scheduled.absent
        return is_free and all(reader in members or reader in found for reader in graph.consumers[name])

    while whole:
        if ((name := whole.pop()) in scheduled.protected or is_free_inside(name)) and (
            graph.producers[name] not in found
        ):
            found.add(graph.producers[name])
            whole += graph.producers[name].reads
    readers = [reader for node in found for name in node.writes for reader in graph.consumers.get(name, ())]
    if any(reader not in members and reader not in found for reader in readers):
        return None
    return tuple(sorted(found, key=scheduled.liveness.position.__getitem__))


def _by_shares(pieces: Sequence[Piece], graph: Graph) -> tuple[Dim, dict[Piece, Dim]] | None:
    spans = {(name, cut): cut.span(graph.type_of(name)) for name, cut in pieces}
    if not all(spans.values()):
        return None
    units = reduce(dims.common_factor, dict.fromkeys(spans.values()))
    return units, {piece: dims.divide(span, units) or 0 for piece, span in spans.items()}


def _by_strides(
    members: Band, pieces: Sequence[Piece], outputs: Sequence[Piece], graph: Graph
) -> tuple[Dim, dict[Piece, Dim]] | None:
    """A unit is the least shift that moves every window by whole strides."""
    for node, slicing in members.items():
        spans = {cut.span(graph.type_of(name)) for name, cut in data_slots(node, slicing) if cut}
        if not slicing.window and not spans <= {slicing.cut.span(graph.type_of(node.writes[0]))}:
            return None
    ratios = {cut.ratio for _, cut in pieces}
    unit = Fraction(math.gcd(*(r.numerator for r in ratios)), math.lcm(*(r.denominator for r in ratios)))
    steps: dict[Piece, Dim] = {piece: int(piece[1].ratio / unit) for piece in pieces}
    counts = {dims.divide(cut.span(graph.type_of(name)), steps[name, cut]) for name, cut in outputs}
    units = counts.pop()
    return None if units is None or counts else (units, steps)


def _halo(members: Band, outputs: Sequence[Piece], steps: Mapping[Piece, Dim]) -> int:
    wrong: dict[str, int] = {}
    for node, slicing in members.items():
        margin = max((wrong.get(name, 0) for name, cut in data_slots(node, slicing) if cut), default=0)
        if slicing.window:
            margin = math.ceil(margin / slicing.window.stride) + slicing.window.overlap
        wrong.update(dict.fromkeys(node.writes, margin))
    return max(math.ceil(wrong[piece[0]] / dims.estimate(steps[piece])) for piece in outputs)
