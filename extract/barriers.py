"""Opens the way for tiles through a node that mixes an axis, such as a normalization over time.

It takes three moves, and none helps alone: select a form that has its statistics apart, give the
second pass a copy of the operand, and tile each pass along its own axis.
"""

from __future__ import annotations

from dataclasses import replace

from eopt.extract.decisions import Decision
from eopt.extract.moves import Scene
from eopt.extract.recompute import MAX_RECIPE_NODES
from eopt.extract.select.choose import Avoided, Selection
from eopt.ir.egraph import OMITTED, Apply
from eopt.ir.graph import Graph, Node

# A copy is worth making only from operands that are this many times smaller.
_SHRINKAGE = 8


def barriers(scene: Scene, selection: Selection, level: float) -> Avoided:
    """The nodes that alone need about `level` bytes, mix their longest axis, and have another form."""
    graph, found = scene.graph, {}
    for node in graph.nodes:
        number = selection.egraph.class_of.get(node.outputs[0], OMITTED)
        if number in selection.taken and node.inputs and 2 * scene.own_bytes[node] > level:
            offers = selection.offers[number]
            has_other_form = any(isinstance(o.node, Apply) and o.node.op.kind != node.op.kind for o in offers)
            if (
                has_other_form
                and _recipe(node.inputs[0], scene)
                and (taken := offers[selection.taken[number]].node)
            ):
                found[node] = number, taken
    facts = scene.context.tile_facts(graph, list(found))

    def mixes(node: Node) -> bool:
        sizes = graph.type_of(node.outputs[0]).sizes
        return (
            bool(sizes) and not facts[node].regroups and sizes.index(max(sizes)) not in facts[node].tiled_axes
        )

    return frozenset(found[node] for node in facts if mixes(node))


def _recipe(name: str, scene: Scene) -> list[Node]:
    """The nodes that make a tensor again from far smaller ones and from weights, if there are such."""
    graph, recipe, pending = scene.graph, set[Node](), [name]
    size = graph.type_of(name).nbytes
    while pending:
        node = graph.producers.get(pending.pop())
        if node is None or not scene.may_copy(node) or len(recipe) >= MAX_RECIPE_NODES:
            return []
        if node not in recipe:
            recipe.add(node)
            computed = (read for read in node.reads if read in scene.plan.home)
            pending += [read for read in computed if graph.type_of(read).nbytes * _SHRINKAGE > size]
    return sorted(recipe, key=scene.plan.position.__getitem__)


def unshared(scene: Scene, level: float) -> tuple[Graph, list[Decision]]:
    """The last reader of each tensor that takes much of `level` gets a copy of its own."""
    graph, context = scene.graph, scene.context
    names, types = context.names_beside(graph), dict(graph.types)
    due: dict[Node, list[str]] = {}
    for name, readers in graph.consumers.items():
        if len(readers) > 1 and 4 * graph.type_of(name).nbytes > level and _recipe(name, scene):
            due.setdefault(max(readers, key=scene.plan.position.__getitem__), []).append(name)
    nodes, decisions = [], []
    for node in graph.nodes:
        copies: dict[str, str] = {}
        for name in due.get(node, ()):
            recipe = _recipe(name, scene)
            for part in recipe:
                for old in part.writes:
                    copies[old] = names.fresh(f"{old}_again")
                    types[copies[old]] = graph.type_of(old)
                nodes.append(part.renamed(copies))
            work = sum(context.meter.node_work(part, graph) for part in recipe)
            detail = f"is made again for {node.op.name} {node.writes[0]}, so that each pass can be tiled"
            decisions.append(Decision("recomputed", (name,), detail, graph.type_of(name).nbytes, work))
        nodes.append(node.reading(copies))
    return replace(graph, nodes=nodes, types=types), decisions
