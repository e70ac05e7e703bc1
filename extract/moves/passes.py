"""Gives each pass over a large tensor its own copy of it, so that no pass needs to keep it for the next.

A normalization reads its operand twice: for its statistics, and then to apply them. In between, the tensor
can stay in a stack of tiles, or be made again. The copies gain nothing until the later moves have tiled them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eopt.cost_models.meter import Works, with_more_work
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.bodies import plan_bodies
from eopt.extract.moves.branch import Branch
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.running import centring, pairs_at
from eopt.extract.tuning import (
    MAX_RECIPE_NODES,
    PASS_SETS,
    PASS_SHRINKAGE,
    SIMILAR_PRICES,
    WHOLE_SHARE,
    WORTH_PASSES,
)
from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits


class _Copy(NamedTuple):
    """The `recipe` makes the tensor again for these `readers`."""

    name: str
    readers: Sequence[Node]
    recipe: Sequence[Node]


def split_passes(branch: Branch) -> Sequence[Candidate]:
    space, goal, start = branch.space, branch.goal, branch.start
    best, onward = branch.best_from(start, branch.best), branch.without(plan_bodies)

    def wanted(find: Callable[[ScheduledGraph, Sequence[str]], Iterator[_Copy]]) -> list[_Copy]:
        if not space.can_gain(best, goal, least=WORTH_PASSES * (goal.budget is None)):
            return []
        scheduled = space.scheduled(start, goal)
        return list(find(scheduled, left_whole(scheduled, space.scheduled(best, goal))))

    for find in (_centred_twice, _viewed_twice):
        start = _copied(branch, start, copies) if (copies := wanted(find)) else start
    best = best if start is branch.start else onward.best_from(start, best)
    for copies in _cheapest_first(wanted(_made_twice), space.scheduled(start, goal)):
        other = _copied(branch, start, copies)
        if goal.is_too_slow(other.usage):
            break
        best = onward.best_from(other, best)
    return [best]


def _copied(branch: Branch, start: Candidate, copies: Sequence[_Copy]) -> Candidate:
    """Until they are in tiles the runtime merges the copies again, but tiles are priced from here."""
    scheduled = branch.space.scheduled(start, branch.goal)
    copied = branch.space.candidate(start, *_with_copies(scheduled, copies))
    added = _works(branch.space.scheduled(copied, branch.goal)) - _works(scheduled)
    return replace(
        copied, usage=with_more_work(replace(start.usage, nodes=copied.usage.nodes, overlaps=True), added)
    )


def _cheapest_first(copies: Sequence[_Copy], scheduled: ScheduledGraph) -> list[list[_Copy]]:
    """Ever larger sets, each with the copies that take up to some work for a byte."""
    graph, prices = scheduled.graph, list[float]()
    for name, _, recipe in copies:
        prices.append(sum(scheduled.copy_works(node).item(0) for node in recipe) / graph.type_of(name).nbytes)
    tops: list[float] = []
    for price in sorted(prices):
        if not tops or price > tops[-1]:
            tops.append(price * SIMILAR_PRICES)
    tops = [*tops[:-1][: PASS_SETS - 1], *tops[-1:]]
    return [[copy for copy, price in zip(copies, prices, strict=True) if price <= top] for top in tops]


def _works(scheduled: ScheduledGraph) -> Works:
    meter, graph = scheduled.context.meter, scheduled.graph
    return sum((meter.works(meter.workpiece(node, graph)) for node in graph.nodes), np.zeros(meter.columns))


def left_whole(untiled: ScheduledGraph, best: ScheduledGraph) -> list[str]:
    """The tensors that are large beside the best plan's peak, unless its tiles do without them."""
    least = WHOLE_SHARE * best.profile.max(initial=0)
    largest = max((buffer.size for buffer in best.liveness.buffers if not buffer.is_output), default=0)
    return [name for name, home in untiled.liveness.home.items() if 0 < least <= home.size <= 2 * largest]


def _viewed_twice(scheduled: ScheduledGraph, whole: Sequence[str]) -> Iterator[_Copy]:
    """A view may merge the tiled axis into others, where no region can end."""
    graph = scheduled.graph
    for name in whole:
        if (view := graph.producers[name]).op.kind in traits.RESHAPING and scheduled.may_copy(view):
            yield from (_Copy(name, readers, [view]) for readers in _passes(name, scheduled)[1:])


