"""Where a part of a band sits in the plan, and what stays live around it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Band
from eopt.ir.graph import Node


class Span:
    """`first` and `last` are the steps that the part spans. Other nodes in between run before the
    tiles, or `later` if they need a result."""

    def __init__(self, part: Sequence[Node], band: Band, scheduled: ScheduledGraph) -> None:
        self.part, self.band, self._scheduled, self._graph = part, band, scheduled, scheduled.graph
        self.first, self.last = scheduled.liveness.position[part[0]], scheduled.liveness.position[part[-1]]

    @cached_property
    def _others(self) -> list[Node]:
        members = set(self.part)
        return [node for node in self._graph.nodes[self.first : self.last] if node not in members]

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
        read = {liveness.home[name].name for node in moved for name in node.reads if name in liveness.home}
        return sum(
            buffer.size
            for buffer in liveness.during(self.first, self.last)
            if self._graph.nodes[buffer.start] not in moved
            and (buffer.end > self.last + 1 or buffer.name in read)
            and (scheduled.with_outputs or not buffer.is_output)
        )

    @cached_property
    def _results(self) -> list[str]:
        graph, members = self._graph, set(self.part)
        made = (name for node in self.part for name in node.writes)
        return [n for n in made if n in graph.outputs or not members.issuperset(graph.consumers.get(n, ()))]

    @cached_property
    def least_peak(self) -> int:
        """Results are held twice while they are joined, and the other nodes run whole."""
        joining = self.held + 2 * sum(tensor.nbytes for tensor in self._graph.types_of(self._results))
        return max([joining, *(self._scheduled.own_bytes[node] for node in self._others)])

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
            )
            for n in local
        )
        return nodes, traits, tuple(local[name] for name in self._results)
