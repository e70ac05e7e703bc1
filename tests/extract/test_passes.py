"""Normalizations along the tiled axis: a pass for their statistics, and one that applies them."""

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from onnx import TensorProto
from planning import assert_same_results

import eopt
from benchmarks.synthetic import Builder
from eopt.ir.onnx.load import load


@pytest.fixture(scope="module", params=[13, 18])
def speech_front_end(request, tmp_path_factory):
    """A wide Conv, a normalization over time, and a Conv that mixes the channels."""
    b = Builder()
    wide = b.op("Conv", "x", b.normal(256, 1, 10), strides=[5])
    normed = b.op("InstanceNormalization", wide, b.normal(256), b.normal(256))
    b.op("Conv", b.op("Tanh", normed), b.normal(32, 256, 3, scale=0.05), strides=[2], out="y")
    path = tmp_path_factory.mktemp("speech") / "model.onnx"
    float_ = TensorProto.FLOAT
    b.save(path, [("x", float_, [1, 1, "samples"])], [("y", float_, [1, 32, None])], request.param)
    return onnx.load(path)


def test_tiles_pass_a_normalization_over_time(speech_front_end):
    """By themselves these nodes then take twice as long, which the default would not accept."""
    cost = eopt.MemoryCost(slowdown_charge=0, process_weight=0)
    model, stats = eopt.optimize_with_stats(speech_front_end, dims={"samples": 160_000}, cost=cost)
    assert stats.after.peak_bytes < stats.before.peak_bytes / 8
    before, after = session(speech_front_end), session(model, defaults=True)
    for samples in (20, 4001, 50_021):
        x = {"x": np.random.default_rng(0).standard_normal((1, 1, samples), "float32")}
        np.testing.assert_allclose(after.run(None, x)[0], before.run(None, x)[0], atol=1e-4, strict=True)


def test_it_needs_rounding(speech_front_end):
    model = eopt.optimize(speech_front_end, dims={"samples": 160_000}, exact=True)
    assert "InstanceNormalization" in {node.op.kind for graph in load(model).walk() for node in graph.nodes}


def normalized(nodes, opset=18):
    """The first Softmax rules out tiles by column."""
    weights = {"up": (64, 256), "down": (256, 2)}
    return model_of(
        f"""g (float[n,64] x) => (float[n,2] y) {{
            p = MatMul(x, up)  wide = Softmax(p)  {nodes}  y = MatMul(normed, down) }}""",
        opset,
        **{name: np.random.default_rng(0).standard_normal(shape, "f") / 8 for name, shape in weights.items()},
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "normed = Softmax<axis = 0>(wide)",
        """axes = Constant<value_ints = [0]>()  mean = ReduceMean(wide, axes)  centred = Sub(wide, mean)
        square = Mul(centred, centred)  variance = ReduceMean(square, axes)  spread = Sqrt(variance)
        normed = Div(centred, spread)""",
    ],
)
def test_two_statistics_take_one_pass(nodes):
    budget = int(0.1 * eopt.inspect(model := normalized(nodes), dims={"n": 8192}).peak_bytes)
    result, stats = eopt.optimize_with_stats(model, budget=budget, dims={"n": 8192})
    assert "with the state of 2 nodes" in str(stats.decisions)
    assert_same_results(model, result, x=(9001, 64))


def test_a_running_maximum_gets_past_tiles_that_are_all_masked():
    model = model_of(
        """g (float[n,1] x, float[1,256] w) => (float[1,256] y) <int64[1] axes = {0}> { wide = Add(x, w)
        most = ReduceMax(wide, axes)  less = Sub(wide, most)  powers = Exp(less)
        y = ReduceSum(powers, axes) }""",
        18,
    )
    result, stats = eopt.optimize_with_stats(model, dims={"n": 8192}, budget="24KiB")
    assert "with the state of 2 nodes" in str(stats.decisions)
    for masked in (5000, 8192):
        feeds = {
            "x": np.where(np.arange(8192) < masked, -np.inf, 1e4).astype("f")[:, None],
            "w": np.ones((1, 256), "f"),
        }
        np.testing.assert_allclose(*(session(one).run(None, feeds)[0] for one in (result, model)), rtol=1e-5)


def test_a_dynamic_quantizer_keeps_its_bits_in_two_passes():
    model = model_of(
        """g (float[n,1] x, float[1,512] w) => (uint8[n,512] y, float scale, uint8 zero) {
        wide = Mul(x, w)  y, scale, zero = DynamicQuantizeLinear(wide) }""",
        11,
    )
    result = eopt.optimize(model, dims={"n": 8192}, budget="10MiB", exact=True)
    for rows in (0, 1, 9001):
        feeds = {
            name: np.random.default_rng(0).standard_normal(shape, "f")
            for name, shape in {"x": (rows, 1), "w": (1, 512)}.items()
        }
        for wanted, got in zip(
            *(session(one, defaults=True).run(None, feeds) for one in (model, result)), strict=True
        ):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(("opset", "width"), [(11, "w"), (18, "w"), (18, "3")])
def test_a_tensor_stays_in_its_stack_from_one_pass_to_the_next(opset, width):
    random = np.random.default_rng(0)
    shapes = {"up": (32, 1, 3, 3), "down": (1, 32, 3, 3), "scale": (32,)}
    model = model_of(
        f"""g (float[1,1,h,{width}] x) => (float[1,1,h,{width}] y) {{
        raw = Conv<pads = [1, 1, 1, 1]>(x, up)  wide = Tanh(raw)
        normed = InstanceNormalization(wide, scale, scale)
        y = Conv<pads = [1, 1, 1, 1]>(normed, down) }}""",
        opset,
        **{name: random.standard_normal(shape, "f") / 8 for name, shape in shapes.items()},
    )
    dims = {"h": 1024, "w": 64} if width == "w" else {"h": 1024}
    budget, skip = int(0.7 * eopt.inspect(model, dims=dims).peak_bytes), ["recompute", "tile-by-channel"]
    result, stats = eopt.optimize_with_stats(model, dims=dims, budget=budget, skip=[*skip, "tile-by-filter"])
    assert "leaving 1 result unjoined" in str(stats.decisions)
    for rows in (1, 1024, 1301):
        assert_same_results(model, result, x=(1, 1, rows, 70 if width == "w" else 3))


@pytest.mark.parametrize(("dtype", "accumulates"), [("float", True), ("int64", False)])
def test_only_a_product_of_floats_accumulates(dtype, accumulates):
    """The runtime saturates a product of integers that overflows, and a Mul of the tiles' would wrap."""
    model = model_of(
        f"""g ({dtype}[n,1] x, {dtype}[1,256] w) => ({dtype}[1,1] y) {{
            wide = Add(x, w)  y = ReduceProd(wide) }}"""
    )
    _, stats = eopt.optimize_with_stats(model, dims={"n": 1 << 16})
    assert any("with the state of" in decision.detail for decision in stats.decisions) == accumulates
