"""A peak counts the tensors inside functions, and owns up to guesses."""

import numpy as np
import onnx
import pytest
from case_checks import model_of
from planning import LEAN

import eopt
from eopt.ir.onnx import inlining

WIDE = "e = Mul(x, w)  t = Tanh(e)  y = ReduceMax<axes = [1]>(t)"
PORTS = "g (float[4096,1] x, float[256] w) => (float[4096,1] y)"
HEADER = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
CALLING = f"""{PORTS} {{ y = local.Outer(x, w) }}
    {HEADER} Outer (x, w) => (y) {{ y = local.Inner(x, w) }}
    {HEADER} Inner (x, w) => (y) {{ {WIDE} }}"""
SPARSE = "g (float[8] x) => (float[?,?] y) { i = NonZero(x)  f = Cast<to = 1>(i)  y = Sin(f) }"


def test_a_function_costs_and_tiles_as_its_body_does():
    model = model_of(CALLING, 17)
    _, flat = eopt.optimize_with_stats(model_of(f"{PORTS} {{ {WIDE} }}", 17), cost=LEAN)
    result, stats = eopt.optimize_with_stats(model, cost=LEAN)
    assert stats.before.peak_bytes == eopt.inspect(model).peak_bytes == flat.before.peak_bytes >= 4 << 20
    assert stats.after.peak_bytes == flat.after.peak_bytes < 1 << 20
    assert eopt.verify(model, result).kind == "equal"


def test_a_function_that_stays_a_call_makes_a_budget_doubtful(monkeypatch):
    monkeypatch.setattr(inlining, "MAX_INLINED_NODES", 2)
    model = model_of(CALLING, 17)
    result, stats = eopt.optimize_with_stats(model, budget="1MiB")
    assert any("the budget may not hold, as local.Outer is not inlined" in line for line in stats.warnings)
    assert eopt.verify(model, result).ok


def test_a_guess_that_sets_the_peak_is_in_the_summary(command):
    onnx.save(model_of(SPARSE), "m.onnx")
    done = command("extract", "m.onnx", "--budget", "1MiB")
    assert (done.code, "guess" in done.out, "the budget may not hold" in done.err) == (0, True, True)


@pytest.mark.parametrize(("inputs", "guessed"), [(None, ["i"]), ({"x": np.ones(8, np.float32)}, [])])
def test_real_inputs_replace_a_guess(inputs, guessed):
    assert eopt.optimize_with_stats(model_of(SPARSE), inputs=inputs)[1].guessed[:2] == guessed
