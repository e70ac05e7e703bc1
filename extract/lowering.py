"""Attacks the peak of one graph with orders, recomputation and tiles, and prices what comes out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from eopt.cost_models import Usage
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, Decision, step_between, summary_of
from eopt.extract.goals import Goal
from eopt.extract.moves import Mover, Scene
from eopt.extract.order import orders
from eopt.extract.pins import with_pins
from eopt.extract.recompute import Recomputer
from eopt.extract.reschedule import Rescheduler
from eopt.extract.sweep import CLOSE_ENOUGH, Sweep
from eopt.extract.tiling.sizes import with_sizes_from_inputs
from eopt.extract.tiling.tiler import Tiler
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph
from eopt.ir.ownership import has_tiles, settled
from eopt.ir.runtime import depth_first

# A search is not worth starting if even a peak of zero would improve the rank by less than this.
_NEGLIGIBLE, WORTH_TILES = 1e-4, 2e-3


class Lowerer:
    """`original` is the input's form of the graph. `all_bits` says that its outputs feed an amplifier."""

    def __init__(self, context: PlanningContext, original: Graph, all_bits: bool) -> None:
        self._context, self._original, self._all_bits = context, original, all_bits
        # A search under a budget comes back to the same plans.
        self._scenes: dict[tuple[Candidate, bool], Scene] = {}
        self._orders: dict[Scene, Candidate] = {}
        self._sweeps: dict[tuple[Scene, object], Sweep] = {}

    def _reordered(self, base: Candidate, goal: Goal) -> Candidate:
        if goal.budget is None and not self.can_gain(base, goal):
            return base
        scene, best = self.scene(base, goal), base
        if scene not in self._orders:
            top = lowest = scene.profile.max(initial=0)
            for order in orders(scene):
                if lowest <= scene.floor:
                    break
                other = replace(scene, graph=replace(scene.graph, nodes=order))
                if (peak := other.profile.max(initial=0)) < lowest * (1 - _NEGLIGIBLE):
                    decision = Decision("reordered", (), "", int(top - peak), 0)
                    moved = self.candidate(base, other.graph, [decision])
                    if moved.usage.working_bytes < best.usage.working_bytes:
                        best, lowest = moved, peak
            self._orders[scene] = best
        return self._orders[scene]

    def lowered(self, base: Candidate, goal: Goal, to_beat: float) -> list[Candidate]:
        """`base` reordered, then the best after recomputing, after tiling, and after going over it again."""
        base = self._reordered(base, goal)
        recomputed = self._improved(base, Recomputer, goal)
        # A small gain is seldom left once the peak is tiled, and is looked for again afterwards.
        matters = (
            goal.rank(recomputed.usage)
            < goal.rank(base.usage) - CLOSE_ENOUGH / max(self._context.effort, 1) ** 2
        )
        starts = [recomputed, base] if matters else [base]
        tiled = goal.best_of(*(self._improved(start, Tiler, goal, to_beat) for start in starts))
        return self._rescheduled(
            [base, recomputed, tiled, self._improved(tiled, Recomputer, goal)], goal, to_beat
        )

    def untiled(self, base: Candidate, goal: Goal, to_beat: float) -> list[Candidate]:
        """Like `lowered`, but without tiles, so the floor soon shows whether `base` has a chance."""
        if goal.rank(self.at_floor(base, goal)) >= to_beat:
            return [base]
        base = self._reordered(base, goal)
        return self._rescheduled([base, self._improved(base, Recomputer, goal)], goal, to_beat)

    def _rescheduled(self, plans: list[Candidate], goal: Goal, to_beat: float) -> list[Candidate]:
        """Adds an exact search from the first plan, which has no copies yet, and from the best."""
        for start in dict.fromkeys([plans[0], goal.best_of(*plans)]) if self._context.effort else ():
            to_beat = min(to_beat, goal.rank(goal.best_of(*plans).usage))
            if goal.rank(self.at_floor(start, goal)) < to_beat - _NEGLIGIBLE:
                plans = [*plans, self._improved(start, Rescheduler, goal, to_beat)]
        return plans

    def _improved(
        self, start: Candidate, mover: Callable[[Scene], Mover], goal: Goal, to_beat: float = math.inf
    ) -> Candidate:
        if not self.can_gain(start, goal, to_beat, WORTH_TILES if mover is Tiler else _NEGLIGIBLE):
            return start
        scene = self.scene(start, goal)
        if (scene, mover) not in self._sweeps:
            seen = scene
            if (
                mover is Tiler
                and (graph := with_sizes_from_inputs(scene.graph, self._context)) is not scene.graph
            ):
                seen = replace(scene, graph=graph)
            self._sweeps[scene, mover] = Sweep(start, seen, mover(seen), partial(self.candidate, start))
        return self._sweeps[scene, mover].best(goal, to_beat)

    def can_gain(
        self, start: Candidate, goal: Goal, to_beat: float = math.inf, least: float = _NEGLIGIBLE
    ) -> bool:
        ideal = goal.rank(self._with_peak(start, 0))
        return self._context.has_time() and ideal < min(goal.rank(start.usage), to_beat) - least

    def at_floor(self, start: Candidate, goal: Goal) -> Usage:
        """What no plan without further tiles can beat."""
        return self._with_peak(start, self.scene(start, goal).floor)

    def _with_peak(self, start: Candidate, peak: int) -> Usage:
        graph = start.graph
        outputs = sum(graph.type_of(name).nbytes for name in set(graph.outputs) if name in graph.producers)
        working = self._context.meter.working_bytes(max(peak, outputs), max(peak - outputs, 0))
        return replace(start.usage, peak_bytes=max(peak, outputs), working_bytes=working)

    def scene(self, start: Candidate, goal: Goal) -> Scene:
        # An arena holds outputs apart from intermediates, so those are worth lowering even beneath them.
        with_outputs = goal.budget is not None or not self._context.runtime.arena_overhead
        if (start, with_outputs) not in self._scenes:
            self._scenes[start, with_outputs] = Scene(
                start.planned, self._context, with_outputs, self._all_bits
            )
        return self._scenes[start, with_outputs]

    def candidate(self, parent: Candidate, planned: Graph, decisions: Sequence[Decision]) -> Candidate:
        """Lists the graph as planned, or mirrored if that makes the runtime's own search follow the plan."""
        listings = [graph := self.finished(planned)]
        if self._context.runtime.reorders:
            listings.append(replace(graph, nodes=depth_first(graph, graph.nodes)))
        graph, usage = self._context.meter.leanest(listings)
        step = step_between(decisions[-1].kind, summary_of(decisions), parent.usage, usage)
        return Candidate(graph, usage, planned, (*parent.steps, step), (*parent.decisions, *decisions))

    def finished(self, planned: Graph) -> Graph:
        graph = settled(planned, self._context.names_beside(planned)) if has_tiles(planned) else planned
        return with_pins(graph, self._context, self.packed_weights)

    @cached_property
    def packed_weights(self) -> set[Constant]:
        packed = self._context.runtime.packed
        return {part.constants[node.inputs[0]] for part in self._original.walk() for node, _ in packed(part)}
