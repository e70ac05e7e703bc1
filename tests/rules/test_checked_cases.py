"""The cases that the checker makes out of an example, and the runs that it leaves out."""

import numpy as np
import pytest
from case_checks import model_of

from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir.graph import Op
from eopt.ir.onnx.load import load
from eopt.ir.ops.random_data import Data
from eopt.rules.checking.cases import Bench, Case
from eopt.rules.checking.neighbours import neighbours
from eopt.rules.checking.undefined import is_hazardous
from eopt.rules.language.reader import read_rulebook


@pytest.fixture(scope="module")
def bench():
    return Bench(read_rulebook(), 21, RuntimeEvaluator)


def case_of(text):
    return Case.of(load(model_of(text)).graph)


def outcome(bench, case, **sizes):
    return bench.outcome(case, case.feeds(np.random.default_rng(0), Data.PLAIN, sizes))


def test_reshapes_and_operands_follow_a_changed_size(bench):
    case = case_of("""g (float[2,3,5] x, float[7,6] w) => (float[7,5] y) <int64[2] rows = {6,5}> {
        flat = Reshape(x, rows)
        y = MatMul(w, flat) }""")
    runs = [outcome(bench, one) for one in neighbours(bench, case)]
    assert None not in runs
    assert ((2, 4, 5), (8, 5), (7, 8)) in {(r["x"].shape, r["flat"].shape, r["w"].shape) for r in runs}


def test_an_operand_follows_a_changed_perm_on_two_axes(bench):
    case = case_of("""g (float[2,3,4] x, float[2,3,4] b) => (float[2,3,4] y) {
        turned = Transpose<perm = [0,1,2]>(x)
        y = Add(turned, b) }""")
    assert {(3, 2, 4), (2, 4, 3)} <= {one.inputs["b"].shape for one in neighbours(bench, case)}


def test_a_computed_zero_that_copies_an_axis_is_left_out(bench):
    case = case_of("""g (float[n,2,t] x) => (float[?,?,?] y) <int64[3] order = {0,2,1}> {
        sizes = Shape(x)
        target = Gather(sizes, order)
        y = Reshape(x, target) }""")
    assert outcome(bench, case, n=0, t=3)["y"].shape == (0, 3, 2)
    assert outcome(bench, case, n=0, t=0) is None


def test_a_concat_that_leaves_a_part_unwritten_is_left_out(bench):
    case = case_of("g (float[2,90] a, float[n,m] b) => (float[2,?] y) { y = Concat<axis = 1>(a, b) }")
    assert outcome(bench, case, n=2, m=0)["y"].shape == (2, 90)
    assert outcome(bench, case, n=0, m=4) is None


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("float", np.float32)])
def test_the_sign_of_a_rectified_zero_is_open_only_in_float16(bench, name, dtype):
    case = case_of(f"g ({name}[1] x) => ({name}[1] y) {{ y = Relu(x) }}")
    assert bench.outcome(case, {"x": np.array([0.0], dtype)})
    assert (bench.outcome(case, {"x": np.array([-0.0], dtype)}) is None) == (dtype is np.float16)


@pytest.mark.parametrize("width", [3, 4])
def test_a_rotation_needs_pairs(width):
    operands = [np.zeros(shape) for shape in ((1, 1, 2, width), (1,), (2, width // 2), (2, width // 2))]
    assert is_hazardous(Op("RotaryEmbedding", domain="com.microsoft"), operands) == (width == 3)
