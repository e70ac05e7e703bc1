"""Covers every step above a level with tiled regions, for the least work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eopt.extract.decisions import Decision, counted
from eopt.extract.moves import Proposal, Scene
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cutter
from eopt.extract.tiling.loop import loop_body, write_loop
from eopt.extract.tiling.parts import parts_of
from eopt.extract.tiling.pricing import Quote, Tiling
from eopt.extract.tiling.region import Region, region_of
from eopt.extract.tiling.sites import Site
from eopt.extract.tiling.unroll import Unroller
from eopt.ir.builder import Builder, Sources
from eopt.ir.fusions import half_precision
from eopt.ir.graph import Graph, Names, Node, TensorType
from eopt.ir.tiles import TileFacts

MAX_NESTING = 2
# A band is grown only from a node whose own tensors make up this much of the level.
_SEED_SHARE = 1 / 8


class _Cover(NamedTuple):
    """Tiled sites that end at step `last`, and their price."""

    last: int = -1
    price: float = 0
    tiled: tuple[tuple[Site, Tiling], ...] = ()


class Tiler:
    """A loop's body inherits `facts` from the nodes that it copies, and `ambient` sources of sizes."""

    levels: Sequence[float] = ()

    def __init__(
        self,
        scene: Scene,
        facts: Mapping[Node, TileFacts] | None = None,
        ambient: Mapping[str, TensorType] | None = None,
        depth: int = 0,
    ) -> None:
        self._scene, self._graph, self._context, self._depth = scene, scene.graph, scene.context, depth
        graph = scene.graph
        given = [name for name in (*graph.inputs, *graph.captures) if name not in graph.defaults]
        self._ambient = ambient or {name: graph.type_of(name) for name in given}
        if facts is None:
            kept = half_precision(graph) if self._context.exact and self._context.runtime.optimizes else set()
            facts = self._context.tile_facts(graph, [node for node in graph.nodes if node not in kept])
        self._facts = facts
        whole = (
            node
            for node in graph.nodes
            if node not in facts or not (facts[node].passages or facts[node].regroups)
        )
        self._floor = max((scene.own_bytes[node] for node in whole), default=0)
        self._grower = Grower(Cutter(graph, facts), scene.plan.position, scene.keep_bits, scene.absent)
        self._grown: set[tuple[Node, int]] = set()
        self._sites: list[Site] = []
        self._quotes: dict[Hashable, Quote | None] = {}
        self._quote_at: dict[Site, Quote | None] = {}
        self._inside: dict[Quote, Tiler] = {}
        self._nested: dict[tuple[Quote, float | None], Tiling | None] = {}
        self._proposals: dict[float, Proposal | None] = {}

    def at(self, level: float) -> Proposal | None:
        if level not in self._proposals:
            self._proposals[level] = None if (tiled := self._cover(level)) is None else self._proposal(tiled)
        return self._proposals[level]

    def _proposal(self, tiled: Sequence[tuple[Site, Tiling]]) -> Proposal:
        left = self._scene.profile.copy()
        for site, tiling in tiled:
            left[site.first : site.last + 1] = max(site.held + tiling.peak, site.least_peak)
        work, nodes = sum(t.work_added for _, t in tiled), sum(t.nodes_added for _, t in tiled)
        return Proposal(
            float(left.max(initial=0)),
            work,
            nodes,
            lambda: self._build(tiled, self._context.names_beside(self._graph)),
            sum(tiling.loaded_added for _, tiling in tiled),
        )

    def _cover(self, level: float) -> Sequence[tuple[Site, Tiling]] | None:
        """Nested tiles are dear to price, so their inner tiles count as free until a cover takes them."""
        if level < self._floor:
            return None
        is_hot = self._scene.profile > level
        self._explore(np.flatnonzero(is_hot).tolist(), level)
        hot_before = [0, *np.cumsum(is_hot).tolist()]
        while True:
            tiled = self._spanning(level, hot_before)
            nested = ((self._quote(site), t) for site, t in tiled or () if t.inner_level is not None)
            if not (unpriced := [(q, t) for q, t in nested if q and (q, t.inner_level) not in self._nested]):
                return tiled
            for quote, tiling in unpriced:
                self._nested[quote, tiling.inner_level] = self._with_inner_tiles(quote, tiling)

    def _spanning(self, level: float, hot_before: Sequence[int]) -> Sequence[tuple[Site, Tiling]] | None:
        """The cheapest sites that span every step above the level and do not overlap."""
        price = partial(Tiling.price, prices=self._context.prices_at(level))
        covers = {0: [_Cover()]}  # by the number of hot steps that they take care of
        for site in sorted(self._sites, key=lambda site: site.last):
            done, covered = hot_before[site.first], hot_before[site.last + 1]
            ways = [way for way in covers.get(done, ()) if way.last < site.first] if covered > done else []
            if (
                ways
                and self._context.has_time()
                and site.least_peak <= level
                and (tiling := self._cheapest(site, level - site.held, price))
            ):
                way = min(ways, key=lambda way: way.price)
                cover = _Cover(site.last, way.price + price(tiling), (*way.tiled, (site, tiling)))
                covers.setdefault(covered, []).append(cover)
        complete = covers.get(hot_before[-1])
        return min(complete, key=lambda way: way.price).tiled if complete else None

    def _explore(self, hot: Sequence[int], level: float) -> None:
        for node in map(self._graph.nodes.__getitem__, hot):
            if node not in self._facts or self._scene.own_bytes[node] < level * _SEED_SHARE:
                continue
            for axis, size in enumerate(self._graph.type_of(node.outputs[0]).sizes):
                if size > 1 and (node, axis) not in self._grown and self._context.has_time():
                    band = self._grower.grow(node, axis)
                    self._grown.add((node, axis))
                    self._grown.update((n, s.cut.axis) for n, s in band.items() if s.cut.outer == 1)
                    self._sites += [Site(part, band, self._scene) for part in parts_of(band, self._scene)]

    def _region(self, site: Site) -> Region | None:
        return region_of(site.part, site.band, self._scene, self._ambient)

    def _quote(self, site: Site) -> Quote | None:
        if site not in self._quote_at:
            if site.pattern not in self._quotes:
                region = self._region(site)
                self._quotes[site.pattern] = Quote(region, self._scene) if region else None
            self._quote_at[site] = self._quotes[site.pattern]
        return self._quote_at[site]

    def _cheapest(self, site: Site, room: float, price: Callable[[Tiling], float]) -> Tiling | None:
        if (quote := self._quote(site)) is None:
            return None
        if fitting := [tiling for tiling in quote.tilings if tiling.peak <= room]:
            return min(fitting, key=price)
        finest = next((tiling for tiling in quote.tilings if tiling.size == 1 and not tiling.unrolled), None)
        if finest is None or self._depth >= MAX_NESTING:
            return None
        inner_level = room - quote.results
        return self._nested.get((quote, inner_level), replace(finest, inner_level=inner_level))

    def _with_inner_tiles(self, quote: Quote, finest: Tiling) -> Tiling | None:
        if quote not in self._inside:
            self._inside[quote] = self._tiler_inside(quote.region, self._context.names_beside(self._graph))
        if (inner := self._inside[quote].at(finest.inner_level or 0)) is None:
            return None
        return replace(
            finest,
            peak=quote.results + inner.reached,
            work_added=finest.work_added + finest.trips * inner.work_added,
            nodes_added=finest.nodes_added + inner.nodes_added,
        )

    def _tiler_inside(self, region: Region, names: Names) -> Tiler:
        body, originals = loop_body(region, 1, names, self._context.opset)
        all_bits = any(name in self._scene.keep_bits for name, _ in region.outputs)
        facts = {node: self._facts[original] for node, original in originals.items()}
        return Tiler(Scene(body, self._context, True, all_bits), facts, region.sources, self._depth + 1)

    def _build(self, tiled: Sequence[tuple[Site, Tiling]], names: Names) -> tuple[Graph, list[Decision]]:
        builder = Builder(self._graph, names, self._context.opset)
        unroller, decisions = Unroller(builder), list[Decision]()
        ending = {
            site.last: (site, region, tiling) for site, tiling in tiled if (region := self._region(site))
        }
        held_back = {node for site, _, _ in ending.values() for node in (*site.part, *site.later)}
        for step, node in enumerate(self._graph.nodes):
            if node not in held_back:
                builder.nodes.append(node)
            elif step in ending:
                site, region, tiling = ending[step]
                decisions.append(self._decision(site, region, tiling))
                builder.sources = Sources(region.sources)
                builder.types.update(region.sources)
                if tiling.unrolled:
                    unroller.write(region, tiling.trips)
                else:
                    write_loop(
                        builder, region, tiling.size, self._body(site, region, tiling, names, decisions)
                    )
                builder.nodes += site.later
        return builder.graph().pruned(), decisions

    def _body(
        self, site: Site, region: Region, tiling: Tiling, names: Names, decisions: list[Decision]
    ) -> Graph:
        if tiling.inner_level is None:
            return loop_body(region, tiling.size, names, self._context.opset)[0]
        inner, quote = self._tiler_inside(region, names), self._quote(site)
        assert quote
        # The body of a like site has been priced already.
        priced = self._inside[quote]
        inner._quotes, inner._inside, inner._nested = priced._quotes, priced._inside, priced._nested
        body, nested = inner._build(inner._cover(tiling.inner_level) or (), names)
        for decision in nested:
            detail = f"inside each tile, {decision.detail}"
            decisions.append(replace(decision, detail=detail, work_added=decision.work_added * tiling.trips))
        return body

    def _decision(self, site: Site, region: Region, tiling: Tiling) -> Decision:
        made = [(name, slicing.cut) for node, slicing in region.members.items() for name in node.writes]
        name, cut = max(made, key=lambda piece: self._graph.type_of(piece[0]).nbytes)
        detail = (
            f"{counted(len(region.members), 'node')} run as {tiling.trips} tiles "
            f"{'unrolled' if tiling.unrolled else 'in a Loop'}, "
            f"along axis {cut.axis} of {self._graph.type_of(name)}"
        )
        saved = self._scene.profile[site.first : site.last + 1].max() - site.held - tiling.peak
        return Decision(
            "tiled", tuple(dict.fromkeys([name, *dict(made)])), detail, int(saved), tiling.work_added
        )
