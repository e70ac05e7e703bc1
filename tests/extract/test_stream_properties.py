"""Every way to stream a random graph equals the original, at any size and on several threads."""

import itertools
import random
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from fuzz import Trial, check_result, optimized
from planning import planning
from random_graphs import Draft, Refused
from random_streams import FAMILIES, normalized, recurrent

from eopt.extract.tiling.stream_pricing import streams_of
from eopt.extract.tiling.tiler import Cover, Tiler

SIZES = [(0, 9), (2, 0), (1, 1), (1, 2), (2, 7), (3, 96), (1, 97), (2, 211)]
WAYS_TRIED = 4


def drawn(family, opset, seed):
    rng = random.Random(f"{family.__name__} {opset} {seed}")
    result = None
    while result is None:
        with suppress(Refused):
            result = family(
                (draft := Draft(rng, opset, [{"n": 2, "m": 13}, {"n": 1, "m": 17}], exact=False)).main
            )
    planned = {"n": 2, "m": 96}
    dims = {dim: planned[dim] for shape in draft.inputs.values() for dim in shape if dim in planned}
    # The runtime aborts on an empty recurrent layer.
    sizes = [{"n": n, "m": m} for n, m in SIZES if n * m or family is not recurrent]
    return rng, Trial.of(draft, [result], {"dims": dims, "runtime": "onnxruntime"}, sizes)


def streamed(rng, trial):
    """Some of the streams that the planner would weigh, whether they pay or not. The longest come first."""
    with planning(trial.model, **trial.options) as (space, goal, written):
        tiler = Tiler(space.scheduled(space.start, replace(goal, budget=1)))
        tiler.at(1 << 10)
        regions = ((span, tiler.region(span)) for span in tiler.spans)
        ways = [
            (span, rng.choice(cost.tilings))
            for span, region in regions
            for cost in (streams_of(region, tiler.scheduled) if region else ())
            if cost.tilings
        ]
        rng.shuffle(ways)
        ways.sort(key=lambda way: (-len(way[1].cost.region.with_state), -len(way[0].part)))
        for way in ways[:WAYS_TRIED]:
            graph, decisions = tiler.build(
                Cover(tiled=(way,)), space.context.names_beside(space.start.planned)
            )
            yield way[1].cost, written(space.candidate(space.start, graph, decisions))


def assert_same_on_two_threads(trial, model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    feed, _ = trial.runs[-1]
    before, after = (ort.InferenceSession(one.SerializeToString(), options) for one in (trial.model, model))
    wanted = before.run(None, feed)[0]
    np.testing.assert_allclose(
        after.run(None, feed)[0], wanted, atol=2e-4 * np.abs(wanted).max(), strict=True
    )


def check_streams(family, opset, seed):
    rng, trial = drawn(family, opset, seed)
    costs = []
    for cost, model in streamed(rng, trial):
        check_result(trial, model)
        assert_same_on_two_threads(trial, model)
        costs.append(cost)
    return costs


@pytest.mark.parametrize("family", [family for family in FAMILIES if family is not normalized])
@pytest.mark.parametrize("opset", [11, 18])
def test_streams_change_no_result(family, opset):
    costs = [cost for seed in range(3) for cost in check_streams(family, opset, seed)]
    assert any(cost.region.with_state or cost.cuts for cost in costs)


@pytest.mark.parametrize("opset", [11, 18])
def test_passes_change_no_result(opset):
    _, trial = drawn(normalized, opset, 0)
    model, stats = optimized(trial.model, trial.options | {"budget": 0.6, "skip": ["tile-by-batch"]})
    assert "tiled" in {decision.kind for decision in stats.decisions}
    check_result(trial, model)


if __name__ == "__main__":
    for seed, family in itertools.product(range(int(sys.argv[1])), FAMILIES):
        check_streams(family, (11, 13, 18, 21)[seed % 4], seed)
