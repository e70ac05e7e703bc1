"""Where bits are kept, the result gets the same fusions as the input. ONNX Runtime says which it made."""

import numpy as np
import onnx
import pytest
from case_checks import as_loaded, model_of, session
from shape_checks import inference_of

import eopt
from eopt.ir.liveness import as_run
from eopt.ir.onnx.load import load
from eopt.ir.targets.ort import fates
from eopt.ir.targets.ort.target import ONNXRUNTIME

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 8, 96), np.float32)
WEIGHTS = {name: RANDOM.standard_normal(96, np.float32) for name in ("gain", "bias")}
QUANTIZED = "q = QuantizeLinear(n, step)  y = DequantizeLinear(q, step)"


def residual(end):
    """The runtime fuses the sum into the normalization only once the Reshape has gone."""
    return model_of(
        f"""g (float[b,s,96] x) => (float[b,s,96] y) <float step = {{0.01}}> {{
        t = Tanh(x)  size = Shape(x)  sum = Add(t, x)  same = Reshape(sum, size)
        n = LayerNormalization(same, gain, bias)  {end} }}""",
        **WEIGHTS,
    )


def kernels(model, folder):
    return {node.op_type for node in as_loaded(model, folder).graph.node}


def outputs(model):
    return session(model, defaults=True).run(None, {"x": X})[0]


@pytest.mark.parametrize(
    ("end", "exact", "fuses"),
    [("y = Sin(n)", False, True), ("y = Sin(n)", True, False), (QUANTIZED, False, False)],
)
def test_a_fusion_is_gained_only_where_bits_are_free(tmp_path, end, exact, fuses):
    model = residual(end)
    result, stats = eopt.optimize_with_stats(model, exact=exact, dims={"b": 2, "s": 8})
    assert "SkipLayerNormalization" not in kernels(model, tmp_path)
    assert ("SkipLayerNormalization" in kernels(result, tmp_path), stats.warnings) == (fuses, [])
    assert fuses or np.array_equal(outputs(result), outputs(model))


def test_a_sum_with_a_dequantized_operand_keeps_its_fusion_inside_tiles(tmp_path):
    """As the static quantizer writes it: with declared shapes, and one dequantization for two readers."""
    text = f"""g (float[b,s,96] x) => (float[b,s,96] y) <float step = {{0.05}}> {{
        a = QuantizeLinear(x, step)  d = DequantizeLinear(a, step)  wide = MatMul(d, up)  t = Tanh(wide)
        narrow = MatMul(t, down)  sum = Add(narrow, d)  n = LayerNormalization(sum, gain, bias)
        {QUANTIZED} }}"""
    up = np.random.default_rng(1).standard_normal((96, 192), np.float32)
    model = onnx.shape_inference.infer_shapes(model_of(text, up=up, down=up.T.copy(), **WEIGHTS))
    result, stats = eopt.optimize_with_stats(model, dims={"b": 64, "s": 512})
    assert "SkipLayerNormalization" in kernels(model, tmp_path)
    assert stats.warnings == []
    assert stats.after.peak_bytes < stats.before.peak_bytes / 2
    feeds = {"x": np.tile(X, (16, 64, 1))}
    np.testing.assert_array_equal(*(session(m, defaults=True).run(None, feeds)[0] for m in (model, result)))


def test_quantizing_inside_the_kernel_changes_no_bit(tmp_path):
    def product(ports):
        text = f"""g (float[b,s,96] x) => ({ports}) <float w_scale = {{0.02}}, int8 w_zero = {{0}}> {{
            q, scale, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, zero, w_zero)
            f = Cast<to = 1>(p)  both = Mul(scale, w_scale)  y = Mul(f, both) }}"""
        return model_of(text, w=np.random.default_rng(1).integers(-64, 64, (96, 96), np.int8))

    inside, ahead = product("float[b,s,96] y"), product("float[b,s,96] y, uint8[b,s,96] q")
    assert "DynamicQuantizeMatMul" in kernels(inside, tmp_path)
    assert "MatMulIntegerToFloat" in kernels(ahead, tmp_path)
    np.testing.assert_array_equal(outputs(inside), outputs(ahead))


@pytest.mark.parametrize(
    ("end", "ports"),
    [
        ("y = Mul(f, both)", ""),
        ("y = Mul(both, f)", ""),
        ("m = Mul(f, both)  y = Add(m, bias)", ""),
        ("m = Mul(f, both)  y = Add(m, x)", ""),
        ("m = Mul(f, both)  y = Add(m, bias)", ", float[2,8,96] m"),
        ("y = Mul(f, both)", ", float[2,8,96] f"),
        ("y = Mul(f, both)", ", float both"),
        ("y = Mul(f, scale)", ""),
    ],
)
def test_the_steps_of_an_integer_product_take_buffers_only_where_the_runtime_has_them(tmp_path, end, ports):
    text = f"""g (float[2,8,96] x) => (float[2,8,96] y{ports}) <float w_scale = {{0.02}}> {{
        q, scale, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, zero)
        f = Cast<to = 1>(p)  both = Mul(scale, w_scale)  {end} }}"""
    model = model_of(text, w=RANDOM.integers(-64, 64, (96, 96), np.int8), bias=WEIGHTS["bias"])
    written = {name for node in as_loaded(model, tmp_path).graph.node for name in node.output}
    counted = {buffer.name for buffer in as_run(inference_of(model).annotate().graph, ONNXRUNTIME).buffers}
    assert counted & set("pfmy") == written & set("pfmy")


