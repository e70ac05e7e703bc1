"""Whole graphs: what is proven, what is only estimated, and that ONNX Runtime agrees."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from shape_checks import disagreements, inference_of, run_all, session_of

from eopt.ir.constants import ints
from eopt.ir.errors import OptionError
from eopt.ir.graph import Op, TensorType
from eopt.ir.shapes import dims

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64[1] at0 = {0}, int64[1] at1 = {1},
    int64[1] rest = {-1}, int64[1] end = {9223372036854775807}"""


def parse(inputs, body, constants="", opset=18, functions=""):
    stored = ", ".join(filter(None, [CONSTANTS, constants]))
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (y) <{stored}> {{{body}}} {functions}")


def checked(proto, *feeds, **sizes):
    """The inferred types, after holding them against a run on each of the feeds."""
    graph = inference_of(proto, **sizes).annotate().graph
    for feed in feeds:
        assert disagreements(graph, run_all(session_of(proto), feed)) == []
    return graph.types


def ones(*shape):
    return np.ones(shape, np.float32)


def test_computed_reshape_has_exact_sizes():
    proto = parse(
        "float[b,s,12] x",
        """lead = Shape <end = 2> (x)
        target = Concat <axis = 0> (lead, rest, four)
        heads = Reshape (x, target)
        rows = Concat <axis = 0> (rest, four)
        y = Reshape (heads, rows)""",
        "int64[1] four = {4}",
    )
    types = checked(proto, {"x": ones(2, 5, 12)}, dims={"b": 3, "s": 10})
    assert str(types["heads"]) == "float[b, s, 3, 4]"
    assert (str(types["y"]), types["y"].sizes) == ("float[3*b*s, 4]", (90, 4))
    assert types["rows"].constant.array().tolist() == [-1, 4]


def test_reshape_entry_that_may_copy_is_not_believed():
    proto = parse("float[n] x, float[m] v", "s = Shape (v)\ny = Reshape (x, s)")
    assert str(checked(proto, {"x": ones(3), "v": ones(0)})["y"]) == "float[n]"


def test_tail_of_a_short_axis():
    proto = parse("float[n] x", "y = Slice (x, start, end)", "int64[1] start = {-8}")
    assert str(checked(proto, *({"x": ones(n)} for n in (0, 3, 12)))["y"]) == "float[min(8, n)]"


def test_expand_idiom_resolves():
    proto = parse(
        "float[b,s] x",
        """s = Shape (x)
        keep = Equal (s, rest)
        target = Where (keep, at1, s)
        y = Expand (one, target)""",
    )
    types = checked(proto, {"x": ones(0, 2)})
    assert (types["keep"].items, str(types["y"])) == ((0, 0), "int64[b, s]")


def test_integer_division_truncates_and_overflow_wraps():
    proto = parse(
        "float[n] x",
        """s = Shape (x)
        d = Sub (s, five)
        y = Div (d, two)
        m = Mod (d, two)
        wrapped = Add (end, at1)
        huge = Mul (s, end)
        narrow = Cast <to = 3> (s)""",
        "int64[1] five = {5}, int64[1] two = {2}",
    )
    types = checked(proto, *({"x": ones(n)} for n in (0, 2, 8, 200)))
    assert [dims.evaluate(types["y"].items[0], {"n": n}) for n in (2, 8)] == [-1, 1]
    assert (types["wrapped"].items, types["narrow"].items) == ((-(2**63),), None)


DECODER = """total = ReduceSum <keepdims = 0> (x)
    length = Cast <to = 7> (total)
    steps = Range (zero, length, one)
    vector = Unsqueeze (length, at0)
    target = Concat <axis = 0> (at1, at1, vector)
    frames = ConstantOfShape (target)
    y = ConvTranspose <strides = [2]> (frames, w)"""


def test_data_dependent_length_is_one_symbol():
    proto = parse("float[n] x", DECODER, "float[1,1,2] w = {1, 1}")
    types = checked(proto, {"x": ones(5)})
    [length] = types["steps"].shape
    assert (types["y"].shape, length.estimate) == ((1, 1, 2 * length), 1024)
    assert checked(proto, observed={"x": (5,), "steps": (5,)})["y"].sizes == (1, 1, 10)


