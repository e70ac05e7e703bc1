"""What `verify` calls equal, and how far into a model it reaches."""

import re

import numpy as np
import onnx
import pytest
from case_checks import model_of

import eopt

UNARY = "g (float[n,16] x) => (float[?,?] y) <{}> {{ {} }}"
THIRDS = "float three = {3}, float third = {0.33333334}, float huge = {1e5}"
WIDE = """g (float[n,1] x) => (float[n,1] y) <int64[1] last = {1}> {
    e = Mul(x, w)  t = Tanh(e)  y = ReduceMax(t, last) }"""


def unary(nodes, constants=THIRDS):
    return model_of(UNARY.format(constants, nodes))


def branching(condition, rare, ports="", constants=""):
    return model_of(f"""g (float[n] x{ports}) => (float[?] y) <{constants}> {{ {condition}
        y = If<then_branch = a () => (float[?] p) {{ p = {rare}(x) }},
               else_branch = b () => (float[?] q) {{ q = Neg(x) }}>(c) }}""")


@pytest.mark.parametrize(
    ("rest", "other", "kind"),
    [
        ("y = Neg(t)", "t = Mul(x, third)", "equal"),
        ("a = Mul(t, huge)  y = Sin(a)", "t = Mul(x, third)", "within noise"),
        ("a = Mul(t, huge)  y = Sin(a)", "t = Mul(x, three)", "different"),
    ],
)
def test_there_are_three_verdicts(rest, other, kind):
    verdict = eopt.verify(unary(f"t = Div(x, three)  {rest}"), unary(f"{other}  {rest}"))
    assert (verdict.kind, verdict.ok) == (kind, kind != "different")
    assert ("when the last bit of each input changes" in str(verdict)) == (kind == "within noise")


def test_under_exact_only_equal_bits_pass(command, tmp_path):
    onnx.save(unary("y = Div(x, three)"), "a.onnx")
    onnx.save(unary("y = Mul(x, third)"), "b.onnx")
    assert [command("verify", "a.onnx", b, "--exact").code for b in ("a.onnx", "b.onnx")] == [0, 1]
    (tmp_path / "own.egg").write_text("(rewrite (Sin (Neg x)) (Cos x) :contract exact)")
    onnx.save(unary("n = Neg(x)  y = Sin(n)"), "a.onnx")
    assert command("extract", "a.onnx", "--rules", "own.egg", "--exact", "--verify").code == 1


@pytest.mark.parametrize(("shift", "ok"), [(-15.1, True), (-9, False)])
def test_an_output_that_is_nearly_zero_has_a_floor(shift, ok):
    def faint(by):
        return unary("t = Tanh(x)  a = Add(t, by)  y = Sigmoid(a)", f"float by = {{{by}}}")

    verdict = eopt.verify(faint(-15), faint(shift))
    assert verdict.ok == ok
    assert not ok or "stays below" in verdict.warnings[0]


@pytest.mark.parametrize(
    ("condition", "ports", "constants"),
    [
        ("c = Not(on)", ", bool on", ""),
        ("c = Equal(rate, k)", ", int64 rate", "int64 k = {16000}"),
        ("s = Size(x)  c = Greater(s, k)", "", "int64 k = {700}"),
        ("s = ReduceMin<keepdims = 0>(x)  c = Greater(s, k)", "", "float k = {40}"),
    ],
    ids=["switch", "rate", "length", "values"],
)
def test_both_branches_are_taken(condition, ports, constants):
    a, b = (branching(condition, rare, ports, constants) for rare in ("Sin", "Cos"))
    assert (eopt.verify(a, a).unreached, eopt.verify(a, b).kind) == ((), "different")


def test_a_branch_that_no_input_leads_to_is_named():
    model = branching("s = ReduceMax<keepdims = 0>(x)  c = Less(s, s)", "Sin")
    assert "Not reached: the then branch of the If 'y'." in str(eopt.verify(model, model))


def test_a_loop_takes_several_trips_with_a_ragged_last_one():
    model = model_of(WIDE, w=np.linspace(-1, 1, 64, dtype=np.float32))
    result, stats = eopt.optimize_with_stats(model, dims={"n": 200_000})
    tile = 200_000 / int(re.search(r"(\d+) tiles", stats.decisions[0].detail)[1])
    verdict = eopt.verify(model, result)
    assert (verdict.kind, verdict.unreached) == ("equal", ())
    assert tile > 200
    assert any(2 * tile < sizes["n"] < 2.9 * tile for sizes in verdict.sizes)


def test_a_mistake_in_a_late_trip_is_found():
    def looping(late):
        return model_of(f"""g (float[2] x, int64 trips) => (float[2] y) <int64 two = {{2}}> {{
            y = Loop<body = b (int64 i, bool on, float[2] v) => (bool go, float[2] w) {{
                go = Identity(on)  early = Less(i, two)  s = Sin(v)  t = {late}(v)  w = Where(early, s, t)
            }}>(trips, "", x) }}""")

    assert eopt.verify(looping("Sin"), looping("Cos")).kind == "different"


@pytest.mark.parametrize(
    "arguments", ["verify m.onnx m.onnx", "run m.onnx", "extract m.onnx --verify", "extract m.onnx --measure"]
)
def test_sizes_too_large_to_run_exit_2(command, arguments):
    onnx.save(model_of(WIDE, w=np.ones(64, np.float32)), "m.onnx")
    done = command(*arguments.split(), "--dim", "n=2000000000")
    assert (done.code, "too large" in done.err) == (2, True), done.err
