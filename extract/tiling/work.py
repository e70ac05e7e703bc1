"""The work of a region's tiles, at every size that speed is priced at.

In an array of tile sizes, a row is one way to tile, and a column is one of the meter's sizes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eopt.cost_models.meter import Workpiece, Works
from eopt.cost_models.operators import Load
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Cut
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.totals import PLAIN_COMBINERS
from eopt.ir.builder import resized
from eopt.ir.graph import Node, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.ops.records import record_of
from eopt.ir.shapes import dims

# How many nodes there are of each kind, with the loads of one for an empty tile and for the whole.
_Loads: TypeAlias = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]


class RegionWork:
    """`depth` is that of a Loop's body below the main graph."""

    def __init__(self, region: Region, scheduled: ScheduledGraph, depth: int) -> None:
        self.region, self._scheduled, self._graph, self._depth = region, scheduled, scheduled.graph, depth
        self._meter = scheduled.context.meter
        self._units = self._meter.values(region.units)

    def of_tiles(self, sizes: NDArray[np.float64], in_loop: bool, trips: Works | None = None) -> Works:
        """What cutting the operands and running the tiles adds to the work of the untiled nodes."""
        region, units = self.region, np.maximum(self._units, 1)
        shares = np.minimum(sizes + 2 * region.halo, units) / units
        each = self._work(shares, in_loop)
        for name, _ in region.inputs:
            if in_loop or name not in self._graph.constants:  # unrolled tiles store their pieces of a weight
                each += self.copying(name, shares)
        for node in region.with_state:
            if combiner := region.members[node].combiner:
                each += (1 + (combiner not in PLAIN_COMBINERS)) * 1.5 * self.copying(node.writes[0])
        for node, hiding in region.hiding.items():
            seen = (1 + shares) / 2
            each += sum(self.copying(node.inputs[slot], seen) for slot, _ in hiding.axes)
            whole = self._meter.works(self._meter.workpiece(node, self._graph))
            each -= whole * self._meter.on_all_threads(shares * (1 - seen))
        for name, _ in region.outputs if region.halo else ():
            each += self.copying(name, sizes / units)
        trips = self._meter.on_all_threads(np.ceil(self._units / sizes)) if trips is None else trips
        return trips * each - self.whole + self.unfusing

    @cached_property
    def unfusing(self) -> Works:
        """For the tensors at the region's edges that the runtime would not have made."""
        region, scheduled = self.region, self._scheduled
        edges = (name for name, _ in (*region.inputs, *region.outputs))
        lost = (name for name in edges if name in scheduled.fused or name in scheduled.read_through)
        return sum(map(self.copying, lost), np.zeros_like(self.whole))

    def copying(self, name: str, shares: ArrayLike = 1.0) -> Works:
        return self._meter.copying(self._graph.type_of(name), shares)

    @cached_property
    def whole(self) -> Works:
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
        graph, meter, region = self._graph, self._meter, self.region
        is_windowed = any(slicing.window for slicing in region.members.values())

        def emptied(name: str, cut: Cut | None) -> TensorType:
            if not (cut and name):
                return graph.type_of(name)
            # Unpadded windows reach past a tile's units, so even a tile of none has elements.
            if is_windowed and (name, cut) in region.steps:
                overhang = region.tile_type((name, cut), 0)
                if dims.estimate((overhang.shape or ())[cut.axis]) > 0:
                    return overhang
            return _emptied(graph.type_of(name), cut.axis)

        pairs, scheduled = Counter[tuple[Workpiece, Workpiece]](), self._scheduled
        for node in (*self.region.companions, *self.region.members):
            if scheduled.absent.isdisjoint(node.writes) and scheduled.idle.isdisjoint(node.writes):
                slicing, unpacked = self.region.members.get(node), is_unpacked(node)
                cuts = (*slicing.operands[: len(node.inputs)], *slicing.results) if slicing else ()
                types = list(map(emptied, (*node.inputs, *node.outputs), cuts))
                empty, whole = (meter.workpiece(node, graph, tile, unpacked) for tile in (types, []))
                pairs[empty, whole] += 1
        shape = len(pairs), len(Load._fields), len(self._units)
        empty_loads, whole_loads = (
            np.reshape([meter.loads(pair[side]) for pair in pairs], shape) for side in (0, 1)
        )
        return np.array(list(pairs.values()), np.float64), empty_loads, whole_loads


@memoized
def _emptied(tensor: TensorType, axis: int) -> TensorType:
    return resized(tensor, axis, 0)
