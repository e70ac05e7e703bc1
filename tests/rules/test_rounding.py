"""eopt keeps the bits where rounding matters, and neither gains nor loses the runtime's fusions there."""

import numpy as np
import pytest
from case_checks import model_of, session

import eopt


def assert_same_bits(model, result, shape, defaults):
    feeds = {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}
    wanted, got = (session(m, defaults=defaults).run(None, feeds)[0] for m in (model, result))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("other", [0.05, 0.07])
def test_a_scale_that_the_runtime_merges_with_another_constant_is_not_packed_when_that_goes(other):
    text = f"""g (float[8,32] x) => (float[8,32] y) <float scale = {{0.05}}, float other = {{{other}}}> {{
        dead = Mul(x, other)  w = DequantizeLinear(q, scale)  y = MatMul(x, w) }}"""
    model = model_of(text, q=np.random.default_rng(0).integers(-99, 99, (32, 32), np.int8))
    assert_same_bits(model, eopt.optimize(model), (8, 32), defaults=True)


@pytest.mark.parametrize(
    "rest",
    [
        "a = MatMul(p, square)  y = Mul(a, twin)",
        "a = Div(p, root)  b = Erf(a)  c = Add(b, one)  d = Mul(p, c)  y = Mul(d, twin)",
        "a = Mul(twin, root)  b = Sin(p)  y = Mul(b, a)",
        "a = Sin(p)  y = Mul(a, twin)",
    ],
    ids=["scaled product", "gelu", "folded", "lasting"],
)
def test_a_twin_of_the_scale_blocks_packing_only_if_it_lasts(rest):
    text = f"""g (float[8,32] x) => (float[8,32] y)
        <float scale = {{0.5}}, float twin = {{0.5}}, float one = {{1}}, float root = {{1.4142135}}> {{
        w = DequantizeLinear(q, scale)  p = MatMul(x, w)  {rest} }}"""
    q = np.random.default_rng(0).integers(-99, 99, (32, 32), np.int8)
    model = model_of(text, q=q, square=np.eye(32, dtype=np.float32))
    assert_same_bits(model, eopt.optimize(model, exact=True), (8, 32), defaults=True)


@pytest.mark.parametrize("defaults", [False, True])
def test_exact_breaks_no_chain_of_float16(defaults):
    text = """g (float[n,8] x) => (float[n,8] y) <int64[2] same = {-1, 512}> {
        h = Cast<to=10>(x)  a = MatMul(h, wide)  b = Tanh(a)  c = Reshape(b, same)  d = Mul(c, c)
        e = MatMul(d, narrow)  y = Cast<to=1>(e) }"""
    weights = np.random.default_rng(0).standard_normal((8, 512)).astype(np.float16)
    model = model_of(text, wide=weights, narrow=weights.T.copy())
    result = eopt.optimize(model, exact=True, dims={"n": 4096})
    assert [node.op_type for node in result.graph.node] == [node.op_type for node in model.graph.node]
    assert_same_bits(model, result, (300, 8), defaults)


def test_exact_keeps_the_kernel_that_cubes():
    text = """g (float[n,4] x) => (float[1,4] y) <float three = {3}, int64[1] rows = {0}> {
        a = Pow(x, three)  b = Mul(a, x)  y = ReduceMax(b, rows) }"""
    model, lean = model_of(text), eopt.MemoryCost(work_weight=0)
    result = eopt.optimize(model, exact=True, cost=lean, dims={"n": 1 << 16})
    for rows in range(1, 20):
        assert_same_bits(model, result, (rows, 4), defaults=False)


@pytest.mark.parametrize("cost", ["memory", "size"])
@pytest.mark.parametrize("zero", ["", ", zero"])
def test_a_product_of_weights_with_many_scales_gets_no_integer_kernel(cost, zero):
    text = f"""g (float[8,64] x) => (float[8,64] y) <float one = {{1}}> {{
        a = DequantizeLinear<axis=1>(q, scales{zero})  b = DequantizeLinear<axis=1>(r, scales{zero})
        same = Mul(a, one)  again = Max(same)  c = Transpose(b)  d = MatMul(again, c)  y = MatMul(x, d) }}"""
    q, r = np.random.default_rng(0).integers(0, 9, (2, 64, 4), np.uint8)
    model = model_of(text, q=q, r=r, scales=np.float32([1, 2, 4, 8]), zero=np.uint8([1, 2, 3, 4]))
    assert eopt.verify(model, eopt.optimize(model, cost=cost, skip=["fold"])).ok


