"""Models beyond plain float tensors are optimized too, and lose nothing."""

import subprocess
import sys
from pathlib import Path

import conformance
import ml_dtypes
import numpy as np
import onnx
import pytest
from case_checks import loads_at_defaults, session
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

import eopt
from eopt.ir.closeness import gap

X = np.array([[0.5, -1, 2], [3, 0, -4]], np.float32)
# Two of its three Tanh nodes are redundant: one is a twin and one is constant.
WASTEFUL = """
    k = Constant <value = float {0.5}> ()
    c = Tanh (k)
    a = Tanh (IN)
    b = Tanh (IN)
    s = Add (a, b)
    OUT = Mul (s, c)
"""


def model_of(text, opset=18, ir_version=10):
    imports = f'"": {opset}, "ai.onnx.ml": 2, "com.microsoft": 1, "local": 1'
    return parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")


def wasteful(source, result):
    return WASTEFUL.replace("IN", source).replace("OUT", result)


def all_nodes(model):
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        yield (node := pending.pop())
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]


def count(model, kind):
    return sum(node.op_type == kind for node in all_nodes(model))


def checked(model, *feeds, **options):
    result = eopt.optimize(model, **options)
    onnx.checker.check_model(result)
    for defaults in (False, True):
        before, after = session(model, defaults=defaults), session(result, defaults=defaults)
        for feed in feeds:
            assert not gap(before.run(None, feed), after.run(None, feed)).problem
    return result


SCOPES = {
    "If": f"""g (float[2,3] x) => (float[2,3] y) {{
        top = ReduceMax <keepdims = 0> (x)
        flag = Cast <to = 9> (top)
        y = If (flag) <then_branch = t () => (float[2,3] r) {{ {wasteful("x", "r")} }},
                       else_branch = e () => (float[2,3] n) {{ n = Neg (x) }}>
    }}""",
    "Loop": f"""g (float[2,3] x) => (float[2,3] y) {{
        trips = Size (x)
        y = Loop (trips, , x) <body = b (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] r) {{
            on = Identity (go) {wasteful("v", "r")} }}>
    }}""",
    "Scan": f"""g (float[2,3] x) => (float[2,3] y) {{
        y = Scan (x) <num_scan_inputs = 1, body = b (float[3] row) => (float[3] r) {{
            {wasteful("row", "r")} }}>
    }}""",
    "SequenceMap": f"""g (float[2,3] x) => (float[2,3] y) {{
        rows = SplitToSequence (x)
        made = SequenceMap (rows) <body = b (float[1,3] row) => (float[1,3] r) {{ {wasteful("row", "r")} }}>
        y = ConcatFromSequence <axis = 0> (made)
    }}""",
    "function": f"""g (float[2,3] x) => (float[2,3] y) {{ y = local.f (x) }}
        <domain: "local", opset_import: ["": 18]> f (p) => (r) {{ {wasteful("p", "r")} }}""",
}


@pytest.mark.parametrize("scope", SCOPES)
def test_bodies_are_optimized(scope):
    assert count(checked(model_of(SCOPES[scope]), {"x": X}, {"x": X * 0}), "Tanh") == 1


@pytest.mark.parametrize("scope", ["If", "Loop", "Scan"])
def test_bodies_are_optimized_at_ir_version_3(scope):
    result = checked(model_of(SCOPES[scope], opset=9, ir_version=3), {"x": X})
    assert (count(result, "Tanh"), result.ir_version) == (1, 3)


def test_a_captured_tensor_is_live_while_the_body_runs():
    model = model_of("""g (float[1000] x, bool flag) => (float y) {
        held = Exp (x)
        y = If (flag) <else_branch = e () => (float r) { r = ReduceSum <keepdims = 0> (x) },
            then_branch = t () => (float s) {
                a = Softmax (x)
                b = MatMul (a, a)
                c = MatMul (held, held)
                s = Add (b, c) }>
    }""")
    assert eopt.inspect(model, runtime="plain").peak_bytes >= 2 * 4000


def test_the_peak_inside_a_branch_is_tiled():
    model = model_of("""g (float[n,8] x, bool flag) => (float[n,8] y) {
        y = If (flag) <else_branch = e () => (float[n,8] r) { r = Neg (x) },
            then_branch = t () => (float[n,8] s) {
                keys = Transpose (x)
                scores = MatMul (x, keys)
                shares = Softmax (scores)
                s = MatMul (shares, x) }>
    }""")
    rng, dims = np.random.default_rng(0), {"n": 2048}
    feeds = [{"x": rng.random((n, 8), np.float32), "flag": np.array(True)} for n in (1, 331)]
    result = checked(model, *feeds, dims=dims)
    assert eopt.inspect(result, dims=dims).peak_bytes * 4 < eopt.inspect(model, dims=dims).peak_bytes


