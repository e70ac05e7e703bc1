"""How each stored weight is held: packed by the runtime, read as it lies, or stored narrow and widened.

Each way takes less memory than the one before, and more work on every run or trip. So the steps from one to
the next are put in order of what they save for their work, and the goal says how many to take.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from eopt.cost_models import Usage
from eopt.cost_models.meter import Workpiece, Works, with_more_work
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.goals import Goal
from eopt.extract.moves.branch import Branch
from eopt.extract.space import SearchSpace
from eopt.extract.tuning import HOLDINGS_BUILT, PIN_NODES, WORTH_HOLDING, WORTH_TILES
from eopt.extract.views import is_holdable, views_of, with_holdings, without_views
from eopt.ir.graph import Node, Op, TensorType
from eopt.ir.ops import traits


def hold_weights(branch: Branch) -> Sequence[Candidate]:
    """Comes back to the best plan of the later moves, since the work depends on its tiles."""
    space, goal = branch.space, branch.goal
    best = plan = branch.best_from(branch.start, branch.best)
    if goal.bounds_tensors or not space.context.has_time():
        return [best]
    holdings = Holdings(plan, space, goal)
    usage, taken, tried = plan.usage, holdings.taken, {holdings.taken}
    for _ in range(HOLDINGS_BUILT):
        if (wanted := holdings.best_steps(usage, taken)) in tried:
            break
        built = holdings.built(wanted)
        best, usage, taken = goal.best_of(best, built), built.usage, wanted
        tried.add(wanted)
    return [_if_clearly_better(best, plan, goal)]


def start_unpacked(branch: Branch) -> Sequence[Candidate]:
    """Also goes on with no weight packed. That calls for larger tiles, and makes smaller ones worth more."""
    space, goal = branch.space, branch.goal
    holdings = None if goal.bounds_tensors else Holdings(branch.start, space, goal)
    if not holdings or not (steps := [step for step in holdings.steps if step.unpacks and not step.narrows]):
        return branch.go_on(branch.start)
    starts = [branch.start, holdings.built(frozenset(steps))]
    if goal.is_fit:
        starts.sort(key=lambda start: space.rank_without_tensors(start, goal))
    best = branch.best_from(starts[0], branch.best)
    if space.can_gain(starts[1], goal, goal.rank(best.usage), WORTH_TILES if goal.is_fit else WORTH_HOLDING):
        best = _if_clearly_better(branch.best_from(starts[1], best), best, goal)
    return [best]


def _if_clearly_better(held: Candidate, plan: Candidate, goal: Goal) -> Candidate:
    return held if goal.is_fit or goal.rank(held.usage) < goal.rank(plan.usage) - WORTH_HOLDING else plan


class _Effect(NamedTuple):
    private: int = 0
    mapped: int = 0
    stored: int = 0
    works: Works | float = 0.0
    nodes: int = 0

    def plus(self, other: _Effect, sign: int = 1) -> _Effect:
        return _Effect(*(own + sign * more for own, more in zip(self, other, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class HoldingStep:
    """One weight's move to a leaner way. Once it `narrows`, its wide form is live during its `readers`."""

    weight: str
    unpacks: bool
    narrows: bool
    effect: _Effect
    readers: tuple[Node, ...] = ()
    size: int = 0


