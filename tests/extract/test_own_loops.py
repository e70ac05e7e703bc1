"""Tiles that pass through a model's own Scan or Loop."""

import numpy as np
import pytest
from case_checks import model_of
from planning import assert_same_results

import eopt

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.standard_normal(shape, np.float32) / 8
    for name, shape in {"up": (2, 64), "w": (64, 64), "down": (64, 1)}.items()
}
STEP = "p = MatMul(h, w)  s = Add(p, row)  new = Tanh(s)  out = Identity(new)"
SCAN = f"""last, all = Scan<num_scan_inputs = 1, {{}} body = b (float[n,64] h, float[n,64] row)
    => (float[n,64] new, float[n,64] out) {{{{ {STEP} }}}}>(start, wide)"""
LOOP = f"""last, all = Loop<body = b (int64 i, bool go, float[n,64] h)
    => (bool on, float[n,64] new, float[n,64] out)
    {{ on = Identity(go)  row = Gather(wide, i)  {STEP} }}>(steps, "", start)"""


def recurrence(loop, steps="t"):
    return model_of(
        f"""g (float[{steps},n,2] x, float[n,2] first) => (float[{steps},n,1] y, float[n,1] z)
            <int64 steps = {{50}}> {{ wide = MatMul(x, up)  start = MatMul(first, up)  {loop}
            y = MatMul(all, down)  z = MatMul(last, down) }}""",
        **WEIGHTS,
    )


def tiled(model, **dims):
    result, stats = eopt.optimize_with_stats(
        model, dims=dims, budget=eopt.inspect(model, dims=dims).peak_bytes // 4
    )
    return result, " ".join(decision.detail for decision in stats.decisions)


def test_a_scan_tiles_by_its_steps():
    result, details = tiled(model := recurrence(SCAN.format("")), t=512, n=1)
    assert "with the state of 1 node" in details
    for steps, batch in ((1, 1), (700, 3)):
        assert_same_results(model, result, x=(steps, batch, 2), first=(batch, 2))


@pytest.mark.parametrize(
    ("loop", "steps"), [(SCAN.format("scan_input_directions = [1],"), "50"), (LOOP, "50")]
)
def test_a_batch_passes_through_the_body(loop, steps):
    result, details = tiled(model := recurrence(loop, steps), n=64)
    assert "along axis 1 of float[50, n, 64]" in details
    for batch in (1, 64, 101):
        assert_same_results(model, result, x=(50, batch, 2), first=(batch, 2))


def test_a_body_that_mixes_the_batch_is_left_whole():
    with pytest.raises(eopt.BudgetError):
        tiled(recurrence(LOOP.replace("Tanh(s)", "Softmax<axis = 0>(s)"), "50"), n=64)
