"""Predicted peaks against those that ONNX Runtime takes. `benchmarks.operators` tries more of each."""

import sys

import numpy as np
import onnx
import pytest
from case_checks import model_of
from onnx import TensorProto

import eopt
from benchmarks.operators import BYTES_ALLOWED, SHARE_ALLOWED, readings
from eopt.executor.measure.runs import measure
from eopt.ir.ops.records import RECORDS, Operator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives an exact peak")
# One operator for each formula.
FORMULAS = {
    (type(known).workspace, type(known).workspace_for, known.copies): kind
    for kind, known in sorted(RECORDS.items())
}
del FORMULAS[Operator.workspace, Operator.workspace_for, 0]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, TensorProto.FLOAT) for kind in sorted(FORMULAS.values())),
        *((kind, TensorProto.FLOAT16) for kind in ("MatMul", "Add", "Relu", "Gelu", "Transpose")),
    ],
)
def test_a_node_takes_what_its_record_says(kind, dtype):
    [reading] = readings(kind, {dtype: 1}, timed=False)
    assert reading.holds, reading


def test_a_chain_of_float16_nodes_is_held_as_float32(tmp_path):
    model = model_of("""g (float16[2048,4096] x) => (float16[2048,1] y) <int64[1] last = {1}> {
        a = Sin(x)  b = Neg(a)  c = Mul(a, b)  y = ReduceMax(c, last) }""")
    onnx.save(model, tmp_path / "m.onnx")
    measured = measure(tmp_path / "m.onnx", {"x": np.ones((2048, 4096), np.float16)}, settings="plain")
    assert eopt.inspect(model).peak_bytes == 3 * 4 * 2048 * 4096
    assert measured.working_bytes == pytest.approx(3 * 4 * 2048 * 4096, SHARE_ALLOWED, BYTES_ALLOWED)


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ([1, 8, 1024, 64], "y = Attention<is_causal = 1>(x, x, x)"),
        ([1, 1024, 512], "y = com.microsoft.MultiHeadAttention<num_heads = 8>(x, x, x)"),
        ([1, 1024, 512], "y, k, v = com.microsoft.MultiHeadAttention<num_heads = 8>(x, x, x)"),
        ([1, 1024, 8, 64], 'y = Einsum<equation = "bqhd,bkhd->bhqk">(x, x)'),
        ([1, 32, 512, 512], 'y = Resize<mode = "linear", antialias = 1>(x, "", half)'),
    ],
)
def test_forms_that_a_draw_seldom_gives(tmp_path, shape, node):
    text = (
        f"g (float{shape} x) => ({node.partition('=')[0]}) <float[4] half = {{1, 1, 0.5, 0.5}}> {{ {node} }}"
    )
    model = model_of(text, 23)
    onnx.save(model, tmp_path / "m.onnx")
    measured = measure(tmp_path / "m.onnx", {"x": np.ones(shape, np.float32)}, settings="plain")
    assert measured.working_bytes == pytest.approx(
        eopt.inspect(model).peak_bytes, SHARE_ALLOWED, BYTES_ALLOWED
    )
