"""Cuts a region with windows into stages, which carry rows from trip to trip and repeat less.

A stage needs only the halo of its own windows, and none for those that it starts with. It runs ahead of the
later stages by what they reach, and the rows that they will still read are carried over to the next trip.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from eopt.cost_models.operators import ROW_COPY_SHARE
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Band
from eopt.extract.tiling.cuts import Piece, pieces_made, pieces_read
from eopt.extract.tiling.region import Region, ends_of, ports_of
from eopt.extract.tiling.units import halo_of, margins
from eopt.extract.tuning import MAX_STAGES, STAGE_NODES
from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.ir.shapes import dims

# Handing a tensor on takes a Slice and a Concat. Between convolutions of images their blocked layout is also
# undone and made again, which takes as long as this many more.
_HANDOVER_COPIES, _REORDERING_COPIES = 2, 3


def reordering_copies(name: str, graph: Graph) -> int:
    is_blocked = len(graph.type_of(name).sizes) == 4 and graph.producers[name].op.kind not in traits.COPY
    return _REORDERING_COPIES * is_blocked


class Reading(NamedTuple):
    """A stage takes its window of a piece, and so many rows `before` and `after` that."""

    piece: Piece
    before: int = 0
    after: int = 0


@dataclass(frozen=True, eq=False)
class StreamStage:
    """Its strides may be smaller, so its region has a `grain` of units to each of the loop's.

    After a trip it has made `lead` of its units more than the loop has finished. The `unpadded` windows are
    given the rows that they reach.
    """

    region: Region
    lead: int = 0
    grain: int = 1
    unpadded: Mapping[Node, Reading] = field(default_factory=dict)

    @property
    def readings(self) -> set[Reading]:
        plain = (
            pieces_read(node, own) for node, own in self.region.members.items() if node not in self.unpadded
        )
        inputs = {Reading(piece) for pieces in plain for piece in pieces if piece in self.region.inputs}
        return inputs.union(self.unpadded.values())

    def rows(self, piece: Piece, units: int) -> int:
        return units * dims.estimate(self.region.steps[piece])

    def ahead(self, reading: Reading) -> int:
        """How many rows it reads past those that the loop has finished."""
        return self.rows(reading.piece, self.lead + self.region.halo) + reading.after

    def behind(self, reading: Reading, maker: StreamStage) -> int:
        """How many rows it reads ahead of those that the `maker` makes in the same trip.

        Near the end a leading stage has nothing left to make, and makes its last unit again.
        """
        own = self.rows(reading.piece, max(self.region.halo, min(self.lead, 1)) - self.lead)
        return maker.rows(reading.piece, maker.lead) + own + reading.before

    def takes_all(self, reading: Reading, maker: StreamStage) -> bool:
        """Whether its tile always ends with all of the maker's, which then needs no Slice."""
        piece, unit = reading.piece, maker.rows(reading.piece, 1)
        is_flush = not maker.region.halo and self.ahead(reading) == maker.rows(piece, maker.lead)
        return is_flush and self.rows(piece, 1) + reading.before >= unit and self.behind(reading, maker) > 0


