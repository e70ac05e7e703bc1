"""The plans for one graph: those that a search starts from, and how a new one is finished and priced."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, Decision, counted, step_between, summary_of
from eopt.extract.goals import Goal
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.select.choose import Selection
from eopt.extract.tuning import NEGLIGIBLE
from eopt.ir.amplifiers import ahead_of_amplifiers
from eopt.ir.graph import Graph
from eopt.ir.shapes.premises import Premises
from eopt.ir.targets.ownership import with_weights_in_tiles
from eopt.ir.tiles import has_tiles

T = TypeVar("T")


class SearchSpace:
    """`original` is the input's form of the graph. `all_bits` says that its outputs feed an amplifier."""

    def __init__(
        self, context: PlanningContext, original: Graph, simplified: Graph, all_bits: bool = False
    ) -> None:
        self.context, self._original, self._simplified, self._all_bits = (
            context,
            original,
            simplified,
            all_bits,
        )
        self.selection = next((s for s in context.selections if s.graph is simplified), None)
        self._remembered: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Searches under different budgets come back to the same plans."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return cast(T, self._remembered[key])

    @cached_property
    def input(self) -> Candidate:
        """The input without dead nodes. That can expose a new fusion to the runtime, so it may need pins."""
        context = self.context
        planned = context.target.marked(self._original.pruned(), self._original)
        graph = context.target.pinned(planned, self._original, context)
        return Candidate(
            graph, context.before if graph is context.whole else context.meter.usage(graph), planned
        )

    @cached_property
    def start(self) -> Candidate:
        if self._original is self._simplified:
            return replace(self.input, planned=self.context.target.ordered(self.input.planned))
        return self._selected(self._simplified, self.context.selections)

    @cached_property
    def unguarded_weights(self) -> set[str]:
        """The large stored tensors whose readers may round differently, and take part in no frozen fusion."""
        graph = self.start.planned
        if not (large := {name for name, value in graph.constants.items() if not value.is_small}):
            return large
        frozen = self.context.target.frozen(graph, self.context.exact)
        frozen.update(node for node in graph.nodes if node.origin in self.context.fragile)
        keep_bits = ahead_of_amplifiers(graph, self.context.target, self._all_bits or self.context.exact)
        return large - keep_bits - {name for node in frozen for name in node.reads}

    def narrowed(self, premises: Premises, points: Sequence[int]) -> SearchSpace:
        """For inputs at which the premises hold, and with speed priced at these of the meter's points."""
        meter, before = self.context.meter, self.context.before
        context = replace(
            self.context,
            premises=premises,
            is_in_branch=True,
            meter=replace(meter, points=tuple(meter.points[index] for index in points)),
            before=replace(before, range_work=meter.columns_at(before.range_work, points)),
        )
        return SearchSpace(context, self._original, self._simplified, self._all_bits)

    def start_from(self, other: Selection) -> Candidate:
        """Like `start`, for another selection from the same e-graph."""
        assert self.selection
        self.context.allow(other)
        elsewhere = [selection for selection in self.context.selections if selection is not self.selection]
        start = self._selected(other.graph, [*elsewhere, other])
        dearer = (
            Decision("reselected", tuple(names), "is computed in a dearer way that needs less memory", 0, 0)
            for number, index in other.taken.items()
            if (names := other.egraph.classes[number].names) and self.selection.taken.get(number) != index
        )
        return replace(start, decisions=(*start.decisions, *dearer))

    def _selected(self, planned: Graph, selections: Sequence[Selection]) -> Candidate:
        planned = self.context.target.marked(self.context.under_premises(planned), self._original)
        graph = self._finished(planned)
        usage, before = self.context.meter.usage(graph), self.input.usage
        folded = [
            Decision("folded", (name,), "is computed ahead of time", 0, 0)
            for selection in selections
            for name in selection.folded
            if not selection.graph.constants[name].is_small
        ]
        summary = f"simplified {counted(before.nodes, 'node')} to {usage.nodes}"
        steps = (step_between("simplified", summary, before, usage),) if usage != before else ()
        ordered = self.context.target.ordered(planned)
        return Candidate(graph, usage, ordered, steps, tuple(folded), selections=tuple(selections))

    def candidate(self, parent: Candidate, planned: Graph, decisions: Sequence[Decision]) -> Candidate:
        """What a move made of `parent`, priced as the runtime would run it."""
        graph, usage = self.context.meter.leanest(self.context.target.listings(self._finished(planned)))
        usage = replace(usage, overlaps=parent.usage.overlaps)
        step = step_between(decisions[-1].kind, summary_of(decisions), parent.usage, usage)
        steps, decisions = (*parent.steps, step), (*parent.decisions, *decisions)
        return Candidate(graph, usage, planned, steps, decisions, selections=parent.selections)

    def _finished(self, planned: Graph) -> Graph:
        if has_tiles(planned):
            planned = with_weights_in_tiles(planned, self.context.names_beside(planned))
        return self.context.target.pinned(planned, self._original, self.context)

    def scheduled(self, plan: Candidate, goal: Goal) -> ScheduledGraph:
        # An arena holds outputs apart from intermediates, so those are worth lowering even beneath them.
        # A subgraph's outputs are intermediates too.
        with_outputs = goal.bounds_tensors or bool(goal.outside) or not self.context.meter.arena_overhead
        make = partial(ScheduledGraph, plan.planned, self.context, with_outputs, self._all_bits)
        return self.once((ScheduledGraph, plan, with_outputs), make)

    def can_gain(
        self, plan: Candidate, goal: Goal, to_beat: float = math.inf, least: float = NEGLIGIBLE
    ) -> bool:
        """Whether a peak of zero would improve on the plan, and on `to_beat`, by `least`."""
        ideal = self.rank_without_tensors(plan, goal)
        return self.context.has_time() and ideal < min(goal.rank(plan.usage), to_beat) - least

    def rank_without_tensors(self, plan: Candidate, goal: Goal) -> float:
        """If nothing but its outputs took memory in a run."""
        return self._rank_at(plan, goal, 0)

    def rank_at_floor(self, plan: Candidate, goal: Goal) -> float:
        """What no plan without further tiles can beat."""
        return self._rank_at(plan, goal, self.scheduled(plan, goal).floor)

    def _rank_at(self, plan: Candidate, goal: Goal, peak: int) -> float:
        graph = plan.graph
        outputs = sum(graph.type_of(name).nbytes for name in set(graph.outputs) if name in graph.producers)
        working = self.context.meter.working_bytes(max(peak, outputs), max(peak - outputs, 0), outputs)
        return goal.rank(replace(plan.usage, peak_bytes=max(peak, outputs), working_bytes=working))
