"""What the planner is after: the best score, or the least work within a budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from eopt.cost_models import CostModel, Usage
from eopt.extract.decisions import Candidate
from eopt.ir.errors import BudgetError
from eopt.ir.host.units import flag_bytes, format_bytes
from eopt.ir.liveness import as_run
from eopt.ir.targets.target import Target

_OVER_BUDGET = 1e3  # above the logarithm of any work


@dataclass(frozen=True)
class Goal:
    """`stored_before` is the input's weights, and `works_before` its work at each size.

    A subgraph is ranked with what stays `outside` it.
    """

    cost: CostModel
    stored_before: int
    budget: int | None = None
    outside: Usage | None = None
    works_before: tuple[float, ...] = ()

    def growth(self, usage: Usage) -> int:
        outside = self.outside.stored_bytes if self.outside else 0
        return max(max(usage.stored_bytes, usage.loaded_bytes) + outside - self.stored_before, 0)

    def need(self, usage: Usage) -> int:
        """What a budget bounds. Without the growth, folding every weight would meet any budget."""
        return usage.peak_bytes + self.growth(usage)

    def require_within(self, plan: Candidate, budget: int, target: Target) -> None:
        if (need := self.need(plan.usage)) <= budget:
            return
        run = as_run(plan.graph, target)
        held = [f"{b.name} ({format_bytes(b.size)})" for b in run.at_peak()[:5] if b.size * 100 >= run.peak]
        if run.graph.nodes and (inside := run.inside.get(step := int(run.live.argmax()))):
            user = (
                "the subgraph that is running" if run.graph.nodes[step].op.graphs else "a kernel's workspace"
            )
            held.append(f"{user} ({format_bytes(inside)})")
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
        """Lower is better."""
        if self.budget is not None:
            need = self.need(usage)
            fitting = math.log1p(usage.work) + 1e-9 * math.log1p(need)
            return fitting if need <= self.budget else _OVER_BUDGET + math.log1p(need)
        if outside := self.outside:
            loaded, stored = (
                usage.loaded_bytes + outside.loaded_bytes,
                usage.stored_bytes + outside.stored_bytes,
            )
            usage = replace(usage, loaded_bytes=loaded, stored_bytes=stored)
        return self.cost.score(self.beside_input(usage))

    def beside_input(self, usage: Usage) -> Usage:
        works = self.works_before
        return replace(usage, input_work=works[0] if works else None, input_range_work=works)
