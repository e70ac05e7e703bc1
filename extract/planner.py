"""Attacks the peak: tries ways to keep weights, orders, recomputation and tiles, and keeps the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

from eopt.cost_models import Usage
from eopt.extract.barriers import barriers, unshared
from eopt.extract.choose import Selection
from eopt.extract.context import Context
from eopt.extract.decisions import Candidate, Decision, counted, step_between, summary_of
from eopt.extract.goals import Goal
from eopt.extract.moves import Mover, Scene
from eopt.extract.order import orders
from eopt.extract.pins import unpacked, with_pins
from eopt.extract.recompute import Recomputer
from eopt.extract.reschedule import Rescheduler
from eopt.extract.reselect import changes, try_selections
from eopt.extract.sweep import CLOSE_ENOUGH, Sweep
from eopt.extract.tiling.tiler import Tiler
from eopt.extract.weights import Derivation, Weights
from eopt.ir.constants import Constant
from eopt.ir.errors import BudgetError
from eopt.ir.graph import Graph
from eopt.ir.ownership import has_tiles, settled
from eopt.ir.plan import as_run
from eopt.ir.runtime import depth_first
from eopt.ir.units import flag_bytes, format_bytes

# A search is not worth starting if even a peak of zero would improve the rank by less than this.
_NEGLIGIBLE, _WORTH_TILES = 1e-4, 2e-3
# A plan is lean enough to leave room for weights once it takes one part in this many of the budget.
_LEAN = 16

_Lowering: TypeAlias = Callable[[Candidate, Goal, float], list[Candidate]]


class Planner:
    """Plans one graph. `original` is the input's form of it, which stays a candidate."""

    def __init__(
        self, context: Context, original: Graph, simplified: Graph, goal: Goal, all_bits: bool = False
    ) -> None:
        self.context, self.goal = context, goal
        self._original, self._simplified, self._all_bits = original, simplified, all_bits
        # A search under a budget comes back to the same plans.
        self._weights_of: dict[Candidate, Weights] = {}
        self._bases: dict[tuple[Candidate, frozenset[Derivation]], Candidate] = {}
        self._scenes: dict[tuple[Candidate, bool], Scene] = {}
        self._orders: dict[Scene, Candidate] = {}
        self._sweeps: dict[tuple[Scene, object], Sweep] = {}

    def best(self) -> Candidate:
        return self._search(self.goal)

    def nearest(self, budget: int) -> Candidate:
        """The least work within the budget, or else the plan that misses it by the least."""
        return self._search(replace(self.goal, budget=budget))

    def within(self, budget: int) -> Candidate:
        if self.goal.need((best := self.nearest(budget)).usage) > budget:
            # The leanest plan is the same for every budget, so the one that the error names will do.
            best = Planner(self.context, self._original, self._simplified, self.goal).nearest(0)
        if (need := self.goal.need(best.usage)) <= budget:
            return best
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
        graph = self._original.pruned()
        return Candidate(graph, self.context.meter.usage(graph), graph)

    @cached_property
    def _start(self) -> Candidate:
        if self._original is self._simplified:
            return replace(self._input, planned=self.context.runtime.ordered(self._input.graph))
        return self._selected(self._simplified, self.context.selections)

    def _selected(self, planned: Graph, selections: Sequence[Selection]) -> Candidate:
        planned = unpacked(planned, self.context, self._packed_weights)
        graph = self._finished(planned)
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
            best = self._planned(start, goal, best, self._lowered)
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
        if self._selection is None or not self._can_gain(best, goal, least=_WORTH_TILES):
            return best
        level = self._scene(best, goal).profile.max(initial=0)
        if not (avoided := barriers(self._scene(self._start, goal), self._selection, level)):
            return best
        start = self._start_from(self._selection.avoiding(avoided))
        graph, decisions = unshared(self._scene(start, goal), level)
        if not decisions:
            return best
        return self._planned(self._candidate(start, graph, decisions), goal, best, self._lowered)

    def _reselected(self, best: Candidate, goal: Goal) -> Candidate:
        """Tries dearer e-nodes for a lower peak. They seldom get below tiles, so a tiled plan stays."""
        first = self._selection
        is_tiled = any(decision.kind == "tiled" for decision in best.decisions)
        if (
            first is None
            or goal.outside
            or is_tiled
            or not self._can_gain(self._start, goal, goal.rank(best.usage))
        ):
            return best

        def rank(selection: Selection) -> float:
            nonlocal best
            start = self._start_from(selection)
            best = self._planned(start, goal, best, self._untiled)
            return goal.rank(self._at_floor(start, goal))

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
        if not any(node.op.graphs for node in start.planned.nodes) or not self._can_gain(start, goal):
            return
        keep_bits, decisions = self._scene(start, goal).keep_bits, list[Decision]()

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
            yield self._candidate(start, replace(start.planned, nodes=nodes), decisions)

    def _base(self, start: Candidate, kept: frozenset[Derivation]) -> Candidate:
        """The graph that keeps these weights."""
        if (start, kept) not in self._bases:
            graph, decisions = self._weights(start).keeping(kept)
            self._bases[start, kept] = self._candidate(start, graph, decisions) if decisions else start
        return self._bases[start, kept]

    def _reordered(self, base: Candidate, goal: Goal) -> Candidate:
        if goal.budget is None and not self._can_gain(base, goal):
            return base
        scene, best = self._scene(base, goal), base
        if scene not in self._orders:
            top = lowest = scene.profile.max(initial=0)
            for order in orders(scene):
                if lowest <= scene.floor:
                    break
                other = replace(scene, graph=replace(scene.graph, nodes=order))
                if (peak := other.profile.max(initial=0)) < lowest:
                    decision = Decision("reordered", (), "", int(top - peak), 0)
                    moved = self._candidate(base, other.graph, [decision])
                    if moved.usage.working_bytes < best.usage.working_bytes:
                        best, lowest = moved, peak
            self._orders[scene] = best
        return self._orders[scene]

    def _lowered(self, base: Candidate, goal: Goal, to_beat: float) -> list[Candidate]:
        """`base` reordered, then the best after recomputing, after tiling, and after going over it again."""
        base = self._reordered(base, goal)
        recomputed = self._improved(base, Recomputer, goal)
        # A small gain is seldom left once the peak is tiled, and is looked for again afterwards.
        matters = (
            goal.rank(recomputed.usage)
            < goal.rank(base.usage) - CLOSE_ENOUGH / max(self.context.effort, 1) ** 2
        )
        starts = [recomputed, base] if matters else [base]
        tiled = goal.best_of(*(self._improved(start, Tiler, goal, to_beat) for start in starts))
        return self._rescheduled(
            [base, recomputed, tiled, self._improved(tiled, Recomputer, goal)], goal, to_beat
        )

    def _untiled(self, base: Candidate, goal: Goal, to_beat: float) -> list[Candidate]:
        if goal.rank(self._at_floor(base, goal)) >= to_beat:
            return [base]
        base = self._reordered(base, goal)
        return self._rescheduled([base, self._improved(base, Recomputer, goal)], goal, to_beat)

    def _rescheduled(self, plans: list[Candidate], goal: Goal, to_beat: float) -> list[Candidate]:
        """Adds an exact search from the first plan, which has no copies yet, and from the best."""
        for start in dict.fromkeys([plans[0], goal.best_of(*plans)]) if self.context.effort else ():
            to_beat = min(to_beat, goal.rank(goal.best_of(*plans).usage))
            if goal.rank(self._at_floor(start, goal)) < to_beat - _NEGLIGIBLE:
                plans = [*plans, self._improved(start, Rescheduler, goal, to_beat)]
        return plans

    def _improved(
        self, start: Candidate, mover: Callable[[Scene], Mover], goal: Goal, to_beat: float = math.inf
    ) -> Candidate:
        if not self._can_gain(start, goal, to_beat, _WORTH_TILES if mover is Tiler else _NEGLIGIBLE):
            return start
        scene = self._scene(start, goal)
        if (scene, mover) not in self._sweeps:
            self._sweeps[scene, mover] = Sweep(start, scene, mover(scene), partial(self._candidate, start))
        return self._sweeps[scene, mover].best(goal, to_beat)

    def _can_gain(
        self, start: Candidate, goal: Goal, to_beat: float = math.inf, least: float = _NEGLIGIBLE
    ) -> bool:
        ideal = goal.rank(self._with_peak(start, 0))
        return self.context.has_time() and ideal < min(goal.rank(start.usage), to_beat) - least

    def _at_floor(self, start: Candidate, goal: Goal) -> Usage:
        """What no plan without further tiles can beat."""
        return self._with_peak(start, self._scene(start, goal).floor)

    def _with_peak(self, start: Candidate, peak: int) -> Usage:
        graph = start.graph
        outputs = sum(graph.type_of(name).nbytes for name in set(graph.outputs) if name in graph.producers)
        working = self.context.meter.working_bytes(max(peak, outputs), max(peak - outputs, 0))
        return replace(start.usage, peak_bytes=max(peak, outputs), working_bytes=working)

    def _scene(self, start: Candidate, goal: Goal) -> Scene:
        # An arena holds outputs apart from intermediates, so those are worth lowering even beneath them.
        with_outputs = goal.budget is not None or not self.context.runtime.arena_overhead
        if (start, with_outputs) not in self._scenes:
            self._scenes[start, with_outputs] = Scene(
                start.planned, self.context, with_outputs, self._all_bits
            )
        return self._scenes[start, with_outputs]

    def _candidate(self, parent: Candidate, planned: Graph, decisions: Sequence[Decision]) -> Candidate:
        """Lists the graph as planned, or mirrored if that makes the runtime's own search follow the plan."""
        meter, graph = self.context.meter, self._finished(planned)
        usage = meter.usage(graph)
        if self.context.runtime.reorders:
            mirrored = replace(graph, nodes=depth_first(graph, graph.nodes))
            if (other := meter.usage(mirrored)).working_bytes < usage.working_bytes:
                graph, usage = mirrored, other
        step = step_between(decisions[-1].kind, summary_of(decisions), parent.usage, usage)
        return Candidate(graph, usage, planned, (*parent.steps, step), (*parent.decisions, *decisions))

    def _finished(self, planned: Graph) -> Graph:
        graph = settled(planned, self.context.names_beside(planned)) if has_tiles(planned) else planned
        return with_pins(graph, self.context, self._packed_weights)

    @cached_property
    def _packed_weights(self) -> set[Constant]:
        packed = self.context.runtime.packed
        return {part.constants[node.inputs[0]] for part in self._original.walk() for node, _ in packed(part)}
