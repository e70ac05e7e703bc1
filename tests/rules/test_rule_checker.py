"""The checker refutes wrong rules, passes right ones, and owns up to those that it could not try."""

import random
import re

import numpy as np
import pytest
from onnx import TensorProto

from eopt.commands.rule_examples import read_examples, run_example
from eopt.commands.rules import check_rules
from eopt.ir.graph import Node, Op
from eopt.rules.checking.cases import Case, CaseInput
from eopt.rules.checking.mutate import mutated
from eopt.rules.checking.results import RuleVerdict
from eopt.rules.checking.undefined import is_hazardous

WRONG = {
    "times zero": "(rewrite (Mul x z) z :when ((= (fill z) 0.0) (same-shape x z)))",
    "minus itself": "(rewrite (Sub x x) (Expand (like x 0.0) (Shape x)))",
    "broadcast": "(rewrite (Mul x one) x :when ((= (fill one) 1.0)))",
    "signed zero": "(rewrite (Add x z) x :when ((= (fill z) 0.0) (= (rank z) 0)) :contract exact)",
    "cast chain": "(rewrite (Cast (Cast x _) to) (Cast x to))",
    "narrow integer": "(rewrite (Cast (Cast x INT32) INT64) x :when ((= (dtype x) INT64)))",
    "rounds": "(rewrite (Add (Add a b) c) (Add a (Add b c)) :contract exact)",
    "order with NaN": "(rewrite (Not (Less a b)) (GreaterOrEqual a b))",
    "zero in a shape": "(rewrite (Reshape (Reshape x _) s) (Reshape x s))",
    "ill-typed": "(rewrite (Add (MatMul a b) c) (Gemm a b c))",
    "one of a family": "(rewrite (Op (Op x)) (Op x) :for (Op Relu Abs Neg))",
    "mixed axis": "(rule ((= e (Softmax x _)) (has-axis e i)) ((carries e i x i)))",
    "global scale": "(rule ((= e (DynamicQuantizeLinear x)) (has-axis e i)) ((carries e i x i)))",
    "mean as a sum": """(rule ((= e (ReduceMean x ...)) (= (size e) 1))
                              ((carries e -9 x 0) (eopt/combines e -9 "sum")))""",
    "bias on every trip": """(rule ((= e (Gemm a b c)) (>= (rank c) 0))
                                   ((carries e -9 a 1) (carries e -9 b 0) (shares e -9 c)
                                    (eopt/combines e -9 "sum")))""",
    "backwards in time": """(rule ((= e (GRU x _ _ _ none :direction "reverse" ...)))
                                  ((carries e 0 x 0) (eopt/resumes e 0 1 5) (rounds e 0)))""",
}
UNTRIED = {
    "rare guard": "(rewrite (Sign x) x :when ((= (rank x) 9)))",
    "no kernel": "(operator com.example.F (x) :like x) (rewrite (com.example.F x) x)",
    "unused facts": "(relation lonely (Tensor)) (rule ((= e (Relu _))) ((lonely e)))",
    "one form of two": """(rule ((= e (Relu x)) (= (rank x) 9)) ((regroups e x)) :name "one form of two")
                          (rule ((= e (Identity x))) ((regroups e x)))""",
}
# By the built-in rule that each makes wrong.
ADDITIONS = {
    "commute": "(family commutative Sub)",
    "merge-casts": "(rule ((= _ (Cast _ _ ...))) ((widens FLOAT INT8) (widens DOUBLE INT8)))",
}


def checked(tmp_path, text):
    (tmp_path / "own.egg").write_text(text)
    return check_rules([tmp_path / "own.egg"])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    named = [f'{text[:-1]} :name "{name}")' for name, text in (WRONG | UNTRIED).items()]
    report = checked(tmp_path_factory.mktemp("rules"), "\n".join([*named, *ADDITIONS.values()]))
    return {result.name: result for result in report.results}


def test_the_counterexample_is_small_and_real(tmp_path):
    report = checked(tmp_path, '(rewrite (Relu x) x :name "drop-relu")')
    (result,) = report.results
    found = result.counterexample
    assert not report.ok
    assert "drop-relu" in str(result)
    assert found.inputs["x"].size <= 2
    assert (found.wanted == found.inputs["x"].clip(0)).all()
    assert (found.got != found.wanted).any()


@pytest.mark.parametrize("name", [*WRONG, *ADDITIONS])
def test_a_wrong_rule_fails(results, name):
    assert results[name].verdict is RuleVerdict.FAILED


