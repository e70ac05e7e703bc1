"""Tries selections, ways to keep weights and plans for subgraphs, and keeps the best once lowered."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

from eopt.extract.barriers import barriers, unshared
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, Decision, counted, step_between
from eopt.extract.goals import Goal
from eopt.extract.lowering import WORTH_TILES, Lowerer
from eopt.extract.pins import with_pins, without_new_fusions
from eopt.extract.reselect import changes, try_selections
from eopt.extract.select.choose import Selection
from eopt.extract.weights import Derivation, Weights
from eopt.ir.errors import BudgetError
from eopt.ir.graph import Graph
from eopt.ir.host.units import flag_bytes, format_bytes
from eopt.ir.liveness import as_run

# A plan is lean enough to leave room for weights once it takes one part in this many of the budget.
_LEAN = 16

_Lowering: TypeAlias = Callable[[Candidate, Goal, float], list[Candidate]]


class Planner:
    """Plans one graph. `original` is the input's form of it, which stays a candidate."""

    def __init__(
        self, context: PlanningContext, original: Graph, simplified: Graph, goal: Goal, all_bits: bool = False
    ) -> None:
        self.context, self.goal = context, goal
        self._original, self._simplified = original, simplified
        self._lowerer = Lowerer(context, original, all_bits)
        # A search under a budget comes back to the same plans.
        self._weights_of: dict[Candidate, Weights] = {}
        self._bases: dict[tuple[Candidate, frozenset[Derivation]], Candidate] = {}

    def best(self) -> Candidate:
        return self._search(self.goal)

    def nearest(self, budget: int) -> Candidate:
        """The least work within the budget, or else the plan that misses it by the least."""
        return self._search(replace(self.goal, budget=budget))

    def require_within(self, best: Candidate, budget: int) -> None:
        if (need := self.goal.need(best.usage)) <= budget:
            return
        plan = as_run(best.graph, self.context.runtime)
        held = [f"{b.name} ({format_bytes(b.size)})" for b in plan.at_peak()[:5] if b.size * 100 >= plan.peak]
        if plan.graph.nodes and (inside := plan.inside.get(int(plan.live.argmax()))):
            held.append(f"the subgraph that is running ({format_bytes(inside)})")
        if growth := self.goal.growth(best.usage):
            held.append(f"growth in weights ({format_bytes(growth)})")
        raise BudgetError(
            f"no plan fits in {format_bytes(budget)}. The lowest peak reached is {format_bytes(need)} "
            f"(--budget {flag_bytes(need)}), held up by {', '.join(held)}"
        )

    @cached_property
    def _input(self) -> Candidate:
        """Dropping what no output needs may already take a pin."""
        planned = without_new_fusions(self._original.pruned(), self.context, self._lowerer.packed_weights)
        graph = with_pins(planned, self.context, self._lowerer.packed_weights)
        is_whole = graph is self.context.whole
        return Candidate(graph, self.context.before if is_whole else self.context.meter.usage(graph), planned)

    @cached_property
    def _start(self) -> Candidate:
        if self._original is self._simplified:
            return replace(self._input, planned=self.context.runtime.ordered(self._input.planned))
        return self._selected(self._simplified, self.context.selections)

    def _selected(self, planned: Graph, selections: Sequence[Selection]) -> Candidate:
        planned = without_new_fusions(planned, self.context, self._lowerer.packed_weights)
        graph = self._lowerer.finished(planned)
        usage, before = self.context.meter.usage(graph), self._input.usage
        folded = [
            Decision("folded", (name,), "is computed ahead of time", 0, 0)
            for selection in selections
            for name in selection.folded
            if not selection.graph.constants[name].is_small
        ]
        step = step_between(
            "simplified", f"simplified {counted(before.nodes, 'node')} to {usage.nodes}", before, usage
        )
        steps = (step,) if usage != before else ()
        return Candidate(graph, usage, self.context.runtime.ordered(planned), steps, tuple(folded))

    def _search(self, goal: Goal) -> Candidate:
        best = self._start
        for start in (self._start, *self._with_planned_bodies(goal)):
            best = self._planned(start, goal, best, self._lowerer.lowered)
        best = self._reselected(self._past_barriers(best, goal), goal)
        keeps_input = all(selection.egraph.keeps_input for selection in self.context.selections)
        return goal.best_of(best, self._input) if keeps_input else best

    def _planned(self, start: Candidate, goal: Goal, best: Candidate, lowered: _Lowering) -> Candidate:
        """The best plan for `start` over the sets of weights worth keeping, or else `best`."""
        weights = self._weights(start)

        def keeping(kept: frozenset[Derivation]) -> Candidate:
            return goal.best_of(best, *lowered(self._base(start, kept), goal, goal.rank(best.usage)))

        for kept in dict.fromkeys(self._sets_to_keep(start, weights, goal)):
            best = keeping(kept)
        if goal.budget is not None and weights.derivations:
            # What a lean plan leaves of the budget goes to weights that then need no work.
            lean = lowered(
                self._base(start, frozenset()), replace(goal, budget=goal.budget // _LEAN), math.inf
            )
            fitting = [c for c in (*lean, best) if goal.need(c.usage) <= goal.budget]
            rooms = [goal.budget - candidate.usage.peak_bytes for candidate in fitting]
            for kept in dict.fromkeys(map(weights.filling, sorted({*rooms[:1], *rooms[-2:]}))):
                best = keeping(kept)
        return best

    @cached_property
    def _selection(self) -> Selection | None:
        return next((s for s in self.context.selections if s.graph is self._simplified), None)

    def _start_from(self, selection: Selection) -> Candidate:
        assert self._selection
        self.context.allow(selection)
        others = [other for other in self.context.selections if other is not self._selection]
        start = self._selected(selection.graph, [*others, selection])
        return replace(start, decisions=(*start.decisions, *changes(self._selection, selection)))

    def _past_barriers(self, best: Candidate, goal: Goal) -> Candidate:
        if self._selection is None or not self._lowerer.can_gain(best, goal, least=WORTH_TILES):
            return best
        level = self._lowerer.scene(best, goal).profile.max(initial=0)
        if not (avoided := barriers(self._lowerer.scene(self._start, goal), self._selection, level)):
            return best
        start = self._start_from(self._selection.avoiding(avoided))
        graph, decisions = unshared(self._lowerer.scene(start, goal), level)
        if not decisions:
            return best
        return self._planned(
            self._lowerer.candidate(start, graph, decisions), goal, best, self._lowerer.lowered
        )

    def _reselected(self, best: Candidate, goal: Goal) -> Candidate:
        """Tries dearer e-nodes for a lower peak. They seldom get below tiles, so a tiled plan stays."""
        first = self._selection
        is_tiled = any(decision.kind == "tiled" for decision in best.decisions)
        if (
            first is None
            or goal.outside
            or is_tiled
            or not self._lowerer.can_gain(self._start, goal, goal.rank(best.usage))
        ):
            return best

        def rank(selection: Selection) -> float:
            nonlocal best
            start = self._start_from(selection)
            best = self._planned(start, goal, best, self._lowerer.untiled)
            return goal.rank(self._lowerer.at_floor(start, goal))

        try_selections(first, self.context, rank)
        return best

    def _weights(self, start: Candidate) -> Weights:
        if start not in self._weights_of:
            self._weights_of[start] = Weights(start.planned, self.context)
        return self._weights_of[start]

    def _sets_to_keep(
        self, start: Candidate, weights: Weights, goal: Goal
    ) -> Iterator[frozenset[Derivation]]:
        usage, meter = start.usage, self.context.meter

        def rank(loaded: int, stored: int, live: int, work: float) -> float:
            changed = replace(
                usage, loaded_bytes=usage.loaded_bytes + loaded, stored_bytes=usage.stored_bytes + stored
            )
            changed = replace(changed, peak_bytes=live, working_bytes=meter.working_bytes(live, live))
            return goal.rank(replace(changed, work=max(usage.work + work, usage.work / 1000)))

        yield weights.as_written()
        yield from weights.promising(rank) if goal.budget is None else [frozenset()]

    def _with_planned_bodies(self, goal: Goal) -> Iterator[Candidate]:
        start = self._start
        if not any(node.op.graphs for node in start.planned.nodes) or not self._lowerer.can_gain(start, goal):
            return
        keep_bits, decisions = self._lowerer.scene(start, goal).keep_bits, list[Decision]()

        def planned(body: Graph, all_bits: bool) -> Graph:
            own = self.context.meter.usage(body)
            outside = replace(
                start.usage,
                stored_bytes=start.usage.stored_bytes - own.stored_bytes,
                loaded_bytes=start.usage.loaded_bytes - own.loaded_bytes,
            )
            inner = replace(goal, outside=outside, work_before=own.work)
            best = Planner(self.context, body, body, inner, all_bits)._search(inner)
            self.context.names.reserve(best.graph)
            decisions.extend(best.decisions)
            return best.graph

        nodes = [
            node.with_graphs(partial(planned, all_bits=not keep_bits.isdisjoint(node.writes)))
            for node in start.planned.nodes
        ]
        if decisions:
            yield self._lowerer.candidate(start, replace(start.planned, nodes=nodes), decisions)

    def _base(self, start: Candidate, kept: frozenset[Derivation]) -> Candidate:
        """The graph that keeps these weights."""
        if (start, kept) not in self._bases:
            graph, decisions = self._weights(start).keeping(kept)
            self._bases[start, kept] = (
                self._lowerer.candidate(start, graph, decisions) if decisions else start
            )
        return self._bases[start, kept]