BESIDE = {
    "ai.onnx.ml": "z = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (x)",
    "com.microsoft": "z = com.microsoft.Gelu (x)",
    "sequence": """list = SequenceConstruct (x, x)
        longer = SequenceInsert (list, x)
        z = ConcatFromSequence <axis = 0> (longer)""",
    "optional": """some = Optional (x)
        z = OptionalGetElement (some)""",
    "string": """text = Cast <to = 8> (x)
        z = Cast <to = 1> (text)""",
}


@pytest.mark.parametrize("kind", BESIDE)
def test_nodes_around_other_operators_and_types_are_optimized(kind):
    model = model_of(f"g (float[2,3] x) => (float[n,3] y) {{ {BESIDE[kind]} {wasteful('z', 'y')} }}")
    assert count(checked(model, {"x": X}), "Tanh") == 1


def test_sequences_maps_and_optionals_stay_in_the_interface():
    model = model_of("""g (seq(float[3]) list, optional(float[3]) maybe, float[2,3] x)
        => (seq(float[3]) same, bool given, seq(map(int64, float)) scores, seq(float[3]) empty) {
        same = Identity (list)
        given = OptionalHasElement (maybe)
        scores = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5, 6]> (x)
        empty = SequenceEmpty ()
    }""")
    model.graph.output[2].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    result = checked(model, *({"list": list(X), "maybe": maybe, "x": X} for maybe in (X[0], None)))
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


def test_operators_of_an_unknown_domain_are_kept_apart_and_as_written():
    model = model_of(f"""g (float[2,3] x) => (float[2,3] y) {{
        p = local.Draw <seed = 1, tags = ["a", "b"], rate = [0.5]> (x, , x)
        q = local.Draw <seed = 1, tags = ["a", "b"], rate = [0.5]> (x, , x)
        z = Sub (p, q) {wasteful("z", "y")}
    }}""")
    result = eopt.optimize(model)
    kept = [node for node in result.graph.node if node.domain]
    written = {attribute.name: attribute for attribute in model.graph.node[0].attribute}
    assert [list(node.input) for node in kept] == [["x", "", "x"]] * 2
    assert all({attribute.name: attribute for attribute in node.attribute} == written for node in kept)
    assert count(result, "Tanh") == 1


def test_a_sparse_initializer_stays_sparse():
    model = model_of(f"g (float[2,3] x) => (float[2,3] y) {{ z = Add (x, w) {wasteful('z', 'y')} }}")
    values, places = numpy_helper.from_array(X[0, :2], "w"), numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    result = checked(model, {"x": X})
    assert (count(result, "Tanh"), result.graph.sparse_initializer) == (1, model.graph.sparse_initializer)


NARROW = "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int4", "uint4"


