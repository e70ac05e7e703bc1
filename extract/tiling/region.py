"""A region: nodes that run once for each tile, with everything needed to slice and join their data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Band
from eopt.extract.tiling.cuts import Cut, Piece, data_slots, pieces_made, pieces_read
from eopt.extract.tiling.masks import hiding_worth_using
from eopt.extract.tiling.running import centring
from eopt.extract.tiling.units import by_shares, by_strides, halo_of
from eopt.ir.builder import Sources, resized
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import TILE_SHELL, Hiding


@dataclass(frozen=True, eq=False)
class Region:
    """The tiled axis has `units`; each tensor has its own number of elements, a step, to a unit.

    A tile drops whole units from the front and the back of every tensor. The `halo` units at an end
    that was cut come out wrong. `companions` are computed whole in each tile, to stay fused.
    `sources` are the tensors whose shapes give the sizes. `hiding` nodes leave out what their mask hides.
    The `outputs` are joined from their tiles, and the `totals` are accumulated.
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
    totals: tuple[str, ...] = ()

    @property
    def results(self) -> list[str]:
        return [*(name for name, _ in self.outputs), *self.totals]

    @cached_property
    def with_state(self) -> list[Node]:
        return [node for node, slicing in self.members.items() if slicing.has_state]

    def empty_subgraph(self) -> Graph:
        """What a body or a branch starts from: the nodes' types, and every weight that they read."""
        graph = self.graph
        used = [name for node in (*self.companions, *self.members) for name in (*node.reads, *node.writes)]
        types = {**self.sources, **{name: graph.type_of(name) for name in used}}
        constants = {name: graph.constants[name] for name in used if name in graph.constants}
        return Graph((), (), (), constants, types, shell=TILE_SHELL)

    def overhang(self, piece: Piece) -> Dim:
        """The elements that a tensor has beyond its units, as the operand of an unpadded window does."""
        return piece[1].span(self.graph.type_of(piece[0])) - self.units * self.steps[piece]

    def tile_type(self, piece: Piece, width: Dim) -> TensorType:
        return _tile_type(self.graph.type_of(piece[0]), piece[1], self.units, self.steps[piece], width)


@memoized
def _tile_type(tensor: TensorType, cut: Cut, units: Dim, step: Dim, width: Dim) -> TensorType:
    return resized(tensor, cut.axis, (tensor.shape or ())[cut.axis] - (units - width) * step * cut.outer)


def region_of(
    part: Sequence[Node],
    band: Band,
    scheduled: ScheduledGraph,
    ambient: Mapping[str, TensorType],
    unjoined: Collection[str] = (),
) -> Region | None:
    """None if these nodes cannot be tiled by themselves. The `unjoined` tensors have no shape to ask for."""
    graph, context = scheduled.graph, scheduled.context
    members = {node: band[node] for node in part}
    inputs, outputs, totals = ports_of(members, graph)
    made = [piece for node, slicing in members.items() for piece in pieces_made(node, slicing)]
    read = [slot for node, slicing in members.items() for slot in data_slots(node, slicing)]
    companions = _companions([name for name, cut in read if cut is None], members, scheduled)
    if companions is None or not (outputs or totals) or not _has_whole_statistics(members, graph):
        return None
    edges = (*(name for name, _ in (*inputs, *outputs)), *totals)
    if any(cut.outer != 1 for _, cut in outputs) or not scheduled.protected.isdisjoint(edges):
        return None
    dtypes = {graph.type_of(name).dtype for name, _ in outputs}
    if not all(context.can_run(kind, dtype) for kind in ("Slice", "Concat", "Transpose") for dtype in dtypes):
        return None
    windowed, ends = any(slicing.window for slicing in members.values()), ends_of(members, outputs)
    measured = by_strides(members, ends, graph) if windowed else by_shares([*inputs, *made], graph)
    if measured is None or dims.estimate(measured[0]) < 2:
        return None
    units, steps = measured
    outside = [name for name, _ in read if graph.producers.get(name) not in members]
    # Asking a tensor for its shape would keep it from being fused.
    inner = {name for node in companions for name in node.writes}.union(unjoined)
    outside += [name for node in companions for name in node.inputs if name]
    sources = {n: graph.type_of(n) for n in outside if n not in scheduled.protected and n not in inner}
    sources.update(ambient)
    spelled = [
        name for node, own in members.items() if own.shape_operand or own.has_state for name in node.writes
    ]
    shapes = graph.types_of([*spelled, *edges])
    extents = [(graph.type_of(name).shape or ())[cut.axis] for name, cut in (*inputs, *made)]
    scaled = {units, *steps.values(), *extents, *(cut.outer for _, cut in (*inputs, *made))}
    at_hand, copied = Sources(sources), {dim for tensor in shapes for dim in tensor.shape or ()}
    if not (all(map(at_hand.can_compute_with, scaled)) and all(map(at_hand.can_spell, copied))):
        return None
    halo = halo_of(members, ends, steps) if windowed else 0
    # What a mask hides depends on the data, and a back end without control flow needs static sizes.
    masked = () if context.meter.unrolls else members
    hiding = {node: found for node in masked if (found := hiding_worth_using(node, members[node], graph))}
    return Region(graph, members, companions, inputs, outputs, units, steps, halo, sources, hiding, totals)


def ports_of(members: Band, graph: Graph) -> tuple[tuple[Piece, ...], tuple[Piece, ...], tuple[str, ...]]:
    """The pieces that come in, those that go out, and the totals that do."""
    read = (piece for node, slicing in members.items() for piece in pieces_read(node, slicing))
    leaving = [
        (name, cut)
        for node, slicing in members.items()
        for name, cut in zip(node.outputs, slicing.results, strict=True)
        if name in graph.outputs or any(reader not in members for reader in graph.consumers.get(name, ()))
    ]
    return (
        tuple(dict.fromkeys(piece for piece in read if graph.producers.get(piece[0]) not in members)),
        tuple((name, cut) for name, cut in leaving if cut),
        tuple(name for name, cut in leaving if not cut),
    )


def ends_of(members: Band, outputs: Sequence[Piece]) -> list[Piece]:
    """The pieces in which each unit must come out right, and exactly once."""
    counted = (pieces_read(node, slicing) for node, slicing in members.items() if slicing.has_state)
    return [*outputs, *(piece for pieces in counted for piece in pieces)]


def _has_whole_statistics(members: Band, graph: Graph) -> bool:
    """What is centred on a running total is good only for the second total that corrects for it."""
    found = (running for node in members if (running := centring(node, graph)) and running.first in members)
    return all(
        running.second in members and members[running.second].has_state
        for running in found
        if members[running.first].has_state
    )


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
