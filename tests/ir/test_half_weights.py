"""ONNX Runtime converts a tile's float16 weights once, at load. The graph that it loaded shows that."""

import numpy as np
import pytest
from case_checks import as_loaded, model_of, session

import eopt
from eopt.ir.onnx.load import load

RANDOM = np.random.default_rng(0)
HALVES = "g (float16[n,128,32] x) => (float16[n,?,?] y)"
LAYERS = {
    "products": ("h = MatMul(x, a)  t = Tanh(h)  y = MatMul(t, b)", (32, 512), (512, 32)),
    "convolutions": ("h = Conv(x, a)  t = Relu(h)  y = Conv(t, b)", (2048, 128, 1), (4, 2048, 1)),
    "attention": (
        "bias = ReduceMean<axes = [0], keepdims = 0>(a)"
        "  h = com.microsoft.Attention<num_heads = 8>(x, a, bias)  y = MatMul(h, b)",
        (32, 768),
        (256, 32),
    ),
    "a table that is added": (
        "h = MatMul(x, a)  t = Add(h, b)  y = ReduceMean<axes = [2]>(t)",
        (32, 512),
        (128, 512),
    ),
}


def tiled(name):
    nodes, *shapes = LAYERS[name]
    a, b = ((RANDOM.standard_normal(shape) / 16).astype(np.float16) for shape in shapes)
    model = model_of(f"{HALVES} {{ {nodes} }}", 17, a=a, b=b)
    return model, eopt.optimize(model, dims={"n": 512})


@pytest.mark.parametrize("name", LAYERS)
def test_no_trip_converts_a_weight(tmp_path, name):
    model, result = tiled(name)
    parts = list(load(as_loaded(result, tmp_path)).walk())
    matrices = {name for part in parts for name, value in part.constants.items() if len(value.shape) > 1}
    nodes = [node for part in parts for node in part.nodes]
    assert {"Loop", "Scan"} & {node.op.kind for node in nodes}
    assert [node.inputs[0] for node in nodes if node.op.kind == "Cast" and node.inputs[0] in matrices] == []
    feeds = {"x": RANDOM.standard_normal((67, 128, 32)).astype(np.float16)}
    wanted, got = (session(one, defaults=True).run(None, feeds)[0] for one in (model, result))
    np.testing.assert_allclose(got, wanted, atol=1e-2 * np.abs(wanted).max())


def test_no_cast_parts_a_convolution_from_its_activation():
    _, *bodies = load(tiled("convolutions")[1]).walk()
    relus = [(body, node) for body in bodies for node in body.nodes if node.op.kind == "Relu"]
    assert {body.producers[node.inputs[0]].op.kind for body, node in relus} == {"Conv"}
