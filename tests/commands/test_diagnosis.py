"""When little is saved, eopt says what holds the memory, what blocked each move, and what to try."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import eopt

ROWS = {"dims": {"n": 4096}}
DEAR_TO_START = eopt.MemoryCost(operator_prices=[{"operator": "Tanh", "extra_ns": 1e9}])
RESHAPED = """g (float[n,8] x, float[8,k] w, float[m,j] z) => (float[m] y) <int64[1] last = {1}> {
    t = MatMul(x, w) h = Shape(z) r = Reshape(t, h) s = Add(r, z) y = ReduceMax<keepdims = 0>(s, last) }"""
WIDE = "g (float[n,8] x, float[8,4096] w) => (float[n,4096] y) { y = MatMul(x, w) }"
SUMMED = """g (float[n,8] x, float[8,4096] w) => (float y) {
    t = MatMul(x, w) s = Tanh(t) y = ReduceSum<keepdims = 0>(s) }"""
OLD = """g (float[n,8] x, float[8,4096] w) => (float[n] y) {
    t = MatMul(x, w) s = Tanh(t) y = ReduceMax<keepdims = 0, axes = [1]>(s) }"""


def model_of(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> {text}')


def around(nodes):
    """They make `s` of `t`, and both take 64 MiB."""
    return model_of(f"""g (float[n,8] x, float[8,4096] w, bool[n] keep) => (float[?] y)
        <int64[1] last = {{1}}> {{ t = MatMul(x, w) {nodes} y = ReduceMax<keepdims = 0>(s, last) }}""")


def diagnosis_of(model, **options):
    return eopt.optimize_with_stats(model, **options)[1].diagnosis


@pytest.mark.parametrize(
    ("rules", "nodes", "cause", "words", "advice"),
    [
        ("", "s = my.Swirl(t)", "no fact", "my.Swirl s is not declared", "declare my.Swirl"),
        ("", "u = my.Swirl(x) v = MatMul(u, w) s = Add(t, v)", "no fact", "my.Swirl u", "declare my.Swirl"),
        ("(operator my.Swirl (x))", "s = my.Swirl(t)", "shape", "shape of my.Swirl s", ":like"),
        ("(operator my.Swirl (x) :like x)", "s = my.Swirl(t)", "no fact", "holds for my.Swirl s", "--rules"),
        (
            "(operator my.Mix (x w) :like x) (rule ((= e (my.Mix x w)) (has-axis e i)) ((carries e i x i)))",
            "s = my.Mix(t, w)",
            "no fact",
            "its operand w",
            "--rules",
        ),
        (
            "(operator my.Two (x) :result (a FLOAT (shape x)) :result (b FLOAT (shape x)))"
            "(family elementwise my.Two)",
            "a, b = my.Two(t) s = Add(a, b)",
            "no fact",
            "operands and results",
            "eopt/along",
        ),
        ("(operator my.Swirl (x) :like x)", "s = my.Swirl<turns = 2>(t)", "no fact", "'turns'", "mend"),
        ("", "s = Compress<axis = 0>(t, keep)", "no fact", "the data decide", "a rewrite"),
    ],
)
@pytest.mark.filterwarnings("ignore:rules leave")
def test_the_operator_that_blocks_tiles_is_named(rules, nodes, cause, words, advice, tmp_path):
    (path := tmp_path / "own.egg").write_text(rules, encoding="utf-8")
    model = around(nodes)
    if "v =" in nodes:  # the file gives a size, but no proof of one
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("v", 1, [4096, 4096]))
    found = diagnosis_of(model, rules=[path], **ROWS)
    first = found.obstacles[0]
    assert (first.move, first.cause) == ("tile", cause) and words in first.detail
    assert advice in found.next_step and "(64.0 MiB)" in found.holders


def test_the_blocker_is_found_behind_an_equal_peak_that_would_tile():
    found = diagnosis_of(around("a = Tanh(t) b = Erf(a) c = my.Swirl(b) s = Tanh(c)"), **ROWS)
    assert found.obstacles[0].operator == "my.Swirl"


@pytest.mark.parametrize(
    ("model", "options", "cause", "words", "remedy"),
    [
        (around("s = Tanh(t)"), {"skip": "tile"}, "off", "turned off", {"skip": ()}),
        (around("s = Tanh(t)"), {"skip": "tile-elementwise"}, "off", "tile-elementwise", {"skip": ()}),
        (model_of(SUMMED), {"exact": True}, "bits", "ReduceSum y rounds", {"exact": False}),
        (model_of(OLD, 10), {}, "no loop", "needs opset 11", {"opset": 11}),
        (model_of(WIDE), {}, "output", "y is an output", {"slices": {"y": np.s_[-1:]}}),
        (
            model_of(RESHAPED),
            {"dims": dict.fromkeys("nkmj", 4096)},
            "size",
            "could not prove that axis -1 of r (r:1) equals that of z (j)",
            {"dims": {}, "input_shapes": {"x": [4096, 8], "w": [8, 4096], "z": [4096, 4096]}},
        ),
    ],
)
def test_the_advice_removes_the_obstacle(model, options, cause, words, remedy):
    found = diagnosis_of(model, **ROWS | options)
    assert found.obstacles[0].cause == cause and words in found.obstacles[0].detail
    flag = {"slices": "slice", "input_shapes": "input-shape"}.get(key := [*remedy][-1], key)
    assert f"--{flag}" in found.next_step
    stats = eopt.optimize_with_stats(model, **ROWS | options | remedy)[1]
    assert stats.diagnosis is None and stats.after.peak_bytes < stats.before.peak_bytes / 4


def test_the_price_is_that_of_the_plan_that_the_flag_gives():
    model, options = around("s = Tanh(t)"), {"cost": DEAR_TO_START, **ROWS}
    stats = eopt.optimize_with_stats(model, **options)[1]
    (obstacle,) = stats.diagnosis.obstacles
    budget = re.search(r"--budget (\w+)", stats.diagnosis.next_step)[1]
    lean = eopt.optimize_with_stats(model, budget=budget, **options)[1]
    assert obstacle.cause == "price" and lean.diagnosis is None
    assert f"peaks at {lean.after.peak_bytes / 2**20:.1f} MiB" in obstacle.detail
    assert f"{lean.after.work / stats.after.work - 1:+.0%} time" in obstacle.detail


def test_a_tensor_that_cannot_be_made_again_is_named(tmp_path):
    (path := tmp_path / "own.egg").write_text("(operator my.Swirl (x) :like x)", encoding="utf-8")
    text = """g (float[n,4096] x) => (float y) { r = RandomNormalLike(x) a = my.Swirl(r) m = ReduceSum(a)
        b = Add(x, m) c = my.Swirl(b) d = ReduceSum(c) e = Mul(r, d) y = ReduceSum<keepdims = 0>(e) }"""
    details = [
        own.detail
        for own in diagnosis_of(model_of(text), rules=[path], **ROWS).obstacles
        if own.move == "recompute"
    ]
    assert details == ["no rule lets RandomNormalLike r run twice"]


def test_outputs_are_known_through_the_branches_of_an_if():
    branch = "{0} () => (float[n,4096] {0}1, float[n,4096] {0}2) {{ {0}1 = MatMul(x, w) {0}2 = {1}({0}1) }}"
    text = f"""g (float[n,8] x, float[8,4096] w, bool c) => (float[n,4096] y, float[n,4096] z) {{
        y, z = If<then_branch = {branch.format("a", "Tanh")},
            else_branch = {branch.format("b", "Erf")}>(c) }}"""
    found = diagnosis_of(model_of(text), **ROWS)
    assert [own.detail for own in found.obstacles if own.move == "tile"] == [
        "2 outputs take 128 MiB, and are returned whole"
    ]
    assert "--outputs" in found.next_step


@pytest.mark.parametrize(
    ("options", "cause", "words"),
    [
        (
            {"cost": eopt.MemoryCost(forbidden_operators=["Slice", "Gather"])},
            "forbidden",
            "needs Gather, Slice",
        ),
        ({"unroll": True}, "no loop", "--unroll forbids"),
    ],
)
def test_what_the_back_end_lacks_is_named(options, cause, words):
    model = model_of(OLD.replace("float[8,4096] w", "float[8,m] w"), 17)
    first = diagnosis_of(model, dims={"n": 4096, "m": 4096}, **options).obstacles[0]
    assert first.cause == cause and words in first.detail and "--input-shape" in first.advice


def test_weights_point_to_a_data_file_and_then_to_a_fit(tmp_path):
    model = model_of("g (float[1,2048] x) => (float[1,2048] y) { y = MatMul(x, w) }")
    weight = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    assert "--external-data" in diagnosis_of(model).next_step
    fitted = eopt.optimize_file(model, tmp_path / "out.onnx", fit="8MiB")
    assert fitted.diagnosis is None and fitted.after.private_bytes < fitted.before.private_bytes / 4


@pytest.mark.parametrize(
    "options", [{}, {"cost": "flops", "skip": "tile"}, {"cost": "size"}, {"budget": "1GiB"}]
)
def test_there_is_none_where_the_run_got_what_it_was_after(options):
    assert diagnosis_of(around("s = Tanh(t)"), **ROWS, **options) is None


def test_a_small_model_has_nothing_to_gain():
    (obstacle,) = diagnosis_of(around("s = Tanh(t)"), dims={"n": 1}).obstacles
    assert (obstacle.move, obstacle.cause) == ("all", "price")


def test_a_budget_that_is_missed_names_the_blocker():
    with pytest.raises(eopt.BudgetError, match=r"\n  tile: my.Swirl s is not declared"):
        eopt.optimize(around("s = my.Swirl(t)"), budget="8MiB", **ROWS)


def test_the_summary_and_the_report_have_it(command):
    model = model_of(WIDE)
    model.graph.output[0].name = model.graph.node[0].output[0] = "<y> $HOME"
    onnx.save(model, "m.onnx")
    out = command("extract", "m.onnx", "--dim", "n=4096", "--report", "r.html").out
    assert "Little was saved." in out and "  tile: <y> $HOME is an output" in out
    assert shlex.split(re.search(r"Try next: .*(--slice .*)\.", out)[1]) == ["--slice", "<y> $HOME[-1:]"]
    assert "&lt;y&gt; $HOME is an output" in Path("r.html").read_text(encoding="utf-8")
