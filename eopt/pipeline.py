"""The whole flow: load, saturate, select, plan. What comes out is ready to be written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from eopt.executor.fusions.optimizer import UnansweredError
from eopt.extract.bound import peak_lower_bound
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate
from eopt.extract.goals import Goal
from eopt.extract.planner import Planner
from eopt.fidelity import Fidelity, fidelity_check
from eopt.guesses import setting_the_peak, warn_of_guesses
from eopt.ir.declarations import with_axes_from_front, with_slices_declared
from eopt.ir.errors import OptionError
from eopt.ir.graph import Graph, Model
from eopt.ir.host.files import scratch_folder
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.references import with_true_references
from eopt.ir.ownership import lent
from eopt.ir.reuse import without_reuse
from eopt.job import Job, open_job
from eopt.options import Settings
from eopt.rules.engine.process import warm_up
from eopt.rules.engine.program import REWRITING, TILING, needed_for
from eopt.rules.engine.tile_facts import TileRules
from eopt.rules.language.reader import read_rulebook
from eopt.simplify import Simplifier
from eopt.stats import Progress

# Planning leaves this share of the remaining time for asking the runtime about the plan.
_SHARE_FOR_FIDELITY = 0.25


@dataclass(frozen=True)
class Extraction:
    """A simplified model and the plans for it. Folded weights last as long as the `with` block."""

    job: Job
    simplified: Model
    context: PlanningContext
    goal: Goal
    fidelity: Fidelity | None

    def planner(self, *, simplifies: bool = True) -> Planner:
        original = self.job.model.graph
        return Planner(self.context, original, self.simplified.graph if simplifies else original, self.goal)

    def faithful(self, plan_with: Callable[[Planner], Candidate]) -> Candidate:
        """The first of ever more cautious plans that the runtime treats as it does the input."""
        job, self.context.fragile = self.job, frozenset()
        best = plan_with(self.planner())
        if self.fidelity is None:
            return best
        cautious: dict[str, Callable[[], Candidate]] = {
            "": lambda: plan_with(self.planner()),
            "the graph was not simplified": lambda: plan_with(self.planner(simplifies=False)),
            "the graph was left as it is": lambda: Candidate(
                job.model.graph, job.meter.usage(job.model.graph), job.model.graph
            ),
        }
        try:
            plan, first = self.fidelity.fenced(best, self.context, self._written)
            deviation, outcome = first, ""
            while deviation and cautious:
                self.context.fragile |= deviation.lost
                outcome = next(iter(cautious))
                plan, deviation = self.fidelity.fenced(cautious.pop(outcome)(), self.context, self._written)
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
        return plan

    def nearest(self, budget: int) -> Candidate:
        return self.faithful(lambda planner: planner.nearest(budget))

    def _within(self, budget: int) -> Candidate:
        if self.goal.need((best := self.nearest(budget)).usage) > budget:
            # The leanest plan is the same for every budget, so the one that the error names will do.
            self.planner().require_within(best := self.nearest(0), budget)
        return best

    def best(self) -> Candidate:
        """The plan that the settings ask for, which is entered in the statistics."""
        stats, budget = self.job.progress.stats, self.job.settings.budget
        with self.job.progress.stage("plan"):
            best = self.faithful(Planner.best) if budget is None else self._within(budget)
        stats.after = replace(best.usage, nodes=self.nodes_of(best), input_work=self.goal.work_before)
        stats.steps, stats.decisions = list(best.steps), list(best.decisions)
        stats.peak_lower_bound_bytes = peak_lower_bound(best.graph, self.job.settings.runtime)
        stats.guessed = setting_the_peak((self.job.whole, best.graph), self.job.settings.runtime)
        warn_of_guesses(self.job, stats.guessed, None if budget is None else best.graph)
        if self.context.timed_out:
            self.job.progress.warn("the limit on time was reached; planning stopped at the best plan so far")
        reached = stats.egraph.stops or self.context.timed_out
        stats.stop_reason = "limit" if reached else "saturated"
        return best

    def nodes_of(self, plan: Candidate) -> int:
        written = lent(plan.graph, self.context.names_beside(plan.graph))
        return sum(len(part.nodes) for part in written.walk())

    def model(self, plan: Candidate) -> Model:
        original = replace(self.job.model, graph=self.job.whole)
        return with_true_references(self._written(plan.graph), original, self.job.progress.warn)

    def _written(self, planned: Graph) -> Model:
        opset, names = self.context.opset, self.context.names_beside(planned)
        graph = with_axes_from_front(with_slices_declared(planned, opset), opset, names)
        graph = without_reuse(graph) if self.context.runtime.optimizes else graph
        return replace(self.simplified, graph=lent(graph, names))


@contextmanager
def extraction(source: Source, settings: Settings, progress: Progress) -> Iterator[Extraction]:
    warm_up()
    book = read_rulebook(settings.rules).chosen(settings.skip, settings.enable, settings.exact)
    with scratch_folder() as scratch, ExitStack() as stack:
        job = open_job(source, settings, book, progress)
        fidelity = stack.enter_context(fidelity_check(job, Path(scratch)))
        before = progress.stats.before = job.meter.usage(job.whole)
        simplifier = Simplifier(job, book, needed_for(book, REWRITING), before, Path(scratch))
        simplified = simplifier.model()
        context = PlanningContext(
            meter=job.meter,
            whole=job.whole,
            before=before,
            evaluator=job.services.evaluator,
            opset=job.model.opsets.get("", 0),
            names=simplifier.names,
            folder=simplifier.folder,
            tile_facts=TileRules(book, needed_for(book, TILING), job.services, job.watchdog),
            selections=simplifier.selections,
            effort=settings.effort,
            exact=settings.exact,
            deadline=job.watchdog.deadline
            - (job.watchdog.seconds_left * _SHARE_FOR_FIDELITY if fidelity else 0),
            strict=settings.strict,
        )
        wanted = before if settings.outputs is None else job.meter.usage(job.model.graph.pruned())
        goal = Goal(settings.cost, before.stored_bytes, work_before=wanted.work)
        yield Extraction(job, simplified, context, goal, fidelity)
