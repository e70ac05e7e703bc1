"""Plans the subgraphs of If, Loop and Scan nodes, each as a graph of its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.branch import Branch, Move, search
from eopt.extract.moves.recompute import recompute
from eopt.extract.space import SearchSpace
from eopt.extract.tuning import WORTH_TILES
from eopt.ir.graph import Graph, Node
from eopt.ir.tiles import tile_graphs


def plan_bodies(branch: Branch) -> Sequence[Candidate]:
    start = branch.start
    holders = {node for node in start.planned.nodes if node.op.graphs}
    if not holders or not branch.space.can_gain(start, branch.goal):
        return branch.go_on(start)
    other = _with_bodies_planned(branch, start, holders, branch.moves)
    best = branch.best_from(start, branch.best)
    return [branch.best_from(other, best) if other else best]


def recompute_inside_tiles(branch: Branch) -> Sequence[Candidate]:
    """A tile of a training step holds its forward tensors until the backward pass reads them."""
    goal, start = branch.goal, branch.goal.best_of(*branch.plans)
    with_totals = {node for node in start.planned.nodes if tile_graphs(node) and any(node.inputs[2:])}
    if not with_totals or not branch.space.can_gain(start, goal, branch.to_beat, WORTH_TILES):
        return branch.go_on(*branch.plans)
    branch.space.context.names.reserve(start.planned)
    other = _with_bodies_planned(branch, start, with_totals, (recompute,))
    return branch.go_on(*branch.plans, goal.best_of(start, other or start))


def _with_bodies_planned(
    branch: Branch, start: Candidate, holders: Collection[Node], moves: tuple[Move, ...]
) -> Candidate | None:
    space, goal = branch.space, branch.goal
    context, keep_bits, decisions = space.context, space.scheduled(start, goal).keep_bits, list[Decision]()

    def planned(holder: Node, body: Graph) -> Graph:
        usage, all_bits = context.meter.usage(body), not keep_bits.isdisjoint(holder.writes)
        inner = goal.inside(start.usage, usage, 1 + context.meter.arena_overhead)
        if goal.budget and goal.bounds_tensors and tile_graphs(holder):  # the totals stay beside the tile
            inner = replace(inner, budget=max(goal.budget - goal.need(start.usage) + usage.peak_bytes, 0))
        best = search(SearchSpace(context, body, body, all_bits), inner, moves)
        context.names.reserve(best.graph)
        decisions.extend(best.decisions)
        return best.graph

    nodes = [
        node.with_graphs(partial(planned, node)) if node in holders else node for node in start.planned.nodes
    ]
    return space.candidate(start, replace(start.planned, nodes=nodes), decisions) if decisions else None
