"""For each of a user's rules, eopt says what became of it."""

import json
from pathlib import Path

import onnx.parser
import pytest

import eopt
from eopt.ir.host.units import format_work


def model_of(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> {text}')


LAYER = """g (float[64,512] x, float[256,512] w) => (float[64,256] y) {
    a = Abs(x) s = Mul(a, a) p = Gemm<transB = 1>(s, w) r = Relu(p) y = Relu(r) }"""
DOUBLES = "g (double[64,512] x) => (double[64,512] y) { y = Tanh(x) }"
QUANTIZED = """g (float[64,512] x) => (uint8[64,512] y, float s, uint8 z) {
    a = Abs(x) t = Mul(a, a) y, s, z = DynamicQuantizeLinear(t) }"""
SWIRL = """g (float[4096,8] x, float[8,4096] w) => (float[4096] y) <int64[1] last = {1}> {
    t = MatMul(x, w) s = my.Swirl<turns = 2>(t) y = ReduceMax<keepdims = 0>(s, last) }"""
DECLARED = "(operator my.Swirl (x) (turns int 1) :like x)"
DEAR_TO_START = eopt.MemoryCost(operator_prices=[{"operator": "my.Swirl", "extra_ns": 1e9}])
SQUARE = "(rewrite (Mul a a) (Pow (Sqrt a) (like a 4.0))"
HELPER = '(relation odd (Tensor)) (rule ((= e (Abs x))) ((odd e)) :name "mine"'


def outcome_of(rules, tmp_path, model=LAYER, opset=18, **options):
    (path := tmp_path / "own.egg").write_text(rules, encoding="utf-8")
    stats = eopt.optimize_with_stats(model_of(model, opset), rules=[path], **options)[1]
    found = next(own for own in stats.rule_outcomes if own.rule == "mine")
    return found.outcome, found.detail


@pytest.mark.parametrize(
    ("rule", "outcome", "words"),
    [
        ("(rewrite (Relu (Relu x)) (Relu x)", "used", "at 1 tensor"),
        ("(rewrite (Mul (Abs x) (Abs x)) (Mul x x)", "used", "at 1 tensor"),
        ("(rewrite (Mul (Abs x) (Abs x)) m :let ((m (Mul x x)))", "used", "at 1 tensor"),
        ("(rewrite (Tanh (Relu x)) x", "absent", "never matched: the model has no Tanh"),
        ("(rewrite (Op x) x :for (Op Sin Cos)", "absent", "has no Sin, Cos"),
        ("(rewrite (Abs (Relu x)) (Relu x)", "unmatched", "no one graph joins"),
        (
            "(rewrite (Gemm a b) (MatMul a b)",
            "unmatched",
            "p = Gemm(s: float[64, 512], w: float[256, 512], transB=1)",
        ),
        (
            "(rewrite (Abs x) (Neg x) :when ((floating x) (= (rank x) 3) (varying x))",
            "guarded",
            "guard (= (rank x) 3) at a",
        ),
        (
            "(rewrite (Abs x) (Neg x) :when ((> n 2) (= n (rank x)))",
            "guarded",
            "guard (> n 2) and (= n (rank x))",
        ),
        ("(rewrite (Op x) (Neg x) :for (Op Abs Sin) :when ((constant x))", "guarded", "(constant x)"),
        ("(rule ((varying x) (= e (Abs x)) (= (dim x 0) 1)) ((union e x))", "guarded", "(= (dim x 0) 1)"),
        ("(relation odd (Tensor)) (rewrite (Abs x) x :when ((odd x))", "guarded", "guard (odd x)"),
        ("(rewrite (Abs x) t :let ((t (Neg x))) :when ((= (rank t) 5))", "guarded", "guard (= (rank t) 5)"),
        ("(rewrite (Abs x) (Flatten x :axis (dim x 7))", "guarded", "has no value"),
        ("(rewrite (Abs x) (Gelu x)", "dropped", "opset 18 has no Gelu"),
        (
            "(rewrite (Abs x) (Transpose x (ints 1 0))",
            "dropped",
            "gives float[512, 64], where float[64, 512]",
        ),
        ("(rewrite (Abs x) (Neg (MatMul x x))", "dropped", "MatMul has no result for float[64, 512]"),
        (SQUARE, "lost", "fired at s and lost: Pow(Sqrt(a), 4.0) against Mul(a, a) costs"),
        ("(relation odd (Tensor)) (rule ((Abs x)) ((odd x))", "off", "no rule reads"),
        (
            "(birewrite (Mul a a) (Mul (Neg a) (Neg a)) :when ((= (generation a) 0))",
            "lost",
            "Mul(Neg(a), Neg(a))",
        ),
        ("(rule ((= s (Mul a a))) ((union (Pow (Sqrt a) (like a 4.0)) (Mul a a)))", "lost", "Pow(Sqrt(a)"),
        ("(rewrite (Abs x) (Abs x)", "superseded", "what the model has already"),
        ("(define (sine x) (Sin x)) (rewrite (sine x) x", "absent", "has no Sin"),
        (f"{HELPER}) {SQUARE} :when ((odd a) (= (rank a) 3))", "guarded", "(= (rank a) 3)"),
        (
            f"(relation odd (Tensor)) {SQUARE} :when ((odd a))) (rule ((= e (Abs x))) ((odd e))",
            "stated",
            "1 time",
        ),
        (f"{SQUARE} :contract opt-in", "off", "--enable"),
    ],
)
def test_a_rule_has_its_outcome(rule, outcome, words, tmp_path):
    found, detail = outcome_of(f'{rule} :name "mine")', tmp_path)
    assert found == outcome and words in detail


@pytest.mark.parametrize(
    ("rule", "options", "outcome", "words"),
    [
        (SQUARE, {"exact": True}, "off", "--exact"),
        (SQUARE, {"skip": "mine"}, "off", "--skip"),
        (SQUARE, {"cost": eopt.MemoryCost(forbidden_operators=["Sqrt"])}, "dropped", "forbids Sqrt"),
        (SQUARE, {"model": QUANTIZED}, "guarded", "a quantizer"),
        (f"{SQUARE} :subsume", {}, "used", "in the result"),
        ("(rewrite (Tanh x) (Atan x)", {"model": DOUBLES}, "dropped", "no Atan for double"),
    ],
)
def test_the_settings_and_the_runtime_are_named_too(rule, options, outcome, words, tmp_path):
    found, detail = outcome_of(f'{rule} :name "mine")', tmp_path, **options)
    assert found == outcome and words in detail


def test_a_rule_sees_the_node_that_a_built_in_one_withdraws(tmp_path):
    model = "g (float[8] x) => (float[8] y) { c = Cast<to = 1>(x) y = Abs(c) }"
    rule = '(rewrite (Cast x FLOAT) x :when ((= (rank x) 5)) :name "mine")'
    assert outcome_of(rule, tmp_path, model)[0] == "guarded"


def test_a_ban_that_is_not_met_says_why_the_rule_did_not_help(tmp_path):
    with pytest.raises(eopt.CheckError, match=r"forbids Abs.*\n  mine stopped by the guard"):
        rule = '(rewrite (Abs x) (Max x (Neg x)) :when ((= (rank x) 5)) :name "mine")'
        outcome_of(rule, tmp_path, cost=eopt.MemoryCost(forbidden_operators=["Abs"]))


def test_a_rule_whose_tensor_is_gone_is_superseded(tmp_path):
    rules = '(rewrite (Mul (Abs x) (Abs x)) (Mul x x)) (rewrite (Abs x) (Max x (Neg x)) :name "mine")'
    assert outcome_of(rules, tmp_path)[0] == "superseded"


def test_the_price_of_a_loss_is_what_forcing_the_rule_costs(tmp_path):
    detail = outcome_of(f'{SQUARE} :name "mine")', tmp_path, cost="flops")[1]
    (path := tmp_path / "forced.egg").write_text(f"{SQUARE} :subsume)", encoding="utf-8")
    plain, forced = (
        eopt.optimize_with_stats(model_of(LAYER), cost="flops", rules=rules)[1].after
        for rules in ([], [path])
    )
    assert f"({format_work(forced.work - plain.work)} more time" in detail


@pytest.mark.parametrize(
    ("pattern", "options", "outcome", "words"),
    [
        ("(my.Swirl x ...))", {}, "used", "through s"),
        ("(my.Swirl x))", {}, "unmatched", "turns=2"),
        ("(my.Swirl x ...)) (= (rank x) 4)", {}, "guarded", "(= (rank x) 4) at s"),
        ("(my.Swirl x ...))", {"cost": DEAR_TO_START}, "lost", "no tiles run through it: a plan that tiled"),
    ],
)
def test_a_tiling_fact_has_its_outcome(pattern, options, outcome, words, tmp_path):
    rule = f'{DECLARED} (rule ((= e {pattern} (has-axis e i)) ((carries e i x i)) :name "mine")'
    found, detail = outcome_of(rule, tmp_path, SWIRL, **options)
    assert found == outcome and words in detail


def test_asking_why_changes_nothing(tmp_path):
    (path := tmp_path / "own.egg").write_text(f"{SQUARE}) (rewrite (Abs x) x :when ((constant x)))", "utf-8")
    result, stats = eopt.optimize_with_stats(model_of(LAYER), rules=[path])
    assert result == eopt.optimize(model_of(LAYER), rules=[path])
    assert not stats.warnings and not [name for name in stats.egraph.rules if "#" in name]


def test_the_summary_the_statistics_and_the_report_have_them(command):
    onnx.save(model_of(LAYER), "m.onnx")
    Path("own.egg").write_text(f'{SQUARE} :name "<b>")\n(rewrite (Relu (Relu x)) (Relu x))', encoding="utf-8")
    out = command("extract", "m.onnx", "--rules", "own.egg", "--stats", "s.json", "--report", "r.html").out
    assert "Your rules: 1 of 2 changed the result.\n  <b> fired at s and lost" in out
    assert "<b> fired at s and lost" in command("explain", "m.onnx", "--rules", "own.egg").out
    saved = json.loads(Path("s.json").read_text(encoding="utf-8"))["rule_outcomes"]
    assert [(own["rule"], own["outcome"]) for own in saved] == [("own:2", "used"), ("<b>", "lost")]
    assert "<code>&lt;b&gt;</code>" in Path("r.html").read_text(encoding="utf-8")
