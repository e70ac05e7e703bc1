"""Grows a band from one node and axis: all the nodes that one loop over that axis could hold."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from typing import TypeAlias

from eopt.extract.tiling.cuts import Cut, Cutter, Slicing, data_slots, operands_of
from eopt.extract.tiling.running import centring
from eopt.ir.graph import Node
from eopt.ir.ops import traits

Band: TypeAlias = dict[Node, Slicing]


class Grower:
    """No path leaves a band and enters it again, so a band can run as one loop."""

    def __init__(
        self, cutter: Cutter, position: Mapping[Node, int], keep_bits: set[str], absent: set[str]
    ) -> None:
        self._cutter, self._graph, self._position = cutter, cutter.graph, position
        self._keep_bits, self._absent = keep_bits, absent

    def grow(self, name: str, axis: int, forward: bool = True) -> Band:
        seed = self._graph.producers[name]
        slicing = self._allowed(seed, self._cutter.from_result(seed, name, Cut(axis)))
        if slicing is None:
            return {}
        band = {seed: slicing}
        if forward:
            self._forward(band, seed)
            self._drop_dangling_views(band, seed)
        self._backward(band)
        return dict(sorted(band.items(), key=lambda entry: self._position[entry[0]]))

    def _allowed(self, node: Node, slicing: Slicing | None) -> Slicing | None:
        if slicing is None or not self._absent.isdisjoint(node.writes):
            return None
        return None if slicing.rounds and not self._keep_bits.isdisjoint(node.writes) else slicing

    def _forward(self, band: Band, seed: Node) -> None:
        """Visits descendants in order. One that stays outside keeps its own descendants outside."""
        graph, position = self._graph, self._position
        heap: list[int] = []
        queued: set[Node] = set()
        hopeful: set[Node] = set()
        blocked: set[Node] = set()
        node = seed
        while True:
            for reader in (reader for name in node.writes for reader in graph.consumers.get(name, ())):
                if reader not in queued:
                    queued.add(reader)
                    heapq.heappush(heap, position[reader])
                (hopeful if node in band else blocked).add(reader)
            if not hopeful:
                return
            node = graph.nodes[heapq.heappop(heap)]
            if node in hopeful and node not in blocked and (slicing := self._following(node, band)):
                band[node] = slicing
            hopeful.discard(node)

    def _drop_dangling_views(self, band: Band, seed: Node) -> None:
        """Those that only a later pass reads. They would be results beside their operands, or merged."""
        consumers = self._graph.consumers
        for node in reversed([node for node in band if node.op.kind in traits.VIEW and node is not seed]):
            is_read = any(reader in band for reader in consumers.get(node.outputs[0], [node]))
            if not is_read and (band[node].cut.outer != 1 or len(consumers[node.inputs[0]]) > 1):
                del band[node]

    def _following(self, node: Node, band: Band) -> Slicing | None:
        """A total is complete only after the last tile, so it ends the band unless it is a running one."""
        arriving = {
            slot: band[source].results[source.outputs.index(name)]
            for slot, name in enumerate(operands_of(node))
            if (source := self._graph.producers.get(name)) and source in band
        }
        sliced = [(slot, cut) for slot, cut in arriving.items() if cut]
        if len(sliced) < len(arriving):
            running = centring(node, self._graph)
            sliced = [(0, cut) for cut in band[running.first].operands[:1] if cut] if running else []
            if running and not self._keep_bits.isdisjoint(running.second.writes):
                return None
        if not sliced:
            return None
        slicing = self._cutter.from_operand(node, *sliced[0])
        fits = slicing and all(slicing.operands[slot] == cut for slot, cut in arriving.items())
        return self._allowed(node, slicing) if fits else None

    def _backward(self, band: Band) -> None:
        """Takes in a producer only if the band is all that reads it, and always by the same cut."""
        graph, position = self._graph, self._position
        heap = [-position[node] for node in band]
        heapq.heapify(heap)
        queued, cuts_of = set(band), dict[str, set[Cut | None]]()
        while heap:
            node = graph.nodes[-heapq.heappop(heap)]
            if node not in band and (slicing := self._preceding(node, band, cuts_of)):
                band[node] = slicing
            for name, cut in zip(operands_of(node), band[node].operands, strict=True) if node in band else ():
                cuts_of.setdefault(name, set()).add(cut)
            for name, cut in data_slots(node, band[node]) if node in band else ():
                if cut and (source := graph.producers.get(name)) and source not in queued:
                    queued.add(source)
                    heapq.heappush(heap, -position[source])

    def _preceding(self, node: Node, band: Band, cuts_of: Mapping[str, set[Cut | None]]) -> Slicing | None:
        """`cuts_of` says how the band's later nodes read each tensor."""
        if any(reader not in band for name in node.writes for reader in self._graph.consumers.get(name, ())):
            return None
        read = [(name, cut) for name in node.writes for cut in cuts_of.get(name, ())]
        name, cut = read[0]
        slicing = cut and self._cutter.from_result(node, name, cut)
        fits = slicing and all(cut and slicing.results[node.outputs.index(name)] == cut for name, cut in read)
        return self._allowed(node, slicing) if fits else None
