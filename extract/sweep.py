"""Sweeps the level that one pass aims at.

Repeated layers peak equally, so no single move helps. A level takes all the moves that reach it,
and the levels together trace the trade-off between memory and work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from eopt.cost_models import Usage
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.goals import Goal
from eopt.extract.moves import Mover, Proposal, Scene
from eopt.ir.graph import Graph

_RATIO = 0.7
_MAX_LEVELS = 48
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

    def best(self, goal: Goal) -> Candidate:
        """Builds the proposals that promise the most, and more of them while none fits a budget."""
        context, best = self._scene.context, self._start
        proposals = list(self._proposals)
        if goal.budget:
            levels = ((goal.budget - goal.growth(best.usage)) * margin for margin in _MARGINS)
            proposals += filter(None, (self._mover.at(level) for level in levels if 0 < level < self._top))
        distinct = {(p.reached, p.work_added): p for p in proposals}
        promises = {key: goal.rank(self._estimate(proposal)) for key, proposal in distinct.items()}
        for tried, key in enumerate(sorted(distinct, key=promises.__getitem__)):
            has_fit = goal.budget is None or goal.budget == 0 or goal.need(best.usage) <= goal.budget
            enough = (tried > context.effort and has_fit) or tried > 4 * (context.effort + 1)
            if enough or promises[key] >= goal.rank(best.usage) or not context.has_time():
                break
            if key not in self._built:
                self._built[key] = self._realize(*distinct[key].build())
            best = min(best, self._built[key], key=lambda candidate: goal.rank(candidate.usage))
        return best

    @cached_property
    def _proposals(self) -> list[Proposal]:
        context, proposals = self._scene.context, []
        reached, missed = self._top, 0.0
        while len(proposals) < _MAX_LEVELS and reached >= 1 and context.has_time():
            if not (proposal := self._mover.at(reached * _RATIO)):
                missed = reached * _RATIO
                break
            proposals.append(proposal)
            reached = min(reached * _RATIO, proposal.reached)
        for _ in range(1 + 2 * context.effort if missed else 0):
            if context.has_time() and (proposal := self._mover.at(level := math.sqrt(reached * missed))):
                proposals.append(proposal)
                reached = min(level, proposal.reached)
            else:
                missed = math.sqrt(reached * missed)
        return proposals + [
            p for level in self._mover.levels if level < self._top and (p := self._mover.at(level))
        ]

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
            work=usage.work + proposal.work_added,
            nodes=usage.nodes + proposal.nodes_added,
            node_bytes=usage.node_bytes + proposal.nodes_added * scene.context.runtime.bytes_per_node,
        )
