"""Sweeps the level that one move aims at.

Repeated layers peak equally, so no single change helps. A level takes all the changes that reach it,
and the levels together trace the trade-off between memory and work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from eopt.cost_models import Usage
from eopt.cost_models.meter import with_more_work
from eopt.extract.decisions import Candidate, Proposal
from eopt.extract.goals import Goal
from eopt.extract.moves.branch import Branch
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.space import SearchSpace
from eopt.extract.tuning import BUDGET_MARGINS, CLOSE_ENOUGH, LEVEL_RATIO, MAX_LEVELS, NEGLIGIBLE, STEEP_WORK


class LevelSearch(Protocol):
    """Proposes ways to bring one graph down to a level. It may know some `levels` to be worth trying."""

    scheduled: ScheduledGraph
    levels: Sequence[float]

    def at(self, level: float) -> Proposal | None:
        """The cheapest changes found that keep every step at or under `level`, if there are any."""


def swept(
    branch: Branch,
    start: Candidate,
    searcher: Callable[[ScheduledGraph], LevelSearch],
    to_beat: float = math.inf,
    least: float = NEGLIGIBLE,
) -> Candidate:
    """The best plan over all levels. It is `start` if no level could gain `least`."""
    space, goal = branch.space, branch.goal
    if not space.can_gain(start, goal, to_beat, least):
        return start
    scheduled = space.scheduled(start, goal)
    sweep = space.once((searcher, scheduled), lambda: Sweep(start, searcher(scheduled), space))
    best = sweep.best(goal, to_beat)
    if goal.is_fit and goal.budget and best.usage.work > STEEP_WORK * start.usage.work:
        # Estimates are rough, so the leanest plan that is still quick may fit after all.
        return goal.best_of(best, sweep.best(replace(goal, budget=0), math.inf))
    return best


class Sweep:
    def __init__(self, start: Candidate, search: LevelSearch, space: SearchSpace) -> None:
        self._start, self._scheduled, self._search, self._space = start, search.scheduled, search, space
        self._top = float(self._scheduled.profile.max(initial=0))
        self._built: dict[tuple[float, float], Candidate] = {}

    def best(self, goal: Goal, to_beat: float) -> Candidate:
        """Builds the proposals that promise the most, and more of them while none fits a budget."""
        context, best = self._scheduled.context, self._start
        offered = (p for p in self._proposals(goal, to_beat) if self._is_offered(p, goal))
        distinct = {(p.reached, p.work_added): p for p in offered}
        promises = {key: goal.rank(self._estimate(proposal)) for key, proposal in distinct.items()}
        for tried, key in enumerate(sorted(distinct, key=promises.__getitem__)):
            # A plan that turns out as estimated cannot be beaten by one that promises less.
            tolerance = 0 if best is self._start or goal.budget else context.close_enough
            settled = promises[key] >= min(goal.rank(best.usage), to_beat) - tolerance
            if settled or tried > context.effort * (4 if goal.budget else 1) or not context.has_time():
                break
            if key not in self._built:
                self._built[key] = self._build(distinct[key])
            if not (distinct[key].overlap and goal.is_too_slow(self._built[key].usage)):
                best = goal.best_of(best, self._built[key])
        return best

    def _build(self, proposal: Proposal) -> Candidate:
        usage = replace(self._start.usage, overlaps=proposal.overlap or self._start.usage.overlaps)
        return self._space.candidate(replace(self._start, usage=usage), *proposal.build())

    def _is_offered(self, proposal: Proposal, goal: Goal) -> bool:
        return not (proposal.overlap and goal.is_too_slow(self._estimate(proposal)))

    def _proposals(self, goal: Goal, to_beat: float) -> list[Proposal]:
        """Lowers the level until it cannot be reached, or its work alone is more than could pay."""
        context, start = self._scheduled.context, self._start.usage
        levels = list(self._search.levels)
        if goal.budget:
            levels += [self._level_within(goal.room_for_tensors(start)) * margin for margin in BUDGET_MARGINS]
        proposals = [p for level in levels if 0 < level < self._top and (p := self._search.at(level))]
        to_beat = min(
            [to_beat, *(goal.rank(self._estimate(p)) for p in proposals if self._is_offered(p, goal))]
        )
        reached, missed, halvings = self._top, 0.0, 2 * context.effort
        for _ in range(MAX_LEVELS):
            if reached < 1 or (missed and not halvings) or not context.has_time():
                break
            level = math.sqrt(reached * missed) if missed else reached * LEVEL_RATIO
            halvings -= bool(missed)
            if (proposal := self._search.at(level)) is None:
                missed = level
                continue
            proposals.append(proposal)
            reached = min(level, proposal.reached)
            if self._is_offered(proposal, goal):
                to_beat = min(to_beat, goal.rank(self._estimate(proposal)))
            if goal.rank(self._estimate(replace(proposal, reached=missed))) >= to_beat:
                break
        return [*proposals, *self._between(proposals, goal)]

    def _level_within(self, room: int) -> float:
        if self._scheduled.with_outputs:
            return room
        overhead = self._scheduled.context.meter.arena_overhead
        return (room - self._scheduled.liveness.output_bytes) / (1 + overhead)

    def _between(self, proposals: Sequence[Proposal], goal: Goal) -> list[Proposal]:
        """The step below the best level may have passed over one that costs far less to reach."""

        def rank(proposal: Proposal) -> float:
            return goal.rank(self._estimate(proposal))

        best = min((p for p in proposals if self._is_offered(p, goal)), key=rank, default=None)
        lower = [other.reached for other in proposals if best and other.reached < best.reached]
        if not (best and lower and self._scheduled.context.effort):
            return []
        if goal.is_fit:
            return list(self._bisected(max(lower), best, rank))
        level = max(lower) ** 0.75 * best.reached**0.25
        is_promising = rank(replace(best, reached=level)) < rank(best) - CLOSE_ENOUGH
        return [found] if is_promising and (found := self._search.at(level)) else []

    def _bisected(self, low: float, best: Proposal, rank: Callable[[Proposal], float]) -> Iterator[Proposal]:
        """Ever better proposals below the best one. A fit may hang on the last few percent."""
        high = best.reached
        for _ in range(3 * self._scheduled.context.effort):
            found = self._search.at(level := math.sqrt(low * high))
            if found and rank(found) < rank(best):
                best, high = found, min(level, found.reached)
                yield best
            else:
                low = level

    def _estimate(self, proposal: Proposal) -> Usage:
        usage, scheduled = self._start.usage, self._scheduled
        peak, outputs = proposal.reached, scheduled.liveness.output_bytes
        if not scheduled.with_outputs:
            peak = min(max(peak, outputs), usage.peak_bytes)
        added = proposal.works_added
        if added is None:
            added = np.array(usage.range_work) * (proposal.work_added / max(usage.work, 1))
        return replace(
            with_more_work(usage, added),
            peak_bytes=int(peak),
            overlaps=usage.overlaps or proposal.overlap,
            working_bytes=scheduled.context.meter.working_bytes(peak, proposal.reached, outputs),
            loaded_bytes=usage.loaded_bytes + proposal.loaded_added,
            copied_bytes=usage.copied_bytes + proposal.copied_added,
            nodes=usage.nodes + proposal.nodes_added,
            node_bytes=usage.node_bytes + proposal.nodes_added * scheduled.context.meter.bytes_per_node,
        )
