"""Fused attention in tiles, and decoders with a cache."""

import json

import decoders
import numpy as np
import onnxruntime as ort
import pytest
from case_checks import model_of, session
from decoders import drawn
from onnx import defs

import eopt
from eopt.executor.inputs.roles import find_roles
from eopt.ir.onnx.load import load

MULTI = "com.microsoft.MultiHeadAttention<num_heads = 2"
BY_HEAD, PACKED, PAST = "float[1,2,n,16]", "float[1,n,32]", "float[1,2,p,16]"
CACHES = "float[1,2,?,16] k, float[1,2,?,16] v"
# Each has the opset, the inputs beside q, the outputs, and the node.
FORMS = {
    "causal": (23, "", f"{BY_HEAD} y", "y = Attention<is_causal = 1>(q, q, q)"),
    "window": (
        25,
        "",
        f"{BY_HEAD} y",
        "y = Attention<left_window_size = 70, right_window_size = 3>(q, q, q)",
    ),
    "causal window": (25, "", f"{BY_HEAD} y", "y = Attention<is_causal = 1, left_window_size = 9>(q, q, q)"),
    "biased": (23, ", float[n,n] bias", f"{BY_HEAD} y", "y = Attention<is_causal = 1>(q, q, q, bias)"),
    "cached": (
        23,
        f", {PAST} past",
        f"{BY_HEAD} y, {CACHES}",
        'y, k, v = Attention<is_causal = 1>(q, q, q, "", past, past)',
    ),
    "packed and cached": (
        23,
        f", {PAST} past",
        f"{PACKED} y, {CACHES}",
        'y, k, v = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(q, q, q, "", past, past)',
    ),
    "multi-head": (21, "", f"{PACKED} y", f"y = {MULTI}, unidirectional = 1>(q, q, q)"),
    "multi-head and cached": (
        21,
        f", {PAST} past",
        f"{PACKED} y, {CACHES}",
        f'y, k, v = {MULTI}, unidirectional = 1>(q, q, q, "", "", "", past, past)',
    ),
    "projecting": (
        17,
        ", float[32,96] w, float[96] c",
        f"{PACKED} y",
        "y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(q, w, c)",
    ),
}


def kinds(model):
    return [node.op.kind for part in load(model).walk() for node in part.nodes]


