"""Estimates the memory and the work of running a region as a stream."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eopt.cost_models.meter import ENTRY_NODES, TRIP_NODES, Works
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Piece, pieces_made
from eopt.extract.tiling.pricing import RegionCost, Tiling
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.stacks import keeps_layout
from eopt.extract.tiling.stages import Stages, cheapest_cuts, reordering_copies
from eopt.extract.tiling.work import RegionWork
from eopt.extract.tuning import GLUE_NODES, STAGE_NODES, STAGED_HALOS
from eopt.ir.ops.results import result_type
from eopt.ir.shapes import dims


def streams_of(region: Region, scheduled: ScheduledGraph) -> list[StreamCost]:
    """One for each set of stages that suits some size of tile."""
    units = dims.estimate(region.units)
    sizes = sorted({min(math.ceil(region.halo * halos), units // 2) for halos in STAGED_HALOS})
    cuts = cheapest_cuts(region, sizes, scheduled) if region.halo else []
    staged = ((some, Stages(region, some, scheduled)) for some in cuts or [()])
    return [StreamCost(stages, some, scheduled) for some, stages in staged if stages.are_sound]


class StreamCost(RegionCost):
    """The peaks of its tilings leave out the joins, as a result may stay in its stack."""

    def __init__(self, stages: Stages, cuts: tuple[int, ...], scheduled: ScheduledGraph) -> None:
        super().__init__(stages.region, scheduled)
        self.cuts, self._stages = cuts, stages
        self._halo = max(math.ceil(stage.region.halo / stage.grain) for stage in stages.in_order)
        self._works = [RegionWork(stage.region, scheduled, self._forms.depth) for stage in stages.in_order]

    @property
    def operator(self) -> str:
        return "Scan" if self._stages.is_scan else "Loop"

    @cached_property
    def tilings(self) -> list[Tiling]:
        return self._loops() if self._forms.can_stream else []

    def _is_ragged(self, sizes: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.full(len(sizes), False)

    def _loop_peak(self, size: int, is_ragged: bool) -> float:
        """The first trip makes what each stage leads by, and the others have a halo at both ends."""
        halos, leads = np.array(
            [(stage.region.halo / stage.grain, stage.lead / stage.grain) for stage in self._stages.in_order]
        ).T
        widths = np.minimum([size + 2 * halos, size + halos + leads], self._units[0])
        running = self.beside_tiles + (widths / self._units[0] @ self._profiles).max() + self._unhidden
        is_held_once = self._stages.is_scan or self._stages.is_unrolled
        return float(running if is_held_once else max(running, self.beside_tiles + self.results))

    @cached_property
    def _profiles(self) -> NDArray[np.float64]:
        """For each stage, the bytes of its tensors at each step if the one tile were the whole."""
        liveness, stages = self._liveness, list(enumerate(self._stages.in_order))
        stage_of = {name: at for at, stage in stages[::-1] for name, _ in stage.region.inputs}
        for at, stage in stages:
            for node, slicing in stage.region.members.items():
                stage_of |= {name: at for name, _ in pieces_made(node, slicing)}
        profiles = np.zeros((len(stages), len(liveness.graph.nodes)))
        for buffer in (buffer for buffer in liveness.buffers if buffer.name in stage_of):
            profiles[stage_of[buffer.name], buffer.start : buffer.end] += float(buffer.size)
        for at, stage in stages:
            for step in map(liveness.position.__getitem__, stage.region.members):
                profiles[at, step] += float(liveness.inside.get(step, 0))
        return profiles

    @cached_property
    def beside_tiles(self) -> float:
        """Each state is held as it starts and as a trip gives it, and by a Scan once more."""
        region, held = self.region, 0.0
        for node in region.with_state:
            results = [result for result, _ in region.members[node].resumed] or [0]
            held += sum(result_type(node, self._graph, result).nbytes for result in results)
        totals = sum(tensor.nbytes for tensor in self._graph.types_of(region.totals))
        if self._stages.is_scan:
            return self.results - totals + 4 * (held + self._stages.carried_bytes)
        return self.results - totals + 3 * held + 2 * self._stages.carried_bytes

    def _share_carried(self, piece: Piece) -> NDArray[np.float64]:
        return np.minimum(
            self._stages.carried[piece]
            / np.maximum(self._meter.values(piece[1].span(self._graph.type_of(piece[0]))), 1),
            1,
        )

    @cached_property
    def _trip_nodes(self) -> int:
        region, stages = self.region, self._stages.in_order
        ports = sum(len(stage.region.inputs) for stage in stages) + 2 * len(region.outputs)
        handed = len(self._stages.handed) + len(self._stages.carried)
        return GLUE_NODES * (1 + len(region.with_state) // 2) + 4 * ports + STAGE_NODES * handed // 2

    @property
    def _glue_in_trip(self) -> int:
        region, stages = self.region, self._stages
        return len(region.inputs) + len(region.outputs) + len(region.with_state) + 3 * len(stages.handed)

    def _nodes_added(self, is_ragged: bool) -> int:
        return self._trip_nodes + GLUE_NODES * (3 + 2 * len(self.region.outputs))

    def _tiled_works(self, sizes: NDArray[np.float64]) -> Works:
        meter = self._meter

        def copying(name: str, shares: ArrayLike = 1.0) -> Works:
            return meter.copying(self._graph.type_of(name), shares, on_threads=True)

        trips = meter.on_all_threads(np.ceil(self._units / sizes))
        # The last tile is as short as it may be, so no unit is computed twice.
        even = self._units / np.maximum(np.ceil(self._units / sizes), 1)
        pairs = zip(self._works, self._stages.in_order, strict=True)
        works = np.sum(
            [work.of_tiles(np.maximum(even, 1) * stage.grain, True, trips) for work, stage in pairs], 0
        )
        shares = even / np.maximum(self._units, 1)
        for stage, reading in self._stages.handed:
            maker = self._stages.maker[piece := reading.piece]
            # A stage's own work has a copy for each of its inputs, and one for each output that it crops.
            is_cropped = (
                maker.region.halo or stage.takes_all(reading, maker)
            ) and stage is not self._stages.finish
            works += trips * (piece in self._stages.carried and not is_cropped) * copying(piece[0], shares)
        for piece in self._stages.carried:
            works += trips * reordering_copies(piece[0], self._graph) * copying(piece[0], shares)
            works += trips * 2 * copying(piece[0], self._share_carried(piece))
        for name, cut in self.region.outputs:
            is_moved = cut.axis and not keeps_layout(
                self._graph.type_of(name), cut.axis, self._scheduled.context.opset
            )
            maker = self._stages.maker[name, cut]
            is_cropped = maker.region.halo and not maker.lead  # which puts it into the stack at once
            works += (1 + is_moved + (not self._stages.is_scan)) * copying(name) + (
                is_moved + (not is_cropped)
            ) * trips * copying(name, shares)
        nodes = self._nodes_added(False) + ENTRY_NODES + trips * (TRIP_NODES + self._trip_nodes)
        return np.asarray(works + nodes * meter.cost.ns_per_node)
