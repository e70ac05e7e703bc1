"""Opens the way for tiles through a node that mixes an axis, such as a normalization over time.

It takes three changes, and none helps alone: select a form that has its statistics apart, give the
second pass a copy of the operand, and tile each pass along its own axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.bodies import plan_bodies
from eopt.extract.moves.branch import Branch
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.select.choose import Avoided, Selection
from eopt.extract.tuning import (
    BARRIER_SHARE,
    BARRIER_SHRINKAGE,
    MAX_RECIPE_NODES,
    UNSHARED_SHARE,
    WORTH_TILES,
)
from eopt.ir.egraph import OMITTED, Apply
from eopt.ir.graph import Graph, Node


def open_barriers(branch: Branch) -> Sequence[Candidate]:
    space, goal, best = branch.space, branch.goal, branch.best_from(branch.start, branch.best)
    if space.selection is None or not space.can_gain(best, goal, least=WORTH_TILES):
        return [best]
    level = space.scheduled(best, goal).profile.max(initial=0)
    if avoided := _barriers(space.scheduled(branch.start, goal), space.selection, level):
        start = space.start_from(space.selection.avoiding(avoided))
        graph, decisions = _unshared(space.scheduled(start, goal), level)
        if decisions:
            best = branch.without(plan_bodies).best_from(space.candidate(start, graph, decisions), best)
    return [best]


def _barriers(scheduled: ScheduledGraph, selection: Selection, level: float) -> Avoided:
    """The nodes that alone need about `level` bytes, mix their longest axis, and have another form."""
    graph, found = scheduled.graph, {}
    for node in graph.nodes:
        number = selection.egraph.class_of.get(node.outputs[0], OMITTED)
        if number in selection.taken and node.inputs and scheduled.own_bytes[node] > BARRIER_SHARE * level:
            offers = selection.offers[number]
            has_other_form = any(isinstance(o.node, Apply) and o.node.op.kind != node.op.kind for o in offers)
            if (
                has_other_form
                and _recipe(node.inputs[0], scheduled)
                and (taken := offers[selection.taken[number]].node)
            ):
                found[node] = number, taken
    facts = scheduled.context.tile_facts(graph, list(found))

    def mixes(node: Node) -> bool:
        sizes = graph.type_of(node.outputs[0]).sizes
        return (
            bool(sizes) and not facts[node].regroups and sizes.index(max(sizes)) not in facts[node].tiled_axes
        )

    return frozenset(found[node] for node in facts if mixes(node))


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
            pending += [read for read in computed if graph.type_of(read).nbytes * BARRIER_SHRINKAGE > size]
    return sorted(recipe, key=scheduled.liveness.position.__getitem__)


def _unshared(scheduled: ScheduledGraph, level: float) -> tuple[Graph, list[Decision]]:
    """The last reader of each tensor that takes much of `level` gets a copy of its own."""
    graph, builder = scheduled.graph, scheduled.builder()
    due: dict[Node, list[str]] = {}
    for name, readers in graph.consumers.items():
        if (
            len(readers) > 1
            and graph.type_of(name).nbytes > UNSHARED_SHARE * level
            and _recipe(name, scheduled)
        ):
            due.setdefault(max(readers, key=scheduled.liveness.position.__getitem__), []).append(name)
    decisions = []
    for node in graph.nodes:
        copies: dict[str, str] = {}
        for name in due.get(node, ()):
            recipe = _recipe(name, scheduled)
            builder.nodes += [builder.copy_of(part, copies, "again") for part in recipe]
            work = sum(scheduled.context.meter.node_work(part, graph) for part in recipe)
            detail = f"is made again for {node.op.name} {node.writes[0]}, so that each pass can be tiled"
            decisions.append(Decision("recomputed", (name,), detail, graph.type_of(name).nbytes, work))
        builder.nodes.append(node.reading(copies))
    return builder.graph(), decisions
