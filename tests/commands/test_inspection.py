import json
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from eopt.commands.inspect import inspect
from eopt.ir.errors import OptionError


def parse(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


LAYER = parse(
    """
    g (float[n, 8] x) => (float[n, 1] y) <int64[1] last = {1}> {
        [project] wide = MatMul(x, w)
        [squash] bent = Tanh(wide)
        y = ReduceSum(bent, last)
    }""",
    w=np.ones((8, 32), np.float32),
)


def test_the_peak_and_what_is_live_at_it():
    found = json.loads(inspect(LAYER, dims={"n": 10}).to_json())
    assert found["format_version"] == 1
    assert (found["peak_bytes"], found["stored_bytes"], found["nodes"]) == (2560, 1032, 3)
    assert found["flops"] >= 2 * 10 * 8 * 32
    assert found["dims"] == {"n": 10}
    assert found["peak_node"] == {"name": "squash", "op": "Tanh", "outputs": ["bent"], "inside": []}
    assert found["tensors"][0] == {
        "name": "wide",
        "producer": "project",
        "op": "MatMul",
        "dtype": "float",
        "shape": ["n", "32"],
        "size": "128*n",
        "bytes": 1280,
        "inside": [],
        "note": "",
    }
    assert found["timeline"]["live_bytes"] == [1280, 2560, 1320]


def test_sizes_come_from_inputs_or_from_defaults_with_a_warning():
    said = []
    assert inspect(LAYER, inputs={"x": np.ones((3, 8), np.float32)}, on_warning=said.append).dims == {"n": 3}
    assert not said
    assert inspect(LAYER, on_warning=said.append).dims == {"n": 256}
    assert "--dim n=256" in said[0]
    with pytest.raises(OptionError, match="no input dimension 'm'"):
        inspect(LAYER, dims={"m": 1})


def looping(result):
    return parse(f"""
    g (float[100] x) => (y) <int64 trips = {{5}}> {{
        a = Relu(x)
        [tiles] y = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, out) {{
            on = Identity(go)
            b = Sin(a)
            [bend] c = Cos(b)
            out = {result}(c)
        }}>
    }}""")


def test_a_peak_inside_a_loop_lists_the_bodys_tensors():
    found = inspect(looping("ReduceSum"))
    assert (found.peak_node.name, found.peak_node.inside) == ("bend", ("tiles",))
    assert [(t.name, t.bytes, t.inside) for t in found.tensors][:4] == [
        ("a", 400, ()),
        ("b", 400, ("tiles",)),
        ("c", 400, ("tiles",)),
        ("y", 20, ()),
    ]
    assert sum(tensor.bytes for tensor in found.tensors) == found.peak_bytes


def test_a_peak_at_the_end_of_a_loop_says_that_results_are_joined():
    found = inspect(looping("Neg"))
    assert found.peak_node.name == "tiles"
    assert [(t.name, t.bytes, "joined" in t.note) for t in found.tensors] == [
        ("y", 2000, False),
        ("y", 2000, True),
        ("a", 400, False),
    ]


def test_a_branchs_results_are_counted_once():
    found = inspect(
        parse("""
        g (float[100] x, bool flag) => (float[100] y) {
            y = If(flag) <then_branch = t () => (float[100] b) { a = Sin(x)  b = Cos(a) },
                          else_branch = e () => (float[100] c) { c = Neg(x) }>
        }""")
    )
    assert found.peak_bytes == 800
    assert [(tensor.name, tensor.inside) for tensor in found.tensors] == [("a", ("If",)), ("b", ("If",))]


def test_the_runtimes_own_copies_are_explained():
    model = parse(
        """
        g (float[64] x) => (float[64] y) <float scale = {0.5}> {
            w = DequantizeLinear(q, scale)
            a = Add(x, w)
            y = Mul(a, w)
        }""",
        q=np.ones(64, np.int8),
    )
    found = inspect(model)
    assert "(copy" not in found.to_json()
    assert [tensor.name for tensor in found.tensors if "copy" in tensor.note] == ["w"]


def test_a_model_without_nodes():
    found = inspect(parse("g (float[2] x) => (float[2] x) {}"))
    assert (found.peak_bytes, found.peak_node, found.tensors) == (0, None, ())


def test_inspecting_starts_no_process_and_no_egglog(tmp_path):
    onnx.save(LAYER, tmp_path / "m.onnx")
    script = (
        "import sys, psutil; from eopt import inspect; inspect(sys.argv[1], dims={'n': 2}); "
        "assert 'egglog' not in sys.modules and not psutil.Process().children()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)
