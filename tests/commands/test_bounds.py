"""The optimizer's work grows with the model, and ends at the time limit."""

import cProfile
import pstats
import time

import pytest
from case_checks import model_of

import eopt


def each(pattern, count, between=", "):
    return between.join(pattern.format(k=k, next=k + 1) for k in range(count))


WIDE = {
    "split and sum": lambda n: (
        f"""g (float[n] x) => (float[?] y) {{
        {each("o{k}", n)} = Split<num_outputs = {n}>(x)  y = Sum({each("o{k}", n)}) }}"""
    ),
    "broadcast": lambda n: (
        f"""g ({each("float[n{k}] x{k}", n)}) => (float[?] y) {{
        y = Max({each("x{k}", n)}) }}"""
    ),
    "concat": lambda n: (
        f"""g ({each("float[n{k},4] x{k}", n)}) => (float[?,4] y) {{
        t = Concat<axis = 0>({each("x{k}", n)})  y = Relu(t) }}"""
    ),
    "chain of symbols": lambda n: (
        f"""g (float[m] s0, {each("float[n{k}] x{k}", n)}) => (float[?] s{n}) {{
        {each("s{next} = Concat<axis = 0>(s{k}, x{k})", n, " ")} }}"""
    ),
}


@pytest.mark.parametrize("text", WIDE.values(), ids=WIDE)
def test_four_times_the_operands_take_about_four_times_the_calls(text):
    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(eopt.optimize, model_of(text(count)))
        return pstats.Stats(profile).total_calls

    calls(2)  # imports
    assert calls(1000) < 6 * calls(250)


def test_the_time_limit_ends_shape_inference():
    """Each of these nested loops grows its state, so each is inferred twice for every pass around it."""
    inner = "u = Neg(v)"
    for _ in range(26):
        inner = f"""u = Loop<body = b (int64 i, bool on, float[?] v) => (bool go, float[?] w) {{
            go = Identity(on)  {inner}  w = Concat<axis = 0>(u, x) }}>(trips, "", v)"""
    model = model_of(f"g (float[3] x, int64 trips) => (float[?] u) {{ v = Neg(x)  {inner} }}")
    began = time.monotonic()
    with pytest.raises(eopt.LimitError, match="time"):
        eopt.optimize(model, time_limit=1, strict=True)
    assert time.monotonic() - began < 30
