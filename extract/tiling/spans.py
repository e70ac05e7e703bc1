"""Where a part of a band sits in the plan, and what stays live around it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Band
from eopt.extract.tiling.cuts import Cutter, Piece, operands_of, pieces_made
from eopt.ir.graph import Node
from eopt.ir.tiles import TileFacts


class Span:
    """`first` and `last` are the steps that the part spans. Other nodes in between run before the
    tiles, or `later` if they need a result."""

    def __init__(
        self, part: Sequence[Node], band: Band, scheduled: ScheduledGraph, facts: Mapping[Node, TileFacts]
    ) -> None:
        self._facts = facts
        self.part, self.band, self._scheduled, self._graph = part, band, scheduled, scheduled.graph
        self.first, self.last = scheduled.liveness.position[part[0]], scheduled.liveness.position[part[-1]]

    @cached_property
    def members(self) -> set[Node]:
        return set(self.part)

    @cached_property
    def reads(self) -> set[str]:
        """With those of the other nodes in between."""
        return {name for node in self._graph.nodes[self.first : self.last + 1] for name in node.reads}

    @cached_property
    def _others(self) -> list[Node]:
        return [node for node in self._graph.nodes[self.first : self.last] if node not in self.members]

    @cached_property
    def later(self) -> list[Node]:
        made, later = {name for node in self.part for name in node.writes}, []
        for node in self._others:
            if not made.isdisjoint(node.reads):
                made.update(node.writes)
                later.append(node)
        return later

    @cached_property
    def held(self) -> int:
        """What is live from before the first tile until after the last."""
        scheduled, liveness, moved = self._scheduled, self._scheduled.liveness, {*self.part, *self.later}
        read = self._buffers_read(moved)
        return sum(
            buffer.size
            for buffer in liveness.during(self.first, self.last)
            if self._graph.nodes[buffer.start] not in moved
            and (buffer.end > self.last + 1 or buffer.name in read)
            and (scheduled.with_outputs or not buffer.is_output)
        )

    def _buffers_read(self, nodes: Iterable[Node]) -> set[str]:
        home = self._scheduled.liveness.home
        return {home[name].name for node in nodes for name in node.reads if name in home}

    @cached_property
    def _results(self) -> list[str]:
        graph, members = self._graph, self.members
        made = (name for node in self.part for name in node.writes)
        return [n for n in made if n in graph.outputs or not members.issuperset(graph.consumers.get(n, ()))]

    @cached_property
    def sliced_results(self) -> list[Piece]:
        results = set(self._results)
        return [p for node in self.part for p in pieces_made(node, self.band[node]) if p[0] in results]

    @cached_property
    def stackable(self) -> list[Piece]:
        """The results that every reader could take a slice at a time."""
        graph, cutter = self._graph, Cutter(self._graph, self._facts)
        return [
            (name, cut)
            for name, cut in self.sliced_results
            if name not in graph.outputs
            and all(
                cutter.from_operand(node, operands_of(node).index(name), cut)
                for node in graph.consumers[name]
            )
        ]

    @cached_property
    def least_peak(self) -> int:
        """The results are held, and the other nodes run whole."""
        return max(
            [self.held + self._result_bytes, *(self._scheduled.own_bytes[node] for node in self._others)]
        )

    def joining_peak(self, name: str) -> int:
        """While a stack is joined. Those that are joined already have given up theirs."""
        counts = self._scheduled.with_outputs or name not in self._graph.outputs
        return self._held_after + self._result_bytes + counts * self._graph.type_of(name).nbytes

    @cached_property
    def _result_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._graph.types_of(self._results))

    @cached_property
    def _held_after(self) -> int:
        liveness = self._scheduled.liveness
        done = (buffer for buffer in liveness.during(self.first, self.first) if buffer.start < self.first)
        freed = self._buffers_read(self.part) - self._buffers_read(self.later)
        return self.held - sum(
            b.size for b in done if b.end <= self.last + 1 and b.name in freed and not b.is_output
        )

    @cached_property
    def pattern(self) -> Hashable:
        """Equal for the same part of repeated layers, which are then priced once."""
        scheduled, graph = self._scheduled, self._graph
        local: dict[str, int] = {}
        nodes = tuple(
            (
                node.op,
                self.band[node].cut,
                *(local.setdefault(name, len(local)) for name in (*node.inputs, *node.outputs)),
            )
            for node in self.part
        )
        traits = tuple(
            (
                graph.type_of(n),
                n in graph.constants,
                n in scheduled.fused,
                n in scheduled.read_through,
                n in scheduled.protected,
                n in scheduled.keep_bits,
                n in scheduled.absent,
            )
            for n in local
        )
        return nodes, traits, tuple(local[name] for name in self._results)
