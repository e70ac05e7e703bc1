"""Plans the subgraphs of If, Loop and Scan nodes, each as a graph of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.branch import Branch, search
from eopt.extract.space import SearchSpace
from eopt.ir.graph import Graph


def plan_bodies(branch: Branch) -> Sequence[Candidate]:
    space, goal, start = branch.space, branch.goal, branch.start
    if not any(node.op.graphs for node in start.planned.nodes) or not space.can_gain(start, goal):
        return branch.go_on(start)
    context, keep_bits, decisions = space.context, space.scheduled(start, goal).keep_bits, list[Decision]()

    def planned(body: Graph, all_bits: bool) -> Graph:
        inner = goal.inside(start.usage, context.meter.usage(body), 1 + context.meter.arena_overhead)
        best = search(SearchSpace(context, body, body, all_bits), inner, branch.moves)
        context.names.reserve(best.graph)
        decisions.extend(best.decisions)
        return best.graph

    nodes = [
        node.with_graphs(partial(planned, all_bits=not keep_bits.isdisjoint(node.writes)))
        for node in start.planned.nodes
    ]
    other = space.candidate(start, replace(start.planned, nodes=nodes), decisions) if decisions else None
    best = branch.best_from(start, branch.best)
    return [branch.best_from(other, best) if other else best]
