"""Selects another form for a large node that cannot be cut along its longest axis.

Causal attention gets its mask as an operand, and a normalization has its statistics spelled out. Such forms
are dearer, and pay only once the later moves have tiled them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from eopt.extract.decisions import Candidate
from eopt.extract.moves.bodies import plan_bodies
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.passes import left_whole
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.select.choose import Avoided, Selection
from eopt.extract.tuning import BARRIER_KINDS, BARRIER_ROUNDS, BARRIER_SHARE, WORTH_TILES
from eopt.ir.egraph import OMITTED, Apply, ENode, Pick
from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits


def open_forms(branch: Branch) -> Sequence[Candidate]:
    space, goal, best = branch.space, branch.goal, branch.best_from(branch.start, branch.best)
    if space.selection is None or not space.can_gain(best, goal, least=WORTH_TILES):
        return [best]
    level = (tiled := space.scheduled(best, goal)).profile.max(initial=0)
    kinds: dict[str, None] = {}

    def opened(left_out: str) -> Candidate | None:
        assert space.selection
        start, selection, avoided = branch.start, space.selection, Avoided()
        for _ in range(BARRIER_ROUNDS):
            untiled = space.scheduled(start, goal)
            barriers = _barriers(untiled, selection, level, set(left_whole(untiled, tiled)))
            kinds.update({} if avoided else dict.fromkeys(node.op.kind for node in barriers))
            # A look-up is as far as a barrier can be opened.
            closed = (
                node for node in barriers if node.op.kind != left_out and node.op.kind not in traits.LOOKUP
            )
            found = frozenset(way for node in closed for way in barriers[node])
            if found <= avoided:
                break
            selection = space.selection.avoiding(avoided := avoided | found)
            start = space.start_from(selection)
        return start if avoided else None

    # One kind's other form may be what opens the way, and another's only slower.
    starts = [opened(""), *(opened(kind) for kind in list(kinds) if 1 < len(kinds) <= BARRIER_KINDS)]
    for start in filter(None, starts):
        best = branch.without(plan_bodies).best_from(start, best)
    return [best]


def _barriers(
    scheduled: ScheduledGraph, selection: Selection, level: float, whole: Collection[str]
) -> dict[Node, list[tuple[int, ENode]]]:
    """The nodes that mix their longest axis and have another form.

    They count if their operand is left `whole`, or if their workspace or what they pick from is
    about `level` bytes.
    """
    graph, found = scheduled.graph, {}
    for step, node in enumerate(graph.nodes):
        own, inside = scheduled.own_bytes[node], scheduled.liveness.inside.get(step, 0)
        has_workspace = own > BARRIER_SHARE * level and inside > BARRIER_SHARE * own
        is_pick = own > BARRIER_SHARE * level and node.op.kind in traits.PICK
        is_large = (
            node.inputs and not node.op.graphs and (has_workspace or is_pick or node.inputs[0] in whole)
        )
        if is_large and (ways := _ways_of(node, graph, selection)):
            found[node] = ways
    facts = scheduled.context.tile_facts(graph, list(found))

    def mixes(node: Node) -> bool:
        operand, result = (graph.type_of(names[0]).sizes for names in (node.inputs, node.outputs))
        kept = {axis: own for axis, own in facts[node].tiled_axes.items() if axis >= 0}
        if facts[node].regroups or not (operand and result):
            return False
        is_cut = operand.index(max(operand)) in {own.axes[0] for own in kept.values()}
        return result.index(max(result)) not in kept or (node.op.kind in traits.PICK and not is_cut)

    return {node: found[node] for node in facts if mixes(node)}


def _ways_of(node: Node, graph: Graph, selection: Selection) -> list[tuple[int, ENode]]:
    """The e-nodes that give the node's results as it does, if each result has another form too."""

    def is_alike(way: ENode) -> bool:
        if not isinstance(way, Pick):
            return not isinstance(way, Apply) or way.op == node.op
        bundle = selection.egraph.classes[way.children[0]]
        return bundle.types[0].shape == graph.type_of(node.outputs[0]).shape and any(
            map(is_alike, bundle.nodes)
        )

    ways = []
    for number in (selection.class_of.get(name, OMITTED) for name in node.writes):
        if number in selection.taken:
            nodes = [offer.node for offer in selection.offers[number] if offer.node]
            taken = selection.offers[number][selection.taken[number]].node
            alike = [way for way in nodes if way == taken or is_alike(way)]
            if len(alike) == len(nodes):
                return []
            ways += [(number, way) for way in alike]
    return ways