def test_size_computed_in_floats_is_estimated_but_not_proven():
    proto = parse(
        "float[n] x",
        "s = Shape (x)\nf = Cast <to = 1> (s)\nr = Sqrt (f)\nk = Cast <to = 7> (r)\ny = ConstantOfShape (k)",
    )
    y = checked(proto, {"x": ones(10)}, dims={"n": 81})["y"]
    assert (y.sizes, y.static_shape) == ((9,), None)


def test_repeated_nonzero_shares_a_symbol_and_others_do_not():
    types = checked(
        parse("float[6] x, float[6] v", "y = NonZero (x)\nsame = NonZero (x)\nother = NonZero (v)")
    )
    assert types["y"] == types["same"] != types["other"]
    assert types["other"].sizes == (1, 6)


def test_sizes_at_which_the_model_cannot_run_are_ruled_out():
    body = "c = Conv <dilations = [200]> (x, w)\ny = Slice (x, at1, end, rest)"
    inference = inference_of(parse("float[1,1,n] x", body, "float[1,1,2] w = {1, 1}"))
    assert str(inference.annotate().graph.types["y"]) == "float[1, 1, n - 1]"
    assert inference.input_dims == {"n": 201}


def test_matmul_settles_a_broadcast():
    proto = parse(
        "float[2,n] x, float[m] mask, float[n,3] v", "masked = Add (x, mask)\ny = MatMul (masked, v)"
    )
    assert str(checked(proto, {"x": ones(2, 4), "mask": ones(1), "v": ones(4, 3)})["masked"]) == "float[2, n]"


def test_file_annotations_and_defaults_prove_nothing():
    proto = parse(
        "float[n,4] x, int64[1] size",
        "h = Relu (x)\nu = local.Mystery (h)\ny = ConstantOfShape (size)",
        "float[1,4] h, double[n,2] u, int64[1] size = {7}",
    )
    types = checked(proto, dims={"n": 10})
    assert str(types["h"]) == "float[n, 4]"
    assert (str(types["u"]), types["u"].nbytes) == ("double", 160)
    assert (types["y"].sizes, types["y"].static_shape) == ((7,), None)


def test_expressions_stay_bounded():
    steps = "\n".join(f"t{i} = Add (s{i}, at1)\ns{i + 1} = Mul (t{i}, s{i})" for i in range(40))
    types = checked(parse("float[n] x", f"s0 = Shape (x)\n{steps}\ny = Neg (s40)"), dims={"n": 0})
    assert max(len(str(tensor.items)) for tensor in types.values()) < 500


def test_large_results_are_not_computed():
    types = checked(parse("float[1] x", "y = ConstantOfShape (big)", "int64[2] big = {1000000, 1000000}"))
    assert (types["y"].constant, types["y"].nbytes) == (None, 4 * 10**12)


def test_if_joins_its_branches_unless_the_condition_is_known():
    branches = (
        "<then_branch = t () => (p) { p = Neg (x) }, else_branch = e () => (q) { q = Tile (x, twice) }>"
    )
    body = f"y = If (flag) {branches}\nknown = Less (zero, one)\nz = If (known) {branches}"
    proto = parse("float[n,3] x, bool flag", body, "int64[2] twice = {2, 1}")
    types = checked(
        proto, *({"x": ones(2, 3), "flag": np.array(flag)} for flag in (True, False)), dims={"n": 5}
    )
    assert (types["y"].sizes, types["y"].shape[1], str(types["z"])) == ((10, 3), 3, "float[n, 3]")


def test_loop_keeps_steady_shapes_and_forgets_growing_ones():
    proto = parse(
        "float[n,3] x",
        """trips = Size (x)
        y, grown, rows = Loop (trips, "", x, x) <body = b (int64 i, bool c, float[?,3] u, float[?,3] v)
            => (bool c2, float[?,3] u2, float[?,3] v2, float[?,3] row) {
          c2 = Identity (c)
          u2 = Neg (u)
          v2 = Concat <axis = 0> (v, x)
          row = Abs (x)
        }>""",
    )
    types = checked(proto, {"x": ones(2, 3)}, {"x": ones(0, 3)})
    assert (str(types["y"]), str(types["rows"].shape[0])) == ("float[n, 3]", "3*n")
    assert types["grown"].shape[0] != types["x"].shape[0]
    [body] = inference_of(proto).annotate().graph.nodes[-1].op.graphs
    assert body.types["v2"].shape == (body.types["v"].shape[0] + body.types["x"].shape[0], 3)


