"""Cuts a region with windows into stages, which carry rows from trip to trip and repeat less.

A stage needs only the halo of its own windows. It runs ahead of the later stages by theirs, and the rows that
they will still read are carried over to the next trip.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Piece, pieces_made, pieces_read
from eopt.extract.tiling.region import Region, ends_of, ports_of
from eopt.extract.tiling.units import halo_of, margins
from eopt.extract.tuning import MAX_STAGES, STAGE_NODES
from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.ir.shapes import dims


def handover_copies(name: str, graph: Graph) -> int:
    """A Slice and a Concat. Between two convolutions, their blocked layout is also undone and made again."""
    return 2 if graph.producers[name].op.kind in traits.COPY else 4


@dataclass(frozen=True, eq=False)
class Stage:
    """After a trip it has made `lead` units more than the loop has finished.

    Its own strides may be smaller, so its region has a `grain` of units to each of the loop's.
    """

    region: Region
    lead: int
    grain: int

    @property
    def halo(self) -> int:
        """In the loop's units."""
        return -(-self.region.halo // self.grain)


class Stages:
    """`cuts` are the places among the region's members at which a stage starts."""

    def __init__(self, region: Region, cuts: Sequence[int], scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled = region, scheduled
        last, nodes = _counting(region), list(region.members)
        groups = ([n for n in nodes[a:b] if n not in last] for a, b in itertools.pairwise((0, *cuts, None)))
        groups_in_order = [*filter(None, groups), *filter(None, [[node for node in nodes if node in last]])]
        self.in_order: list[Stage] = []
        self.ahead: dict[Piece, int] = {}  # how far each piece's readers run ahead, with their halos
        for group in reversed(groups_in_order):
            own, grain = self._part(group)
            lead = max((self.ahead.get(piece, 0) for piece in own.outputs), default=0)
            # Near the end a leading stage has nothing left to make, and a window must not be empty.
            self.in_order.insert(
                0, stage := Stage(replace(own, halo=max(own.halo, min(lead, 1))), lead, grain)
            )
            for piece in own.inputs:
                self.ahead[piece] = max(self.ahead.get(piece, 0), lead + stage.halo)

    def _part(self, nodes: Sequence[Node]) -> tuple[Region, int]:
        region = self.region
        if len(nodes) == len(region.members):
            return region, 1
        members = {node: region.members[node] for node in nodes}
        inputs, outputs, totals = ports_of(members, region.graph)
        pieces = [*inputs, *(piece for node in nodes for piece in pieces_made(node, members[node]))]
        grain = 1 if any(own.has_state for own in members.values()) else _grain(pieces, region)
        steps = {piece: dims.divide(region.steps[piece], grain) or 0 for piece in pieces}
        part = replace(region, members=members, inputs=inputs, outputs=outputs, totals=totals, steps=steps)
        hiding = {node: hiding for node, hiding in region.hiding.items() if node in members}
        halo = halo_of(members, ends_of(members, outputs), steps)
        return replace(part, units=region.units * grain, halo=halo, hiding=hiding), grain

    @cached_property
    def maker(self) -> dict[Piece, Stage]:
        return {piece: stage for stage in self.in_order for piece in stage.region.outputs}

    @cached_property
    def carried(self) -> dict[Piece, int]:
        """The units of each piece that a trip leaves for the next."""
        readers = [(p, s.halo - s.lead) for s in self.in_order for p in s.region.inputs if p in self.maker]
        units: dict[Piece, int] = {}
        for piece, behind in (*readers, *((piece, 0) for piece in self.region.outputs)):
            units[piece] = max(units.get(piece, 0), self.maker[piece].lead + behind)
        return {piece: count for piece, count in units.items() if count}

    @property
    def are_sound(self) -> bool:
        """A node with state must see each unit once."""
        if any(stage.region.with_state and (stage.region.halo or stage.lead) for stage in self.in_order):
            return False
        return all(_can_hand_on(piece, self.region, self._scheduled) for piece in self.maker)


def _grain(pieces: Iterable[Piece], region: Region) -> int:
    return math.gcd(*(factor for piece in pieces for factor in dims.terms(region.steps[piece]).values()))


def _counting(region: Region) -> set[Node]:
    """What must see each unit just once: the nodes with state, with their readers and merged operands."""
    nodes = set(region.with_state) if region.halo else set()
    for node, slicing in reversed(region.members.items()) if nodes else ():
        merged = (name for name, cut in pieces_made(node, slicing) if cut.outer != 1)
        if any(not nodes.isdisjoint(region.graph.consumers.get(name, ())) for name in merged):
            nodes.add(node)
    for node in region.members if nodes else ():
        if any(region.graph.producers.get(name) in nodes for name in node.reads):
            nodes.add(node)
    return nodes


def _can_hand_on(piece: Piece, region: Region, scheduled: ScheduledGraph) -> bool:
    dtype, context = region.graph.type_of(piece[0]).dtype, scheduled.context
    is_whole = piece[1].outer == 1 and region.overhang(piece) == 0 and piece[0] not in scheduled.protected
    return is_whole and all(context.can_run(kind, dtype) for kind in ("Slice", "Concat", "Expand"))


def cheapest_cuts(region: Region, sizes: Sequence[int], scheduled: ScheduledGraph) -> list[tuple[int, ...]]:
    """For tiles of each size, the cuts at which handing rows on is less work than the halo that it spares."""
    nodes, meter, graph = list(region.members), scheduled.context.meter, region.graph
    places = [0, *_possible_cuts(region, scheduled), len(nodes)]
    work = np.cumsum([0, *(meter.node_work(node, graph) for node in nodes)])
    repeated, handed = np.full((2, len(places), len(places)), np.inf)
    ends = {end: index for index, end in enumerate(places)}
    for first, start in enumerate(places[:-1]):
        rest = {node: region.members[node] for node in nodes[start:]}
        halo, grain, moved, read = 0.0, 0, 0, set(region.inputs)
        for end, (node, wrong) in enumerate(margins(rest, region.steps), start + 1):
            made, taken = pieces_made(node, rest[node]), pieces_read(node, rest[node])
            halo = max([halo, *(float(wrong[piece]) for piece in made)])
            grain = math.gcd(grain, _grain((*made, *taken), region))
            for name, _ in set(taken).difference(read, wrong):
                moved += 2 * handover_copies(name, graph) * graph.type_of(name).nbytes
            read.update(taken)
            if end in ends:
                handed[first, ends[end]] = copying = moved / meter.cost.bytes_per_ns
                repeated[first, ends[end]] = (
                    2 * math.ceil(halo * grain) / grain * (work[end] - work[start] + copying)
                )
    each_trip = STAGE_NODES * meter.cost.ns_per_node * float(meter.values(region.units)[0])
    found = (_shortest_path(handed + (repeated + each_trip) / size) for size in sizes)
    return list(dict.fromkeys(tuple(places[index] for index in path) for path in found))


def _possible_cuts(region: Region, scheduled: ScheduledGraph) -> list[int]:
    """Just ahead of a window that widens the halo. The narrowest of each few are kept."""
    graph, index = region.graph, {node: at for at, node in enumerate(region.members)}
    crossing = np.zeros(len(index) + 1)
    for node, slicing in region.members.items():
        for piece in pieces_made(node, slicing):
            last = max(index.get(reader, 0) for reader in (node, *graph.consumers.get(piece[0], ())))
            size = graph.type_of(piece[0]).nbytes if _can_hand_on(piece, region, scheduled) else np.inf
            crossing[index[node] + 1 : last + 1] += size
    widening = [
        at for node, at in index.items() if (window := region.members[node].window) and window.overlap
    ]
    places = [at for at in widening[1:] if np.isfinite(crossing[at])]
    groups = np.array_split(places, min(len(places), MAX_STAGES)) if places else []
    return [int(min(group, key=crossing.__getitem__)) for group in groups]


def _shortest_path(lengths: np.typing.NDArray[np.float64]) -> list[int]:
    """The inner places on the way from the first to the last."""
    best, paths = np.zeros(len(lengths)), [list[int]()]
    for place in range(1, len(lengths)):
        before = int((best[:place] + lengths[:place, place]).argmin())
        best[place] = best[before] + lengths[before, place]
        paths.append([*paths[before], place])
    return paths[-1][:-1]