class Stages:
    """A stage starts at each of the `cuts` among the region's members. `finish` gives its outputs."""

    def __init__(self, region: Region, cuts: Sequence[int], scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled, self.finish = region, scheduled, StreamStage(replace(region, halo=0))
        last, nodes = _counting(region), list(region.members)
        groups = ([n for n in nodes[a:b] if n not in last] for a, b in itertools.pairwise((0, *cuts, None)))
        self.in_order: list[StreamStage] = []
        ahead: dict[Piece, int] = {}
        for group in filter(None, reversed([*groups, [node for node in nodes if node in last]])):
            stage = self._stage(group)
            leads = (
                -(-ahead.get(piece, 0) // max(stage.rows(piece, 1), 1)) for piece in stage.region.outputs
            )
            self.in_order.insert(0, stage := replace(stage, lead=max(leads, default=0)))
            for reading in stage.readings:
                ahead[reading.piece] = max(ahead.get(reading.piece, 0), stage.ahead(reading))

    def _stage(self, nodes: Sequence[Node]) -> StreamStage:
        region = self.region
        if len(nodes) == len(region.members):
            return StreamStage(region)
        members = {node: region.members[node] for node in nodes}
        inputs, outputs, totals = ports_of(members, region.graph)
        pieces = [*inputs, *(piece for node in nodes for piece in pieces_made(node, members[node]))]
        grain = 1 if any(own.has_state for own in members.values()) else _grain(pieces, region)
        steps = {piece: dims.divide(region.steps[piece], grain) or 0 for piece in pieces}
        part = replace(region, members=members, inputs=inputs, outputs=outputs, totals=totals, steps=steps)
        hiding = {node: hiding for node, hiding in region.hiding.items() if node in members}
        unpadded = _unpadded(members, region)
        halo = halo_of(members, ends_of(members, outputs), steps, unpadded)
        return StreamStage(
            replace(part, units=region.units * grain, halo=halo, hiding=hiding), 0, grain, unpadded
        )

    @cached_property
    def maker(self) -> dict[Piece, StreamStage]:
        return {piece: stage for stage in self.in_order for piece in stage.region.outputs}

    @cached_property
    def handed(self) -> list[tuple[StreamStage, Reading]]:
        inner = [
            (stage, own)
            for stage in self.in_order
            for own in sorted(stage.readings, key=str)
            if own.piece in self.maker
        ]
        return inner + [
            (self.finish, Reading(piece)) for piece in self.region.outputs if self.maker[piece].lead
        ]

    @cached_property
    def carried(self) -> dict[Piece, int]:
        """The rows of each piece that a trip leaves for the next."""
        rows: dict[Piece, int] = {}
        for stage, reading in self.handed:
            rows[reading.piece] = max(
                rows.get(reading.piece, 0), stage.behind(reading, self.maker[reading.piece])
            )
        return {piece: count for piece, count in rows.items() if count}

    @cached_property
    def carried_bytes(self) -> float:
        tensors = (
            (self.region.graph.type_of(name), cut.axis, rows) for (name, cut), rows in self.carried.items()
        )
        return sum(
            tensor.nbytes * min(rows / max(tensor.sizes[axis], 1), 1) for tensor, axis, rows in tensors
        )

    @property
    def is_unrolled(self) -> bool:
        return self._scheduled.context.meter.unrolls

    @cached_property
    def is_scan(self) -> bool:
        """A Scan holds its stacks once and its states four times, and a Loop holds each twice."""
        graph = self.region.graph
        totals = sum(graph.type_of(name).nbytes for name in self.region.totals)
        stacked = sum(graph.type_of(name).nbytes for name, _ in self.region.outputs)
        return not self.is_unrolled and stacked > 2 * self.carried_bytes + totals

    @property
    def are_sound(self) -> bool:
        """A node with state must see each unit once."""
        if any(stage.region.with_state and (stage.region.halo or stage.lead) for stage in self.in_order):
            return False
        return all(_can_hand_on(piece, self.region, self._scheduled) for _, (piece, _, _) in self.handed)


def _unpadded(members: Band, region: Region) -> dict[Node, Reading]:
    """The windows whose operand comes from an earlier stage, and is all that they slice."""
    found = {}
    for node, slicing in members.items():
        if slicing.window and slicing.window.reaches and slicing.window.overlap:
            (piece, *others), source = pieces_read(node, slicing), region.graph.producers.get(node.inputs[0])
            if (
                not others
                and piece[0] == node.inputs[0]
                and source in region.members
                and source not in members
            ):
                found[node] = Reading(piece, *slicing.window.reaches)
    return found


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
    return (
        is_whole
        and isinstance(region.steps[piece], int)
        and all(context.can_run(kind, dtype) for kind in ("Slice", "Concat", "Expand"))
    )


def cheapest_cuts(region: Region, sizes: Sequence[int], scheduled: ScheduledGraph) -> list[tuple[int, ...]]:
    """For tiles of each size, the cuts at which handing rows on is less work than the halo that it spares."""
    nodes, meter, graph = list(region.members), scheduled.context.meter, region.graph
    places = [0, *_possible_cuts(region, scheduled), len(nodes)]
    work = np.cumsum([0, *(meter.node_work(node, graph) for node in nodes)])
    repeated, handed = np.full((2, len(places), len(places)), np.inf)
    ends = {end: index for index, end in enumerate(places)}
    for first, start in enumerate(places[:-1]):
        rest = {node: region.members[node] for node in nodes[start:]}
        halo, grain, moved, read = 0.0, 0, 0.0, set(region.inputs)
        for end, (node, wrong) in enumerate(margins(rest, region.steps, _unpadded(rest, region)), start + 1):
            made, taken = pieces_made(node, rest[node]), pieces_read(node, rest[node])
            halo = max([halo, *(float(wrong[piece]) for piece in made)])
            grain = math.gcd(grain, _grain((*made, *taken), region))
            for name, _ in set(taken).difference(read, wrong):
                moved += (
                    2
                    * (_HANDOVER_COPIES + reordering_copies(name, graph))
                    * ROW_COPY_SHARE
                    * graph.type_of(name).nbytes
                )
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
