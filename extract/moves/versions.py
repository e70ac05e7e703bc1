"""Plans the graph once more for the inputs that matter, and lets an If choose between the two versions.

That plan may rely on sizes that are equal at the planned ones but not proven so. It also need not be quick on
inputs that are small enough to run untiled.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from eopt.cost_models.meter import Meter
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.goals import Goal
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.reselect import reselect
from eopt.extract.tuning import (
    PREMISE_ROUNDS,
    SMALL_INPUT,
    WORTH_QUANTIZED_VERSIONS,
    WORTH_SPARING,
    WORTH_VERSIONS,
)
from eopt.ir.builder import Sources
from eopt.ir.graph import Graph, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.premises import Premises, plausible
from eopt.ir.tiles import has_tiles
from eopt.ir.versions import Condition, can_version, versioned


def specialize(branch: Branch) -> Sequence[Candidate]:
    space, goal, start = branch.space, branch.goal, branch.start
    best, context = branch.best_from(start, branch.best), space.context
    if goal.outside or not (context.meter.points and _may_pay(branch, best)):
        return [best]
    premises = _premises(start.planned, context)
    sources = Sources(inputs := _inputs(context.whole))
    tests, volume = premises.beyond(context.premises, context.input_sizes), _volume(branch, sources)
    if not all(sources.can_spell(size) for pair in tests for size in pair) or not (
        tests or goal.budget is None
    ):
        return [best]
    served = Condition.of(tests, volume, int(SMALL_INPUT * dims.estimate(volume)))
    points = [index for index, point in enumerate(context.meter.points) if point.value(served)]
    if not tests and len(points) == len(context.meter.points):
        return [best]
    inner = space.once((specialize, tuple(points)), lambda: space.narrowed(premises, points))
    aim = replace(goal, works_before=context.meter.columns_at(goal.works_before, points))
    special = replace(branch, space=inner, goal=aim).without(reselect).best_from(inner.start, None)
    context.timed_out |= inner.context.timed_out
    if not has_tiles(special.planned):
        return [best]
    # An input that takes no more memory untiled than the planned one does in tiles.
    small = int(dims.estimate(volume) * special.usage.working_bytes / max(start.usage.working_bytes, 1))
    condition = Condition.of(tests, volume, small)
    # Where the model may well run at sizes that fail the test, those keep the tiles that need none.
    may_sink = not any(map(space.scheduled(start, goal).must_stay_packed, start.planned.nodes))
    keeps_tiles = may_sink and premises.sizes != context.premises.sizes
    margin = WORTH_QUANTIZED_VERSIONS if space.scheduled(start, goal).keep_bits else WORTH_VERSIONS
    for other in dict.fromkeys([best, start] if keeps_tiles else [start]):
        graph = versioned(condition, inputs, special.planned, other.planned, context)
        both = space.candidate(special, graph, [_decision(tests, graph)])
        if _is_better(both, best, goal, context.meter, points, margin):
            return [both]
    return [best]


def _is_better(
    both: Candidate, best: Candidate, goal: Goal, meter: Meter, served: Sequence[int], margin: float
) -> bool:
    """The objective goes by the worst slowdown, so one at a large size would hide those at the small ones."""
    others = [index for index in range(len(meter.points)) if index not in served]
    on_small = replace(goal, works_before=meter.columns_at(goal.works_before, others))
    small = [replace(u, range_work=meter.columns_at(u.range_work, others)) for u in (best.usage, both.usage)]
    gain, margin = goal.rank(best.usage) - goal.rank(both.usage), margin * (goal.budget is None)
    return gain > margin or (
        gain > -WORTH_VERSIONS and on_small.rank(small[0]) - on_small.rank(small[1]) > WORTH_SPARING
    )


def _may_pay(branch: Branch, best: Candidate) -> bool:
    """Each version gets its own packed copies of weights."""
    space, goal, graph = branch.space, branch.goal, branch.start.planned
    context = space.context
    has_if = context.meter.allows("If") and not context.meter.unrolls
    if not (has_if and context.may_specialize and can_version(graph, context)):
        return False
    packed = {
        name
        for node in graph.nodes
        for slot, name in enumerate(node.inputs)
        if name in graph.constants and context.target.prepacks(node, slot, graph.type_of(name))
    }
    copies = best.usage.copied_bytes + sum(graph.constants[name].nbytes for name in packed)
    twice = replace(best, usage=replace(best.usage, copied_bytes=copies))
    return space.can_gain(twice, goal, goal.rank(best.usage), 2 * WORTH_VERSIONS * (goal.budget is None))


def _premises(graph: Graph, context: PlanningContext) -> Premises:
    """Sizes that were too intricate to follow may come out plain under the first ones."""
    premises = context.premises
    for _ in range(PREMISE_ROUNDS):
        if (found := plausible(graph, context.input_sizes, premises)) == premises:
            break
        premises, graph = found, context.inference.under(graph, found, context.deadline)
    return premises


def _inputs(graph: Graph) -> dict[str, TensorType]:
    return {name: graph.type_of(name) for name in graph.inputs if name not in graph.defaults}


def _volume(branch: Branch, sources: Sources) -> Dim:
    """The elements of the largest tensor, which memory grows with, if the inputs' sizes give them."""
    scheduled = branch.space.scheduled(branch.start, branch.goal)
    largest = max(scheduled.liveness.buffers, key=lambda buffer: buffer.size, default=None)
    volume = dims.product(scheduled.graph.type_of(largest.name).shape or ()) if largest else 0
    volume = dims.substitute(volume, scheduled.context.input_sizes)
    return volume if sources.can_compute_with(volume) else 0


def _decision(tests: Sequence[tuple[Dim, Dim]], graph: Graph) -> Decision:
    detail = "an If takes the tiles for large inputs" + "".join(f", where {a} = {b}" for a, b in tests)
    return Decision("specialized", graph.outputs[:1], detail, 0, 0)
