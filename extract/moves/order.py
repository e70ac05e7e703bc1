"""Orders in which a graph could run. None is best everywhere, so the planner tries them all."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.tile import tile
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.space import SearchSpace
from eopt.extract.tuning import NEGLIGIBLE
from eopt.ir.graph import Node
from eopt.ir.order import depth_first, post_order


def reorder(branch: Branch) -> Sequence[Candidate]:
    space, goal, start = branch.space, branch.goal, branch.start
    if tile in branch.passed and space.rank_at_floor(start, goal) >= branch.to_beat:
        return [start]  # only tiles get below the floor
    if goal.budget is None and not space.can_gain(start, goal):
        return branch.go_on(start)
    scheduled = space.scheduled(start, goal)
    return branch.go_on(space.once((reorder, scheduled), lambda: _in_best_order(start, scheduled, space)))


def _in_best_order(start: Candidate, scheduled: ScheduledGraph, space: SearchSpace) -> Candidate:
    def held(plan: Candidate) -> int:
        return plan.usage.peak_bytes if scheduled.with_outputs else plan.usage.working_bytes

    best, top = start, (lowest := scheduled.profile.max(initial=0))
    for order in _orders(scheduled):
        if lowest <= scheduled.floor:
            break
        other = replace(scheduled, graph=replace(scheduled.graph, nodes=order))
        if (peak := other.profile.max(initial=0)) < lowest * (1 - NEGLIGIBLE):
            moved = space.candidate(start, other.graph, [Decision("reordered", (), "", int(top - peak), 0)])
            if held(moved) < held(best):
                best, lowest = moved, peak
    return best


def _orders(scheduled: ScheduledGraph) -> Iterator[list[Node]]:
    graph = scheduled.graph
    yield depth_first(graph, graph.nodes)
    yield depth_first(graph, graph.nodes[::-1])
    yield _hungriest_first(scheduled)
    yield _most_freed_first(scheduled)


def _made(node: Node, scheduled: ScheduledGraph) -> int:
    homes = (scheduled.liveness.home.get(name) for name in node.writes)
    return sum(home.size for home, name in zip(homes, node.writes, strict=True) if home and home.name == name)


def _hungriest_first(scheduled: ScheduledGraph) -> list[Node]:
    """Depth first, starting with the operand that needs the most beyond what it leaves (Sethi-Ullman)."""
    graph = scheduled.graph
    needs: dict[Node, int] = {}
    leaves: dict[Node, int] = {}
    for node in graph.nodes:
        sources = dict.fromkeys(graph.producers[name] for name in node.reads if name in graph.producers)
        held = peak = 0
        for source in sorted(sources, key=lambda source: leaves[source] - needs[source]):
            peak, held = max(peak, held + needs[source]), held + leaves[source]
        needs[node] = max(peak, held + _made(node, scheduled))
        leaves[node] = sum(
            scheduled.liveness.home[name].size for name in node.writes if name in scheduled.liveness.home
        )
    position = scheduled.liveness.position
    return post_order(graph, lambda nodes: sorted(nodes, key=lambda n: (needs[n] - leaves[n], -position[n])))


def _most_freed_first(scheduled: ScheduledGraph) -> list[Node]:
    """Keeps the order, except that a node which frees at least what it takes runs as soon as it can."""
    graph, liveness = scheduled.graph, scheduled.liveness
    homes = {node: {h.name: h for h in map(liveness.home.get, node.reads) if h} for node in graph.nodes}
    readers: dict[str, dict[Node, None]] = {}
    for node, read in homes.items():
        for name in read:
            readers.setdefault(name, {})[node] = None
    waiting = {node: len({name for name in node.reads if name in graph.producers}) for node in graph.nodes}
    ready: list[tuple[bool, int]] = []

    gain = {node: -_made(node, scheduled) for node in graph.nodes}

    def has_one_reader_left(name: str) -> Node:
        last = next(iter(readers[name]))
        gain[last] += 0 if homes[last][name].is_output else homes[last][name].size
        return last

    def offer(node: Node) -> None:
        is_eager = bool(homes[node]) and (gain[node] >= 0 or node.op.kind == "Shape")
        heapq.heappush(ready, (not is_eager, liveness.position[node]))

    for name in [name for name, some in readers.items() if len(some) == 1]:
        has_one_reader_left(name)
    for node in graph.nodes:
        if not waiting[node]:
            offer(node)
    order: dict[Node, None] = {}
    while ready:
        if (node := graph.nodes[heapq.heappop(ready)[1]]) in order:
            continue
        order[node] = None
        for name in homes[node]:
            del readers[name][node]
            if len(readers[name]) == 1 and not waiting[last := has_one_reader_left(name)]:
                offer(last)
        for reader in (reader for name in node.writes for reader in graph.consumers.get(name, ())):
            waiting[reader] -= 1
            if not waiting[reader]:
                offer(reader)
    return list(order)
