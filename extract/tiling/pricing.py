"""Estimates the memory and the work of running a region in tiles of each size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from eopt.cost_models.meter import TRIP_NODES
from eopt.cost_models.operators import Load
from eopt.extract.prices import Prices
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Cut
from eopt.extract.tiling.region import Region
from eopt.extract.tuning import GLUE_NODES, MAX_UNROLLED, TRIP_COUNTS
from eopt.ir.builder import Sources, resized
from eopt.ir.elements import BITS
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.liveness import liveness_of
from eopt.ir.ops import traits
from eopt.ir.ops.records import is_reviewed, record_of
from eopt.ir.shapes import dims

LOOP_SINCE = 11


@dataclass(frozen=True)
class Tiling:
    """Tiles of `size` units. `peak` leaves out what is live around the region.

    A loop's body may be tiled in turn, down to `inner_level`.
    """

    size: int
    trips: int
    unrolled: bool
    peak: float
    work_added: float
    nodes_added: int
    loaded_added: int = 0
    inner_level: float | None = None

    def price(self, prices: Prices) -> float:
        return (
            self.work_added * prices.work
            + self.nodes_added * prices.node
            + self.loaded_added * prices.loaded_byte
        )


class RegionCost:
    def __init__(self, region: Region, scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled, self._graph = region, scheduled, scheduled.graph
        self.results = sum(self._graph.type_of(name).nbytes for name, _ in region.outputs)

    @cached_property
    def _inner_peak(self) -> int:
        """If the one tile were the whole."""
        region, nodes = self.region, list[Node]()
        sliced = {name for name, _ in region.inputs if not self._is_split(name)}
        for node in region.members:
            for name in sorted(sliced.intersection(node.inputs)):
                nodes.append(Node(Op("Slice"), (), (name,)))
                sliced.remove(name)
            nodes.append(node)
        body = Graph((), tuple(name for name, _ in region.outputs), nodes, types=self._graph.types)
        return liveness_of(body, self._scheduled.context.target).peak

    def _is_split(self, name: str) -> bool:
        """A weight that no kernel can slice is stored in pieces."""
        return not self._scheduled.context.can_run("Slice", self._graph.type_of(name).dtype)

    def _loads(self, in_loop: bool) -> Counter[tuple[Load, Load]]:
        """Each node's load for an empty tile and for the whole; any other is in between."""
        graph, meter = self._graph, self._scheduled.context.meter

        def emptied(name: str, cut: Cut | None) -> TensorType:
            return resized(graph.type_of(name), cut.axis, 0) if cut and name else graph.type_of(name)

        loads = Counter[tuple[Load, Load]]()
        for node in (*self.region.companions, *self.region.members):
            if self._scheduled.absent.isdisjoint(node.writes):
                slicing = self.region.members.get(node)
                cuts = (*slicing.operands, *[slicing.cut] * len(node.outputs)) if slicing else ()
                empty = list(map(emptied, (*node.inputs, *node.outputs), cuts))
                # Unrolled tiles store their pieces of a weight, but a Loop cuts them as it runs.
                slot = record_of(node.op.kind).weight_slot
                is_too_deep = self._is_in_body and node.op.kind in traits.PACKS_WEIGHT
                is_unpacked = in_loop and (is_too_deep or any(cuts[slot : slot + 1]))
                loads[
                    meter.load(node, graph, empty, is_unpacked), meter.load(node, graph, (), is_unpacked)
                ] += 1
        return loads

    @cached_property
    def _loads_by_form(self) -> dict[bool, Counter[tuple[Load, Load]]]:
        return {in_loop: self._loads(in_loop) for in_loop in (False, True)}

    def _work(self, share: float, in_loop: bool = False) -> float:
        work = self._scheduled.context.meter.cost.work
        return sum(
            count * work(Load(*(low + (high - low) * share for low, high in zip(empty, whole, strict=True))))
            for (empty, whole), count in self._loads_by_form[in_loop].items()
        )

    @cached_property
    def tilings(self) -> list[Tiling]:
        region = self.region
        units, whole = dims.estimate(region.units), self._work(1)
        sizes = sorted({-(-units // trips) for trips in TRIP_COUNTS} | {1}, reverse=True)
        return [
            tiling
            for size in sizes
            if size + 2 * region.halo < units and size >= self._least_size
            for tiling in self._tilings(size, units, whole)
        ]

    @cached_property
    def _least_size(self) -> int:
        """A product with one row takes another kernel, which rounds differently."""
        for node, slicing in self.region.members.items():
            name = node.writes[0]
            if node.op.kind in traits.MATRIX_PRODUCT and name in self._scheduled.keep_bits:
                rows = self.region.tile_type((name, slicing.cut), 1).sizes[-2:-1]
                if rows == (1,) and self._graph.type_of(name).sizes[-2] > 1:
                    return 4
        return 1

    def _tilings(self, size: int, units: int, whole: float) -> Iterator[Tiling]:
        region, graph, cost = self.region, self._graph, self._scheduled.context.meter.cost
        trips, share = -(-units // size), (size + 2 * region.halo) / units
        inputs = [name for name, _ in region.inputs]

        def copying(size: float) -> float:
            return cost.work(Load(0, 0, 2 * size))

        lost = [name for name, _ in (*region.inputs, *region.outputs) if name in self._scheduled.fused]
        work = -whole + sum(copying(graph.type_of(name).nbytes) for name in lost)
        slices = {name: trips * copying(graph.type_of(name).nbytes * share) for name in inputs}
        crops = trips * copying(self.results / trips) if region.halo else 0
        peak = self.results + max(self._inner_peak * share, self.results)
        tiling = Tiling(size, trips, False, peak, 0, 0)
        if self._can_loop and self._can_count(size):
            is_ragged = dims.divide(region.units, size) is None
            moves = [1 + 2 * is_ragged + (cut.axis > 0) for _, cut in region.outputs]
            joins = sum(
                n * copying(graph.type_of(name).nbytes)
                for n, (name, _) in zip(moves, region.outputs, strict=True)
            )
            glue = trips * (TRIP_NODES + GLUE_NODES) * cost.ns_per_node
            nodes = GLUE_NODES * (2 + is_ragged * len(region.outputs)) + len(inputs)
            # An arena seldom finds a free block for the copy that cuts out what the last tile repeats.
            copies = 3 if is_ragged and not self._scheduled.with_outputs else 2
            padded = max(tiling.peak, copies * self.results * trips * size / units)
            work_added = (
                work + trips * self._work(share, in_loop=True) + sum(slices.values()) + crops + joins + glue
            )
            yield Tiling(size, trips, False, padded, work_added, nodes, self._unreleased)
        # Tiles of one size can share one buffer.
        is_even = not units % size or all(units % other for other in range(trips, 2 * trips))
        if trips <= MAX_UNROLLED and is_even and self._can_unroll:
            cut_at_run_time = [name for name in inputs if name not in graph.constants]
            work_added = (
                work
                + trips * self._work(share)
                + sum(slices[name] for name in cut_at_run_time)
                + crops
                + copying(self.results)
            )
            nodes = trips * (len(region.members) + len(inputs)) - len(region.members)
            yield replace(tiling, unrolled=True, work_added=work_added, nodes_added=nodes)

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
    def _is_in_body(self) -> bool:
        return self._graph.inputs != self._scheduled.context.whole.inputs

    @property
    def _loses_packed_bits(self) -> bool:
        """Two subgraphs down a stored weight is not packed, and a single row then rounds differently."""
        graph, whole = self._graph, self._scheduled.context.whole
        return self._is_in_body and any(
            node.op.kind in traits.PACKS_WEIGHT
            and node.writes[0] in self._scheduled.keep_bits
            and (node.inputs[1] in graph.constants or node.inputs[1] in whole.constants)
            for node in self.region.members
        )

    def _can_count(self, size: int) -> bool:
        """Whether a loop can compute its trips and the widths of its tiles."""
        units, widest = self.region.units, size + 2 * self.region.halo
        needed = dims.ceildiv(units, size), dims.minimum(size, units), dims.minimum(widest, units)
        return all(map(self._sources.can_compute_with, needed))

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.region.sources)

    @cached_property
    def _can_unroll(self) -> bool:
        region, graph = self.region, self._graph
        if region.companions or not all(isinstance(d, int) for d in (region.units, *region.steps.values())):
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
