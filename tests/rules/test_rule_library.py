"""What the text examples cannot say: other costs, opt-in rules, and the runtime at default settings."""

import numpy as np
import onnx
import onnx.parser
import pytest
from case_checks import session
from onnx import TensorProto, helper, numpy_helper
from planning import LEAN

import eopt

ROWS, WIDTH = 4096, 64
RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(-8, 8, (ROWS, WIDTH)).astype("int8")
NIBBLES = BYTES.astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))


def model_of(text, opset=21, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def scales(*shape):
    return np.random.default_rng(1).uniform(0.01, 0.02, shape).astype("float32")


def run(model, **feeds):
    return session(model, defaults=True).run(None, feeds)


@pytest.mark.parametrize(
    ("table", "q", "s"),
    [
        ("table = DequantizeLinear(q, s)", BYTES, scales()),
        ("table = DequantizeLinear<axis=0>(q, s)", BYTES, scales(ROWS)),
        ("table = DequantizeLinear<axis=1, block_size=32>(q, s)", NIBBLES, scales(ROWS, 2)),
        ("wide = Cast<to=1>(q) table = Mul(wide, s)", BYTES, scales(ROWS, 1)),
    ],
    ids=["one scale", "scales by row", "blocks of int4", "cast"],
)
def test_a_look_up_dequantizes_only_its_rows(table, q, s):
    body = f"{table} rows = Gather(table, ids) y = MatMul(rows, w)"
    model = model_of(f"(int64[2,n] ids, float[{WIDTH},1024] w) => (float[2,n,1024] y) {{ {body} }}", q=q, s=s)
    result, stats = eopt.optimize_with_stats(model, dims={"n": 8}, cost=LEAN)
    assert stats.after.peak_bytes + stats.after.loaded_bytes < 1.5 * ROWS * WIDTH
    feeds = {"ids": np.array([[0, -1, 77], [ROWS - 1, 5, 5]]), "w": scales(WIDTH, 1024)}
    np.testing.assert_array_equal(run(result, **feeds), run(model, **feeds))


@pytest.mark.parametrize("cost", ["size", "memory"])
@pytest.mark.parametrize(
    ("how", "q", "s"),
    [("axis=0", BYTES[:128], scales(128)), ("axis=1, block_size=32", NIBBLES[:128], scales(128, 2))],
    ids=["bytes", "blocks of int4"],
)
def test_a_transposed_weight_neither_gains_nor_loses_the_packed_product(how, q, s, cost):
    body = f"w = DequantizeLinear<{how}>(q, s) t = Transpose(w) y = MatMul(x, t)"
    model = model_of(f"(float[1,n,{WIDTH}] x) => (float[1,n,128] y) {{ {body} }}", q=q, s=s)
    x = np.random.default_rng(2).standard_normal((1, 8, WIDTH)).astype("float32")
    result = eopt.optimize(model, cost=cost, dims={"n": 8})
    np.testing.assert_allclose(run(result, x=x), run(model, x=x), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "masking",
    [
        "masked = Where(keep, x, hidden)",
        "hide = Not(keep) masked = Where(hide, hidden, x)",
        "mask = Where(keep, zero, hidden) masked = Add(mask, x)",
        "filled = Where(keep, x, hidden) masked = Add(filled, causal)",
    ],
)
def test_a_finite_mask_changes_only_fully_masked_rows(masking, dtype):
    kind = dtype.removesuffix("32")
    model = model_of(
        f"({kind}[3,3] x, bool[3,3] keep) => ({kind}[3,3] y, {kind}[3,3] masked) "
        f"{{ {masking} y = Softmax(masked) }}",
        hidden=np.array(-np.inf, dtype),
        zero=np.array(0, dtype),
        causal=np.triu(np.full((3, 3), -np.inf, dtype), 1),
    )
    feeds = {"x": scales(3, 3).astype(dtype), "keep": np.array([[0, 0, 0], [1, 0, 1], [1, 1, 1]], bool)}
    weights, masked = run(model, **feeds)
    new_weights, new_masked = run(eopt.optimize(model, enable=["finite-mask"]), **feeds)
    assert np.isnan(weights[0]).all()
    assert np.isfinite(new_weights[0]).all()
    np.testing.assert_array_equal(new_weights[1:], weights[1:])
    np.testing.assert_array_equal(new_masked, masked)  # another reader of the -inf keeps it


def test_a_long_nest_of_concats_becomes_one():
    steps = " ".join(f"e{i} = Sin(e{i - 1}) c{i} = Concat<axis=0>(c{i - 1}, e{i})" for i in range(1, 200))
    model = model_of(f"(float[2] e0, float[2] c0) => (float[400] c199) {{ {steps} }}")
    result = eopt.optimize(model, cost="size", strict=True)
    assert [len(node.input) for node in result.graph.node if node.op_type == "Concat"] == [200]