def test_a_product_does_not_take_in_a_scale_in_place_of_a_transpose():
    model = model_of("""g (float[8,16,1] x) => (float[8,16,16] y) <float six = {6}> {
        d = Div(x, six)  same = Min(d)  t = Transpose<perm = [0, 2, 1]>(same)  y = MatMul(same, t) }""")
    assert eopt.verify(model, eopt.optimize(model, exact=True), exact=True).kind == "equal"


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 25, reason="Attention has no window yet")
def test_inlining_does_not_change_how_an_operator_without_a_kernel_is_fused():
    text = """g (float[2,8,96] x) => (float[2,8,96] y) { y = local.Attend(x) }
        <domain: "local", opset_import: ["" : 25]> Attend (a) => (b) {
        b = Attention<q_num_heads = 2, kv_num_heads = 2, right_window_size = 2>(a, a, a) }"""
    model = model_of(text, 25)
    result = eopt.optimize(model, exact=True)
    onnx.checker.check_model(result, full_check=True)
    np.testing.assert_array_equal(outputs(result), outputs(model))
    np.testing.assert_array_equal(outputs(eopt.optimize(result, exact=True)), outputs(model))


def test_where_no_fence_holds_the_graph_stays_with_a_warning():
    """Only the unused Shape keeps the runtime from forming QLinearMatMul."""
    text = """g (float[b,s,96] x) => (float[?,?,?] y) <float step = {0.05}, int8 zero = {0}> {
        a = QuantizeLinear(x, step, zero)  ad = DequantizeLinear(a, step, zero)  size = Shape(ad)
        wd = DequantizeLinear(w, step, zero)  p = MatMul(ad, wd)
        q = QuantizeLinear(p, step, zero)  y = DequantizeLinear(q, step, zero) }"""
    model = model_of(text, w=RANDOM.integers(-4, 4, (96, 96), np.int8))
    with pytest.warns(UserWarning, match="would fuse 'p' in another way, so the graph was left as it is"):
        result = eopt.optimize(model, dims={"b": 2, "s": 8})
    np.testing.assert_array_equal(outputs(result), outputs(model))


@pytest.mark.parametrize(("step", "watched"), [(0.5, {"a"}), (0.25, {"a", "y"})])
def test_a_quantizer_that_undoes_a_dequantizer_may_be_fused(step, watched):
    text = f"""g (float[2,3] x) => (uint8[3,2] y) <float half = {{0.5}}, float step = {{{step}}}> {{
        a = QuantizeLinear(x, half)  d = DequantizeLinear(a, half)  t = Transpose(d)
        y = QuantizeLinear(t, step) }}"""
    assert fates.rounding_nodes(load(model_of(text)).graph, exact=False) == watched


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.filterwarnings("ignore:ONNX Runtime would fuse")
def test_a_sum_keeps_its_order_where_the_runtime_moves_a_transpose_past_it(opset):
    total = "ReduceSum<axes = [0], keepdims = 0>(e)" if opset < 13 else "ReduceSum<keepdims = 0>(e, first)"
    peak = "ReduceMax<axes = [1, 2], keepdims = 0>(m)" if opset < 18 else "ReduceMax<keepdims = 0>(m, rest)"
    model = model_of(
        f"""g (float[6,n,1] x) => (float[n] y, float z) <int64[1] first = {{0}}, int64[2] rest = {{1, 2}}> {{
        wide = Mul(x, gain)  t = Transpose<perm = [1, 0, 2]>(wide)  u = Tanh(t)  e = Exp(u)  s = {total}
        d = Div(e, s)  back = Transpose<perm = [1, 0, 2]>(d)  h = HardSigmoid(d)  m = Mul(d, h)
        z = ReduceMax<keepdims = 0>(back)  y = {peak} }}""",
        opset,
        gain=WEIGHTS["gain"],
    )
    feeds = {"x": RANDOM.standard_normal((6, 290, 1), np.float32)}
    result = eopt.optimize(model, exact=True, dims={"n": 2900}, cost=eopt.MemoryCost(work_weight=0))
    wanted, got = (session(one, defaults=True).run(None, feeds)[0] for one in (model, result))
    assert np.array_equal(wanted, got)


@pytest.mark.filterwarnings("ignore:ONNX Runtime would fuse")
def test_a_normalization_is_not_folded_into_a_convolution_once_a_dead_reader_is_gone():
    model = model_of(
        """g (float[1,2,9,9] x) => (float[1,96,7,7] y) {
        c = Conv(x, w)  dead = Neg(c)  y = BatchNormalization(c, gain, bias, bias, spread) }""",
        w=RANDOM.standard_normal((96, 2, 3, 3), np.float32),
        spread=np.abs(WEIGHTS["gain"]) + 1,
        **WEIGHTS,
    )
    feeds = {"x": RANDOM.standard_normal((1, 2, 9, 9), np.float32)}
    wanted, got = (
        session(m, defaults=True).run(None, feeds)[0] for m in (model, eopt.optimize(model, exact=True))
    )
    assert np.array_equal(wanted, got)
