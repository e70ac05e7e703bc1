"""ONNX Runtime converts a tile's float16 weights once, at load. The graph that it loaded shows that."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from case_checks import model_of, session

import eopt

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


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def loaded(model, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "loaded.onnx"), 4
    ort.InferenceSession(model.SerializeToString(), options)
    return list(graphs(onnx.load(folder / "loaded.onnx").graph))


@pytest.mark.parametrize("name", LAYERS)
def test_no_trip_converts_a_weight(tmp_path, name):
    model, result = tiled(name)
    parts = loaded(result, tmp_path)
    matrices = {tensor.name for part in parts for tensor in part.initializer if len(tensor.dims) > 1}
    nodes = [node for part in parts for node in part.node]
    assert "Loop" in {node.op_type for node in nodes}
    assert [node.input[0] for node in nodes if node.op_type == "Cast" and node.input[0] in matrices] == []
    feeds = {"x": RANDOM.standard_normal((67, 128, 32)).astype(np.float16)}
    wanted, got = (session(one, defaults=True).run(None, feeds)[0] for one in (model, result))
    np.testing.assert_allclose(got, wanted, atol=1e-2 * np.abs(wanted).max())


def test_no_cast_parts_a_convolution_from_its_activation():
    bodies = list(graphs(tiled("convolutions")[1].graph))[1:]
    makers = {name: node.op_type for body in bodies for node in body.node for name in node.output}
    assert {makers[node.input[0]] for body in bodies for node in body.node if node.op_type == "Relu"} == {
        "Conv"
    }
