"""What the planner is after: the best score, or the least work within a budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from eopt.cost_models import CostModel, Usage
from eopt.cost_models.meter import Works
from eopt.extract.decisions import Candidate
from eopt.extract.tuning import DEAREST_REPEATS, FIT_RANGE_SHARE, FLOOR_WORK_WEIGHT
from eopt.ir.errors import BudgetError
from eopt.ir.host.units import flag_bytes, format_bytes
from eopt.ir.liveness import as_run
from eopt.ir.targets.target import Target

_OVER_BUDGET = 1e3  # above the logarithm of any work
_FORBIDDEN = 1e30  # above any score
_OF_WEIGHTS = "stored_bytes", "loaded_bytes", "mapped_bytes", "copied_bytes"


@dataclass(frozen=True)
class Doubt:
    """An `arena` may be smaller than predicted, so that only a share of what a plan saves in it is `sure`."""

    arena: int
    sure: float

    def at_worst(self, usage: Usage) -> Usage:
        saved = max(self.arena - usage.working_bytes, 0)
        return replace(usage, working_bytes=usage.working_bytes + int((1 - self.sure) * saved))


@dataclass(frozen=True)
class Goal:
    """`stored_before` is the input's weights, and `works_before` its work at each size.

    A subgraph is ranked with what stays `outside` it, whose arena takes `arena_factor` for each byte of its
    peak. The budget of a fit is for private memory.
    """

    cost: CostModel
    stored_before: int
    budget: int | None = None
    outside: Usage | None = None
    works_before: tuple[float, ...] = ()
    is_fit: bool = False
    doubt: Doubt | None = None
    arena_factor: float = 1

    @property
    def bounds_tensors(self) -> bool:
        """Whether the live tensors count, and nothing that the runtime adds to them."""
        return self.budget is not None and not self.is_fit

    def inside(self, whole: Usage, body: Usage, arena_factor: float) -> Goal:
        """For one subgraph of a plan."""
        outside = replace(whole, **{name: getattr(whole, name) - getattr(body, name) for name in _OF_WEIGHTS})
        outside = replace(outside, working_bytes=whole.working_bytes - int(arena_factor * body.peak_bytes))
        return replace(self, outside=outside, works_before=body.range_work, arena_factor=arena_factor)

    def _with_outside(self, usage: Usage) -> Usage:
        if self.outside is None:
            return usage
        weights = {name: getattr(usage, name) + getattr(self.outside, name) for name in _OF_WEIGHTS}
        working = self.outside.working_bytes + int(self.arena_factor * usage.peak_bytes)
        return replace(usage, working_bytes=max(working, usage.peak_bytes), **weights)

    def growth(self, usage: Usage) -> int:
        """In weights. A fit has those that are folded at load in its private memory already."""
        outside = self.outside.stored_bytes if self.outside else 0
        weights = usage.stored_bytes if self.is_fit else max(usage.stored_bytes, usage.loaded_bytes)
        return max(weights + outside - self.stored_before, 0)

    def need(self, usage: Usage) -> int:
        """What a budget bounds. Without the growth, folding every weight would meet any budget."""
        return (self._with_outside(usage).private_bytes if self.is_fit else usage.peak_bytes) + self.growth(
            usage
        )

    def room_for_tensors(self, usage: Usage) -> int:
        """What the budget leaves for the peak, or under a fit for the arena."""
        idle = replace(usage, peak_bytes=0, working_bytes=0, folding_bytes=0, spike_bytes=0)
        return (self.budget or 0) - self.need(idle)

    def room_for_weights(self, usage: Usage) -> int:
        return (self.budget or 0) - (self.need(usage) if self.is_fit else usage.peak_bytes)

    def require_within(self, plan: Candidate, budget: int, target: Target) -> None:
        if (need := self.need(plan.usage)) <= budget:
            return
        held = holding_the_peak(plan, target)
        if growth := self.growth(plan.usage):
            held.append(f"growth in weights ({format_bytes(growth)})")
        raise BudgetError(
            f"no plan fits in {format_bytes(budget)}. The lowest peak reached is {format_bytes(need)} "
            f"(--budget {flag_bytes(need)}), held up by {', '.join(held)}"
        )

    def best_of(self, *candidates: Candidate) -> Candidate:
        """Ties go to the first."""
        return min(candidates, key=lambda candidate: self.rank(candidate.usage))

    def rank(self, usage: Usage) -> float:
        """Lower is better. A plan that the back end can run beats any that it cannot."""
        own = self._rank_if_allowed(usage)
        return own + _FORBIDDEN * math.log1p(usage.forbidden_nodes) if usage.forbidden_nodes else own

    def _rank_if_allowed(self, usage: Usage) -> float:
        if self.budget is None:
            usage = self.doubt.at_worst(usage) if self.doubt else usage
            return self.cost.score(self.beside_input(self._with_outside(usage)))
        if (need := self.need(usage)) > self.budget:
            return _OVER_BUDGET + math.log1p(need) + self.is_fit * FLOOR_WORK_WEIGHT * math.log1p(usage.work)
        fitting = math.log1p(usage.work) + 1e-9 * math.log1p(need)
        if self.is_fit:
            fitting += FIT_RANGE_SHARE * math.log1p(max(0, *self.cost.slowdowns(self.beside_input(usage))))
        return fitting

    def is_too_slow(self, usage: Usage) -> bool:
        """For repeated work, of which there can always be less. The objective's charge stops growing here."""
        if self.budget is not None:
            return False
        before = self.works_before
        as_quick = replace(usage, work=before[0], range_work=before) if before else usage
        return self.rank(replace(usage, overlaps=False)) > self.rank(as_quick) + DEAREST_REPEATS

    def time_lost(self, slowdowns: Works) -> float:
        """One figure for the shares of work that a change adds at each size."""
        return float(slowdowns[0] + (FIT_RANGE_SHARE if self.is_fit else 1) * np.max(slowdowns))

    def beside_input(self, usage: Usage) -> Usage:
        works = self.works_before
        return replace(usage, input_work=works[0] if works else None, input_range_work=works)


def holding_the_peak(plan: Candidate, target: Target) -> list[str]:
    """The largest things that are live at it, each with its size."""
    run = as_run(plan.graph, target)
    held = [f"{b.name} ({format_bytes(b.size)})" for b in run.at_peak()[:5] if b.size * 100 >= run.peak]
    if run.graph.nodes and (inside := run.inside.get(step := int(run.live.argmax()))):
        user = "the subgraph that is running" if run.graph.nodes[step].op.graphs else "a kernel's workspace"
        held.append(f"{user} ({format_bytes(inside)})")
    return held
