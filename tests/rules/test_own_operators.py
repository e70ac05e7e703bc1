"""An operator of the user's own is typed, priced and tiled by its declaration alone."""

import re
import warnings

import numpy as np
import onnx.parser
import pytest
from case_checks import session
from planning import LEAN

import eopt

MLP = """
(operator acme.Mlp (x up down) (scale float 1.0)
  :result (y (dtype x) (shape x 0 -1) (dim down 1))
  :result (top FLOAT (shape x 0 -1))
  :work (* 2 (size top) (+ (size up) (size down)))
  :workspace (* 8 (size top) (dim up 1)))
(rule ((= e (acme.Mlp x up down ...)) (has-axis e i) (< i (- (rank e) 1)))
      ((carries e i x i) (shares e i up) (shares e i down) (eopt/along e i 1)) :name "tile-mlp")
"""
# As a local function, the operator runs in ONNX Runtime.
FUNCTION = """
<domain: "acme", opset_import: ["" : 17]>
Mlp (x, up, down) => (y, top) {
  h = MatMul(x, up)  a = Relu(h)  y = MatMul(a, down)  top = ReduceMax<axes = [-1], keepdims = 0>(a)
}"""
HEADER = '<ir_version: 10, opset_import: ["" : 17, "acme" : 1]>'


@pytest.fixture
def egg(tmp_path):
    def write(text):
        (path := tmp_path / "own.egg").write_text(text, encoding="utf-8")
        return path

    return write


def mlp(body="y, top = acme.Mlp(x, up, down)", function=""):
    signature = "(float[n,8] x, float[8,512] up, float[512,4] down) => (float[n,4] y, float[n] top)"
    return onnx.parser.parse_model(f"{HEADER} g {signature} {{ {body} }} {function}")


def test_results_work_and_workspace_are_as_declared(egg):
    found = eopt.inspect(mlp(), rules=egg(MLP), dims={"n": 100})
    assert found.flops == 2 * 100 * (8 * 512 + 512 * 4)
    assert [(t.shape, t.bytes) for t in found.tensors] == [(None, 409_600), (("n", "4"), 1600), (("n",), 400)]


def test_two_declarations_of_one_name_do_not_mix(egg):
    first = eopt.inspect(mlp(), rules=egg(MLP), dims={"n": 100}).peak_bytes
    assert eopt.inspect(mlp(), rules=egg(MLP.replace("(* 8", "(* 16")), dims={"n": 100}).peak_bytes == (
        first + 409_600
    )


@pytest.mark.parametrize("function", ["", FUNCTION], ids=["kernel", "function"])
def test_it_is_tiled_for_its_workspace(egg, function):
    model = mlp(function=function)
    result, stats = eopt.optimize_with_stats(model, rules=egg(MLP), dims={"n": 4096}, budget="2MiB")
    assert stats.before.peak_bytes > 16 << 20 and stats.after.peak_bytes <= 2 << 20
    assert not stats.warnings
    result.ClearField("functions")
    result.functions.extend(mlp(function=FUNCTION).functions)
    shapes = {"x": (4001, 8), "up": (8, 512), "down": (512, 4)}
    feeds = {name: np.random.default_rng(0).standard_normal(s, np.float32) for name, s in shapes.items()}
    wanted, got = (session(one, defaults=True).run(None, feeds) for one in (mlp(function=FUNCTION), result))
    for one, other in zip(wanted, got, strict=True):
        np.testing.assert_allclose(other, one, rtol=1e-4, atol=1e-3)


FUSE = """
(rule ((= a (Relu (MatMul x up))) (= y (MatMul a down)) (= top (ReduceMax a (ints -1) :keepdims 0)))
      ((let node (acme.Mlp x up down)) (union y node) (union top (Out node 1))) :name "fuse-mlp")
"""
SPELLED = "h = MatMul(x, up) a = Relu(h) y = MatMul(a, down) top = ReduceMax<axes = [-1], keepdims = 0>(a)"


@pytest.mark.parametrize(("factor", "is_fused"), [("1", True), ("50", False)])
def test_its_work_decides_whether_a_rule_brings_it_in(egg, factor, is_fused):
    rules = egg(MLP.replace("(* 2 ", f"(* {factor} ") + FUSE)
    result = eopt.optimize(mlp(SPELLED), rules=rules, dims={"n": 512}, cost="flops")
    fused = [list(node.output) for node in result.graph.node if node.op_type == "Mlp"]
    assert fused == [["y", "top"]] * is_fused


