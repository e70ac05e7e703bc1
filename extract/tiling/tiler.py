"""Covers every step above a level with tiled regions, for the least work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eopt.extract.decisions import Decision, Proposal, counted
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cutter
from eopt.extract.tiling.loop import loop_body, write_loop
from eopt.extract.tiling.parts import parts_of
from eopt.extract.tiling.pricing import RegionCost, Tiling
from eopt.extract.tiling.region import Region, region_of
from eopt.extract.tiling.skipping import write_skipping
from eopt.extract.tiling.spans import Span
from eopt.extract.tiling.unroll import Unroller
from eopt.extract.tuning import MAX_NESTING, SEED_SHARE
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Names, Node, TensorType
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import TileFacts


class _Cover(NamedTuple):
    """Tiled spans that end at step `last`, and their price."""

    last: int = -1
    price: float = 0
    tiled: tuple[tuple[Span, Tiling], ...] = ()


class Tiler:
    """A loop's body inherits `facts` from the nodes that it copies, and `ambient` sources of sizes."""

    levels: Sequence[float] = ()

    def __init__(
        self,
        scheduled: ScheduledGraph,
        facts: Mapping[Node, TileFacts] | None = None,
        ambient: Mapping[str, TensorType] | None = None,
        depth: int = 0,
    ) -> None:
        self.scheduled, self._graph, self._context, self._depth = (
            scheduled,
            scheduled.graph,
            scheduled.context,
            depth,
        )
        graph = scheduled.graph
        self._ambient = ambient or scheduled.given
        self._facts = facts = scheduled.tile_facts if facts is None else facts
        whole = (
            node
            for node in graph.nodes
            if node not in facts or not (facts[node].tiled_axes or facts[node].regroups)
        )
        self._floor = scheduled.liveness.floor(whole, scheduled.with_outputs)
        self._grower = Grower(
            Cutter(graph, facts), scheduled.liveness.position, scheduled.keep_bits, scheduled.absent
        )
        self._grown: set[tuple[Node, int]] = set()
        self._spans: list[Span] = []
        self._costs: dict[Hashable, RegionCost | None] = {}
        self._cost_at: dict[Span, RegionCost | None] = {}
        self._inside: dict[tuple[RegionCost, int], Tiler] = {}
        self._nested: dict[tuple[RegionCost, float | None], Tiling | None] = {}
        self._proposals: dict[float, Proposal | None] = {}

    def at(self, level: float) -> Proposal | None:
        if level not in self._proposals:
            self._proposals[level] = None if (tiled := self._cover(level)) is None else self._proposal(tiled)
        return self._proposals[level]

    def _proposal(self, tiled: Sequence[tuple[Span, Tiling]]) -> Proposal:
        left = self.scheduled.profile.copy()
        for span, tiling in tiled:
            left[span.first : span.last + 1] = max(span.held + tiling.peak, span.least_peak)
        works = sum(
            (tiling.works_added for _, tiling in tiled), np.zeros(len(self._context.before.range_work))
        )
        return Proposal(
            float(left.max(initial=0)),
            float(works[0]),
            sum(tiling.nodes_added for _, tiling in tiled),
            lambda: self._build(tiled, self._context.names_beside(self._graph)),
            sum(tiling.loaded_added for _, tiling in tiled),
            works,
            sum(tiling.copied_added for _, tiling in tiled),
        )

    def _cover(self, level: float) -> Sequence[tuple[Span, Tiling]] | None:
        """Nested tiles are dear to price, so their inner tiles count as free until a cover takes them."""
        if level < self._floor:
            return None
        is_hot = self.scheduled.profile > level
        self._explore(np.flatnonzero(is_hot).tolist(), level)
        hot_before = [0, *np.cumsum(is_hot).tolist()]
        while True:
            tiled = self._spanning(level, hot_before)
            nested = ((self._cost(span), t) for span, t in tiled or () if t.inner_level is not None)
            if not (unpriced := [(q, t) for q, t in nested if q and (q, t.inner_level) not in self._nested]):
                return tiled
            for cost, tiling in unpriced:
                self._nested[cost, tiling.inner_level] = self._with_inner_tiles(cost, tiling)

    def _spanning(self, level: float, hot_before: Sequence[int]) -> Sequence[tuple[Span, Tiling]] | None:
        """The cheapest spans that hold every step above the level and do not overlap."""
        price = partial(Tiling.price, prices=self._context.prices_at(level))
        covers = {0: [_Cover()]}  # by the number of hot steps that they take care of
        for span in sorted(self._spans, key=lambda span: span.last):
            done, covered = hot_before[span.first], hot_before[span.last + 1]
            ways = [way for way in covers.get(done, ()) if way.last < span.first] if covered > done else []
            if (
                ways
                and self._context.has_time()
                and span.least_peak <= level
                and (tiling := self._cheapest(span, level - span.held, price))
            ):
                way = min(ways, key=lambda way: way.price)
                cover = _Cover(span.last, way.price + price(tiling), (*way.tiled, (span, tiling)))
                covers.setdefault(covered, []).append(cover)
        complete = covers.get(hot_before[-1])
        return min(complete, key=lambda way: way.price).tiled if complete else None

    def _explore(self, hot: Sequence[int], level: float) -> None:
        for node in map(self._graph.nodes.__getitem__, hot):
            if node not in self._facts or self.scheduled.own_bytes[node] < level * SEED_SHARE:
                continue
            for axis, size in enumerate(self._graph.type_of(node.outputs[0]).sizes):
                if size > 1 and (node, axis) not in self._grown and self._context.has_time():
                    band = self._grower.grow(node, axis)
                    self._grown.add((node, axis))
                    self._grown.update((n, s.cut.axis) for n, s in band.items() if s.cut.outer == 1)
                    self._spans += [
                        Span(part, band, self.scheduled) for part in parts_of(band, self.scheduled)
                    ]

    def _region(self, span: Span) -> Region | None:
        return region_of(span.part, span.band, self.scheduled, self._ambient)

    def _cost(self, span: Span) -> RegionCost | None:
        if span not in self._cost_at:
            if span.pattern not in self._costs:
                region = self._region(span)
                self._costs[span.pattern] = RegionCost(region, self.scheduled) if region else None
            self._cost_at[span] = self._costs[span.pattern]
        return self._cost_at[span]

    def _cheapest(self, span: Span, room: float, price: Callable[[Tiling], float]) -> Tiling | None:
        if (cost := self._cost(span)) is None:
            return None
        if fitting := [tiling for tiling in cost.tilings if tiling.peak <= room]:
            return min(fitting, key=price)
        if self._depth >= MAX_NESTING or (finest := cost.around_inner_tiles) is None:
            return None
        inner_level = room - cost.results
        return self._nested.get((cost, inner_level), replace(finest, inner_level=inner_level))

    def _with_inner_tiles(self, cost: RegionCost, finest: Tiling) -> Tiling | None:
        if (inner := self._priced_inside(cost, finest.level).at(finest.inner_level or 0)) is None:
            return None
        assert inner.works_added is not None
        return replace(
            finest,
            level=cost.level_within(inner.reached),
            peak=cost.results + inner.reached,
            works_added=finest.works_added + cost.trips(finest) * inner.works_added,
            nodes_added=finest.nodes_added + inner.nodes_added,
        )

    def _priced_inside(self, cost: RegionCost, level: int) -> Tiler:
        if (cost, level) not in self._inside:
            scratch = self.scheduled.builder()
            scratch.ask(cost.region.sources)
            self._inside[cost, level] = self._tiler_inside(scratch, cost.region, cost.size_of(level, 1))
        return self._inside[cost, level]

    def _tiler_inside(self, builder: Builder, region: Region, size: Dim) -> Tiler:
        body, originals = loop_body(builder, region, size)
        all_bits = any(name in self.scheduled.keep_bits for name, _ in region.outputs)
        facts = {node: self._facts[original] for node, original in originals.items()}
        return Tiler(
            ScheduledGraph(body, self._context, True, all_bits), facts, region.sources, self._depth + 1
        )

    def _build(self, tiled: Sequence[tuple[Span, Tiling]], names: Names) -> tuple[Graph, list[Decision]]:
        builder = Builder(self._graph, names, self._context.opset)
        unroller, decisions = Unroller(builder), list[Decision]()
        ending = {
            span.last: (span, region, tiling) for span, tiling in tiled if (region := self._region(span))
        }
        held_back = {node for span, _, _ in ending.values() for node in (*span.part, *span.later)}
        for step, node in enumerate(self._graph.nodes):
            if node not in held_back:
                builder.nodes.append(node)
            elif step in ending:
                span, region, tiling = ending[step]
                decisions.append(self._decision(span, region, tiling))
                builder.ask(region.sources)
                if tiling.unrolled:
                    unroller.write(region, tiling.trips)
                else:
                    decisions += self._write_loop(builder, span, region, tiling)
                builder.nodes += span.later
        return builder.graph().pruned(), decisions

    def _write_loop(self, builder: Builder, span: Span, region: Region, tiling: Tiling) -> list[Decision]:
        """Gives the decisions inside its body."""
        cost = self._cost(span)
        assert cost
        size, nested = cost.size_of(tiling.level, tiling.size), list[Decision]()

        def write(builder: Builder, results: Sequence[str]) -> None:
            if tiling.inner_level is None:
                body = loop_body(builder, region, size)[0]
            else:
                inner = self._tiler_inside(builder, region, size)
                # The body of a like span may have been priced already.
                priced = self._inside.setdefault((cost, tiling.level), inner)
                inner._costs, inner._inside, inner._nested = priced._costs, priced._inside, priced._nested
                body, nested[:] = inner._build(inner._cover(tiling.inner_level) or (), builder.names)
            write_loop(builder, region, size, body, results)

        if cost.is_skipped(tiling.level):
            write_skipping(builder, region, cost.sizing.unit_bytes, tiling.level, write, not self._depth)
        else:
            write(builder, [name for name, _ in region.outputs])
        return [
            replace(d, detail=f"inside each tile, {d.detail}", work_added=d.work_added * tiling.trips)
            for d in nested
        ]

    def _decision(self, span: Span, region: Region, tiling: Tiling) -> Decision:
        made = [(name, slicing.cut) for node, slicing in region.members.items() for name in node.writes]
        name, cut = max(made, key=lambda piece: self._graph.type_of(piece[0]).nbytes)
        detail = (
            f"{counted(len(region.members), 'node')} run as {tiling.trips} tiles "
            f"{'unrolled' if tiling.unrolled else 'in a Loop'}, "
            f"along axis {cut.axis} of {self._graph.type_of(name)}"
        )
        saved = self.scheduled.profile[span.first : span.last + 1].max() - span.held - tiling.peak
        tensors = tuple(dict.fromkeys([name, *dict(made)]))
        return Decision("tiled", tensors, detail, int(saved), float(tiling.works_added[0]))
