import math

import numpy as np
import onnx
import onnxruntime
import oracle
import pytest

import eopt

SEEDS = range(40)


def outputs_of(model):
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    feeds = {model.graph.input[0].name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def assert_runs_alike(result, model):
    onnx.checker.check_model(result, full_check=True)
    for got, wanted in zip(outputs_of(result), outputs_of(model), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    folder, puzzles = tmp_path_factory.mktemp("oracle"), map(oracle.random_puzzle, SEEDS)
    return [(puzzle, oracle.optimized(puzzle, folder)) for puzzle in puzzles]


def test_the_objective_is_optimal_on_nearly_all_graphs_and_close_on_all(solved):
    excesses = [oracle.excess(puzzle, result) for puzzle, result in solved]
    assert min(excesses) > -1e-9, "the oracle missed a plan"
    assert sum(excess < 1e-9 for excess in excesses) >= 0.95 * len(excesses)
    assert max(excesses) <= 0.1


def test_each_plan_computes_the_same_and_is_no_worse_than_the_input(solved):
    for puzzle, result in solved:
        model = oracle.model_of(puzzle)
        assert_runs_alike(result, model)
        assert oracle.score_as_written(puzzle, result) <= oracle.score_as_written(puzzle, model) + 1e-9


def test_the_oracle_recomputes_exactly_when_the_cap_forces_it():
    # A chain whose end reads its start. Holding the start across the third tensor takes 4 + 1 + 4.
    needs, sizes, works = [set(), {0}, {1}, {2}, {0, 3}], [4, 1, 4, 1, 1], [10, 1, 1, 1, 1]
    assert oracle.least_work(needs, sizes, works, {4}, np.array([5, 6, 8, 9])).tolist() == [
        math.inf,
        24,
        24,
        14,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_lower_bound_is_a_peak_that_no_schedule_gets_under(seed):
    puzzle = oracle.random_puzzle(seed)
    result, stats = eopt.optimize_with_stats(
        oracle.model_of(puzzle), cost=puzzle.cost, runtime="plain", skip=["tile"]
    )
    graph = onnx.shape_inference.infer_shapes(result).graph
    made = [node.output[0] for node in graph.node]
    dims = {v.name: v.type.tensor_type.shape.dim for v in (*graph.value_info, *graph.output)}
    sizes = [4 * math.prod(dim.dim_value for dim in dims[name]) for name in made]
    needs = [{made.index(name) for name in node.input if name in made} for node in graph.node]
    goal = {made.index(value.name) for value in graph.output}
    caps = np.array([stats.peak_lower_bound_bytes - 1, stats.after.peak_bytes])
    under_the_bound, as_planned = oracle.least_work(needs, sizes, [1] * len(made), goal, caps)
    assert under_the_bound == math.inf > as_planned