def test_no_rule_makes_a_function_call_itself(egg):
    cost = eopt.FlopsCost(supported_operators=["acme.*"])  # and its body is no business of the back end's
    result = eopt.optimize(mlp(SPELLED, FUNCTION), rules=egg(MLP + FUSE), dims={"n": 512}, cost=cost)
    assert [node.op_type for node in result.graph.node] == ["Mlp"]
    assert "Mlp" not in [node.op_type for node in result.functions[0].node]
    session(result, defaults=True)


def test_a_new_node_has_every_result_and_may_omit_an_operand(egg):
    rules = egg("""(operator acme.F (x bias gain) :result (y (dtype x) (shape x)) :result (s INT64))
        (rewrite (Relu x) (acme.F x none x) :subsume)""")
    model = onnx.parser.parse_model(f"{HEADER} g (float[4] x) => (float[4] y) {{ y = Relu(x) }}")
    [node] = eopt.optimize(model, rules=rules, cost=LEAN).graph.node
    assert (list(node.input), len(node.output)) == (["x", "", "x"], 2)


SHAPES = {
    "FLOAT (dim x -1) (dim x 0)": "float[6, n]",
    "to (shape x 1)": "int32[6]",
    "(dtype x) (* heads (dim x 0)) (/ (dim x 1) heads) (% 7 4)": "float[2*n, 3, 3]",
    "(dtype x) (broadcast (shape w) (shape x))": "float[3, n, 6]",
    "(dtype x) window (item window -1) (rank w)": "float[5, 7, 7, 3]",
    "(dtype x) (items s) (+ (item s 0) 1)": "float[2, 9, 3]",
    '(dtype x) (if (= mode "sum") (shape x 0 0) (shape x))': "float[]",
    "(dtype x) (if (present absent) 1 2) (size absent) (bytes w) (min 4 (size w))": "float[2, 0, 12, 3]",
}


@pytest.mark.parametrize("formula", SHAPES)
def test_formulas_for_a_result(egg, formula):
    rules = egg(f"""(operator acme.F (x w s absent) (heads int 2) (to int) (window ints) (mode string "sum")
        :result (y {formula}))""")
    model = onnx.parser.parse_model(f"""{HEADER} g (float[n,6] x, float[3,1,1] w) => (int64 z)
        <int64[2] s = {{2, 9}}> {{ y = acme.F<to = 6, window = [5, 7]>(x, w, s) z = Size(y) }}""")
    assert eopt.explain(model, "y", rules=rules, dims={"n": 4}).tensor.startswith(f"y: {SHAPES[formula]},")


@pytest.mark.parametrize(
    ("wrong", "right", "message"),
    [
        ("(dim down 2)", "(dim down 1)", ":result gives no shape for the operands float[n, 8]"),
        ("(dim down 0)", "(dim down 1)", "makes 'y' float[n, 512], and the model says otherwise"),
        ("(dim up 5)", "(dim up 1)", ":workspace has no value"),
        ("(/ 1 0)", "(size down)", ":work has no value"),
    ],
)
def test_a_formula_that_does_not_suit_a_node_is_told(egg, wrong, right, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        eopt.inspect(mlp(), rules=egg(MLP.replace(right, wrong)), dims={"n": 4})
    assert any(message in str(warning.message) for warning in caught)


# `^` marks where the message must point.
MISTAKES = {
    ":result ^y": "in parentheses",
    ":result ^(FLOAT 3)": ":result (NAME TYPE SIZE...)",
    ":result (^x FLOAT)": "is taken",
    ":result (y ^float32 3)": "did you mean FLOAT?",
    ":result (y ^x)": "(dtype x)",
    ":result (y FLOAT ^x)": "(shape x)",
    ":result (y FLOAT ^(* 0.5 (dim x 0)))": "is a float, but a whole number",
    ":result (y FLOAT ^(dim x))": "write (dim TENSOR AXIS)",
    ":result (y FLOAT ^(shap x))": "did you mean shape?",
    ":work (* 2 ^head)": "did you mean heads?",
    ":work ^(shape x)": "a run of sizes",
    ':work (if ^(= heads "a") 1 2)': "not of one kind",
    ":work 1 ^:work 2": "given twice",
    "^:flops 1": "the options are",
    ":like ^x :result (y FLOAT)": "give :like or :result",
}


@pytest.mark.parametrize("options", MISTAKES)
def test_a_mistake_is_shown_at_its_place(egg, options):
    text = f"(operator acme.F (x) (heads int) {options})"
    with pytest.raises(eopt.RuleError, match=f":1:{text.index('^') + 1}: .*{re.escape(MISTAKES[options])}"):
        eopt.list_rules(egg(text.replace("^", "")))