def assert_alike(model, result, feeds):
    for wanted, got in zip(
        *(session(m, defaults=True).run(None, feeds) for m in (model, result)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)


def attention(form):
    opset, inputs, outputs, node = FORMS[form]
    if opset > defs.onnx_opset_version():
        pytest.skip("Attention has no window yet")
    return model_of(f"g ({outputs.split()[0]} q{inputs}) => ({outputs}) {{ {node} }}", opset)


@pytest.mark.parametrize("form", FORMS)
def test_attention_tiles_by_query_with_the_right_offset(form):
    model = attention(form)
    result, stats = eopt.optimize_with_stats(model, dims={"n": 2048})
    assert stats.after.peak_bytes < stats.before.peak_bytes / 4
    for sizes in ({"n": 1, "p": 5}, {"n": 9, "p": 1}, {"n": 1301, "p": 77}):
        shapes = {p.name: p.type.tensor_type.shape.dim for p in model.graph.input}
        feeds = {n: 8 * drawn(*(d.dim_value or sizes[d.dim_param] for d in ds)) for n, ds in shapes.items()}
        assert_alike(model, result, {n: v / 8 if n in "wc" else v for n, v in feeds.items()})


def test_a_causal_tile_skips_the_keys_that_it_cannot_see(tmp_path):
    result, stats = eopt.optimize_with_stats(attention("causal"), dims={"n": 2048})
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    running = ort.InferenceSession(result.SerializeToString(), options)
    running.run(None, {"q": drawn(1, 2, 2048, 16)})
    with open(running.end_profiling()) as file:  # noqa: PTH123
        calls = [e["args"] for e in json.load(file) if e.get("args", {}).get("op_name") == "Attention"]
    pairs = sum(q["float"][2] * k["float"][2] for q, k, *_ in (call["input_type_shape"] for call in calls))
    assert pairs < 0.65 * 2048**2
    assert stats.after.flops / stats.before.flops == pytest.approx(pairs / 2048**2, rel=0.15)


def test_a_past_keeps_the_presents_that_nothing_reads():
    model = model_of(f'g ({BY_HEAD} q) => ({BY_HEAD} y) {{ y, k, v = Attention(q, q, q, "", q, q) }}', 23)
    assert_alike(model, eopt.optimize(model, cost="size"), {"q": drawn(1, 2, 3, 16)})


def test_a_decoder_serves_prompt_and_step_without_copies_of_its_cache():
    model = decoders.exported()
    result, stats = eopt.optimize_with_stats(model, dims={"b": 1, "s": 2048, "p": 0})
    assert "Expand" not in kinds(result) and stats.after.peak_bytes < stats.before.peak_bytes / 4
    step = next(row for row in stats.over_range if row.dims == {"b": 1, "s": 1, "p": 2047})
    assert step.peak_bytes_after < 0.7 * step.peak_bytes_before and max(step.time_ratios) < 1
    for sizes in ((1, 1500, 0), (2, 5, 9), (1, 1, 300)):
        assert_alike(model, result, decoders.feeds(model, *sizes))


def test_values_are_not_copied_where_bits_are_kept():
    model = decoders.exported()
    result = eopt.optimize(model, dims={"b": 1, "s": 1, "p": 2047}, exact=True)
    assert kinds(result).count("Expand") == 1
    for sizes in ((2, 5, 9), (1, 1, 300)):
        feeds = decoders.feeds(model, *sizes)
        wanted, got = (session(one, defaults=True).run(["logits"], feeds) for one in (model, result))
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("slices", [None, "logits[:, -1:]"])
def test_a_buffer_stays_shared_between_past_and_present(slices):
    """The runtime zeroes a present that is not the past's buffer. So a copy would wipe out the sevens."""
    model = decoders.built()
    result = eopt.optimize(model, slices=slices, dims={"b": 64, "s": 512, "p": 0})

    def generate(one):
        running, logits = session(one, defaults=True), []
        buffers = {name: np.full((1, 2, 32, 16), 7, np.float32) for name in "kv"}
        for length, past in ((5, 0), (1, 5), (1, 6)):
            binding = running.io_binding()
            for name, value in decoders.feeds(model, 1, length, past).items():
                binding.bind_cpu_input(name, buffers.get(name.removeprefix("past_"), value))
            binding.bind_output("logits")
            for name, buffer in buffers.items():
                binding.bind_output(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
            running.run_with_iobinding(binding)
            logits.append(binding.copy_outputs_to_cpu()[0][:, -1])
        return np.array(logits), buffers["k"]

    wanted, got = generate(model), generate(result)
    assert (got[1][:, :, 7:] == 7).all() and (got[1][:, :, :7] != 7).all()
    for one, other in zip(wanted, got, strict=True):
        np.testing.assert_array_equal(other, one)
    assert kinds(result).count("com.microsoft.GroupQueryAttention") == 1


def test_samples_that_take_the_first_ones_positions_are_not_parted():
    model = model_of(
        """g (float[b,s,64] x, int32[b] lengths, int32 total, int64[b,s] ids) => (float[b,s,32] y) {
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>
                (x, "", "", "", "", lengths, total, cos, sin, ids) }""",
        cos=8 * drawn(64, 8),
        sin=8 * drawn(8, 64).T.copy(),
    )
    feeds = {"x": 8 * drawn(3, 5, 64), "lengths": np.full(3, 4, np.int32), "total": np.array(5, np.int32)}
    feeds["ids"] = np.arange(15).reshape(3, 5) * 4
    result = eopt.optimize(model, slices="y[-1:]", dims={"b": 64, "s": 64})
    [whole], [last] = (session(one).run(None, feeds) for one in (model, result))
    np.testing.assert_allclose(last, whole[-1:], atol=1e-5)


def test_packed_products_in_a_merged_decoder_keep_their_kernel():
    """Two subgraphs below its weight the runtime would not pack one, and give other sums."""
    product = "com.microsoft.MatMulNBits<block_size = 32, accuracy_level = 4, K = {}, N = {}>".format
    layer = f"h = {product(64, 2048)}(x, up, us)  r = Relu(h)  one = {product(2048, 64)}(r, down, ds)"
    (up, us), (down, ds) = decoders.packed(64, 2048), decoders.packed(2048, 64)
    model = model_of(
        f"""g (bool cached, float[b,s,64] x) => (float[b,s,64] y) {{ y = If(cached) <
            then_branch = t () => (float[b,s,64] other) {{ other = Neg(x) }},
            else_branch = e () => (float[b,s,64] one) {{ {layer} }}> }}""",
        **{"up": up, "us": us, "down": down, "ds": ds},
    )
    result, feeds = eopt.optimize(model, dims={"b": 4, "s": 2048}), {"x": drawn(2, 1500, 64)}
    assert_alike(model, result, feeds | {"cached": np.array(False)})


def test_ids_are_known_by_the_quantized_table_that_they_index():
    assert find_roles(load(decoders.built()))["ids"].indexes == [decoders.WORDS]