@pytest.mark.parametrize("cost", ["memory", "flops"])
@pytest.mark.parametrize("dtype", [np.float16, *(getattr(ml_dtypes, name) for name in NARROW)])
def test_narrow_weights_are_merged_and_folded_bit_for_bit(dtype, cost):
    model = model_of(
        """g (float[41,33] x) => (float[41,33] y, float[33,41] same) {
        a = Cast <to = 1> (w)
        b = Cast <to = 1> (twin)
        s = Add (x, a)
        y = Mul (s, b)
        same = Identity (w)
    }""",
        opset=23,
    )
    weights = np.random.default_rng(0).uniform(0, 7, (41, 33)).astype(dtype)
    model.graph.initializer.extend(numpy_helper.from_array(weights, name) for name in ("w", "twin"))
    model.graph.node[-1].op_type = "Transpose" if "int4" in np.dtype(dtype).name else "Identity"
    model.graph.output[1].CopyFrom(
        helper.make_tensor_value_info("same", model.graph.initializer[0].data_type, [None, None])
    )
    result, feed = eopt.optimize(model, cost=cost), {"x": np.ones((41, 33), np.float32)}
    assert count(result, "Cast") < 2 and loads_at_defaults(result)
    for wanted, got in zip(*(conformance.results(m, feed) for m in (model, result)), strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def test_a_float16_chain_is_folded_as_precisely_as_the_runtime_computes_it():
    model = model_of("""g (float x) => (float16 y) <float c = {0.0001}> {
        small = Cast <to = 10> (c)
        near_one = Exp (small)
        y = Log (near_one)
    }""")
    result = eopt.optimize(model)
    assert not count(result, "Log")
    assert session(result).run(None, {"x": X[0, 0, ...]})[0] == pytest.approx(0.0001, rel=0.01)


@pytest.mark.parametrize(
    "name", ['a"b', "a\tb", "a\nb", "(a) (panic)", "é漢\u202e", "a\\", " ", "<script>", "[red]"]
)
def test_any_text_can_name_a_tensor_a_node_or_a_size(name, tmp_path):
    model = model_of(f"g (float[n,3] x) => (float[n,3] y) {{ {wasteful('x', 'y')} }}")
    for node in model.graph.node:
        node.name = name
        node.input[:], node.output[:] = (
            [old + name for old in node.input],
            [old + name for old in node.output],
        )
    for value in (*model.graph.input, *model.graph.output):
        value.name, value.type.tensor_type.shape.dim[0].dim_param = value.name + name, name
    eopt.optimize_file(model, target := tmp_path / "out.onnx", dims={name: 9}, report=tmp_path / "out.html")
    result = onnx.load(target)
    assert (count(result, "Tanh"), result.graph.input) == (1, model.graph.input)
    assert session(result).run([f"y{name}"], {f"x{name}": X})[0] == pytest.approx(
        np.tanh(X) * 2 * np.tanh(0.5)
    )


def question_answering(words):
    """Vocabularies, a recurrent layer, a Scan and a size that depends on the data, at opset 9."""
    model = model_of(
        """g (string[n] context, string[m] query) => (float[k,4] y)
        <float zero = {0}, float[4] start = {0,0,0,0}> {
        ids = ai.onnx.ml.CategoryMapper <default_int64 = 0> (context)
        again = ai.onnx.ml.CategoryMapper <default_int64 = 0> (context)
        asked = ai.onnx.ml.CategoryMapper <default_int64 = 0> (query)
        scaled = Tanh (table)
        rows = Gather (scaled, ids)
        steps = Unsqueeze <axes = [1]> (rows)
        states = LSTM <hidden_size = 4> (steps, w, r)
        flat = Squeeze <axes = [1, 2]> (states)
        keys = Gather (scaled, asked)
        key = ReduceMean <axes = [0], keepdims = 0> (keys)
        last, sums = Scan (start, flat) <num_scan_inputs = 1,
            body = b (float[4] sum, float[4] row) => (float[4] next, float[4] out) {
                next = Add (sum, row)
                out = Mul (next, key) }>
        number = Cast <to = 1> (again)
        known = Greater (number, zero)
        y = Compress <axis = 0> (sums, known)
    }""",
        opset=9,
        ir_version=4,
    )
    vocabulary = {"cats_strings": [f"word{i}" for i in range(words)], "cats_int64s": range(words)}
    for node in model.graph.node[:3]:
        node.attribute.extend(helper.make_attribute(key, list(items)) for key, items in vocabulary.items())
    rng, shapes = np.random.default_rng(0), {"table": (words, 4), "w": (1, 16, 4), "r": (1, 16, 4)}
    model.graph.initializer.extend(
        numpy_helper.from_array(rng.random(s, np.float32), n) for n, s in shapes.items()
    )
    return model


def test_large_vocabularies_take_bounded_memory(tmp_path):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(model := question_answering(150_000), source)
    script = "import eopt, sys; print(eopt.optimize_file(*sys.argv[1:]).stages['write'].peak_memory_bytes)"
    # The shell forks, so that the child does not start with this process's peak.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", script, source, target]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 300 << 20
    result = onnx.load(target)
    feed = {"context": np.array(["word7", "?", "word149999"], object), "query": np.array(["word1"], object)}
    assert (count(result, "CategoryMapper"), count(result, "Tanh")) == (2, 0)
    assert not gap(session(model).run(None, feed), session(result).run(None, feed)).problem


LIGHT = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


@pytest.mark.parametrize("path", [path for path in LIGHT if "squeeze" in path.name or "shuffle" in path.name])
def test_light_networks_stay_light(path):
    """Their weights are ConstantOfShape nodes, which must not be folded into the file."""
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    (image,) = (value for value in model.graph.input if value.name not in stored)
    assert image.type.tensor_type.elem_type == TensorProto.FLOAT
    result = checked(model, {image.name: np.random.default_rng(0).random((1, 3, 224, 224), np.float32)})
    assert result.ByteSize() < eopt.inspect(model).loaded_bytes / 20


@pytest.mark.parametrize(
    ("ending", "exact"),
    [("y, step, zero = DynamicQuantizeLinear (scores)", False), ("y = Cast <to = 2> (scores)", True)],
    ids=["ahead of a quantizer", "exact"],
)
def test_a_scale_read_off_a_shape_is_not_fused_where_bits_are_kept(ending, exact):
    """As PyTorch exports attention. Were the scale folded, the runtime would move it into the product."""
    model = model_of(f"""g (float[n,6] x) => (float[n,n] scores, uint8[n,n] y) <int64 last = {{1}}> {{
        shape = Shape (x)
        width = Gather (shape, last)
        real = Cast <to = 1> (width)
        scale = Sqrt (real)
        queries = Div (x, scale)
        keys = Transpose (x)
        scores = MatMul (queries, keys)
        {ending}
    }}""")
    feed = {"x": np.random.default_rng(0).standard_normal((40, 6), np.float32)}
    result = eopt.optimize(model, exact=exact)
    wanted, got = (session(m, defaults=True).run(None, feed) for m in (model, result))
    np.testing.assert_array_equal(got[0], wanted[0])
