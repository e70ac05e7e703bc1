"""Covers every step above a level with tiled regions, for the least work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eopt.extract.decisions import Decision, Proposal, counted
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cutter, pieces_made, pieces_read
from eopt.extract.tiling.parts import parts_of
from eopt.extract.tiling.pricing import RegionCost, Tiling
from eopt.extract.tiling.region import Region, region_of
from eopt.extract.tiling.spans import Span
from eopt.extract.tiling.unjoined import Unjoined
from eopt.extract.tiling.ways import Ways
from eopt.extract.tiling.writing import LoopDraft, RegionWriter, draft_loop
from eopt.extract.tuning import DEAR_HALO, MAX_NESTING, MAX_UNROLLED_NODES, SEED_SHARE, STACKING_TRIES
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Names, Node, TensorType
from eopt.ir.tiles import TileFacts


class Cover(NamedTuple):
    """Tiled spans that end at step `last`, and their price. The `unjoined` results stay in their stacks."""

    last: int = -1
    price: float = 0
    tiled: tuple[tuple[Span, Tiling], ...] = ()
    unjoined: Collection[str] = ()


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
        self._grown: set[tuple[str, int]] = set()
        self.spans: list[Span] = []
        # Other plans for the same graph have many of the same regions.
        alike = Ways, self._context.meter, scheduled.with_outputs, graph.inputs, graph.captures
        self._ways: dict[Hashable, Ways | None] = {} if depth else self._context.shared.setdefault(alike, {})
        self._inside: dict[tuple[RegionCost, int], Tiler] = {}
        self._nested: dict[tuple[RegionCost, float | None], Tiling | None] = {}
        self._proposals: dict[float, Proposal | None] = {}

    def at(self, level: float) -> Proposal | None:
        if level not in self._proposals:
            found = None if (cover := self._cover(level)) is None else self._proposal(cover)
            is_too_long = found and self._context.meter.unrolls and found.nodes_added > MAX_UNROLLED_NODES
            self._proposals[level] = None if is_too_long else found
        return self._proposals[level]

    def _proposal(self, cover: Cover) -> Proposal:
        left, tiled = self.scheduled.profile.copy(), cover.tiled
        for span, tiling in tiled:
            joined = (
                name for name, _ in span.sliced_results if tiling.is_stream and name not in cover.unjoined
            )
            peaks = span.held + tiling.peak, span.least_peak, *map(span.joining_peak, joined)
            left[span.first : span.last + 1] = max(peaks)
        works = sum(
            (tiling.works_added for _, tiling in tiled), np.zeros(len(self._context.before.range_work))
        )
        works -= sum(
            self._context.meter.copying(self._graph.type_of(name), on_threads=True)
            for name in sorted(cover.unjoined)
        )
        return Proposal(
            float(left.max(initial=0)),
            float(works[0]),
            sum(tiling.nodes_added for _, tiling in tiled),
            lambda: self.build(cover, self._context.names_beside(self._graph)),
            sum(tiling.loaded_added for _, tiling in tiled),
            works,
            sum(tiling.copied_added for _, tiling in tiled),
            any(tiling.cost.region.halo for _, tiling in tiled),
        )

    def _cover(self, level: float) -> Cover | None:
        if level < self._floor:
            return None
        unjoined = Unjoined(self.scheduled, level, lambda span, names: bool(self.region(span, names)))
        for _ in range(STACKING_TRIES):
            if (cover := self._priced_cover(level, unjoined)) is None:
                if not unjoined.give_up():
                    break
                continue
            staying, unmet = unjoined.staying(cover.tiled)
            if not unmet:
                return cover._replace(unjoined=staying)
            unjoined.insist_on(unmet)
        return None

    def _priced_cover(self, level: float, unjoined: Unjoined) -> Cover | None:
        """Nested tiles are dear to price, so their inner tiles count as free until a cover takes them."""
        is_hot = self.scheduled.profile > level
        is_hot[list(unjoined.readers())] = True
        self._explore(np.flatnonzero(is_hot).tolist(), level)
        hot_before = [0, *np.cumsum(is_hot).tolist()]
        while cover := self._spanning(level, hot_before, unjoined):
            unpriced = {
                key: (span, tiling)
                for span, tiling in cover.tiled
                if tiling.inner_level is not None
                and (key := (tiling.cost, tiling.inner_level)) not in self._nested
            }
            if not unpriced:
                break
            self._nested |= {own: self._with_inner_tiles(*way) for own, way in unpriced.items()}
        return cover

    def _spanning(self, level: float, hot_before: Sequence[int], unjoined: Unjoined) -> Cover | None:
        """The cheapest spans that hold every step above the level and do not overlap."""
        price = partial(Tiling.price, prices=self._context.prices_at(level))
        covers = {0: [Cover()]}  # by the number of hot steps that they take care of
        for span in sorted(self.spans, key=lambda span: span.last):
            done, covered = hot_before[span.first], hot_before[span.last + 1]
            ways = [way for way in covers.get(done, ()) if way.last < span.first] if covered > done else []
            if (
                ways
                and self._context.has_time()
                and span.least_peak <= level
                and unjoined.allows(span)
                and (tiling := self._cheapest(span, level - span.held, price, unjoined))
            ):
                way = min(ways, key=lambda way: way.price)
                cover = Cover(span.last, way.price + price(tiling), (*way.tiled, (span, tiling)))
                covers.setdefault(covered, []).append(cover)
        return min(covers.get(hot_before[-1], ()), key=lambda way: way.price, default=None)

    def _explore(self, hot: Sequence[int], level: float) -> None:
        for node in map(self._graph.nodes.__getitem__, hot):
            if node not in self._facts or self.scheduled.own_bytes[node] < level * SEED_SHARE:
                continue
            for axis, size in enumerate(self._graph.type_of(name := node.writes[0]).sizes):
                if size > 1 and (name, axis) not in self._grown and self._context.has_time():
                    band = self._grower.grow(name, axis)
                    made = (piece for member in band for piece in pieces_made(member, band[member]))
                    self._grown.update([(name, axis), *((n, cut.axis) for n, cut in made if cut.outer == 1)])
                    parts = parts_of(band, self.scheduled)
                    self.spans += [Span(part, band, self.scheduled, self._facts) for part in parts]

    def region(self, span: Span, unjoined: Collection[str] = ()) -> Region | None:
        return region_of(span.part, span.band, self.scheduled, self._ambient, unjoined)

    def _cheapest(
        self, span: Span, room: float, price: Callable[[Tiling], float], unjoined: Unjoined
    ) -> Tiling | None:
        if span.pattern not in self._ways:
            region = self.region(span)
            self._ways[span.pattern] = Ways(region, self.scheduled) if region else None
        if (ways := self._ways[span.pattern]) is None:
            return None
        flat = ways.cheapest(room, price, may_unroll=not unjoined.is_read_by(span))
        is_cheap = flat and not (ways.region.halo and flat.cost.slowdown(flat) > DEAR_HALO)
        if is_cheap or self._depth >= MAX_NESTING or (outer := ways.around_inner_tiles(room)) is None:
            return flat
        inner_level = room - outer.cost.beside_tiles
        nested = self._nested.get((outer.cost, inner_level), replace(outer, inner_level=inner_level))
        return min(filter(None, (flat, nested)), key=price, default=None)

    def _with_inner_tiles(self, span: Span, outer: Tiling) -> Tiling | None:
        cost = outer.cost
        if (key := (cost, outer.level)) not in self._inside:
            if (region := self.region(span)) is None:
                return None
            scratch = self.scheduled.builder()
            scratch.ask(region.sources)
            draft = draft_loop(scratch, region, outer, self.scheduled, {})
            self._inside[key] = self._tiler_inside(draft, region)
        if (inner := self._inside[key].at(outer.inner_level or 0)) is None:
            return None
        assert inner.works_added is not None
        copies = outer.trips if self._context.meter.unrolls else 1
        return replace(
            outer,
            level=cost.level_within(outer, inner.reached),
            peak=cost.beside_tiles + inner.reached,
            works_added=outer.works_added + cost.trips(outer) * inner.works_added,
            nodes_added=outer.nodes_added + copies * inner.nodes_added,
        )

    def _tiler_inside(self, draft: LoopDraft, region: Region) -> Tiler:
        all_bits = not self.scheduled.keep_bits.isdisjoint(region.results)
        facts = {node: self._facts[original] for node, original in draft.originals.items()}
        for node, original in draft.originals.items():
            if node.op != original.op:  # it has lost its padding along the axis of these tiles
                axes = facts[node].tiled_axes.items()
                kept = {axis: own for axis, own in axes if axis != region.members[original].cut.axis}
                facts[node] = replace(facts[node], tiled_axes=kept)
        scheduled = ScheduledGraph(draft.body, self._context, True, all_bits)
        return Tiler(scheduled, facts, region.sources, self._depth + 1)

    def build(self, cover: Cover, names: Names) -> tuple[Graph, list[Decision]]:
        builder, decisions = Builder(self._graph, names, self._context.opset), list[Decision]()
        writer = RegionWriter(builder, self.scheduled, cover.unjoined, shares_sizes=not self._depth)
        ending = {
            span.last: (span, region, tiling)
            for span, tiling in cover.tiled
            if (region := self.region(span, cover.unjoined))
        }
        held_back = {node for span, _, _ in ending.values() for node in (*span.part, *span.later)}

        def finished(region: Region, tiling: Tiling, draft: LoopDraft) -> Graph:
            if tiling.inner_level is None:
                return draft.body
            inner = self._tiler_inside(draft, region)
            # The body of a like span may have been priced already.
            priced = self._inside.setdefault((tiling.cost, tiling.level), inner)
            inner._ways, inner._inside, inner._nested = priced._ways, priced._inside, priced._nested
            body, nested = inner.build(inner._cover(tiling.inner_level) or Cover(), names)
            for one in nested:
                detail, work = f"inside each tile, {one.detail}", one.work_added * tiling.trips
                decisions.append(replace(one, detail=detail, work_added=work))
            return body

        for step, node in enumerate(self._graph.nodes):
            if node not in held_back:
                builder.nodes.append(node)
            elif step in ending:
                span, region, tiling = ending[step]
                decisions.append(self._decision(span, region, tiling, cover.unjoined))
                writer.write(region, tiling, partial(finished, region, tiling))
                builder.nodes += span.later
        return builder.graph().pruned(), decisions

    def _decision(self, span: Span, region: Region, tiling: Tiling, unjoined: Collection[str]) -> Decision:
        made = [piece for node, own in region.members.items() for piece in pieces_made(node, own)]
        made = made or [piece for node, own in region.members.items() for piece in pieces_read(node, own)]
        name, cut = max(made, key=lambda piece: self._graph.type_of(piece[0]).nbytes)
        form = (
            "unrolled" if tiling.unrolled or self._context.meter.unrolls else f"in a {tiling.cost.operator}"
        )
        stacked = sum(result in unjoined for result, _ in region.outputs)
        parts = [
            f"{counted(len(region.members), 'node')} run as {tiling.trips} tiles {form}",
            f"along axis {cut.axis} of {self._graph.type_of(name)}",
            *[f"with the state of {counted(len(region.with_state), 'node')}"] * bool(region.with_state),
            *[f"in {len(tiling.cost.cuts or ()) + 1} stages that carry rows"] * bool(tiling.cost.cuts),
            *[f"leaving {counted(stacked, 'result')} unjoined"] * bool(stacked),
        ]
        saved = self.scheduled.profile[span.first : span.last + 1].max() - span.held - tiling.peak
        tensors = tuple(dict.fromkeys([name, *dict(made), *region.totals]))
        return Decision("tiled", tensors, ", ".join(parts), int(saved), float(tiling.works_added[0]))