def _centred_twice(scheduled: ScheduledGraph, whole: Sequence[str]) -> Iterator[_Copy]:
    """A tensor that is centred for a second statistic along its longest axis, and for other readers too."""
    graph = scheduled.graph
    for node in map(graph.producers.__getitem__, whole):
        for _, centred, function, second in () if centring(node, graph) else pairs_at(node, graph)[:1]:
            sizes, left = (graph.type_of(n.outputs[0]).sizes for n in (centred, second))
            if (
                left[sizes.index(max(sizes))] == 1
                and scheduled.may_copy(centred)
                and scheduled.may_copy(function)
            ):
                for own, recipe in ((function, [centred]), (second, [centred, function])):
                    name = recipe[-1].outputs[0]
                    if others := [reader for reader in graph.consumers[name] if reader is not own]:
                        yield _Copy(name, others, recipe)


def _made_twice(scheduled: ScheduledGraph, whole: Sequence[str]) -> Iterator[_Copy]:
    graph = scheduled.graph
    for name in whole:
        if len(graph.consumers.get(name, ())) > 1 and (recipe := _recipe(name, scheduled)):
            yield from (_Copy(name, readers, recipe) for readers in _passes(name, scheduled)[1:])


def _passes(name: str, scheduled: ScheduledGraph) -> list[list[Node]]:
    """A reader starts a pass if it waits for something far smaller that the last made of the tensor."""
    graph, position = scheduled.graph, scheduled.liveness.position
    readers = [node for node in graph.consumers.get(name, ()) if node.op.kind not in traits.READS_SHAPE]
    size, passes, is_narrowed = graph.type_of(name).nbytes, [list[Node]()], dict[str, bool]()
    for node in graph.nodes[position[readers[0]] : position[readers[-1]] + 1] if readers else ():
        is_view = node in readers and node.op.kind in traits.VIEW  # which waits if its own readers do
        users = graph.consumers.get(node.outputs[0], ()) if is_view else [node]
        waits = any(is_narrowed.get(read) for user in users for read in user.reads)
        if node in readers:
            if waits and not any(pairs_at(node, graph)):
                passes, is_narrowed = [*passes, []], {}
            passes[-1].append(node)
            waits = False
        if node in readers or not is_narrowed.keys().isdisjoint(node.reads):
            is_narrowed |= {n: waits or graph.type_of(n).nbytes * PASS_SHRINKAGE <= size for n in node.writes}
    return passes


def _recipe(name: str, scheduled: ScheduledGraph) -> list[Node]:
    """The nodes that make a tensor again from far smaller ones and from weights, if there are such."""
    graph, recipe, pending = scheduled.graph, set[Node](), [name]
    size = graph.type_of(name).nbytes
    while pending:
        node = graph.producers.get(pending.pop())
        if node is None or not scheduled.may_copy(node) or len(recipe) >= MAX_RECIPE_NODES:
            return []
        if node not in recipe:
            recipe.add(node)
            computed = (read for read in node.reads if read in scheduled.liveness.home)
            pending += [read for read in computed if graph.type_of(read).nbytes * PASS_SHRINKAGE > size]
    return sorted(recipe, key=scheduled.liveness.position.__getitem__)


def _with_copies(scheduled: ScheduledGraph, copies: Sequence[_Copy]) -> tuple[Graph, list[Decision]]:
    """The copies for one node share what their recipes have in common."""
    graph, builder, decisions = scheduled.graph, scheduled.builder(), list[Decision]()
    due: dict[Node, list[_Copy]] = {}
    for copy in copies:
        due.setdefault(copy.readers[0], []).append(copy)
    reading: dict[Node, dict[str, str]] = {}
    for node in graph.nodes:
        fresh: dict[str, str] = {}
        for name, readers, recipe in due.get(node, ()):
            needed = [part for part in recipe if part.writes[0] not in fresh]
            builder.nodes += [builder.copy_of(part, fresh, "again") for part in needed]
            for reader in readers:
                reading.setdefault(reader, {})[name] = fresh[name]
            work = sum(scheduled.context.meter.node_work(part, graph) for part in needed)
            detail = f"is made again for {node.op.name} {node.writes[0]}, so that each pass can be tiled"
            decisions.append(Decision("recomputed", (name,), detail, graph.type_of(name).nbytes, work))
        scheduled.context.recomputable.update(fresh.values())
        builder.nodes.append(node.reading(reading[node]) if node in reading else node)
    return builder.graph().pruned(), decisions
