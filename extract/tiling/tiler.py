"""Covers every step above a level with tiled regions, for the least work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from eopt.extract.decisions import Decision, counted
from eopt.extract.moves import Proposal, Scene
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cutter
from eopt.extract.tiling.loop import loop_body, write_loop
from eopt.extract.tiling.parts import parts_of
from eopt.extract.tiling.pricing import Quote, Tiling
from eopt.extract.tiling.region import Region, region_of
from eopt.extract.tiling.unroll import Unroller
from eopt.ir.builder import Builder, Sources
from eopt.ir.graph import Graph, Names, Node, TensorType
from eopt.ir.tiles import TileFacts

MAX_NESTING = 2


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
        self._facts = facts if facts is not None else self._context.tile_facts(graph, self._large_enough())
        self._grower = Grower(Cutter(graph, self._facts), scene.plan.position, scene.keep_bits, scene.absent)
        self._grown: set[tuple[Node, int]] = set()
        self._quotes: list[Quote] = []
        self._inner: dict[tuple[Region, int], Tiler] = {}

    def _large_enough(self) -> list[Node]:
        """Sizes and scalars have no axis worth slicing."""
        graph = self._graph
        types = ((node, graph.type_of(node.outputs[0])) for node in graph.nodes)
        return [node for node, tensor in types if tensor.shape and tensor.items is None]

    @cached_property
    def _own_bytes(self) -> list[int]:
        return [self._scene.plan.own_bytes(node, self._scene.with_outputs) for node in self._graph.nodes]

    def _explore(self, hot: Sequence[int], level: float) -> None:
        """Quotes the regions around the hot steps that themselves hold a fair part of the level."""
        for step in hot:
            node = self._graph.nodes[step]
            if node not in self._facts or self._own_bytes[step] * 8 < level or not self._context.has_time():
                continue
            for axis, size in enumerate(self._graph.type_of(node.outputs[0]).sizes):
                if size > 1 and (node, axis) not in self._grown:
                    band = self._grower.grow(node, axis)
                    self._grown.add((node, axis))
                    self._grown.update((n, s.cut.axis) for n, s in band.items() if s.cut.outer == 1)
                    regions = (
                        region_of(part, band, self._scene, self._ambient)
                        for part in parts_of(band, self._scene)
                    )
                    self._quotes += [Quote(region, self._scene) for region in regions if region]

    def _cover(self, level: float) -> Sequence[tuple[Quote, Tiling]] | None:
        """The cheapest regions that span every step above the level and do not overlap."""
        is_hot = self._scene.profile > level
        self._explore(np.flatnonzero(is_hot).tolist(), level)
        hot_before = np.concatenate([[0], np.cumsum(is_hot)])
        # For each number of hot steps covered from the start: the ways, as (last step, work, tilings).
        covers: dict[int, list[tuple[int, float, tuple[tuple[Quote, Tiling], ...]]]] = {0: [(-1, 0, ())]}
        for quote in sorted(self._quotes, key=lambda quote: quote.last):
            done, covered = hot_before[quote.first], hot_before[quote.last + 1]
            ways = [way for way in covers.get(done, ()) if way[0] < quote.first] if covered > done else []
            if ways and (tiling := self._cheapest(quote, level)):
                _, work, tilings = min(ways, key=lambda way: way[1])
                entry = quote.last, work + self._price(tiling), (*tilings, (quote, tiling))
                covers.setdefault(covered, []).append(entry)
        complete = covers.get(hot_before[-1])
        return min(complete, key=lambda way: way[1])[2] if complete else None

    def at(self, level: float) -> Proposal | None:
        if (chosen := self._cover(level)) is None:
            return None
        left = self._scene.profile.copy()
        for quote, tiling in chosen:
            left[quote.first : quote.last + 1] = tiling.peak
        work, nodes = sum(t.work_added for _, t in chosen), sum(t.nodes_added for _, t in chosen)
        build = partial(self._build, chosen)
        return Proposal(
            float(left.max(initial=0)), work, nodes, lambda: build(self._context.names_beside(self._graph))
        )

    def _price(self, tiling: Tiling) -> float:
        return tiling.work_added + tiling.nodes_added * self._context.work_per_node

    def _cheapest(self, quote: Quote, level: float) -> Tiling | None:
        if (room := quote.room(level)) <= 0 or not quote.tilings:
            return None
        if fitting := [tiling for tiling in quote.tilings if tiling.peak <= level]:
            return min(fitting, key=self._price)
        loops = [tiling for tiling in quote.tilings if not tiling.unrolled and tiling.size == 1]
        if not loops or self._depth >= MAX_NESTING:
            return None
        finest, key = loops[0], (quote.region, 1)
        if key not in self._inner:
            self._inner[key] = self._tiler_inside(finest, self._context.names_beside(self._graph))
        if not (inner := self._inner[key].at(room)):
            return None
        work, nodes = (
            finest.work_added + finest.trips * inner.work_added,
            finest.nodes_added + inner.nodes_added,
        )
        peak = max(level - room + inner.reached, quote.least_peak)
        return replace(finest, peak=peak, work_added=work, nodes_added=nodes, inner_level=room)

    def _tiler_inside(self, tiling: Tiling, names: Names) -> Tiler:
        region = tiling.region
        body, originals = loop_body(region, tiling.size, names, self._context.opset)
        all_bits = any(name in self._scene.keep_bits for name, _ in region.outputs)
        facts = {node: self._facts[original] for node, original in originals.items()}
        return Tiler(Scene(body, self._context, True, all_bits), facts, region.sources, self._depth + 1)

    def _build(self, chosen: Sequence[tuple[Quote, Tiling]], names: Names) -> tuple[Graph, list[Decision]]:
        builder = Builder(self._graph, names, self._context.opset)
        unroller, decisions = Unroller(builder), list[Decision]()
        held_back = {n for q, _ in chosen for n in (*q.region.members, *q.region.companions, *q.later)}
        ending = {quote.last: (quote, tiling) for quote, tiling in chosen}
        for step, node in enumerate(self._graph.nodes):
            if node not in held_back:
                builder.nodes.append(node)
            elif step in ending:
                quote, tiling = ending[step]
                decisions.append(self._decision(quote, tiling))
                builder.sources = Sources(tiling.region.sources)
                builder.types.update(tiling.region.sources)
                if tiling.unrolled:
                    unroller.write(tiling.region, tiling.trips)
                else:
                    write_loop(builder, tiling.region, tiling.size, self._body(tiling, names, decisions))
                builder.nodes += quote.later
        return builder.graph().pruned(), decisions

    def _body(self, tiling: Tiling, names: Names, decisions: list[Decision]) -> Graph:
        if tiling.inner_level is None:
            return loop_body(tiling.region, tiling.size, names, self._context.opset)[0]
        inner = self._tiler_inside(tiling, names)
        body, nested = inner._build(inner._cover(tiling.inner_level) or (), names)
        decisions += [
            replace(d, work_added=d.work_added * tiling.trips, detail=f"inside each tile, {d.detail}")
            for d in nested
        ]
        return body

    def _decision(self, quote: Quote, tiling: Tiling) -> Decision:
        region = tiling.region
        made = [(name, slicing.cut) for node, slicing in region.members.items() for name in node.writes]
        name, cut = max(made, key=lambda piece: self._graph.type_of(piece[0]).nbytes)
        how = "unrolled" if tiling.unrolled else "in a Loop"
        detail = (
            f"{counted(len(region.members), 'node')} run as {tiling.trips} tiles {how}, along axis {cut.axis} "
            f"of {self._graph.type_of(name)}"
        )
        saved = self._scene.profile[quote.first : quote.last + 1].max() - tiling.peak
        return Decision(
            "tiled", tuple(dict.fromkeys([name, *dict(made)])), detail, int(saved), tiling.work_added
        )