def test_scan_stacks_along_its_axes():
    proto = parse(
        "float[2,n] x, float[2] start",
        """last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
          body = b (float[2] s, float[2] row) => (float[2] s2, float[2] o) {
            s2 = Add (s, row) o = Neg (s) }>""",
    )
    assert str(checked(proto, {"x": ones(2, 5), "start": ones(2)})["y"]) == "float[2, n]"


def test_each_call_of_a_function_has_its_own_types():
    function = """<domain: "local", opset_import: ["" : 12]> Lift <where: ints = [0]> (v) => (out) {
        out = Unsqueeze <axes: ints = @where> (v) }"""
    proto = parse("float[n] x", "h = local.Lift (x)\ny = local.Lift <where = [2]> (h)", "", 12, function)
    model = inference_of(proto).annotate()
    assert str(model.graph.types["y"]) == "float[1, n, 1]"
    assert [tensor.shape for tensor in model.functions[0].body.types.values()] == [None, None]


def test_function_attribute_becomes_a_constant():
    function = """<domain: "local", opset_import: ["" : 18]> Scale <factor> (v) => (out) {
        k = Constant <value_float: float = @factor> ()
        out = Mul (v, k) }"""
    proto = parse("float[n] x", "y = local.Scale <factor = 2.0> (x)", functions=function)
    assert str(checked(proto, {"x": ones(3)})["y"]) == "float[n]"


def test_old_softmax_on_the_last_axis_is_modernized():
    proto = parse("float[n,3,4] x", "h = Softmax <axis = 2> (x)\ny = Softmax (h)", opset=11)
    assert [node.op.get("legacy") for node in inference_of(proto).annotate().graph.nodes] == [None, 1]


def test_input_dimensions_and_their_defaults():
    proto = parse("float[b,s,?] x, float[s] v", "y = Neg (x)")
    trusting = inference_of(proto, dims={"s": 7}, observed={"v": (9,)})
    assert trusting.input_dims == {"b": 1, "s": 7, "x:2": 128}
    wary = inference_of(proto, dims={"s": 7}, trust_dim_names=False)
    assert wary.input_dims == {"x:0": 1, "x:1": 7, "x:2": 128, "v:0": 7}
    assert [{one.inputs.flags[name] for name in one.inputs.unset} for one in (trusting, wary)] == [
        {"b", "x:2"}
    ] * 2


@pytest.mark.parametrize(
    ("given", "message"), [({"bach": 1}, "did you mean 'batch'"), ({"batch": -1}, "not -1")]
)
def test_bad_dim_is_refused(given, message):
    with pytest.raises(OptionError, match=message):
        inference_of(parse("float[batch] x", "y = Neg (x)"), dims=given)


def tensor(*shape, dtype=TensorProto.FLOAT):
    return TensorType(dtype, shape)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (Op("Add"), [tensor(2), tensor(3)]),
        (Op("Add"), [tensor(2), tensor(2, dtype=TensorProto.DOUBLE)]),
        (Op("Add"), [tensor(2), None]),
        (Op("Sqrt"), [tensor(2, dtype=TensorProto.INT64)]),
        (Op("MatMul"), [tensor(2, 3), tensor(4, 2)]),
        (Op("Gemm"), [tensor(2, 3), tensor(3, 2), tensor(5, 2, 2)]),
        (Op("Conv"), [tensor(1, 3, 8), tensor(4, 2, 3)]),
        (Op("Cast"), [tensor(2)]),
        (Op.of("Softmax", axis=2), [tensor(2, 3)]),
        (Op.of("Transpose", perm=(0, 0)), [tensor(2, 3)]),
        (Op.of("Concat", axis=0), [tensor(2, 3), tensor(2, 4)]),
        (Op("Reshape"), [tensor(2, 3), [4, -1]]),
        (Op("Squeeze"), [tensor(2, 3), [0]]),
    ],
)
def test_ill_typed_node_is_rejected(op, inputs):
    inference = inference_of(parse("float[1] x", "y = Neg (x)"))
    operands = [inference.constant(ints(given)) if isinstance(given, list) else given for given in inputs]
    assert inference.node(op, operands, [True]) is None


def test_new_nodes_pool_their_constants_and_get_their_own_symbols():
    inference = inference_of(parse("float[1] x", "y = Neg (x)"))
    [size] = inference.node(Op("Size"), [tensor(2, 3)], [True])
    assert size.constant is inference.constant(ints(6)).constant
    assert inference.node(Op("NonZero"), [tensor(4)], [True]) != inference.node(
        Op("NonZero"), [tensor(4)], [True]
    )
