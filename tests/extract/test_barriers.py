import numpy as np
import onnx
import pytest
from case_checks import session
from onnx import TensorProto
from planning import main_nodes

import eopt
from benchmarks.synthetic import Builder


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


@pytest.mark.parametrize("options", [{"exact": True}, {"skip": "recompute"}])
def test_it_needs_rounding_and_recomputation(speech_front_end, options):
    model = eopt.optimize(speech_front_end, dims={"samples": 160_000}, **options)
    assert "InstanceNormalization" in {node.op.kind for node in main_nodes(model)}
