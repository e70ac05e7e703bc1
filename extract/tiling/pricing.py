"""Estimates the memory and the work of running a region in tiles of each size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from eopt.cost_models.meter import ENTRY_NODES, TRIP_NODES, Works
from eopt.extract.prices import Prices
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.footprint import unit_bytes
from eopt.extract.tiling.forms import Forms
from eopt.extract.tiling.loop import trimming_copies
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.work import RegionWork
from eopt.extract.tuning import (
    BOUND_NODES,
    GLUE_NODES,
    GROWN_TILE,
    INNER_SHARE,
    MAX_UNROLLED,
    MAX_UNROLLED_NODES,
    OUTER_HALOS,
    SHRINKING_HALVINGS,
    SHRINKING_SLOWDOWN,
    TRIP_COUNTS,
)
from eopt.ir.graph import Graph, Node, Op
from eopt.ir.liveness import Liveness, liveness_of
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tile_sizes import Sizing


@dataclass(frozen=True, eq=False)
class Tiling:
    """Tiles of `size` units at the planned sizes. `peak` leaves out what is live around the region.

    A Loop keeps its tiles under `level` bytes at every size. Its body may be tiled too, to `inner_level`.
    `unrolled` tiles are written with no body. Where the meter unrolls, the others become copies of theirs.
    """

    cost: RegionCost
    size: int
    level: int
    trips: int
    unrolled: bool
    peak: float
    works_added: Works
    nodes_added: int
    loaded_added: int = 0
    copied_added: int = 0
    inner_level: float | None = None

    @property
    def is_stream(self) -> bool:
        return self.cost.cuts is not None

    def price(self, prices: Prices) -> float:
        """Work counts at the size where it is worst, so a sum of prices is never too low."""
        work = prices.for_work(self.works_added, np.ndarray.max)
        weights = self.loaded_added + self.copied_added
        return work + self.nodes_added * prices.node + weights * prices.loaded_byte


class RegionCost:
    """For tiles that are all alike and hand nothing on. Only a stream has `cuts`, between its stages."""

    cuts: tuple[int, ...] | None = None

    def __init__(self, region: Region, scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled, self._graph = region, scheduled, scheduled.graph
        self._meter = scheduled.context.meter
        self.results = sum(tensor.nbytes for tensor in self._graph.types_of(region.results))
        self._halo = region.halo
        self._units, self._forms = self._meter.values(region.units), Forms(region, scheduled)

    @property
    def operator(self) -> str:
        return "Loop"

    @cached_property
    def _work(self) -> RegionWork:
        return RegionWork(self.region, self._scheduled, self._forms.depth)

    @cached_property
    def _liveness(self) -> Liveness:
        """If the one tile were the whole."""
        region, nodes = self.region, list[Node]()
        sliced = {name for name, _ in region.inputs if not self._forms.is_split(name)}
        for node in region.members:
            for name in sorted(sliced.intersection(node.inputs)):
                nodes.append(Node(Op("Slice"), (), (name,)))
                sliced.remove(name)
            nodes.append(node)
        body = Graph(
            (), tuple(name for name, _ in region.outputs), nodes, self._graph.constants, self._graph.types
        )
        return liveness_of(body, self._scheduled.context.target)

    @cached_property
    def tilings(self) -> list[Tiling]:
        tilings = list(self._unrolled(sorted(self._sizes, reverse=True))) if self._forms.can_unroll else []
        return tilings + self._loops() if self._forms.can_loop else tilings

    @cached_property
    def _sizes(self) -> list[int]:
        units, least = dims.estimate(self.region.units), 2 if self._forms.has_single_rows else 1
        sizes = {-(-units // trips) for trips in TRIP_COUNTS} | {1}
        return [size for size in sizes if least <= size < units - 2 * self._halo]

    def _loops(self) -> list[Tiling]:
        if not self._sizes:
            return []
        if self._meter.unrolls:
            tilings = map(self._in_trips, sorted(self._sizes, reverse=True))
            return [t for t in tilings if t.trips <= MAX_UNROLLED and t.nodes_added <= MAX_UNROLLED_NODES]
        # The graph takes a smaller size where that repeats less, and no level should be higher than that.
        taken = self._fitted([self._level(size) for size in self._sizes], self._sizes)[:, 0]
        floors = sorted({int(size) for size in taken}, reverse=True)
        return self._looped([self._level(size) for size in floors], floors)

    @cached_property
    def around_inner_tiles(self) -> Tiling | None:
        """A Loop of single units that takes less than its nodes would untiled, as its body is tiled too.

        With a halo, the least tiles of which that is a small part.
        """
        looped = [tiling for tiling in self.tilings if not tiling.unrolled]
        if self._halo:
            wide = (tiling for tiling in looped if tiling.size >= OUTER_HALOS * self._halo)
            return min(wide, key=lambda tiling: tiling.size, default=None)
        if self._meter.unrolls:
            return next((tiling for tiling in looped if tiling.size == 1), None)
        if not any(tiling.size == 1 for tiling in looped):
            return None
        return self._looped([int(self._level(1) * INNER_SHARE)], [1])[0]

    @cached_property
    def beside_tiles(self) -> float:
        """The bytes that are held whatever the size of the tiles."""
        return self.results

    def slowdown(self, tiling: Tiling) -> float:
        """The share of work that it adds to the region's, at the planned sizes."""
        return float(tiling.works_added[0] / max(self._work.whole[0], 1))

    def trips(self, tiling: Tiling) -> Works:
        """Of a Loop, at each size."""
        if self._meter.unrolls:
            return np.full(self._meter.columns, float(tiling.trips))
        return self._meter.on_all_threads(
            np.ceil(self._units / self._fitted([tiling.level], [tiling.size])[0])
        )

    def level_within(self, outer: Tiling, peak: float) -> int:
        """The level at which a tile, with none inside it, takes `peak` bytes, unless it has a halo."""
        if self._halo:
            return outer.level
        unit_peak = self._liveness.peak / self._units[0]
        return int(self._level(1) * min(peak / max(unit_peak, 1), 1))

    def size_of(self, level: int, planned: int) -> Dim:
        """For a Loop to be written. Its tiles shrink for larger inputs as far as that costs little."""
        if self._meter.unrolls:
            return planned
        floors = sorted({1, *(max(planned >> halvings, 1) for halvings in range(SHRINKING_HALVINGS + 1))})
        works = self._loop_works([level], self._fitted([level] * len(floors), floors))
        shares = works / np.maximum(self._work.whole, 1)
        is_cheap = (shares <= np.maximum(shares[-1], shares[-1, 0]) + SHRINKING_SLOWDOWN).all(-1)
        return self.sizing.size(level, floors[int(is_cheap.argmax())])

    @cached_property
    def sizing(self) -> Sizing:
        region = self.region
        each = unit_bytes(region, self._liveness, self._scheduled.context.target)
        # Thin tiles are mostly halo, and save little beside results that grow with the input anyway.
        growth = (
            math.ceil(self._liveness.peak / (GROWN_TILE * self.results))
            if region.halo and region.outputs and self.results
            else 0
        )
        return Sizing(region.units, each, self._halo, self._forms.has_single_rows, growth)

    def _level(self, size: int) -> int:
        return min((size + 2 * self._halo) * dims.estimate(self.sizing.unit_bytes), LARGEST_SIZE >> 8)

    def _fitted(self, levels: Sequence[int], floors: Sequence[int]) -> NDArray[np.float64]:
        each = np.maximum(self._meter.values(self.sizing.unit_bytes), 1)
        columns = (np.array(values, np.float64)[:, None] for values in (levels, floors))
        return np.asarray(self.sizing.fitted(self._units, each, *columns))

    def _peak(self, size: int) -> float:
        share = (size + 2 * self.region.halo) / self._units[0]
        return float(self.results + max(self._liveness.peak * share + self._unhidden, self.results))

    @cached_property
    def _unhidden(self) -> int:
        """The last tile of causal attention has copies of all the keys and values."""
        copied = (
            [node.inputs[slot] for slot, _ in hiding.axes] for node, hiding in self.region.hiding.items()
        )
        return max(
            (sum(tensor.nbytes for tensor in self._graph.types_of(names)) for names in copied), default=0
        )

    def _looped(self, levels: Sequence[int], floors: Sequence[int]) -> list[Tiling]:
        sizes, tilings = self._fitted(levels, floors), []
        # Which floor suits larger inputs is settled only when the Loop is written.
        shrunk = self._fitted(levels, [max(floor >> SHRINKING_HALVINGS, 1) for floor in floors])
        both = self._loop_works([*levels, *levels], np.concatenate([sizes, shrunk]))
        rows = zip(levels, sizes, np.minimum(*np.split(both, 2)), self._is_ragged(sizes), strict=True)
        for level, (planned, *_), works, is_ragged in rows:
            size, trips = int(planned), math.ceil(self._units[0] / planned)
            nodes = self._nodes_added(is_ragged) + (GLUE_NODES + len(self.region.members)) * self.is_skipped(
                level
            )
            peak, weights = self._loop_peak(size, is_ragged), (self._unreleased, self._copied)
            tilings.append(Tiling(self, size, level, trips, False, peak, works, nodes, *weights))
        return tilings

    def _in_trips(self, size: int) -> Tiling:
        """A loop that is unrolled once it is finished. Its tiles have this size whatever the input."""
        trips, region = math.ceil(self._units[0] / size), self.region
        works = self._tiled_works(np.full((1, len(self._units)), float(size)))[0]
        own = len(region.companions) + len(region.members)
        nodes = trips * (own + self._glue_in_trip) - own
        return Tiling(self, size, self._level(size), trips, False, self._loop_peak(size, False), works, nodes)

    @property
    def _glue_in_trip(self) -> int:
        """The nodes of a trip that are left once its bounds are constants, without the region's own."""
        return len(self.region.inputs) + len(self.region.outputs) * bool(self._halo)

    def _loop_peak(self, size: int, is_ragged: bool) -> float:
        # An arena seldom finds a free block for the copy that cuts out what the last tile repeats.
        copies = 3 if is_ragged and not self._scheduled.with_outputs else 2
        units = float(self._units[0])
        return max(self._peak(size), copies * self.results * math.ceil(units / size) * size / units)

    def _nodes_added(self, is_ragged: bool) -> int:
        return GLUE_NODES * (2 + int(is_ragged) * len(self.region.outputs)) + len(self.region.inputs)

    def is_skipped(self, level: int) -> bool:
        """Whether small inputs get the nodes untiled, in a branch beside the Loop."""
        return self._forms.can_skip and bool(level >= self._untiled_bytes.min())

    @cached_property
    def _untiled_bytes(self) -> NDArray[np.float64]:
        return self._meter.values(self.sizing.unit_bytes) * self._units

    def _is_ragged(self, sizes: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the graph must be ready for a last tile that repeats part of another."""
        if self._meter.unrolls:
            return np.full(len(sizes), False)
        if not isinstance(self.sizing.unit_bytes, int):
            return np.full(len(sizes), True)
        is_static = isinstance(self.region.units, int)
        return np.asarray(self._units[0] % sizes[:, 0] != 0 if is_static else sizes[:, 0] > 1)

    def _loop_works(self, levels: Sequence[int], sizes: NDArray[np.float64]) -> Works:
        meter = self._meter
        skipped = self._work.unfusing + (ENTRY_NODES + TRIP_NODES + 2) * meter.cost.ns_per_node
        fits = meter.on_all_threads(self._untiled_bytes) <= np.array(levels, np.float64)[:, None]
        return np.where(fits & self._forms.can_skip, skipped, self._tiled_works(sizes))

    def _tiled_works(self, sizes: NDArray[np.float64]) -> Works:
        meter, is_ragged = self._meter, self._is_ragged(sizes)[:, None]
        works = self._work.of_tiles(sizes, in_loop=True)
        for name, cut in self.region.outputs:
            copies = 1 + (cut.axis > 0) + is_ragged * trimming_copies(self._graph.type_of(name), cut.axis)
            works += copies * self._work.copying(name)
        trips = meter.on_all_threads(np.ceil(self._units / sizes))
        each_trip = TRIP_NODES + BOUND_NODES + len(self.region.inputs)
        return works + (3 * GLUE_NODES + ENTRY_NODES + trips * each_trip) * meter.cost.ns_per_node

    def _unrolled(self, sizes: Sequence[int]) -> Iterator[Tiling]:
        region, units = self.region, dims.estimate(self.region.units)
        for size in sizes:
            trips = -(-units // size)
            # Tiles of one size can share one buffer.
            is_even = not units % size or all(units % other for other in range(trips, 2 * trips))
            # The tiles differ by a unit at most, so some may be a unit short.
            if trips <= MAX_UNROLLED and is_even and units // trips > self._forms.has_single_rows:
                works = self._work.of_tiles(np.full((1, len(self._units)), float(size)), in_loop=False)[0]
                works += sum(self._work.copying(name) for name, _ in region.outputs)
                nodes = trips * (len(region.members) + len(region.inputs)) - len(region.members)
                yield Tiling(self, size, 0, trips, True, self._peak(size), works, nodes)

    @cached_property
    def _copied(self) -> int:
        """A budget bounds the tensors alone, so under one the runtime's leftovers do not count."""
        if self._scheduled.with_outputs:
            return 0
        target, packaging = self._meter.target, self._meter.packaging
        whole = (node for node, slicing in self.region.members.items() if not any(slicing.operands[1:]))
        return sum(target.left_by_loop(node, self._graph, packaging) for node in whole)

    @cached_property
    def _unreleased(self) -> int:
        absent = (node for node in self.region.companions if node.outputs[0] in self._scheduled.absent)
        return self._scheduled.context.target.unreleased_bytes(absent, self._graph)
