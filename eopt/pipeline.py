"""The whole flow: load, saturate, select, plan. What comes out is ready to be written."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from eopt.extract.bound import peak_lower_bound
from eopt.extract.context import Context
from eopt.extract.decisions import Candidate
from eopt.extract.goals import Goal
from eopt.extract.planner import Planner
from eopt.ir.declarations import with_axes_from_front, with_slices_declared
from eopt.ir.files import scratch_folder
from eopt.ir.graph import Model
from eopt.ir.load import Source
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


@dataclass(frozen=True)
class Extraction:
    """A simplified model and the plans for it. Folded weights last as long as the `with` block."""

    job: Job
    simplified: Model
    context: Context
    goal: Goal

    def planner(self) -> Planner:
        return Planner(self.context, self.job.model.graph, self.simplified.graph, self.goal)

    def best(self) -> Candidate:
        """The plan that the settings ask for, which is entered in the statistics."""
        stats, budget = self.job.progress.stats, self.job.settings.budget
        with self.job.progress.stage("plan"):
            best = self.planner().best() if budget is None else self.planner().within(budget)
        stats.after = replace(best.usage, nodes=self.nodes_of(best), input_work=self.goal.work_before)
        stats.steps, stats.decisions = list(best.steps), list(best.decisions)
        stats.peak_lower_bound_bytes = peak_lower_bound(best.graph, self.job.settings.runtime)
        if self.context.timed_out:
            self.job.progress.warn("the limit on time was reached; planning stopped at the best plan so far")
        reached = stats.egraph.stops or self.context.timed_out
        stats.stop_reason = "limit" if reached else "saturated"
        return best

    def nodes_of(self, plan: Candidate) -> int:
        written = lent(plan.graph, self.context.names_beside(plan.graph))
        return sum(len(part.nodes) for part in written.walk())

    def model(self, plan: Candidate) -> Model:
        opset, names = self.context.opset, self.context.names_beside(plan.graph)
        graph = with_axes_from_front(with_slices_declared(plan.graph, opset), opset, names)
        graph = without_reuse(graph) if self.context.runtime.optimizes else graph
        return replace(self.simplified, graph=lent(graph, names))


@contextmanager
def extraction(source: Source, settings: Settings, progress: Progress) -> Iterator[Extraction]:
    warm_up()
    book = read_rulebook(settings.rules).chosen(settings.skip, settings.enable, settings.exact)
    with _collector_paused(), scratch_folder() as scratch:
        job = open_job(source, settings, book, progress)
        before = progress.stats.before = job.meter.usage(job.whole)
        simplifier = Simplifier(job, book, needed_for(book, REWRITING), before, Path(scratch))
        simplified = simplifier.model()
        context = Context(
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
            deadline=job.watchdog.deadline,
            strict=settings.strict,
        )
        wanted = before if settings.outputs is None else job.meter.usage(job.model.graph.pruned())
        goal = Goal(settings.cost, before.stored_bytes, work_before=wanted.work)
        yield Extraction(job, simplified, context, goal)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The stages make millions of objects and no cycles; scanning them would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
