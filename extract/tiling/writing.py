"""Writes the regions of a cover into their graph, each in the form that was priced for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.loop import loop_body, write_loop, write_trips
from eopt.extract.tiling.pricing import Tiling
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.skipping import write_skipping
from eopt.extract.tiling.stacks import TileStack
from eopt.extract.tiling.stages import Stages
from eopt.extract.tiling.stream import StreamWriter
from eopt.extract.tiling.trips import TripUnroller
from eopt.extract.tiling.unroll import Unroller
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node


class LoopDraft(NamedTuple):
    """A body, and the original of each node in it. `write` appends the loop around some form of that body,
    and `write_trips` appends that form once for each trip."""

    body: Graph
    originals: Mapping[Node, Node]
    write: Callable[[Graph, Sequence[str]], Mapping[str, TileStack] | None]
    write_trips: Callable[[TripUnroller, Graph, Sequence[str]], None]


def draft_loop(
    builder: Builder,
    region: Region,
    tiling: Tiling,
    scheduled: ScheduledGraph,
    stacks: Mapping[str, TileStack],
) -> LoopDraft:
    size = tiling.cost.size_of(tiling.level, tiling.size)
    if tiling.cost.cuts is None:
        return LoopDraft(
            *loop_body(builder, region, size, stacks),
            partial(write_loop, builder, region, size),
            partial(write_trips, builder, region, tiling.size),
        )
    stream = StreamWriter(builder, Stages(region, tiling.cost.cuts, scheduled), size, stacks)
    return LoopDraft(stream.body, stream.originals, stream.write, stream.write_trips)


class RegionWriter:
    """The `unjoined` results stay in their stacks. See `write_skipping` for `shares_sizes`."""

    def __init__(
        self, builder: Builder, scheduled: ScheduledGraph, unjoined: Collection[str], shares_sizes: bool
    ) -> None:
        self._builder, self._scheduled, self._unjoined = builder, scheduled, unjoined
        self._shares_sizes, self._unroller, self._stacks = (
            shares_sizes,
            Unroller(builder),
            dict[str, TileStack](),
        )
        self._trips = TripUnroller(builder, scheduled.context.inference, self._unroller, unjoined)

    def write(self, region: Region, tiling: Tiling, finished: Callable[[LoopDraft], Graph]) -> None:
        """`finished` gives the body as it goes into the loop."""

        def write(builder: Builder, results: Sequence[str]) -> None:
            draft = draft_loop(builder, region, tiling, self._scheduled, self._stacks)
            stacks = draft.write(finished(draft), results) or {}
            self._stacks |= {name: stack for name, stack in stacks.items() if name in self._unjoined}

        self._builder.ask(region.sources)
        has_stacks = any(name in self._unjoined for name, _ in (*region.inputs, *region.outputs))
        if tiling.unrolled:
            self._unroller.write(region, tiling.trips)
        elif self._scheduled.context.meter.unrolls:
            draft = draft_loop(self._builder, region, tiling, self._scheduled, {})
            draft.write_trips(self._trips, finished(draft), region.results)
        elif tiling.cost.is_skipped(tiling.level) and not has_stacks:
            unit_bytes = tiling.cost.sizing.unit_bytes
            write_skipping(self._builder, region, unit_bytes, tiling.level, write, self._shares_sizes)
        else:
            write(self._builder, region.results)
