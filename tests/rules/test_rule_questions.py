"""A user's rules ask for the opset and for an Einsum's letters, and leave operands out."""

import re
from pathlib import Path

import pytest
from case_checks import model_of

import eopt
from eopt.commands.rules import check_rules
from eopt.executor.verify.compare import verify

VOCABULARY = Path(__file__).parents[2] / "docs" / "vocabulary.md"
[SUM_RULE] = re.findall(r"```lisp\n(.*?)```", VOCABULARY.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def rewritten(tmp_path):
    def run(rule, text, opset=21, /, **options):
        (path := tmp_path / "own.egg").write_text(rule, encoding="utf-8")
        old = model_of(text, opset)
        new = eopt.optimize(old, rules=[path], cost="size", **options)
        assert not verify(old, new).differences
        return [(node.op_type, [bool(name) for name in node.input]) for node in new.graph.node]

    return run


@pytest.mark.parametrize(
    ("equation", "kind"),
    [("ij,jk->ik", "MatMul"), ("zA, Ab -> zb", "MatMul"), ("ab,bc", "MatMul"), ("cb,ba", "Einsum")],
)
def test_an_equation_matches_however_it_is_spelled(rewritten, equation, kind):
    rule = '(rewrite (Einsum (list a b) "ij,jk->ik") (MatMul a b) :subsume)'
    text = f'g (float[3,3] a, float[3,3] b) => (float[3,3] y) {{ y = Einsum<equation="{equation}">(a, b) }}'
    assert rewritten(rule, text) == [(kind, [True, True])]


@pytest.mark.parametrize(
    ("equation", "kind"), [("ab->a", "ReduceSum"), ("xy->y", "ReduceSum"), ("aa->a", "Einsum")]
)
def test_a_rule_asks_about_letters(rewritten, equation, kind):
    text = f'g (float[3,3] x) => (float[3] y) {{ y = Einsum<equation="{equation}">(x) }}'
    assert rewritten(SUM_RULE.replace(":name", ":subsume :name"), text)[0][0] == kind


def test_the_checker_finds_a_wrong_rule_about_letters(tmp_path):
    (path := tmp_path / "own.egg").write_text(
        SUM_RULE.replace("(= 0 (eopt/occ", "(= 1 (eopt/occ"), encoding="utf-8"
    )
    [result] = check_rules([path]).results
    assert result.counterexample


@pytest.mark.parametrize(
    ("opset", "options", "kind"), [(17, {}, "Mul"), (18, {}, "Pow"), (17, {"opset": 18}, "Pow")]
)
def test_a_rule_asks_for_the_results_opset(rewritten, opset, options, kind):
    rule = "(rewrite (Mul x x) (Pow x (like x 2.0)) :when ((>= (eopt/opset) 18)) :subsume)"
    text = "g (float[3] x) => (float[3] y) { y = Mul(x, x) }"
    assert rewritten(rule, text, opset, **options) == [(kind, [True, True])]


@pytest.mark.parametrize(("opset", "operands"), [(10, [True]), (13, [True, False, True])])
def test_a_right_side_leaves_out_an_operand_of_a_standard_operator(rewritten, opset, operands):
    rule = "(rewrite (Min x high) (Clip x none high) :when ((= 0 (rank high))) :subsume)"
    text = "g (float[3] x) => (float[3] y) <float high = {1}> { y = Min(x, high) }"
    assert rewritten(rule, text, opset) == [("Clip", operands)]


def test_a_file_keeps_names_that_newer_built_in_rules_have(rewritten):
    rule = """(relation clamps (Tensor)) (define (opset) 1) (define (letter x) x)
        (rewrite (Relu (Relu x)) (Relu x) :name "merge-clamps")
        (rewrite (Abs (Neg x)) (Abs x) :name "resize-by-scales")"""
    text = "g (float[3] x) => (float[3] y) { a = Neg(x) b = Abs(a) c = Relu(b) y = Relu(c) }"
    assert [kind for kind, _ in rewritten(rule, text)] == ["Abs", "Relu"]
