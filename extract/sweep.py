"""Sweeps the level that one pass aims at.

Repeated layers peak equally, so no single move helps. A level takes all the moves that reach it,
and the levels together trace the trade-off between memory and work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from eopt.cost_models import Usage
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.goals import Goal
from eopt.extract.moves import Mover, Proposal, Scene
from eopt.ir.graph import Graph

_RATIO = 0.7
_MAX_LEVELS = 48
# Once one plan is built, another is built only if it promises a score this much lower.
CLOSE_ENOUGH = 0.01
# Estimates are rough, so a plan that must fit is also aimed this far under its budget.
_MARGINS = 1, 0.95, 0.85


class Sweep:
    def __init__(
        self,
        start: Candidate,
        scene: Scene,
        mover: Mover,
        realize: Callable[[Graph, Sequence[Decision]], Candidate],
    ) -> None:
        self._start, self._scene, self._mover, self._realize = start, scene, mover, realize
        self._top = float(scene.profile.max(initial=0))
        self._built: dict[tuple[float, float], Candidate] = {}

    def best(self, goal: Goal, to_beat: float) -> Candidate:
        """Builds the proposals that promise the most, and more of them while none fits a budget."""
        context, best = self._scene.context, self._start
        distinct = {(p.reached, p.work_added): p for p in self._proposals(goal, to_beat)}
        promises = {key: goal.rank(self._estimate(proposal)) for key, proposal in distinct.items()}
        for tried, key in enumerate(sorted(distinct, key=promises.__getitem__)):
            # A plan that turns out as estimated cannot be beaten by one that promises less.
            settled = promises[key] >= min(goal.rank(best.usage), to_beat) - self._tolerance(best, goal)
            if settled or tried > context.effort * (4 if goal.budget else 1) or not context.has_time():
                break
            if key not in self._built:
                self._built[key] = self._realize(*distinct[key].build())
            best = goal.best_of(best, self._built[key])
        return best

    def _tolerance(self, best: Candidate, goal: Goal) -> float:
        return (
            0
            if best is self._start or goal.budget
            else CLOSE_ENOUGH / max(self._scene.context.effort, 1) ** 2
        )

    def _proposals(self, goal: Goal, to_beat: float) -> list[Proposal]:
        """Lowers the level until it cannot be reached, or its work alone is more than could pay."""
        context, start = self._scene.context, self._start.usage
        levels = list(self._mover.levels)
        if goal.budget:
            levels += [(goal.budget - goal.growth(start)) * margin for margin in _MARGINS]
        proposals = [p for level in levels if 0 < level < self._top and (p := self._mover.at(level))]
        reached, missed, halvings = self._top, 0.0, 2 * context.effort
        for _ in range(_MAX_LEVELS):
            if reached < 1 or (missed and not halvings) or not context.has_time():
                break
            level = math.sqrt(reached * missed) if missed else reached * _RATIO
            halvings -= bool(missed)
            if (proposal := self._mover.at(level)) is None:
                missed = level
                continue
            proposals.append(proposal)
            reached = min(level, proposal.reached)
            to_beat = min(to_beat, *(goal.rank(self._estimate(other)) for other in proposals))
            if goal.rank(self._estimate(replace(proposal, reached=missed))) >= to_beat:
                break
        return [*proposals, *self._between(proposals, goal)]

    def _between(self, proposals: Sequence[Proposal], goal: Goal) -> list[Proposal]:
        """The step below the best level may have passed over one that costs far less to reach."""

        def rank(proposal: Proposal) -> float:
            return goal.rank(self._estimate(proposal))

        best = min(proposals, key=rank, default=None)
        lower = [other.reached for other in proposals if best and other.reached < best.reached]
        if not (best and lower and self._scene.context.effort):
            return []
        level = max(lower) ** 0.75 * best.reached**0.25
        is_promising = rank(replace(best, reached=level)) < rank(best) - CLOSE_ENOUGH
        return [found] if is_promising and (found := self._mover.at(level)) else []

    def _estimate(self, proposal: Proposal) -> Usage:
        usage, scene = self._start.usage, self._scene
        peak = proposal.reached
        if not scene.with_outputs:
            outputs = sum(buffer.size for buffer in scene.plan.buffers if buffer.is_output)
            peak = min(max(peak, outputs), usage.peak_bytes)
        return replace(
            usage,
            peak_bytes=int(peak),
            working_bytes=scene.context.meter.working_bytes(peak, proposal.reached),
            loaded_bytes=usage.loaded_bytes + proposal.loaded_added,
            work=usage.work + proposal.work_added,
            nodes=usage.nodes + proposal.nodes_added,
            node_bytes=usage.node_bytes + proposal.nodes_added * scene.context.runtime.bytes_per_node,
        )
