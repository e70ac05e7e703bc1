"""Weights are stored narrow, or once for two, only where every bit allows it."""

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from onnx import TensorProto

import eopt
from eopt.ir import weights

PRODUCT = "g (float[n,64] x) => (float[n,512] y) { y = MatMul(x, w) }"
TABLES = """g (int64[n] ids) => (float[n,300] y) { rows = Gather(table, ids)  y = MatMul(rows, head) }"""


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a small weight is read in many."""
    monkeypatch.setattr(weights, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(weights, "_BLOCK_BYTES", 4096)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def halves(*shape):
    return normal(*shape).astype(np.float16).astype(np.float32)


def ending_in(values, last):
    values = values.copy()
    values.flat[-1] = last
    return values


def large_weights(model):
    return [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 1000]


UPPER_HALVES = (normal(64, 512).view(np.uint32) & 0xFFFF0000).view(np.float32)
STORED_AS = {
    "float16": (halves(64, 512), TensorProto.FLOAT16),
    "a negative zero": (ending_in(halves(64, 512), -0.0), TensorProto.FLOAT16),
    "an infinity": (ending_in(halves(64, 512), -np.inf), TensorProto.FLOAT16),
    "a subnormal float16": (ending_in(halves(64, 512), 2.0**-24), TensorProto.FLOAT16),
    "past float16's range": (ending_in(UPPER_HALVES, 2.0**40), TensorProto.BFLOAT16),
    "one bit too many": (ending_in(halves(64, 512), 1 + 2.0**-11), TensorProto.FLOAT),
    "a NaN": (ending_in(halves(64, 512), np.nan), TensorProto.FLOAT),
}


@pytest.mark.parametrize(("weight", "dtype"), STORED_AS.values(), ids=STORED_AS)
def test_the_last_element_decides_how_a_weight_is_stored(weight, dtype):
    [stored] = large_weights(eopt.optimize(model_of(PRODUCT, w=weight), cost="size"))
    assert stored.data_type == dtype
    assert onnx.numpy_helper.to_array(stored).astype(np.float32).tobytes() == weight.tobytes()


def test_bfloat16_is_not_written_at_an_opset_that_lacks_it():
    weight, _ = STORED_AS["past float16's range"]
    result = eopt.optimize(model_of(PRODUCT, opset=11, w=weight), cost="size")
    assert [tensor.data_type for tensor in large_weights(result)] == [TensorProto.FLOAT]


def test_a_weight_that_a_caller_may_replace_stays_wide():
    model = model_of(PRODUCT.replace("x)", "x, float[64,512] w)", 1), w=halves(64, 512))
    assert [t.data_type for t in large_weights(eopt.optimize(model, cost="size"))] == [TensorProto.FLOAT]


@pytest.mark.parametrize("wrong", [None, (1, 0), (17, 150), (31, 299)])
def test_a_table_is_stored_once_only_if_its_copy_is_the_same_throughout(wrong):
    head = (table := normal(300, 32)).T.copy()
    if wrong:
        head[wrong] += 1
    result = eopt.optimize(model := model_of(TABLES, table=table, head=head), cost="size")
    assert len(large_weights(result)) == (2 if wrong else 1)
    wanted, got = (session(one).run(None, {"ids": np.arange(300)})[0] for one in (model, result))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_users_rule_keeps_the_name_of_a_newer_built_in_one(tmp_path):
    (own := tmp_path / "own.egg").write_text('(rewrite (Neg (Neg x)) x :name "narrow-weights")')
    model = model_of(PRODUCT, w=halves(64, 512))
    for skipped, dtype in (
        ("narrow-weights", TensorProto.FLOAT16),
        ("eopt/narrow-weights", TensorProto.FLOAT),
    ):
        result = eopt.optimize(model, cost="size", rules=[own], skip=[skipped])
        assert [tensor.data_type for tensor in large_weights(result)] == [dtype]
