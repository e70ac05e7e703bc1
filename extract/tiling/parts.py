"""The parts of a band that are worth tiling: those whose large tensors and workspaces stay inside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from eopt.extract.disjoint import components
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Band
from eopt.extract.tiling.cuts import data_slots, pieces_read
from eopt.extract.tuning import AWKWARD_EDGE, HALVINGS_OF_DEPTH, NEARBY_NODES, PASS_SHRINKAGE, SIMILAR_SIZES
from eopt.ir.graph import Node


def parts_of(band: Band, scheduled: ScheduledGraph) -> list[tuple[Node, ...]]:
    """Also those that end ahead of the totals, which then need no state."""
    totals = {node for node, slicing in band.items() if slicing.combiner}
    for node in band if totals else ():
        if any(scheduled.graph.producers.get(name) in totals for name in node.reads):
            totals.add(node)
    plain = {node: slicing for node, slicing in band.items() if node not in totals}
    return list(dict.fromkeys([*_parts(band, scheduled), *(_parts(plain, scheduled) if totals else ())]))


def _parts(band: Band, scheduled: ScheduledGraph) -> list[tuple[Node, ...]]:
    """For each size of tensor in the band, what tensors of at least that size hold together."""
    graph = scheduled.graph
    edges = [
        (source, node, name)
        for node, slicing in band.items()
        for name, _ in data_slots(node, slicing)
        if (source := graph.producers.get(name)) in band
    ]
    size = {name: graph.type_of(name).nbytes for _, _, name in edges}
    floors: list[float] = []
    for value in sorted(set(size.values()), reverse=True):
        if not floors or value < floors[-1]:
            floors.append(value / SIMILAR_SIZES)
    found: dict[tuple[Node, ...], None] = {}
    crossings = _Crossings(band, scheduled)
    for floor in floors:
        links = [(a, b) for a, b, name in edges if size[name] >= floor or name in scheduled.protected]
        for nodes in components(band, links):
            if (
                len(nodes) > 1
                and scheduled.context.has_time()
                and (part := _closed(nodes, band, scheduled)) not in found
            ):
                large = [name for node in part for name in node.writes if name in size]
                largest = max(size[name] for name in large)
                core = [
                    node
                    for name in large
                    if size[name] * SIMILAR_SIZES >= largest
                    for node in graph.consumers[name] + [graph.producers[name]]
                ]
                found.update(dict.fromkeys([part, *crossings.around(part, core), *crossings.halves(part)]))
    # Tiles of one node hold its results twice. They shrink its workspace, or let an operand stay in a stack.
    liveness = scheduled.liveness
    for node, slicing in band.items():
        given = (
            name for name, _ in pieces_read(node, slicing) if name in graph.producers and name not in size
        )
        operands = sum(tensor.nbytes for tensor in graph.types_of(given)) / PASS_SHRINKAGE
        results = sum(tensor.nbytes for tensor in graph.types_of(node.writes))
        if max(liveness.inside.get(liveness.position[node], 0), operands) > results:
            found[node,] = None
    return list(found)


def _closed(nodes: Sequence[Node], band: Band, scheduled: ScheduledGraph) -> tuple[Node, ...]:
    """With the band's nodes on paths between these."""
    graph, position = scheduled.graph, scheduled.liveness.position
    span = [node for node in graph.nodes[position[nodes[0]] : position[nodes[-1]] + 1] if node in band]
    after, before = set(nodes), set(nodes)
    for node in span:
        if any(graph.producers.get(name) in after for name in node.reads):
            after.add(node)
    for node in reversed(span):
        if node in before:
            before.update(filter(None, map(graph.producers.get, node.reads)))
    return tuple(node for node in span if node in after and node in before)


class _Crossings:
    """The bytes that go into a stretch of a band that starts at each node, and come out if it ends there."""

    def __init__(self, band: Band, scheduled: ScheduledGraph) -> None:
        graph, count = scheduled.graph, len(band)
        self._band = band
        self._nodes, self._index = list(band), {node: at for at, node in enumerate(band)}
        entering, leaving = np.zeros(count + 2), np.zeros(count + 2)
        for name in dict.fromkeys(name for node in band for name in (*node.reads, *node.writes)):
            if name not in scheduled.liveness.home:
                continue
            source = graph.producers[name]
            made = self._index.get(source, -1)
            readers = [self._index.get(reader, count) for reader in graph.consumers.get(name, ())]
            # Starting or ending inside a fusion, or on a merged axis, is the last resort.
            awkward = (
                name in scheduled.fused
                or name in scheduled.protected
                or (made >= 0 and band[source].cut.outer != 1)
            )
            weight = graph.type_of(name).nbytes * (AWKWARD_EDGE if awkward else 1) + awkward
            entering[made + 1] += weight
            entering[max((at for at in readers if at < count), default=made) + 1] -= weight
            if made >= 0:
                leaving[made + 1] += weight
                leaving[(count if name in graph.outputs else max(readers, default=made)) + 1] -= weight
        self._entering, self._leaving = np.cumsum(entering), np.cumsum(leaving)

    def around(self, part: Sequence[Node], core: Sequence[Node]) -> Iterator[tuple[Node, ...]]:
        """The part, widened to narrow points nearby or cut back to those that still enclose its core."""
        first, last = self._index[part[0]], self._index[part[-1]]
        inner = [at for node in core if first <= (at := self._index.get(node, -1)) <= last]
        starts = self._narrowest(self._entering, first, min(inner))
        ends = self._narrowest(self._leaving, max(inner) + 1, last + 1)
        stretches = [(start, end) for start in starts for end in ends]
        start = self._narrowest(self._entering, max(first - NEARBY_NODES, 0), first)[1]
        end = self._narrowest(self._leaving, last + 1, min(last + NEARBY_NODES, len(self._nodes)))[0]
        for low, high in (*stretches, (start, end)):
            yield tuple(self._nodes[low:high])

    def halves(self, part: Sequence[Node], depth: int = HALVINGS_OF_DEPTH) -> Iterator[tuple[Node, ...]]:
        """A halo grows with each window, so a deep part is also cut at a narrow point near its middle."""
        windows = [self._index[n] for n in part if (window := self._band[n].window) and window.overlap]
        if depth and len(windows) > 3:
            middle = windows[len(windows) // 3 : len(windows) - len(windows) // 3 + 1]
            cut = min(middle, key=lambda at: (self._entering[at], abs(at - windows[len(windows) // 2])))
            for half in (
                [node for node in part if (self._index[node] < cut) == side] for side in (True, False)
            ):
                yield from (tuple(half), *self.halves(half, depth - 1))

    @staticmethod
    def _narrowest(crossing: NDArray[np.float64], low: int, high: int) -> tuple[int, int]:
        """The first and the last place with the fewest bytes."""
        some = crossing[low : high + 1]
        places = np.flatnonzero(some == some.min()) + low
        return int(places[0]), int(places[-1])