@pytest.mark.parametrize("name", UNTRIED)
def test_a_rule_that_was_not_tried_does_not_pass(results, name):
    assert results[name].verdict is RuleVerdict.NOT_EXERCISED
    assert not results[name].ok


def test_an_example_reaches_a_rare_guard(tmp_path):
    tensor = "float[1,1,1,1,1,1,1,1,2]"
    (tmp_path / "own.txt").write_text(f"=== fires own:1\ng ({tensor} x) => ({tensor} y) {{y = Sign(x)}}")
    assert checked(tmp_path, UNTRIED["rare guard"]).results[0].verdict is RuleVerdict.FAILED


PACKED = """(operator com.microsoft.MatMulNBits (a b scales) (K int) (N int) (bits int) (block_size int))
    (rule ((= e (com.microsoft.MatMulNBits a b scales ...)) (= (rank a) 2)) (%s) :name "rows")"""
PACKED_EXAMPLE = """=== fires rows
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
g (float[n,16] x, uint8[4,1,8] b, float[4] s) => (float[n,4] y) {
  t = com.microsoft.MatMulNBits<K=16, N=4, bits=4, block_size=16>(x, b, s)
  y = Relu(t)
}"""


@pytest.mark.parametrize(
    ("facts", "verdict", "detail"),
    [
        (
            "(carries e 0 a 0) (shares e 0 b) (shares e 0 scales) (rounds e 0)",
            RuleVerdict.PASSED,
            "slices match",
        ),
        ("(carries e 1 a 1) (shares e 1 b) (shares e 1 scales)", RuleVerdict.FAILED, "axis 1"),
        ("(carries e 0 a 0) (shares e 0 b)", RuleVerdict.NOT_EXERCISED, "no fact for scales"),
    ],
)
def test_an_example_shows_the_checker_how_to_run_a_tiling_rule(tmp_path, facts, verdict, detail):
    (tmp_path / "own.txt").write_text(PACKED_EXAMPLE)
    (result,) = checked(tmp_path, PACKED % facts).results
    assert (result.verdict, detail in result.detail) == (verdict, True), result.detail


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_is_not_tried_on_steps_without_features(kind, gates):
    """There the runtime's LSTM gives what an earlier run left behind, and its GRU aborts the process."""

    def operands(features):
        return [
            np.ones(shape, np.float32) for shape in ((4, 1, features), (1, gates, features), (1, gates, 1))
        ]

    assert is_hazardous(Op.of(kind, hidden_size=1), operands(0))
    assert not is_hazardous(Op.of(kind, hidden_size=1), operands(2))


FIRING = """
(operator com.example.Swirl (x) :like x)
(rule ((= e (com.example.Swirl x)) (has-axis e i)) ((carries e i x i)) :name "a-tiling-fact")
(relation magnitude (Tensor))
(rule ((= e (Abs _))) ((magnitude e)) :name "a-helper")
(rewrite (Abs x) (Abs x) :name "changes-nothing")
(rewrite (Abs x) y :let ((y (Abs (Neg x)))) :when ((= (rank y) 1)) :name "waits-for-a-term")
"""


@pytest.mark.parametrize("name", re.findall(r':name "(.+?)"', FIRING))
def test_an_example_knows_whether_any_kind_of_rule_fired(tmp_path, name):
    (path := tmp_path / "own.egg").write_text(FIRING)
    header = '<ir_version: 10, opset_import: ["" : 17, "com.example" : 1]>'
    matching = f"{header} g (float[4] x) => (float[4] y) {{ t = Abs(x) y = com.example.Swirl(t) }}"
    other = "g (float[4,4] x) => (float[4,4] y) { y = Relu(x) }"
    (tmp_path / "own.txt").write_text(f"=== fires {name}\n{matching}\n=== fires {name}\n{other}")
    fired, spared = (run_example(example, [path]) for example in read_examples(path))
    assert fired is None
    assert "did not fire" in spared


def test_changed_attributes_hold_plain_integers():
    """A bool would become a size, which the e-graph cannot read."""
    pool = Node(Op.of("MaxPool", kernel_shape=(1,), pads=(0, 0)), ("x",), ("y",))
    case, choices = Case({"x": CaseInput(TensorProto.FLOAT, (1, 1, 4))}, {}, [pool]), random.Random(0)
    ops = [mutated(case, choices).nodes[0].op for _ in range(300)]
    assert {op.get("kernel_shape") for op in ops} >= {(1,), (2,)}
    assert {type(item) for op in ops for _, items in op.attributes for item in items} == {int}