class Holdings:
    """The steps that a plan's weights could take, the best first, and those that it has `taken`."""

    def __init__(self, plan: Candidate, space: SearchSpace, goal: Goal) -> None:
        self._plan, self._space, self._goal, self._meter = plan, space, goal, space.context.meter
        self._views = set(views_of(plan.planned).values())
        self._graph = without_views(plan.planned, space.context)
        runs = np.maximum(plan.usage.range_work, self._meter.cost.shortest_run_ns)
        self._time_shares = 1 / runs
        steps = (step for ways in self._ways() for step in self._worthwhile(ways))
        self.steps = sorted(steps, key=lambda step: -self._merit(step.effect))
        self.taken = frozenset(s for s in self.steps if s.weight in self._views and not s.narrows)

    def _ways(self) -> Iterator[list[HoldingStep]]:
        """For each weight that may be held otherwise, its steps in their order."""
        graph, meter, context = self._graph, self._meter, self._space.context
        allowed = self._space.unguarded_weights
        values = {n: c for part in graph.walk() for n, c in part.constants.items() if n in allowed}
        if not values:
            return
        unpacking: dict[str, Works] = defaultdict(lambda: np.zeros_like(self._time_shares))
        readers: dict[str, list[Node]] = defaultdict(list)
        refused, looked_up = set(graph.outputs), set[str]()
        for top, node, part, runs in meter.each_run(graph):
            for slot, name in enumerate(node.inputs):
                if name in values:
                    readers[name].append(top)
                    refused.update([name] * (not is_holdable(node, slot, part, context)))
                    looked_up.update([name] * (node.op.kind in traits.LOOKUP))
                    unpacking[name] += runs * meter.unpacking_works(node, slot, part)
        copies = meter.target.copied_bytes(graph, meter.packaging)
        for name in (name for name in readers if name not in refused):
            value, steps, is_mapped = values[name], [], meter.packaging.external
            if copies.get(name, 0) > 0:
                is_released = is_mapped and name not in looked_up
                works = unpacking[name] + meter.cost.ns_per_node
                effect = _Effect(-copies[name], value.nbytes * is_released, 0, works, nodes=1)
                steps.append(HoldingStep(name, True, False, effect))
            if name not in looked_up and (narrow := context.narrowed.get(value)):
                types = (TensorType(narrow.dtype, value.shape),), (TensorType(value.dtype, value.shape),)
                works = meter.works(Workpiece(Op.of("Cast", to=value.dtype), *types))
                works, saved = works + PIN_NODES * meter.cost.ns_per_node, narrow.nbytes - value.nbytes
                effect = _Effect(saved * (not is_mapped), saved * is_mapped, saved, works, 1 + PIN_NODES)
                steps.append(HoldingStep(name, False, True, effect, tuple(set(readers[name])), value.nbytes))
            yield steps

    def _worthwhile(self, steps: list[HoldingStep]) -> list[HoldingStep]:
        """A second step that is better than the first goes together with it."""
        if len(steps) == 2 and self._merit(steps[1].effect) > self._merit(steps[0].effect):
            steps = [replace(steps[1], unpacks=True, effect=steps[0].effect.plus(steps[1].effect))]
        return [step for step in steps if self._merit(step.effect) > 0]

    def _merit(self, effect: _Effect) -> float:
        """What it gains in memory, for the time that it costs."""
        goal, usage = self._goal, self._plan.usage
        if goal.budget is None:
            gain = goal.rank(usage) - goal.rank(self._estimate(usage, effect._replace(works=0.0)))
        else:
            gain = -effect.private - effect.nodes * self._meter.bytes_per_node
        return gain / max(goal.time_lost(effect.works * self._time_shares), 1e-12)

    def _estimate(self, usage: Usage, effect: _Effect, live: int = 0) -> Usage:
        """The effects of single weights may add up to more than there is, so no figure falls below 0."""
        return replace(
            with_more_work(usage, effect.works),
            stored_bytes=usage.stored_bytes + effect.stored,
            loaded_bytes=usage.loaded_bytes + effect.stored,
            mapped_bytes=min(max(usage.mapped_bytes + effect.mapped, 0), usage.loaded_bytes + effect.stored),
            copied_bytes=max(usage.copied_bytes + effect.private + effect.mapped - effect.stored, 0),
            nodes=usage.nodes + effect.nodes,
            node_bytes=usage.node_bytes + effect.nodes * self._meter.bytes_per_node,
            peak_bytes=max(usage.peak_bytes + live, 0),
            working_bytes=max(usage.working_bytes + self._meter.working_bytes(live, live), 0),
        )

    def best_steps(self, usage: Usage, taken: Collection[HoldingStep]) -> frozenset[HoldingStep]:
        """By estimates from `usage`, which is that of the plan with the `taken` steps."""
        undone = _Effect()
        for step in taken:
            undone = undone.plus(step.effect, -1)
        effects = accumulate((step.effect for step in self.steps), _Effect.plus, initial=undone)
        live = max(_widened(taken))
        ranks = [
            self._goal.rank(self._estimate(usage, effect, widened - live))
            for effect, widened in zip(effects, _widened(self.steps), strict=True)
        ]
        return frozenset(self.steps[: int(np.argmin(ranks))])

    def built(self, steps: Collection[HoldingStep]) -> Candidate:
        steps = [step for step in self.steps if step in steps]
        narrowed = {step.weight for step in steps if step.narrows}
        unpacked = {step.weight for step in steps} - narrowed
        graph = with_holdings(self._graph, unpacked, narrowed, self._space.context)
        new = [step for step in steps if step not in self.taken]
        undone = [step for step in self.steps if step in self.taken and step not in steps]
        decisions = [*(_decision(step, 1) for step in new), *(_decision(step, -1) for step in undone)]
        packed = {(step.weight,) for step in undone}
        earlier = (d for d in self._plan.decisions if d.kind != "unpacked" or d.tensors not in packed)
        return self._space.candidate(replace(self._plan, decisions=tuple(earlier)), graph, decisions)


def _widened(steps: Collection[HoldingStep]) -> Iterator[int]:
    """The most bytes of widened weights that one node needs, before the first step and after each."""
    needs: dict[Node, int] = defaultdict(int)
    yield (most := 0)
    for step in steps:
        for node in step.readers:
            needs[node] += step.size
            most = max(most, needs[node])
        yield most


def _decision(step: HoldingStep, sign: int) -> Decision:
    if sign < 0:
        kind, detail = "packed", "gets a packed copy, as there is room for one"
    elif step.narrows:
        kind, detail = "narrowed", "is stored in 16 bits, and widened on each run"
    else:
        kind, detail = "unpacked", "is read as it lies, without a packed copy"
    return Decision(
        kind,
        (step.weight,),
        detail,
        -sign * step.effect.private,
        sign * np.ravel(step.effect.works)[0].item(),
    )