def test_a_dequantized_first_operand_is_not_folded_into_a_packed_product():
    text = """g (float[8,5] x) => (float[8,32] y) <float scale = {0.1}> {
        a = DequantizeLinear(q, scale)  same = Transpose<perm=[0,1]>(a)
        b = DequantizeLinear<axis=1>(r, scales)  c = MatMul(same, b)  y = MatMul(x, c) }"""
    rng = np.random.default_rng(0)
    q, r = (rng.integers(-99, 99, shape, np.int8) for shape in ((5, 2), (2, 32)))
    model = model_of(text, q=q, r=r, scales=rng.random(32, np.float32))
    assert_same_bits(model, eopt.optimize(model, exact=True, cost="flops"), (8, 5), defaults=True)


def test_a_shared_half_of_a_gelu_is_not_fused_away():
    text = """g (float[8,5] x) => (float[8,5] y)
        <float three = {3}, float small = {0.044715}, float root = {0.7978846}, float one = {1},
         float half = {0.5}> {
        a = Pow(x, three)  b = Mul(a, small)  c = Add(x, b)  d = Mul(c, root)  e = Tanh(d)  f = Add(e, one)
        dead = Sin(f)  h = Mul(x, half)  g = Mul(h, f)  y = Max(g, h) }"""
    model = model_of(text)
    assert_same_bits(model, eopt.optimize(model, exact=True), (8, 5), defaults=True)


def test_a_sum_that_keeps_a_product_from_being_packed_stays_with_it():
    text = """g (float[8,32] x) => (float[8,32] y) <float scale = {0.1}> {
        w = DequantizeLinear(q, scale)  a = MatMul(x, w)  b = MatMul(rows, square)  y = Add(a, b) }"""
    rng = np.random.default_rng(0)
    q, rows = rng.integers(-99, 99, (32, 32), np.int8), rng.random((8, 32), np.float32)
    model = model_of(text, q=q, rows=rows, square=np.eye(32, dtype=np.float32))
    assert_same_bits(model, eopt.optimize(model, skip=["fold"], cost="size"), (8, 32), defaults=True)


def factors_ahead_of(rest):
    return model_of(f"""g (float[4,3000] x) => (float[4,3000] y)
        <float a = {{6.2831855}}, float b = {{300.7}}, int64 axis = {{1}}> {{
        p = Mul(x, a)  q = Mul(p, b)  {rest} }}""")


@pytest.mark.parametrize("wave", ["Sin", "Cos", "Tan"])
def test_bits_are_kept_ahead_of_a_periodic_function_of_a_running_sum(wave):
    model = factors_ahead_of(f"s = CumSum(q, axis)  t = Abs(s)  y = {wave}(t)")
    assert_same_bits(model, eopt.optimize(model, cost="size"), (4, 3000), defaults=False)


@pytest.mark.parametrize(
    "rest",
    ["y = CumSum(q, axis)", "s = CumSum(x, axis)  t = Sin(s)  u = Add(t, q)  y = Sin(u)"],
    ids=["no sine", "the phase ends at the first sine"],
)
def test_other_running_sums_leave_rounding_free(rest):
    result = eopt.optimize(factors_ahead_of(rest), cost="size")
    assert [node.op_type for node in result.graph.node].count("Mul") == 1


@pytest.mark.parametrize("runtime", ["onnxruntime", "plain"])
@pytest.mark.parametrize(
    ("end", "stays"), [("y, s, z = DynamicQuantizeLinear(p)", True), ("y = Cast<to = 2>(p)", False)]
)
def test_a_dequantized_weight_is_not_stored_ahead_of_a_quantizer(runtime, end, stays):
    text = f"""g (float[4,31] x) => (uint8[4,3] y) <float step = {{0.1}}> {{
        t = DequantizeLinear(q, step)  w = Tanh(t)  p = MatMul(x, w)  {end} }}"""
    model = model_of(text, q=np.random.default_rng(0).integers(-9, 9, (31, 3), np.int8))
    result = eopt.optimize(model, cost="flops", runtime=runtime)
    assert ("DequantizeLinear" in {node.op_type for node in result.graph.node}) == stays


def test_a_single_row_keeps_its_bits_however_deep_the_tiles_are():
    text = """g (float[b,n,32] x) => (float[b,n,1] y) <int64[1] last = {2}> {
        p = MatMul(x, w)  t = Relu(p)  y = ReduceMax(t, last) }"""
    model = model_of(text, w=np.random.default_rng(0).standard_normal((32, 512), np.float32))
    cost = eopt.MemoryCost(work_weight=0)
    result = eopt.optimize(model, exact=True, cost=cost, dims={"b": 4, "n": 4000})
    result = eopt.optimize(result, exact=True, cost=cost, dims={"b": 4, "n": 4000})
    assert "Loop" in {node.op_type for node in result.graph.node}
    assert_same_bits(model, result, (40, 1, 32), defaults=True)
