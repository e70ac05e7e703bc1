"""Estimates the memory and the work of running a region in tiles of each size."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eopt.cost_models.meter import TRIP_NODES, Workpiece, Works
from eopt.cost_models.operators import Load
from eopt.extract.prices import Prices
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Cut
from eopt.extract.tiling.footprint import unit_bytes
from eopt.extract.tiling.loop import trimming_copies
from eopt.extract.tiling.region import Region
from eopt.extract.tuning import (
    BOUND_NODES,
    GLUE_NODES,
    INNER_SHARE,
    MAX_UNROLLED,
    SHRINKING_SLOWDOWN,
    TRIP_COUNTS,
)
from eopt.ir.builder import resized
from eopt.ir.elements import BITS
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.liveness import Liveness, liveness_of
from eopt.ir.ops import traits
from eopt.ir.ops.records import is_reviewed, record_of
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tile_sizes import Sizing

LOOP_SINCE = 11
# How many nodes there are of each kind, with the loads of one for an empty tile and for the whole.
_Loads: TypeAlias = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True, eq=False)
class Tiling:
    """Tiles of `size` units at the planned sizes. `peak` leaves out what is live around the region.

    A Loop keeps its tiles under `level` bytes at every size. Its body may be tiled too, down to `inner_level`.
    """

    size: int
    level: int
    trips: int
    unrolled: bool
    peak: float
    works_added: Works
    nodes_added: int
    loaded_added: int = 0
    inner_level: float | None = None

    def price(self, prices: Prices) -> float:
        """Work counts at the size where it is worst, so a sum of prices is never too low."""
        work = prices.for_work(self.works_added, np.ndarray.max)
        return work + self.nodes_added * prices.node + self.loaded_added * prices.loaded_byte


class RegionCost:
    """In its arrays of tile sizes, a row is one way to tile, and a column one of the meter's sizes."""

    def __init__(self, region: Region, scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled, self._graph = region, scheduled, scheduled.graph
        self._meter = scheduled.context.meter
        self.results = sum(self._graph.type_of(name).nbytes for name, _ in region.outputs)
        self._units = self._meter.values(region.units)

    @cached_property
    def _liveness(self) -> Liveness:
        """If the one tile were the whole."""
        region, nodes = self.region, list[Node]()
        sliced = {name for name, _ in region.inputs if not self._is_split(name)}
        for node in region.members:
            for name in sorted(sliced.intersection(node.inputs)):
                nodes.append(Node(Op("Slice"), (), (name,)))
                sliced.remove(name)
            nodes.append(node)
        body = Graph((), tuple(name for name, _ in region.outputs), nodes, types=self._graph.types)
        return liveness_of(body, self._scheduled.context.target)

    def _is_split(self, name: str) -> bool:
        """A weight that no kernel can slice is stored in pieces."""
        return not self._scheduled.context.can_run("Slice", self._graph.type_of(name).dtype)

    @cached_property
    def tilings(self) -> list[Tiling]:
        region, units = self.region, dims.estimate(self.region.units)
        sizes = {-(-units // trips) for trips in TRIP_COUNTS} | {1}
        # A product with one row takes another kernel, which rounds differently.
        least = 2 if self._has_single_rows else 1
        sizes = {size for size in sizes if least <= size < units - 2 * region.halo}
        tilings = list(self._unrolled(sorted(sizes, reverse=True))) if self._can_unroll else []
        if sizes and self._can_loop:
            # The graph takes a smaller size where that repeats less, and no level should be higher than that.
            taken = self._fitted([self._level(size) for size in sizes], list(sizes))[:, 0]
            floors = sorted({int(size) for size in taken}, reverse=True)
            tilings += self._looped([self._level(size) for size in floors], floors)
        return tilings

    @cached_property
    def around_inner_tiles(self) -> Tiling | None:
        """A Loop of single units that takes less than its nodes would untiled, as its body is tiled too."""
        if not any(tiling.size == 1 and not tiling.unrolled for tiling in self.tilings):
            return None
        return self._looped([int(self._level(1) * INNER_SHARE)], [1])[0]

    def trips(self, tiling: Tiling) -> Works:
        """Of a Loop, at each size."""
        return self._meter.on_all_threads(
            np.ceil(self._units / self._fitted([tiling.level], [tiling.size])[0])
        )

    def level_within(self, peak: float) -> int:
        """The level at which a tile, with none inside it, takes `peak` bytes."""
        unit_peak = self._liveness.peak * (1 + 2 * self.region.halo) / self._units[0]
        return int(self._level(1) * min(peak / max(unit_peak, 1), 1))

    def size_of(self, level: int, planned: int) -> Dim:
        """For a Loop to be written. Its tiles shrink for larger inputs as far as that costs little."""
        floors = sorted({1, *(max(planned >> halvings, 1) for halvings in range(4))})
        works = self._loop_works([level], self._fitted([level] * len(floors), floors))
        is_cheap = (works <= works[-1] + SHRINKING_SLOWDOWN * self._whole).all(-1)
        return self.sizing.size(level, floors[int(is_cheap.argmax())])

    @cached_property
    def sizing(self) -> Sizing:
        region = self.region
        return Sizing(region.units, unit_bytes(region, self._liveness), region.halo, self._has_single_rows)

    def _level(self, size: int) -> int:
        return min((size + 2 * self.region.halo) * dims.estimate(self.sizing.unit_bytes), LARGEST_SIZE >> 8)

    def _fitted(self, levels: Sequence[int], floors: Sequence[int]) -> NDArray[np.float64]:
        each = np.maximum(self._meter.values(self.sizing.unit_bytes), 1)
        columns = (np.array(values, np.float64)[:, None] for values in (levels, floors))
        return np.asarray(self.sizing.fitted(self._units, each, *columns))

    @cached_property
    def _has_single_rows(self) -> bool:
        """Whether a tile of one unit would leave a product whose bits must be kept with a single row."""
        return any(
            node.op.kind in traits.MATRIX_PRODUCT
            and (name := node.writes[0]) in self._scheduled.keep_bits
            and self.region.tile_type((name, slicing.cut), 1).sizes[-2:-1] == (1,)
            and self._graph.type_of(name).sizes[-2] > 1
            for node, slicing in self.region.members.items()
        )

    def _peak(self, size: int) -> float:
        share = (size + 2 * self.region.halo) / self._units[0]
        return float(self.results + max(self._liveness.peak * share, self.results))

    def _looped(self, levels: Sequence[int], floors: Sequence[int]) -> list[Tiling]:
        region, sizes, tilings = self.region, self._fitted(levels, floors), []
        rows = zip(levels, sizes, self._loop_works(levels, sizes), self._is_ragged(sizes), strict=True)
        for level, (planned, *_), works, is_ragged in rows:
            size, trips = int(planned), math.ceil(self._units[0] / planned)
            # An arena seldom finds a free block for the copy that cuts out what the last tile repeats.
            copies = 3 if is_ragged and not self._scheduled.with_outputs else 2
            peak = max(self._peak(size), copies * self.results * trips * size / float(self._units[0]))
            nodes = GLUE_NODES * (2 + int(is_ragged) * len(region.outputs)) + len(region.inputs)
            nodes += (GLUE_NODES + len(region.members)) * self.is_skipped(level)
            tilings.append(Tiling(size, level, trips, False, peak, works, nodes, self._unreleased))
        return tilings

    def is_skipped(self, level: int) -> bool:
        """Whether small inputs get the nodes untiled, in a branch beside the Loop."""
        return self._can_skip and bool(level >= self._untiled_bytes.min())

    @cached_property
    def _untiled_bytes(self) -> NDArray[np.float64]:
        return self._meter.values(self.sizing.unit_bytes) * self._units

    @cached_property
    def _can_skip(self) -> bool:
        """Not with a weight that a kernel may pack: each branch would hold a copy, or the Loop's have none."""
        context, graph = self._scheduled.context, self._graph
        nodes = (*self.region.companions, *self.region.members)
        packing = (n for n in nodes if n.op.kind not in traits.ELEMENTWISE and n.op.kind not in traits.COPY)
        operands = {name for node in packing for name in node.inputs}
        stored = (graph.constants.get(name) or context.whole.constants.get(name) for name in operands)
        has_weight = any(weight and not weight.is_small for weight in stored)
        is_folded = not self._scheduled.absent.isdisjoint(operands)
        return is_reviewed("If", context.opset) and not has_weight and not is_folded

    def _is_ragged(self, sizes: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the graph must be ready for a last tile that repeats part of another."""
        if not isinstance(self.sizing.unit_bytes, int):
            return np.full(len(sizes), True)
        is_static = isinstance(self.region.units, int)
        return np.asarray(self._units[0] % sizes[:, 0] != 0 if is_static else sizes[:, 0] > 1)

    def _loop_works(self, levels: Sequence[int], sizes: NDArray[np.float64]) -> Works:
        meter, is_ragged = self._meter, self._is_ragged(sizes)[:, None]
        works = self._tile_works(sizes, in_loop=True)
        for name, cut in self.region.outputs:
            copies = 1 + (cut.axis > 0) + is_ragged * trimming_copies(self._graph.type_of(name), cut.axis)
            works += copies * self._copying(name)
        trips = meter.on_all_threads(np.ceil(self._units / sizes))
        each_trip = TRIP_NODES + BOUND_NODES + len(self.region.inputs)
        works += (3 * GLUE_NODES + trips * each_trip) * meter.cost.ns_per_node
        skipped = self._unfusing + (TRIP_NODES + 2) * meter.cost.ns_per_node
        fits = meter.on_all_threads(self._untiled_bytes) <= np.array(levels, np.float64)[:, None]
        return np.where(fits & self._can_skip, skipped, works)

    def _unrolled(self, sizes: Sequence[int]) -> Iterator[Tiling]:
        region, units = self.region, dims.estimate(self.region.units)
        for size in sizes:
            trips = -(-units // size)
            # Tiles of one size can share one buffer.
            is_even = not units % size or all(units % other for other in range(trips, 2 * trips))
            # The tiles differ by a unit at most, so some may be a unit short.
            if trips <= MAX_UNROLLED and is_even and units // trips > self._has_single_rows:
                works = self._tile_works(np.full((1, len(self._units)), float(size)), in_loop=False)[0]
                works += sum(self._copying(name) for name, _ in region.outputs)
                nodes = trips * (len(region.members) + len(region.inputs)) - len(region.members)
                yield Tiling(size, 0, trips, True, self._peak(size), works, nodes)

    def _tile_works(self, sizes: NDArray[np.float64], in_loop: bool) -> Works:
        """What cutting the operands and running the tiles adds to the work of the untiled nodes."""
        region, units = self.region, np.maximum(self._units, 1)
        shares = np.minimum(sizes + 2 * region.halo, units) / units
        each = self._work(shares, in_loop)
        for name, _ in region.inputs:
            if in_loop or name not in self._graph.constants:  # unrolled tiles store their pieces of a weight
                each += self._copying(name, shares)
        for name, _ in region.outputs if region.halo else ():
            each += self._copying(name, sizes / units)
        return self._meter.on_all_threads(np.ceil(self._units / sizes)) * each - self._whole + self._unfusing

    @cached_property
    def _unfusing(self) -> Works:
        """For the tensors at the region's edges that the runtime would not have made."""
        region, scheduled = self.region, self._scheduled
        edges = (name for name, _ in (*region.inputs, *region.outputs))
        lost = (name for name in edges if name in scheduled.fused or name in scheduled.read_through)
        return sum(map(self._copying, lost), np.zeros_like(self._whole))

    def _copying(self, name: str, shares: ArrayLike = 1.0) -> Works:
        moved = 2 * self._meter.bytes_of(self._graph.type_of(name)) * np.asarray(shares)
        return self._meter.times(0 * moved, moved)

    @cached_property
    def _whole(self) -> Works:
        return np.asarray(self._work(np.ones((1, len(self._units))), in_loop=False)[0])

    def _work(self, shares: NDArray[np.float64], in_loop: bool) -> Works:
        """Of one tile. A node's load lies between those for an empty tile and for the whole."""
        counts, empty, whole = self._loads_in_loop if in_loop else self._loads_unrolled
        loads = empty + (whole - empty) * shares[:, None, None]
        return counts @ self._meter.times(loads[:, :, 1], loads[:, :, 2], loads[:, :, 3])

    @cached_property
    def _loads_unrolled(self) -> _Loads:
        return self._loads(lambda node: False)

    @cached_property
    def _loads_in_loop(self) -> _Loads:
        def is_unpacked(node: Node) -> bool:
            """A Loop cuts a weight as it runs."""
            slot = record_of(node.op.kind).weight_slot
            is_cut = node in self.region.members and any(self.region.members[node].operands[slot : slot + 1])
            is_stored = any(name in self._graph.constants for name in node.inputs[slot : slot + 1])
            return is_stored and (is_cut or self._meter.target.leaves_unpacked(node.op, self._depth))

        is_alike = not any(map(is_unpacked, (*self.region.companions, *self.region.members)))
        return self._loads_unrolled if is_alike else self._loads(is_unpacked)

    def _loads(self, is_unpacked: Callable[[Node], bool]) -> _Loads:
        graph, meter = self._graph, self._meter

        def emptied(name: str, cut: Cut | None) -> TensorType:
            return _emptied(graph.type_of(name), cut.axis) if cut and name else graph.type_of(name)

        pairs = Counter[tuple[Workpiece, Workpiece]]()
        for node in (*self.region.companions, *self.region.members):
            if all(
                free.isdisjoint(node.writes)
                for free in (self._scheduled.absent, self._scheduled.read_through)
            ):
                slicing, unpacked = self.region.members.get(node), is_unpacked(node)
                cuts = (*slicing.operands, *[slicing.cut] * len(node.outputs)) if slicing else ()
                empty = list(map(emptied, (*node.inputs, *node.outputs), cuts))
                pairs[
                    meter.workpiece(node, graph, empty, unpacked), meter.workpiece(node, graph, (), unpacked)
                ] += 1
        shape = len(pairs), len(Load._fields), len(self._units)
        empty_loads, whole_loads = (
            np.reshape([meter.loads(pair[side]) for pair in pairs], shape) for side in (0, 1)
        )
        return np.array(list(pairs.values()), np.float64), empty_loads, whole_loads

    @cached_property
    def _unreleased(self) -> int:
        absent = (node for node in self.region.companions if node.outputs[0] in self._scheduled.absent)
        return self._scheduled.context.target.unreleased_bytes(absent, self._graph)

    @cached_property
    def _can_loop(self) -> bool:
        opset = self._scheduled.context.opset
        has_loop = opset >= LOOP_SINCE and is_reviewed("Loop", opset) and not self._loses_packed_bits
        return has_loop and not any(self._is_split(name) for name, _ in self.region.inputs)

    @property
    def _depth(self) -> int:
        """How far a Loop's body would be below the main graph: 1, or 2 for any more."""
        return 1 + (self._graph.inputs != self._scheduled.context.whole.inputs)

    @property
    def _loses_packed_bits(self) -> bool:
        """On a weight that is not packed, a single row rounds differently."""
        graph, context = self._graph, self._scheduled.context
        return any(
            context.target.leaves_unpacked(node.op, self._depth)
            and node.writes[0] in self._scheduled.keep_bits
            and (node.inputs[1] in graph.constants or node.inputs[1] in context.whole.constants)
            for node in self.region.members
        )

    @cached_property
    def _can_unroll(self) -> bool:
        region, graph = self.region, self._graph
        is_dear = any(node.outputs[0] in self._scheduled.protected for node in region.companions)
        if is_dear or not all(isinstance(d, int) for d in (region.units, *region.steps.values())):
            return False
        for name, _ in region.inputs:
            weight = graph.constants.get(name)
            if self._is_split(name) and not (weight and BITS[weight.dtype] < 8):
                return False
        if not all(isinstance((graph.type_of(n).shape or ())[cut.axis], int) for n, cut in region.inputs):
            return False
        # Each copy of a node would get a packed copy of a weight that it reads whole.
        return not any(
            self._scheduled.context.target.prepacks(node.op)
            and slicing.operands[slot := record_of(node.op.kind).weight_slot] is None
            and node.inputs[slot] not in self._scheduled.liveness.home
            and node.inputs[slot] not in graph.inputs
            for node, slicing in region.members.items()
        )


@memoized
def _emptied(tensor: TensorType, axis: int) -> TensorType:
    return resized(tensor, axis, 0)
