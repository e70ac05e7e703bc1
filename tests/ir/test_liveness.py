"""What the predicted peak rests on: kernels' workspaces, and shapes seen through loops."""

import string
import time

import onnx.parser
import pytest

import eopt
from benchmarks.synthetic import deep_int4
from eopt.commands.inspect import inspect


def inspected(text):
    return inspect(onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text))


@pytest.mark.parametrize(
    ("inputs", "node", "workspace"),
    [
        ("bool[5, 5] c, float[8, 5, 5] a, float b", "Where(c, a, b)", 800 + 100),
        ("float[8, 5, 5] a", "Softmax <axis = 1> (a)", 2 * 800),
        ("float[8, 5, 5] a", "Softmax <axis = 2> (a)", 0),
        ("float[200] a", "Sum(a, a, a)", 800),
        ("float[200] a", "Max(a, a)", 0),
        ("float[2, 6, 50] a, float[6, 3, 8] w", "ConvTranspose <strides = [4]> (a, w)", 4 * 3 * 8 * 50),
        ("uint8[2, 6, 12, 12] a, uint8[4, 6, 3, 3] w", "ConvInteger(a, w)", 6 * 9 * 100),
    ],
)
def test_a_kernels_workspace_counts_toward_the_peak(inputs, node, workspace):
    found = inspected(f"g ({inputs}) => (y) {{ y = {node} }}")
    assert sum(tensor.bytes for tensor in found.tensors if "workspace" in tensor.note) == workspace
    assert sum(tensor.bytes for tensor in found.tensors) == found.peak_bytes


@pytest.mark.parametrize(
    "start", ["start = Mul(i, step)", "at = Mul(i, step)  c = Less(at, last)  start = Where(c, at, last)"]
)
def test_a_loop_stacks_slices_of_a_proven_shape(start):
    found = inspected(f"""
    g (float[12, 7] x) => (y) <int64 trips = {{3}}, int64[1] step = {{4}}, int64[1] last = {{8}}> {{
        y = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, tile) {{
            on = Identity(go)
            {start}
            end = Add(start, step)
            tile = Slice(x, start, end)
        }}>
    }}""")
    assert found.tensors[0].shape == ("3", "4", "7")


def test_the_runtime_copies_a_shared_dequantization_even_without_optimizations(tmp_path):
    deep_int4(tmp_path / "deep.onnx", layers=4, width=1024)
    stats = eopt.optimize_file(
        tmp_path / "deep.onnx", tmp_path / "out.onnx", dims={"tokens": 8}, measure=True
    )
    before = stats.measured["before"]
    assert before.predicted_live_bytes == pytest.approx(2 * 4 * 1024 * 1024 * 4, rel=0.02)
    assert before.live_bytes == pytest.approx(before.predicted_live_bytes, rel=0.15)


def test_a_tensor_of_unknown_type_gets_no_symbol_for_each_element():
    found = inspect(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "other" : 1]>
        g (float[2] x) => (y) <int64[2] huge = {1048576, 1048576}> {
            t = other.Mystery(x)  r = Reshape(t, huge)  y = Cast<to=1>(r)
        }""")
    )
    assert found.tensors[0].shape == ("1048576", "1048576")


@pytest.mark.parametrize(
    "node",
    [
        "Einsum(x, x)",
        "Einsum<equation = 1>(x, x)",
        "Transpose<perm = 1>(x)",
        "LRN<size = -100>(x)",
        "LRN<size = 1e38>(x)",
        f'Einsum<equation = "{",".join(2 * string.ascii_letters)}->">({", ".join(["v"] * 104)})',
    ],
    ids=lambda node: node[:24],
)
def test_a_node_that_fits_no_formula_still_has_figures(node):
    found = inspected(f"g (float[1,2,4,4] x, float[1000000] v) => (y) {{ y = {node} }}")
    assert found.peak_bytes > 0 and found.flops >= 0


def test_a_weight_whose_batch_is_one_is_one_matrix():
    assert inspected("g (float[9000,1,4] x, float[1,4,1] w) => (y) { y = MatMul(x, w) }").peak_bytes == 36000


def test_a_recurrent_layer_need_not_state_its_size():
    text = "g (float[100,8,64] x, float[1,256,64] w) => (y) { y = LSTM%s(x, w, w) }"
    stated, implied = inspected(text % "<hidden_size = 64>"), inspected(text % "")
    assert (implied.flops, implied.peak_bytes) == (2 * 800 * 2 * 256 * 64, stated.peak_bytes)


@pytest.mark.parametrize(
    ("kind", "ports", "is_free"), [("float", "y", True), ("int32", "y", False), ("float", "y, t", False)]
)
def test_a_transpose_is_free_only_where_a_product_reads_through_it(kind, ports, is_free):
    found = inspected(f"g ({kind}[64,32] x) => ({ports}) {{ t = Transpose(x)  y = MatMul(x, t) }}")
    assert (found.timeline.work[0] == 0) == is_free


def test_many_readers_of_a_float16_tensor_cost_no_more_than_those_of_another():
    def seconds(kind):
        nodes = " ".join(f"v{i + 1} = Div(a, v{i})" for i in range(2000))
        began = time.process_time()
        inspected(f"g ({kind}[4] v0) => (v2000) {{ a = Sigmoid(v0) {nodes} }}")
        return time.process_time() - began

    assert seconds("float16") < 1 + 10 * seconds("float")
