"""Selects another form for a large node that cannot be cut along its longest axis.

Causal attention gets its mask as an operand. A normalization over time gets its statistics apart, and its
second pass a copy of the operand. Such changes pay only once the later moves have tiled the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.bodies import plan_bodies
from eopt.extract.moves.branch import Branch
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.select.choose import Avoided, Selection
from eopt.extract.tuning import (
    BARRIER_ROUNDS,
    BARRIER_SHARE,
    BARRIER_SHRINKAGE,
    MAX_RECIPE_NODES,
    UNSHARED_SHARE,
    WORTH_TILES,
)
from eopt.ir.egraph import OMITTED, Apply, ENode
from eopt.ir.graph import Graph, Node


def open_barriers(branch: Branch) -> Sequence[Candidate]:
    space, goal, best = branch.space, branch.goal, branch.best_from(branch.start, branch.best)
    if space.selection is None or not space.can_gain(best, goal, least=WORTH_TILES):
        return [best]
    level = space.scheduled(best, goal).profile.max(initial=0)
    start, selection, avoided = branch.start, space.selection, Avoided()
    for _ in range(BARRIER_ROUNDS):
        if (found := _barriers(space.scheduled(start, goal), selection, level)) <= avoided:
            break
        selection = space.selection.avoiding(avoided := avoided | found)
        start = space.start_from(selection)
    if not avoided:
        return [best]
    graph, decisions = _unshared(space.scheduled(start, goal), level)
    opened = space.candidate(start, graph, decisions) if decisions else start
    return [branch.without(plan_bodies).best_from(opened, best)]


def _barriers(scheduled: ScheduledGraph, selection: Selection, level: float) -> Avoided:
    """The nodes that alone need about `level` bytes, mix their longest axis, and have another form.

    Tiles gain only if the bytes are the kernel's workspace, or if the operand can be made again in them.
    """
    graph, found = scheduled.graph, {}
    for step, node in enumerate(graph.nodes):
        own, inside = scheduled.own_bytes[node], scheduled.liveness.inside.get(step, 0)
        is_large = node.inputs and not node.op.graphs and own > BARRIER_SHARE * level
        ways = _ways_of(node, selection) if is_large else []
        if ways and (inside > BARRIER_SHARE * own or _recipe(node.inputs[0], scheduled)):
            found[node] = ways
    facts = scheduled.context.tile_facts(graph, list(found))

    def mixes(node: Node) -> bool:
        sizes, known = graph.type_of(node.outputs[0]).sizes, facts[node]
        return bool(sizes) and not known.regroups and sizes.index(max(sizes)) not in known.tiled_axes

    return frozenset(way for node in facts if mixes(node) for way in found[node])


def _ways_of(node: Node, selection: Selection) -> list[tuple[int, ENode]]:
    """The e-nodes that give the node's results as it does, if each result has another form too."""
    ways = []
    for number in (selection.class_of.get(name, OMITTED) for name in node.writes):
        if number in selection.taken:
            nodes = [offer.node for offer in selection.offers[number] if offer.node]
            taken = selection.offers[number][selection.taken[number]].node
            alike = [n for n in nodes if n == taken or not isinstance(n, Apply) or n.op == node.op]
            if len(alike) == len(nodes):
                return []
            ways += [(number, way) for way in alike]
    return ways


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
