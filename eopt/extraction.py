"""A simplified model, and the plans for it that ONNX Runtime treats as it does the input."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from eopt.cost_models.meter import Meter
from eopt.executor.fusions.optimizer import UnansweredError
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, preceded_by, step_between
from eopt.extract.goals import Doubt, Goal
from eopt.extract.packager import Packager
from eopt.extract.planner import plan
from eopt.extract.space import SearchSpace
from eopt.extract.tuning import SURE_OF_ARENA
from eopt.fidelity import Fidelity
from eopt.fitting import Fitter
from eopt.guesses import setting_the_peak, warn_of_guesses
from eopt.ir.errors import BudgetError, CheckError, OptionError
from eopt.ir.graph import Graph, Model
from eopt.ir.liveness import as_run
from eopt.ir.onnx.inlining import kind_of
from eopt.ir.onnx.references import with_true_references
from eopt.ir.shapes.premises import proven
from eopt.ir.targets.ownership import with_weights_at_top
from eopt.ir.tiles import has_tiles
from eopt.job import Job
from eopt.reasons.obstacles import UNSPECIFIC, obstacles
from eopt.rules.engine.program import TILING, needed_for
from eopt.rules.engine.tile_facts import TileRules
from eopt.simplify import Saturated, Simplifier
from eopt.sizes.figures import over_range
from eopt.suggestions import large_output

# Planning leaves this share of the remaining time for asking the runtime about the plan.
_SHARE_FOR_FIDELITY = 0.25


@dataclass(frozen=True)
class Extraction:
    job: Job
    simplified: Model
    context: PlanningContext
    goal: Goal
    fidelity: Fidelity | None
    saturated: Sequence[Saturated]

    @staticmethod
    def of(job: Job, simplified: Model, simplifier: Simplifier, fidelity: Fidelity | None) -> Extraction:
        settings, watchdog, before = job.settings, job.watchdog, simplifier.before
        context = PlanningContext(
            meter=job.meter,
            whole=job.whole,
            before=before,
            evaluator=job.services.evaluator,
            opset=job.model.opsets.get("", 0),
            names=simplifier.names,
            folder=simplifier.folder,
            tile_facts=TileRules(job.book, needed_for(job.book, TILING), job.services, watchdog),
            inference=job.services.inference,
            premises=proven(simplified.graph, job.services.inference.input_symbols),
            selections=simplifier.selections,
            effort=settings.effort,
            exact=settings.exact,
            deadline=watchdog.deadline - (watchdog.seconds_left * _SHARE_FOR_FIDELITY if fidelity else 0),
            strict=settings.strict,
        )
        wanted = before if settings.outputs is None else job.meter.usage(job.model.graph.pruned())
        goal = Goal(
            settings.cost,
            before.stored_bytes,
            works_before=wanted.range_work,
            is_fit=settings.fit is not None,
        )
        return Extraction(job, simplified, context, goal, fidelity, simplifier.saturated)

    def plan(self, budget: int | None, doubt: Doubt | None = None) -> Candidate:
        """The first of ever more cautious plans that the runtime treats as it does the input."""
        job, self.context.fragile, self.context.may_specialize = self.job, frozenset(), True
        goal = replace(self.goal, budget=budget, doubt=doubt)

        def plan_from(graph: Graph) -> Candidate:
            return self._searched(self.context, graph, goal)

        best = plan_from(self.simplified.graph)
        if self.fidelity is None:
            return best
        cautious: dict[str, Callable[[], Candidate]] = {
            "": lambda: plan_from(self.simplified.graph),
            "the graph was not simplified": lambda: plan_from(job.model.graph),
            "the graph was left as it is": lambda: Candidate(
                job.model.graph, job.meter.usage(job.model.graph), job.model.graph
            ),
        }
        try:
            checked, first = self.fidelity.fenced(best, self.context, self._written)
            deviation, outcome = first, ""
            while deviation and cautious:
                self.context.fragile |= deviation.lost
                self.context.may_specialize = False
                outcome = next(iter(cautious))
                checked, deviation = self.fidelity.fenced(
                    cautious.pop(outcome)(), self.context, self._written
                )
        except UnansweredError as limit:
            job.watchdog.reached(str(limit), "while asking ONNX Runtime for its fusions, so bits may differ")
            return best
        if deviation.is_refused:
            changed = "change the model as asked" if job.settings.opset is None else "convert the model"
            raise OptionError(
                f"cannot {changed}: {deviation} at its default settings; --runtime plain allows that"
            )
        if deviation:  # the options that change the model leave no way around it
            job.progress.warn(f"{first}, so bits may differ at its default settings")
            return best
        if outcome:
            job.progress.warn(f"{first}, so {outcome}")
        return checked

    def _searched(self, context: PlanningContext, graph: Graph, goal: Goal) -> Candidate:
        """A loop takes more kinds of operators than unrolled tiles do, and the back end may lack one."""
        best = plan(SearchSpace(context, self.job.model.graph, graph), goal)
        if context.meter.unrolls or has_tiles(best.graph) or not context.meter.forbids_any:
            return best
        unrolling = replace(context, meter=replace(context.meter, unrolls=True))
        other = plan(SearchSpace(unrolling, self.job.model.graph, graph), goal)
        context.timed_out |= unrolling.timed_out
        return goal.best_of(best, other)

    def trial_plan(self, budget: int, meter: Meter) -> Candidate | None:
        """What a budget would give, or None if time runs out. The run's statistics stay as they are."""
        context = replace(self.context, meter=meter, strict=False, timed_out=False)
        best = self._searched(context, self.simplified.graph, replace(self.goal, budget=budget))
        return None if context.timed_out else best

    def require_allowed(self, *graphs: Graph) -> None:
        if left := {node.op.kind: node for graph in graphs for node in self.job.meter.forbidden(graph)[::-1]}:
            listed = ", ".join(f"{kind} (for {node.origin!r})" for kind, node in sorted(left.items()))
            raise CheckError(
                f"the cost model forbids {listed}, and no rule gives a form without; add one with --rules"
            )

    def _surely_no_worse(self) -> Candidate:
        """Copies of weights are certain, and a saving in the arena is not. So it must cover them amply."""
        best, before = self.plan(None), self.context.before
        doubt = Doubt(before.working_bytes, SURE_OF_ARENA)
        at_worst = doubt.at_worst(best.usage)
        may_be_worse = at_worst.private_bytes > before.private_bytes
        counts_on_arena = self.goal.rank(at_worst) > self.goal.rank(best.usage)
        return self.plan(None, doubt) if may_be_worse and counts_on_arena else best

    def _within(self, budget: int) -> Candidate:
        if self.goal.need((best := self.plan(budget)).usage) > budget:
            # The leanest plan is the same for every budget, so the one that the error names will do.
            best = self.plan(0)
            try:
                self.goal.require_within(best, budget, self.context.target)
            except BudgetError as refusal:
                found = obstacles(self.simplified.graph, best, self.context, self.job.book)
                blocked = [f"  {own.move}: {own.detail}" for own in found if own.cause not in UNSPECIFIC]
                raise BudgetError("\n".join([str(refusal), *blocked])) from None
        return best

    def _measured(self, plan: Candidate) -> int | None:
        from eopt.trials import private_bytes

        began = time.monotonic()
        size = private_bytes(self._written(plan.graph, plan.packaging.wrapped), plan, self.job)
        self.context.deadline += time.monotonic() - began  # a run is no part of the search
        return size

    @cached_property
    def packager(self) -> Packager:
        return Packager(self.job.meter, self.job.settings.external_data, self._may_wrap)

    def _may_wrap(self, graph: Graph) -> bool:
        """Not if the runtime would then fuse otherwise, where that matters."""
        if not self.context.target.can_wrap(graph, self.context):
            return False
        meter = self.job.meter
        if meter.forbids_any and meter.forbidden(self._written(graph, wrapped=True).graph):
            return False
        with suppress(UnansweredError):
            return self.fidelity is None or not self.fidelity.deviation(self._written(graph, wrapped=True))
        return False

    def best(self) -> Candidate:
        """The plan that the settings ask for, which is entered in the statistics."""
        stats, settings = self.job.progress.stats, self.job.settings
        with self.job.progress.stage("plan"):
            if settings.fit is not None:
                fitter = Fitter(
                    settings.fit, self.plan, self.packager, self._measured, self.context.before.work
                )
                best, stats.fit = fitter.best()
            elif settings.budget is not None:
                best = self.packager.plain(self._within(settings.budget))
            else:
                best = self.packager.best(self._surely_no_worse(), self.goal)
        if settings.slices:  # plans start from the model with its slices appended
            appended = self.job.meter.usage(self.job.model.graph)
            first = step_between("sliced", "took slices of the outputs", self.context.before, appended)
            best = replace(best, steps=preceded_by(first, best.steps))
        stats.after = replace(self.goal.beside_input(best.usage), nodes=self.nodes_of(best))
        stats.external_data, stats.private_bytes_with = best.packaging.external, self.packager.savings(best)
        assert stats.before
        stats.steps = self.packager.steps(best, stats.before, self.job.given_meter.packaging)
        stats.decisions = list(best.decisions)
        stats.large_output = large_output(best, settings.slices)
        run = as_run(best.graph, self.context.target)
        stats.peak_lower_bound_bytes = max(run.output_bytes, run.floor(run.graph.nodes))
        stats.guessed = setting_the_peak((self.job.whole, best.graph), self.job.settings.target)
        stats.over_range = over_range(self.job, self.context.before, best.graph, best.usage)
        warn_of_guesses(
            self.job, stats.guessed, None if settings.budget is settings.fit is None else best.graph
        )
        if self.context.timed_out:
            self.job.progress.warn("the limit on time was reached; planning stopped at the best plan so far")
        reached = stats.egraph.stops or self.context.timed_out
        stats.stop_reason = "limit" if reached else "saturated"
        return best

    def nodes_of(self, plan: Candidate) -> int:
        written = with_weights_at_top(plan.graph, self.context.names_beside(plan.graph))
        if plan.packaging.wrapped:
            written = self.context.target.wrapped(written, self.context)
        return sum(len(part.nodes) for part in written.walk())

    def model(self, plan: Candidate) -> Model:
        original = replace(self.job.model, graph=self.job.whole)
        written = self._written(plan.graph, plan.packaging.wrapped)
        # A declared function stands for a kernel of the back end's.
        bodies = (f.body for f in written.functions if kind_of(f) not in self.job.book.operators)
        self.require_allowed(written.graph, *bodies)
        return with_true_references(written, original, self.job.progress.warn)

    def _written(self, planned: Graph, wrapped: bool = False) -> Model:
        graph = self.context.target.written(planned, self.context)
        return replace(
            self.simplified, graph=self.context.target.wrapped(graph, self.context) if wrapped else graph
        )
