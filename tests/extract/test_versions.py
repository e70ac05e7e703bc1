"""Sizes that are equal whenever the model runs, and those that the result must test."""

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from planning import assert_same_results, planning

import eopt
from benchmarks import architectures

RANDOM = np.random.default_rng(0)
FILTERS = {"up": (32, 1, 3, 3), "same": (32, 32, 3, 3), "down": (1, 32, 1, 1)}
PYRAMID = model_of(
    """g (float[1,1,h,w] x) => (float[1,1,a,b] y) <float[4] twice = {1, 1, 2, 2}> {
        fine = Conv<pads = [1, 1, 1, 1]>(x, up)
        coarse = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(fine, same)
        again = Resize(coarse, "", twice)  both = Add(fine, again)  y = Conv(both, down) }""",
    **{name: RANDOM.standard_normal(shape, np.float32) / 8 for name, shape in FILTERS.items()},
)


def test_a_skip_connection_proves_that_the_strides_divide_the_size(tmp_path):
    architectures.unet_2d(path := tmp_path / "unet.onnx")
    with planning(path, dims={"height": 512, "width": 512}) as (space, _, _):
        assert str(space.context.premises.sizes["height"]) == "4*floordiv(height, 4)"
    model, stats = eopt.optimize_with_stats(path, dims={"height": 512, "width": 512}, budget="12MiB")
    assert "specialized" not in {decision.kind for decision in stats.decisions}
    for shape in ((4, 4), (516, 388)):
        assert_same_results(onnx.load(path), model, image=(1, 1, *shape))


def test_a_sum_that_may_broadcast_proves_nothing_and_is_tested():
    """At a height of 1 the original adds one row to two."""
    model, stats = eopt.optimize_with_stats(PYRAMID, dims={"h": 768, "w": 768})
    assert "h = 2*floordiv(h, 2)" in str(stats.decisions)
    assert stats.after.peak_bytes < stats.before.peak_bytes / 4
    for shape in ((770, 600), (1, 90_000), (2, 2)):
        assert_same_results(PYRAMID, model, x=(1, 1, *shape))


@pytest.mark.parametrize("rows", [3, 9000, 9001, 12_000])
def test_a_slice_that_may_clamp_falls_back_to_the_untiled_nodes(rows):
    model = model_of(
        """g (float[n,4] x, float[4,1] a) => (float[m,1] y)
        <int64[2] zero = {0, 0}, int64[2] end = {9000, 9999}> {
        wide = MatMul(x, up)  some = Slice(wide, zero, end)  soft = Softmax(some)
        y = MatMul(soft, down) }""",
        up=RANDOM.standard_normal((4, 2048), np.float32),
        down=RANDOM.standard_normal((2048, 1), np.float32),
    )
    result, stats = eopt.optimize_with_stats(model, dims={"n": 8192}, skip=["statistics"])
    assert "min(9000, n) = n" in str(stats.decisions)
    assert_same_results(model, result, x=(rows, 4), a=(4, 1))


def test_both_versions_share_each_stored_weight():
    model = eopt.optimize(PYRAMID, dims={"h": 768, "w": 768})
    assert model.ByteSize() < 1.9 * PYRAMID.ByteSize()
    assert session(eopt.optimize(model, dims={"h": 768, "w": 768})).run(
        None, {"x": np.ones((1, 1, 2, 2), "f")}
    )


@pytest.mark.parametrize(("allowzero", "is_wrapped"), [(0, True), (2, False)])
def test_an_odd_node_stays_out_of_branches(allowzero, is_wrapped):
    """The runtime infers an empty result for it, and a branch would refuse the one that it computes."""
    model = model_of(
        f"""g (float[n,8] x) => (float[m] y) <int64[2] same = {{0, 0}}, int64[1] axes = {{0}}> {{
        wide = MatMul(x, up)  view = Reshape<allowzero = {allowzero}>(wide, same)  soft = Softmax(view)
        y = ReduceMax<keepdims = 0>(soft, axes) }}""",
        up=RANDOM.standard_normal((8, 512), np.float32),
    )
    result = eopt.optimize(model, dims={"n": 65536}, skip=["tile", "views", "shapes", "layout"])
    assert ("If" in {node.op_type for node in result.graph.node}) == is_wrapped
    assert_same_results(model, result, x=(5, 8))
