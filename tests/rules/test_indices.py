"""Look-ups and scatters in place of large tensors."""

import numpy as np
import onnxruntime as ort
from case_checks import model_of
from planning import assert_same_results, main_nodes

import eopt

RANDOM = np.random.default_rng(0)


def test_a_product_with_a_one_hot_adds_rightly_on_two_threads():
    """Many updates meet in few rows, where ScatterND loses some."""
    model = model_of(
        """g (int64[e] ids, float[e,4] m) => (float[300,4] y)
        <int64 depth = {300}, float[2] values = {0, 1}> {
        hot = OneHot<axis = 0>(ids, depth, values)  y = MatMul(hot, m) }"""
    )
    result = eopt.optimize(model, dims={"e": 200_000}, skip=["tile"])
    assert "ScatterElements" in {node.op.kind for node in main_nodes(result)}
    ids = RANDOM.choice([-301, -1, 0, 7, 300], 200_000)
    wanted = np.zeros((300, 4))
    wanted[[299, 0, 7]] = [[(ids == one).sum()] for one in (-1, 0, 7)]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    run = ort.InferenceSession(result.SerializeToString(), options).run
    for _ in range(30):
        np.testing.assert_array_equal(run(None, {"ids": ids, "m": np.ones((200_000, 4), "f")})[0], wanted)


def test_relative_attention_becomes_a_look_up_that_can_be_tiled():
    model = model_of(
        """g (float[1,2,1024,4] q, float[1,2,4,2047] p) => (float[1,2,1024,4] y)
        <int64[8] one = {0,0,0,0,0,0,0,1}, int64[3] flat = {1,2,-1}, int64[6] more = {0,0,0,0,0,1023},
         int64[4] rows = {1,2,1025,2047}, int64[2] starts = {0,1023},
         int64[2] ends = {1024,9999}, int64[2] axes = {2,3}> {
        x = MatMul(q, p)  padded = Pad(x, one)  line = Reshape(padded, flat)  longer = Pad(line, more)
        grid = Reshape(longer, rows)  scores = Slice(grid, starts, ends, axes)  soft = Softmax(scores)
        y = MatMul(soft, q) }"""
    )
    result = eopt.optimize(model, budget="12MiB")
    assert b"GatherElements" in result.SerializeToString()
    assert_same_results(model, result, q=(1, 2, 1024, 4), p=(1, 2, 4, 2047))
