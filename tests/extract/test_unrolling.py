"""Without control flow, every way to tile a random graph equals the original, and has static sizes."""

import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest
from case_checks import model_of
from fuzz import Trial, check_result, optimized, random_trial
from planning import LEAN, assert_same_results, planning
from random_graphs import Draft, Refused
from random_streams import FAMILIES, normalized

import eopt
from eopt.extract.tiling.pricing import RegionCost
from eopt.extract.tiling.stream_pricing import streams_of
from eopt.extract.tiling.tiler import Cover, Tiler
from eopt.extract.tuning import MAX_UNROLLED_NODES
from eopt.ir.onnx.load import load
from eopt.ir.ops import traits

WAYS_TRIED = 3


def control_flow(model):
    kinds = (node.op.kind for part in load(model).graph.walk() for node in part.nodes)
    return Counter(kind for kind in kinds if kind in traits.CONTROL_FLOW or kind.startswith("Sequence"))


def fixed(trial, sizes):
    """With numbers in the place of these symbols."""
    graph = trial.model.graph
    for info in (*graph.input, *graph.output, *graph.value_info):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return trial


def drawn(family, opset, seed):
    """The long axis `m` is static, and the batch `n` is on every other seed."""
    rng = random.Random(f"{family.__name__} {opset} {seed}")
    static = {"m": rng.choice([29, 48, 61]), **({"n": 2} if seed % 2 else {})}
    result = None
    while result is None:
        with suppress(Refused):
            draft = Draft(rng, opset, [{"n": 2} | static, {"n": 1} | static], exact=False)
            result = family(draft.main)
    is_dynamic = "n" not in static and any("n" in shape for shape in draft.inputs.values())
    options = {"dims": {"n": 2} if is_dynamic else {}, "unroll": True}
    options["runtime"] = rng.choice(["plain", "onnxruntime"])
    return rng, fixed(Trial.of(draft, [result], options, [{"n": 3} | static]), static)


def check_ways(family, opset, seed):
    """Some of the loops that the planner would weigh, whether they pay or not."""
    rng, trial = drawn(family, opset, seed)
    with planning(trial.model, **trial.options) as (space, goal, written):
        tiler = Tiler(space.scheduled(space.start, replace(goal, budget=1)))
        tiler.at(1 << 10)
        ways = [
            (span, rng.choice(loops))
            for span in tiler.spans
            if (region := tiler.region(span))
            for cost in (
                *streams_of(region, tiler.scheduled),
                *[RegionCost(region, tiler.scheduled)] * (not region.with_state),
            )
            if (loops := [tiling for tiling in cost.tilings if not tiling.unrolled])
        ]
        rng.shuffle(ways)
        ways.sort(key=lambda way: (-len(way[1].cost.region.with_state), -len(way[0].part)))
        for way in ways[:WAYS_TRIED]:
            names = space.context.names_beside(space.start.planned)
            plan = space.candidate(space.start, *tiler.build(Cover(tiled=(way,)), names))
            check_result(trial, model := written(plan))
            assert not control_flow(model)
            if not trial.options["dims"]:
                types = plan.planned.types_of(plan.planned.producers)
                assert all(tensor.static_shape is not None and tensor.elements for tensor in types)
    return [tiling.cost for _, tiling in ways[:WAYS_TRIED]]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family is not normalized])
def test_unrolled_loops_change_no_result(family):
    costs = [cost for seed, opset in enumerate([11, 18]) for cost in check_ways(family, opset, seed)]
    assert any(cost.region.with_state or cost.cuts for cost in costs)


def check_plan(trial):
    model, stats = optimized(trial.model, trial.options)
    check_result(trial, model)
    assert control_flow(model) <= control_flow(trial.model)
    return " ".join(decision.detail for decision in stats.decisions)


def check_passes(opset, seed):
    _, trial = drawn(normalized, opset, seed)
    trial.options |= {"budget": 0.6, "skip": ["tile-by-batch"]}
    return check_plan(trial)


def test_each_normalization_gets_an_unrolled_pass():
    assert "with the state of" in check_passes(11, 1)


def test_readers_take_their_rows_from_unjoined_tiles():
    random = np.random.default_rng(0)
    shapes = {"up": (32, 1, 3, 3), "down": (1, 32, 3, 3), "scale": (32,)}
    model = model_of(
        """g (float[1,1,1001,8] x) => (float[1,1,1001,8] y) {
        raw = Conv<pads = [1, 1, 1, 1]>(x, up)  wide = Tanh(raw)
        normed = InstanceNormalization(wide, scale, scale)
        y = Conv<pads = [1, 1, 1, 1]>(normed, down) }""",
        18,
        **{name: random.standard_normal(shape, "f") / 8 for name, shape in shapes.items()},
    )
    budget, skip = (
        int(0.7 * eopt.inspect(model).peak_bytes),
        ["recompute", "tile-by-channel", "tile-by-filter"],
    )
    result, stats = eopt.optimize_with_stats(model, budget=budget, skip=skip, unroll=True)
    assert "unjoined" in str(stats.decisions) and not control_flow(result)
    assert_same_results(model, result, x=(1, 1, 1001, 8))


ATTENTION = """g (float[{0},256,8] x) => (float[{0},256,8] y) {{
    t = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, t)  p = Softmax(scores)  y = MatMul(p, x) }}"""


@pytest.mark.parametrize(
    "options",
    [{"runtime": "plain"}, {"fit": "40MiB"}, {"cost": eopt.MemoryCost(forbidden_operators=["Loop"])}],
)
def test_a_static_axis_is_tiled_beside_an_open_one(options, tmp_path):
    model, path = model_of(ATTENTION.format("n"), 18), tmp_path / "result.onnx"
    stats = eopt.optimize_file(model, path, dims={"n": 128}, unroll="cost" not in options, **options)
    assert stats.after.peak_bytes < stats.before.peak_bytes / 2 and not control_flow(path)
    for batch in (0, 1, 131):
        assert_same_results(model, onnx.load(path), x=(batch, 256, 8))


def test_the_least_memory_takes_a_bounded_number_of_nodes():
    model = model_of(ATTENTION.format(4096), 18)
    result, stats = eopt.optimize_with_stats(model, runtime="plain", unroll=True, cost=LEAN)
    assert stats.after.peak_bytes < stats.before.peak_bytes / 16 and not control_flow(result)
    assert len(result.graph.node) <= MAX_UNROLLED_NODES


def check_random_graph(seed):
    """At the sizes of its longest run."""
    trial = random_trial(seed)
    feed, results = max(trial.runs, key=lambda run: sum(array.size for array in run[0].values()))
    sizes = {
        dim.dim_param: size
        for info in trial.model.graph.input
        if info.name in feed
        for dim, size in zip(info.type.tensor_type.shape.dim, feed[info.name].shape, strict=True)
        if dim.dim_param
    }
    options = trial.options | {"dims": {}, "unroll": True}
    return check_plan(fixed(replace(trial, runs=[(feed, results)], options=options), sizes))


def test_random_graphs_gain_no_control_flow():
    assert sum("unrolled" in check_random_graph(seed) for seed in range(1, 8)) >= 2


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        for family in FAMILIES:
            check_ways(family, (11, 13, 18, 21)[seed // 2 % 4], seed)
        check_passes((11, 18)[seed // 2 % 2], seed)
        for other in range(5 * seed, 5 * seed + 5):
            check_random_graph(other)
