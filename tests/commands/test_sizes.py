"""One file for every size: ranges, the sizes that eopt assumes, and what a result does away from them."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from case_checks import session
from onnx import numpy_helper
from planning import main_nodes

import eopt
from eopt.executor.measure.runs import measure

RANDOM = np.random.default_rng(0)
MIB = 1 << 20


def model_of(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


ATTENTION = model_of("""g (float[batch,seq,16] x) => (float[batch,seq,16] y) {
    keys = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, keys)
    shares = Softmax(scores)  y = MatMul(shares, x) }""")
MLP = model_of(
    """g (float[batch,seq,16] x) => (float[batch,seq,16] y) {
    a = MatMul(x, up)  b = Tanh(a)  y = MatMul(b, down) }""",
    up=normal(16, 2048),
    down=normal(2048, 16),
)
EMBEDDING = """g (int64[batch,seq] ids) => (float[batch,seq,16] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] zeros = {0}, int64[1] ones = {1}, int64[1] twos = {2}> {
    words = Gather(vocabulary, ids)  shape = Shape(ids)  POSITIONS  x = Add(words, places)
    keys = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, keys)  y = MatMul(scores, x) }"""
DECODER = """g (int64[batch,new] ids, int64[batch,MASK] mask, float[batch,2,past,8] cache)
    => (float[batch,2,new,?] y, float[batch,2,?,8] present) <int64[1] one = {1}, int64[2] axes = {1, 2}> {
    words = Gather(vocabulary, ids)  lifted = Unsqueeze(words, one)  heads = Concat<axis = 1>(lifted, lifted)
    present = Concat<axis = 2>(cache, heads)  keys = Transpose<perm = [0, 1, 3, 2]>(present)
    scores = MatMul(heads, keys)  seen = Cast<to = 1>(mask)  wide = Unsqueeze(seen, axes)
    y = Mul(scores, wide) }"""


def assumed(model, **options):
    with pytest.warns(UserWarning, match="no size was given") as said:
        stats = eopt.optimize_with_stats(model, **options)[1]
    assert len([warning for warning in said if "no size" in str(warning.message)]) == 1
    return stats


def peak(model, **dims):
    return eopt.inspect(model, dims=dims).peak_bytes


@pytest.mark.parametrize("model", [ATTENTION, MLP], ids=["skips its Loop", "takes one trip"])
def test_tiles_follow_the_sizes_of_each_run(model, tmp_path):
    """Measured in the runtime: a larger input gets smaller tiles, and a small one is not cut at all."""
    result, stats = eopt.optimize_with_stats(model, dims={"batch": 2, "seq": 4096})
    assert stats.after.peak_bytes < stats.before.peak_bytes / 8
    onnx.save(result, path := tmp_path / "result.onnx")
    width = model.graph.input[0].type.tensor_type.shape.dim[2].dim_value
    for batch, seq in (2, 4096), (6, 4096), (64, 256):
        held = measure(path, {"x": normal(batch, seq, width)}, settings="plain").working_bytes
        joined = 3 * 4 * batch * seq * width
        assert held < 2 * stats.after.peak_bytes + joined + 4 * MIB
        assert held == pytest.approx(peak(result, batch=batch, seq=seq), rel=0.15, abs=4 * MIB)
    small = {"batch": 3, "seq": 5}
    assert eopt.inspect(result, dims=small).flops < 1.01 * eopt.inspect(model, dims=small).flops + 200
    for shape in (0, 5), (2, 0), (1, 1), (3, 5), (3, 1031), (1009, 7):
        x = {"x": normal(*shape, width)}
        wanted, got = (session(one, defaults=True).run(None, x)[0] for one in (model, result))
        np.testing.assert_allclose(got, wanted, atol=1e-3, strict=True)


def test_only_a_region_without_packed_weights_gets_a_branch_for_small_inputs():
    def kinds(model, dims):
        return {node.op.kind for node in main_nodes(eopt.optimize(model, dims=dims))} & {"If", "Loop"}

    assert kinds(ATTENTION, {"batch": 2, "seq": 4096}) == {"If"}
    assert kinds(MLP, {"batch": 2, "seq": 4096}) == {"Loop"}
    assert kinds(ATTENTION, {"batch": (2, 4), "seq": (3000, 4096)}) == {"Loop"}


def test_an_input_that_takes_one_outer_tile_still_gets_the_inner_ones():
    result = eopt.optimize(ATTENTION, dims={"batch": 64, "seq": 2048}, budget="18MiB")
    assert peak(result, batch=1, seq=2048) < peak(ATTENTION, batch=1, seq=2048) / 2


def test_memory_counts_at_the_top_of_a_range_and_speed_within_it():
    spellings = (8, 2048), range(8, 2049), [8, 2048]
    runs = [eopt.optimize_with_stats(ATTENTION, dims={"batch": 4, "seq": given})[1] for given in spellings]
    assert runs[0].after == runs[1].after == runs[2].after
    assert runs[0].dims == {"batch": 4, "seq": 2048}
    assert runs[0].ranges == {"batch": [1, 256], "seq": [8, 2048]}
    assert not runs[0].warnings and not runs[0].assumed


def test_the_figures_over_the_range_are_those_of_the_files_at_each_size():
    result, stats = eopt.optimize_with_stats(ATTENTION, dims={"batch": (1, 16), "seq": (8, 2048)})
    assert [tuple(row.dims.values()) for row in stats.over_range] == [(1, 8), (16, 8), (1, 2048), (16, 2048)]
    for row in stats.over_range:
        assert row.peak_bytes_before == peak(ATTENTION, **row.dims)
        assert row.peak_bytes_after == pytest.approx(peak(result, **row.dims), rel=0.01, abs=512)
        alone = eopt.optimize_with_stats(ATTENTION, dims=row.dims, threads=2, cost="size")[1]
        assert row.work_before[1] == pytest.approx(alone.before.work) and not row.guessed


def test_a_form_that_is_far_slower_at_other_sizes_is_not_taken():
    """With few columns, q·(kᵀ·v) is the cheaper order only for long inputs."""
    model = model_of("""g (float[n,2048] q, float[2048,n] k, float[n,2048] v) => (float[n,2048] y) {
        s = MatMul(q, k)  y = MatMul(s, v) }""")

    def first_product(n):
        return list(main_nodes(eopt.optimize(model, dims={"n": n}, skip="tile"))[0].inputs)

    assert first_product((6000, 8192)) == ["k", "v"]
    assert first_product((1, 8192)) == ["q", "k"]


def test_several_inputs_are_a_range_whose_largest_is_planned_for(tmp_path):
    samples = [{"x": normal(*shape, 16)} for shape in ((32, 16), (1, 1500), (2, 9))]
    np.savez(first := tmp_path / "first.npz", **samples[0])
    stats = eopt.optimize_file(ATTENTION, tmp_path / "out.onnx", inputs=[first, *samples[1:]], verify=True)
    assert stats.dims == {"batch": 1, "seq": 1500}
    assert stats.ranges == {"batch": [1, 32], "seq": [9, 1500]}
    assert {(32, 16), (2, 9)} < {tuple(row.dims.values()) for row in stats.over_range}
    assert all(f"batch={batch}, seq={seq}" in stats.verified for batch, seq in ((32, 16), (1, 1500), (2, 9)))


def test_each_sample_gives_its_own_sizes_that_depend_on_data():
    model = model_of("g (float[n] x) => (float[?,?] y) { i = NonZero(x)  f = Cast<to = 1>(i)  y = Sin(f) }")
    samples = [{"x": np.ones(1000, np.float32)}, {"x": np.eye(1, 2000, dtype=np.float32)[0]}]
    rows = eopt.optimize_with_stats(model, inputs=samples)[1].over_range
    assert {row.dims["n"]: row.peak_bytes_before for row in rows if not row.guessed} == {
        1000: 16_000,
        2000: 16,
    }


def test_with_no_sizes_the_saving_holds_at_large_ones():
    with pytest.warns(
        UserWarning, match=r"assume --dim batch=4 --dim seq=2048 \(speed: batch=1..256, seq=1..2048\)"
    ):
        result = eopt.optimize(ATTENTION)
    assert peak(result, batch=8, seq=2048) < peak(ATTENTION, batch=8, seq=2048) / 10


@pytest.mark.filterwarnings("ignore:no size was given")
def test_with_no_sizes_a_single_large_item_is_tiled_too():
    model = model_of(
        """g (float[batch,8,seq,64] q, float[batch,8,seq,64] k, float[batch,8,seq,64] v)
        => (float[batch,8,seq,64] y) { y = Attention<is_causal = 1>(q, k, v) }""",
        opset=23,
    )
    assert peak(eopt.optimize(model), batch=1, seq=2048) < peak(model, batch=1, seq=2048) / 2


def test_a_model_that_is_mostly_unpacked_weights_assumes_small_sizes():
    steps = " ".join(
        f"a{i} = Mul(wide, s{i})  b{i} = Neg(a{i})  x{i + 1} = MatMul(x{i}, b{i})" for i in range(16)
    )
    model = model_of(
        f"g (float[1,n,2048] x0) => (float[1,n,2048] x16) {{ wide = Cast<to = 1>(packed)  {steps} }}",
        packed=RANDOM.integers(-8, 8, (2048, 2048), np.int8),
        **{f"s{i}": normal(2048) for i in range(16)},
    )
    assert assumed(model, skip=["tile", "reorder-matmuls"]).dims == {"n": 2}


def test_tiles_of_unpadded_windows_stop_shrinking_before_their_overlap_costs_much():
    layers = " ".join(f"c{i} = Conv<strides = [2]>(x{i}, w)  x{i + 1} = Tanh(c{i})" for i in range(6))
    model = model_of(
        f"""g (float[batch,1,samples] x) => (float[batch,256,?] x6) {{
        x0 = Conv<strides = [5]>(x, first)  {layers} }}""",
        first=normal(256, 1, 10),
        w=normal(256, 256, 3),
    )
    stats = eopt.optimize_with_stats(model, dims={"batch": 1, "samples": 250_000})[1]
    assert stats.after.peak_bytes < stats.before.peak_bytes / 4
    assert max(np.divide(stats.after.range_work, stats.before.range_work)[[0, -1]]) < 1.15


def test_a_budget_assumes_small_sizes():
    assert assumed(ATTENTION, budget="1MiB").dims == {"batch": 1, "seq": 128}


@pytest.mark.parametrize(
    ("positions", "rows", "limit"),
    [
        ("n = Gather(shape, one)  at = Range(zero, n, one)  places = Gather(table, at)", 300, 300),
        ("n = Slice(shape, ones, twos)  places = Slice(table, zeros, n)", 300, 300),
        ("at = CumSum(ids, one)  places = Gather(table, at)", 514, 512),
        ("places = Gather(table, ids)", 300, 2048),
        ("at = CumSum(ids, one)  places = Gather(table, at)", 2, 2048),
    ],
)
def test_a_position_table_ends_the_range(positions, rows, limit):
    model = model_of(
        EMBEDDING.replace("POSITIONS", positions), vocabulary=normal(99, 16), table=normal(rows, 16)
    )
    stats = assumed(model)
    assert stats.ranges["seq"] == [1, limit] and stats.dims["seq"] == limit


@pytest.mark.parametrize(
    ("inputs", "ranges"),
    [
        ("float[b,3,h,w] x", {"b": [1, 256], "h": [32, 2048], "w": [32, 2048]}),
        ("float[b,samples] x", {"b": [1, 256], "samples": [16, 1 << 18]}),
        ("float[b,frames,80] x", {"b": [1, 256], "frames": [1, 2048]}),
        ("float[rays,3] x, float[faces,3] other", {"rays": [1, 1 << 14], "faces": [1, 1 << 14]}),
        ("float[nodes,3] x, int64[edges] other", {"nodes": [1, 1 << 14], "edges": [1, 1 << 14]}),
    ],
)
def test_an_axis_gets_the_range_of_its_role(inputs, ranges):
    assert (
        assumed(model_of(f"g ({inputs}) => (float y) {{ y = ReduceMax<keepdims = 0>(x) }}")).ranges == ranges
    )


@pytest.mark.parametrize("name", ['"past + new"', '"past + 1"', "total"])
def test_a_mask_follows_the_cache_and_the_new_tokens(name):
    model = model_of(DECODER.replace("MASK", name), vocabulary=normal(99, 8))
    stats = eopt.optimize_with_stats(model, dims={"batch": 1, "new": 7, "past": 100})[1]
    assert stats.dims[name.strip('"')] == 107 and not stats.warnings
    assert assumed(model).ranges == {"batch": [1, 256], "new": [1, 2048], "past": [0, 2047]}


@pytest.mark.parametrize(
    ("body", "samples"),
    [
        ("a = Conv(x, short)  y = Conv(a, short)", [21, 1 << 18]),
        ("y = Concat<axis = 2>(short, x)", [16, 1 << 18]),
        (
            """a = Conv<strides = [320]>(x, wide)  frames = Shape<start = 2>(a)
            places = Slice(table, zeros, frames, ones)  y = Add(a, places)""",
            [320, 160_000],
        ),
    ],
    ids=["shortened", "lengthened", "strided into a table"],
)
def test_a_signal_is_no_cache_and_has_the_limits_of_its_frames(body, samples):
    text = (
        f"g (float[1,1,n] x) => (float[1,?,?] y) <int64[1] zeros = {{0}}, int64[1] ones = {{1}}> {{ {body} }}"
    )
    model = model_of(text, short=normal(1, 1, 11), wide=normal(4, 1, 320), table=normal(4, 500))
    assert assumed(model).ranges == {"n": samples}


def test_a_range_that_was_given_is_kept():
    model = model_of("g (float[n,8] a, float[m,8] b) => (float[?,8] y) { y = Add(a, b) }")
    assert eopt.optimize_with_stats(model, dims={"n": 64, "m": (32, 64)})[1].ranges["m"] == [32, 64]
    assert eopt.optimize_with_stats(model, dims={"n": (64, 64)})[1].ranges == {"n": [64, 64]}


def test_an_empty_cache_does_not_hide_a_false_declaration():
    model = model_of("""g (float[b,s,8] x, float[b,past,8] cache) => (float[b,?,8] present, float y)
        <float[b,s,8] u> {
        present = Concat<axis = 1>(cache, x)  u = Exp(present)  y = ReduceMax<keepdims = 0>(u) }""")
    result = eopt.optimize(model, dims={"b": 1, "s": 9, "past": 0})
    assert [info.type.tensor_type.shape.dim[1].dim_param != "s" for info in result.graph.value_info] == [True]


def test_axes_that_must_agree_are_asked_for_once():
    model = model_of(
        "g (float[?,?] a, float[?,?] b) => (float[?,4] y) { s = Add(a, b)  y = MatMul(s, w) }", w=normal(6, 4)
    )
    stats = eopt.optimize_with_stats(model, dims={"b:0": 50, "b:1": 6})[1]
    assert stats.dims == {"a:0": 50, "a:1": 6, "b:0": 50, "b:1": 6} and not stats.warnings
    weighted = model_of("g (float[n,width] x) => (float[n,4] y) { y = MatMul(x, w) }", w=normal(6, 4))
    stats = assumed(weighted)
    assert stats.assumed == ["n"] and stats.dims["width"] == 6


def test_a_plan_leaves_its_kernels_work_for_the_threads_that_it_is_priced_for():
    """The runtime's Attention gives each thread whole heads."""
    model = model_of(
        "g (float[1,8,n,64] q) => (float[1,8,n,64] y) { y = Attention<is_causal = 1>(q, q, q) }", 23
    )
    options = {"dims": {"n": 4096}, "skip": ["attention-forms"]}  # so that it tiles only by head
    runs = {n: eopt.optimize_with_stats(model, threads=n, **options)[1] for n in (1, None, 8)}
    assert runs[1].after.peak_bytes < runs[None].after.peak_bytes < runs[8].after.peak_bytes
    assert [run.threads for run in runs.values()] == [[1], [1, 2], [8]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"seq": (9, 3)}}, "starts at 9, which is above its end, 3"),
        ({"dims": {"seq": (1, 2, 3)}}, "whole number"),
        ({"dims": {"seq": range(0)}}, "whole number"),
        ({"dims": {"seq": (-1, 3)}}, "whole number"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"inputs": [normal(1, 2, 16)]}, "dictionary of arrays"),
    ],
)
def test_wrong_sizes_are_refused(options, message):
    with pytest.raises(eopt.OptionError, match=message):
        eopt.optimize(ATTENTION, **options)


def test_the_command_shows_the_range(command, tmp_path):
    onnx.save(ATTENTION, tmp_path / "m.onnx")
    flags = "--dim", "batch=1..16", "--dim", "seq = 8 .. 2048", "--threads", "4"
    done = command("extract", "m.onnx", *flags, "--stats", "s.json", "--report", "r.html")
    assert done.code == 0 and "after, on 4 threads" in done.out and "warning" not in done.err
    rows = json.loads((tmp_path / "s.json").read_bytes())["over_range"]
    assert rows[0]["dims"] == {"batch": 1, "seq": 8} and len(rows[0]["work_after"]) == 1
    assert "batch = 16, seq = 8<" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "batch=1..32" in command("extract", "m.onnx", "--dim", "batch=1-16").err
    verified = command("verify", "m.onnx", "m.opt.onnx", "--dim", "batch=2..4", "--dim", "seq=9..40").out
    assert "batch=2, seq=9" in verified and "batch=4, seq=40" in verified and "not reach" not in verified
