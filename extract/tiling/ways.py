"""The ways to tile one region, and the cheapest of them within some room."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.pricing import RegionCost, Tiling
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.stream_pricing import streams_of
from eopt.extract.tuning import CHEAP_HALO


class Ways:
    def __init__(self, region: Region, scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled = region, scheduled
        self._plain = [] if region.with_state else [RegionCost(region, scheduled)]

    @cached_property
    def _streams(self) -> list[RegionCost]:
        return list(streams_of(self.region, self._scheduled))

    def cheapest(self, room: float, price: Callable[[Tiling], float], may_unroll: bool) -> Tiling | None:
        """A stream of one stage and no state is for where the plain Loop's join does not fit."""

        def fitting(costs: Iterable[RegionCost]) -> list[Tiling]:
            tilings = (tiling for cost in costs for tiling in cost.tilings if tiling.peak <= room)
            return [tiling for tiling in tilings if may_unroll or not tiling.unrolled]

        found = fitting(self._plain)
        if all(self.region.halo and tiling.cost.slowdown(tiling) > CHEAP_HALO for tiling in found):
            found += fitting(cost for cost in self._streams if cost.cuts or not found)
        return min(found, key=price, default=None)

    def around_inner_tiles(self, room: float) -> Tiling | None:
        """The outer tiles of two, if the results leave any room."""
        plain = [cost for cost in self._plain if 2 * cost.results <= room]
        costs = plain or self._streams[-1:]
        return next((cost.around_inner_tiles for cost in costs if cost.beside_tiles < room), None)
