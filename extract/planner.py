"""Attacks the peak: tries ways to keep weights, orders, recomputation and tiles, and keeps the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from eopt.cost_models import Usage
from eopt.extract.context import Context
from eopt.extract.decisions import Candidate, Decision, counted, step_between, summary_of
from eopt.extract.goals import Goal
from eopt.extract.moves import Scene
from eopt.extract.order import orders
from eopt.extract.pins import with_pins
from eopt.extract.recompute import Recomputer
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
_NEGLIGIBLE = 1e-4


class Planner:
    """Plans one graph. `original` is the input's form of it, which stays a candidate."""

    def __init__(
        self, context: Context, original: Graph, simplified: Graph, goal: Goal, all_bits: bool = False
    ) -> None:
        self.context, self.goal = context, goal
        self._original, self._simplified, self._all_bits = original, simplified, all_bits
        self._sweeps: dict[tuple[Candidate, type, bool], Sweep] = {}
        self._bases: dict[tuple[Candidate, frozenset[Derivation], bool], Candidate] = {}
        self._weights_of: dict[Candidate, Weights] = {}
        self.seen: list[Candidate] = []

    def best(self) -> Candidate:
        return self._search(self.goal)

    def nearest(self, budget: int) -> Candidate:
        """The least work within the budget, or else the plan that misses it by the least."""
        return self._search(replace(self.goal, budget=budget))

    def within(self, budget: int) -> Candidate:
        best = self.nearest(budget)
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
        graph = self._finished(self._simplified)
        usage, before = self.context.meter.usage(graph), self._input.usage
        folded = [
            Decision("folded", (name,), "is computed ahead of time", 0, 0)
            for selection in self.context.selections
            for name in selection.folded
            if not selection.graph.constants[name].is_small
        ]
        step = step_between(
            "simplified", f"simplified {counted(before.nodes, 'node')} to {usage.nodes}", before, usage
        )
        steps = (step,) if usage != before else ()
        return Candidate(graph, usage, self.context.runtime.ordered(self._simplified), steps, tuple(folded))

    def _search(self, goal: Goal) -> Candidate:
        def rank(candidate: Candidate) -> float:
            return goal.rank(candidate.usage)

        best = self._start
        for start in (self._start, *self._with_planned_bodies(goal)):
            weights = self._weights(start)
            for kept in dict.fromkeys(self._sets_to_keep(start, weights, goal)):
                best = min(best, *self._lowered(self._base(start, kept, goal), goal, rank(best)), key=rank)
            if goal.budget is not None and weights.derivations:
                # What a lean plan leaves of the budget goes to weights that then need no work.
                lean = self._lowered(self._base(start, frozenset(), goal), replace(goal, budget=0), math.inf)
                fitting = [c for c in (*lean, best) if goal.need(c.usage) <= goal.budget]
                rooms = [goal.budget - candidate.usage.peak_bytes for candidate in fitting]
                for kept in dict.fromkeys(map(weights.filling, sorted({*rooms[:1], *rooms[-2:]}))):
                    best = min(
                        best, *self._lowered(self._base(start, kept, goal), goal, rank(best)), key=rank
                    )
        keeps_input = all(selection.egraph.keeps_input for selection in self.context.selections)
        return min(best, self._input, key=rank) if keeps_input else best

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

    def _base(self, start: Candidate, kept: frozenset[Derivation], goal: Goal) -> Candidate:
        """The graph that keeps these weights, in the best order found."""
        key = start, kept, goal.budget is None
        if key not in self._bases:
            graph, decisions = self._weights(start).keeping(kept)
            base = self._candidate(start, graph, decisions) if decisions else start
            self._bases[key] = self._reordered(base, goal)
            self.seen.append(self._bases[key])
        return self._bases[key]

    def _reordered(self, base: Candidate, goal: Goal) -> Candidate:
        if goal.budget is None and not self._can_gain(base, goal):
            return base
        scene, best = self._scene(base, goal), base
        top = lowest = scene.profile.max(initial=0)
        for order in orders(scene):
            other = replace(scene, graph=replace(scene.graph, nodes=order))
            if (peak := other.profile.max(initial=0)) < lowest:
                moved = self._candidate(
                    base, other.graph, [Decision("reordered", (), "", int(top - peak), 0)]
                )
                if moved.usage.working_bytes < best.usage.working_bytes:
                    best, lowest = moved, peak
        return best

    def _lowered(self, base: Candidate, goal: Goal, to_beat: float) -> list[Candidate]:
        """`base`, then the best after recomputing, after tiling, and after recomputing again."""

        def improved(start: Candidate, mover: type[Recomputer | Tiler]) -> Candidate:
            if not self._can_gain(start, goal, to_beat):
                return start
            key = start, mover, goal.budget is None
            if key not in self._sweeps:
                scene = self._scene(start, goal)
                self._sweeps[key] = Sweep(start, scene, mover(scene), self._realizer(start))
            return self._sweeps[key].best(goal, math.inf if mover is Recomputer else to_beat)

        recomputed = improved(base, Recomputer)
        # A small gain is seldom left once the peak is tiled, and is looked for again afterwards.
        matters = (
            goal.rank(recomputed.usage)
            < goal.rank(base.usage) - CLOSE_ENOUGH / max(self.context.effort, 1) ** 2
        )
        tilings = [improved(start, Tiler) for start in ([recomputed, base] if matters else [base])]
        tiled = min(tilings, key=lambda candidate: goal.rank(candidate.usage))
        return [base, recomputed, tiled, improved(tiled, Recomputer)]

    def _can_gain(self, start: Candidate, goal: Goal, to_beat: float = math.inf) -> bool:
        ideal = goal.rank(_without_intermediates(start))
        return self.context.has_time() and ideal < min(goal.rank(start.usage), to_beat) - _NEGLIGIBLE

    def _scene(self, start: Candidate, goal: Goal) -> Scene:
        # An arena holds outputs apart from intermediates, so those are worth lowering even beneath them.
        with_outputs = goal.budget is not None or not self.context.runtime.arena_overhead
        return Scene(start.planned, self.context, with_outputs, self._all_bits)

    def _realizer(self, start: Candidate) -> Callable[[Graph, Sequence[Decision]], Candidate]:
        def realize(planned: Graph, decisions: Sequence[Decision]) -> Candidate:
            self.seen.append(self._candidate(start, planned, decisions))
            return self.seen[-1]

        return realize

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


def _without_intermediates(candidate: Candidate) -> Usage:
    graph = candidate.graph
    outputs = sum(graph.type_of(name).nbytes for name in set(graph.outputs) if name in graph.producers)
    return replace(candidate.usage, peak_bytes=outputs, working_bytes=outputs)
