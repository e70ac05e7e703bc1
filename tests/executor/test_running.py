import itertools
import json
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
from case_checks import CASES, feeds, session
from onnx import TensorProto, helper, numpy_helper
from plan_reader import PlanReader

import eopt
from eopt.commands.run import prepare, run
from eopt.executor.arena.block import Arena
from eopt.executor.arena.interpreter import execute
from eopt.ir.errors import CheckError, ModelError, OptionError
from eopt.options import Settings


def parse(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text)


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def planned(model, inputs, **options):
    return prepare(model, Settings.of({"inputs": inputs, **options}), warnings.warn)


def poisoned(typed, plan, inputs):
    return execute(typed, plan.main, Arena(plan.main, poison=True), inputs)


def check(model, inputs, from_json=True, **options):
    """Runs with freed slots poisoned, compares with ONNX Runtime, and returns the plan.

    `from_json` also runs it from its JSON alone.
    """
    typed, plan, fitted = planned(model, inputs, **options)
    got = poisoned(typed, plan, fitted)
    if from_json:
        np.testing.assert_equal(PlanReader(json.loads(plan.to_json())).run(inputs), got)
    for output, wanted in zip(model.graph.output, session(model).run(None, inputs), strict=True):
        if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
            np.testing.assert_allclose(got[output.name], wanted, rtol=1e-5, atol=1e-6, strict=True)
        elif isinstance(wanted, np.ndarray):
            np.testing.assert_array_equal(got[output.name], wanted, strict=True)
        else:
            np.testing.assert_equal(got[output.name], wanted)
    return plan


def beside(plan):
    return [name for part in plan.main.walk() for name in part.beside]


RESIDUAL = parse("""
g (float[n, 16] x) => (float[n, 16] y) <int64[1] flat = {-1}> {
    a = Relu(x)
    v = Reshape(a, flat)
    b = Sin(x)
    c = Cos(b)
    s = Shape(x)
    w = Reshape(v, s)
    y = Add(w, c)
}""")

# Tiles of 4 rows that each read a row before them, so the first is not the largest.
TILED = parse("""
g (float[n, 16] x) => (float[?, 16] y) <int64 four = {4}, int64 zero = {0}, int64[1] first = {0},
        int64[1] one = {1}, int64[1] step = {4}> {
    a = Relu(x)
    shape = Shape(a)
    rows = Gather(shape, zero)
    trips = Div(rows, four)
    y = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, float[16] out) {
        on = Identity(go)
        at = Mul(i, step)
        back = Sub(at, one)
        start = Max(back, first)
        end = Add(at, step)
        tile = Slice(a, start, end, first)
        e = Exp(tile)
        out = ReduceSum <keepdims = 0> (e, first)
    }>
}""")


@pytest.mark.parametrize("runtime", ["onnxruntime", "plain"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_cases_give_the_runtimes_outputs(case, runtime):
    text = case.read_text(encoding="utf-8")
    model = onnx.parser.parse_model(text)
    for inputs in feeds(model, text):
        check(model, inputs, from_json=runtime == "plain" and "Random" not in text, runtime=runtime)


def test_the_plan_shares_slots_between_views_and_reports_its_bytes():
    result = run(RESIDUAL, inputs={"x": floats(4, 16)}, runtime="plain")
    assert (result.planned_bytes, result.used_bytes, result.peak_bytes) == (768, 768, 768)
    plan = json.loads(result.plan.to_json())
    assert (plan["format_version"], plan["dims"], plan["arena_bytes"]) == (1, {"n": 4}, 768)
    assert [step["op"] for step in plan["order"]] == [node.op_type for node in RESIDUAL.graph.node]
    assert [(b["tensors"], b["start"], b["end"], b["size"]) for b in plan["buffers"]] == [
        (["a", "v", "w"], 0, 7, 256),
        (["b"], 2, 4, 256),
        (["c"], 3, 7, 256),
        (["s"], 4, 6, 16),
        (["y"], 6, 7, 256),
    ]


def test_the_default_order_is_the_runtimes():
    model = parse("g (float[2] x) => (float[2] y) { a = Sin(x)  b = Cos(x)  y = Add(a, b) }")
    assert [step["op"] for step in run(model).plan.to_dict()["order"]] == ["Cos", "Sin", "Add"]


def test_a_shortened_lifetime_gives_a_wrong_result():
    typed, plan, inputs = planned(RESIDUAL, {"x": floats(4, 16)}, runtime="plain")
    assert np.isfinite(poisoned(typed, plan, inputs)["y"]).all()
    next(slot for slot in plan.main.slots if "a" in slot.tensors).end -= 1
    assert np.isnan(poisoned(typed, plan, inputs)["y"]).all()


def test_a_plan_holds_smaller_inputs_and_refuses_larger_ones():
    small = run(RESIDUAL, dims={"n": 8}, inputs={"x": floats(2, 16)})
    assert small.outputs["y"].shape == (2, 16)
    assert small.used_bytes < small.planned_bytes == 1536
    with pytest.raises(CheckError, match="tensor 'a' outgrew its slot: it needs 576 bytes but has 512"):
        run(RESIDUAL, dims={"n": 8}, inputs={"x": floats(9, 16)}, runtime="plain")


def test_inputs_come_from_a_file_or_are_made_up(tmp_path):
    onnx.save(RESIDUAL, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=floats(3, 16))
    assert run(tmp_path / "m.onnx", inputs=tmp_path / "in.npz").plan.dims == {"n": 3}
    said = []
    assert run(RESIDUAL, dims={"n": 5}, on_warning=said.append).outputs["y"].shape == (5, 16)
    assert not said
    size = run(RESIDUAL, on_warning=said.append).plan.dims["n"]
    assert said == [f"no size was given for n, so the run uses --dim n={size}"]


def test_bad_inputs_and_sizes_are_refused():
    model = parse("g (float[n] a, float[n] b) => (float[?] y) { y = Add(a, b) }")
    with pytest.raises(OptionError, match="no input dimension 'm'"):
        run(model, dims={"m": 2}, inputs={"a": floats(2), "b": floats(2)})
    with pytest.raises(ModelError, match="cannot run"):
        run(model, inputs={"a": floats(2), "b": floats(3)})
    with pytest.raises(OptionError, match="too large to run: the arena"):
        run(model, dims={"n": 2**62}, inputs={"a": floats(2), "b": floats(2)})


def test_data_dependent_sizes_come_from_a_sample_run():
    model = parse("g (float[100] x) => (int64[1, ?] y) { i = NonZero(x)  y = Neg(i) }")
    x = np.zeros(100, np.float32)
    x[[3, 50, 70]] = 1
    assert [slot.size for slot in check(model, {"x": x}).main.slots] == [24, 24]


def test_a_loop_body_lives_in_the_arena_sized_for_its_largest_trip():
    plan = check(TILED, {"x": floats(12, 16)})
    assert not beside(plan)
    *_, loop = plan.to_dict()["order"]
    inner = {b["tensors"][0]: b for b in loop["subgraphs"]["body"]["buffers"]}
    outer = {b["tensors"][0]: b for b in plan.to_dict()["buffers"]}
    assert inner["tile"]["size"] == 5 * 64
    spans = sorted(
        (b["offset"], b["offset"] + b["size"]) for b in (inner["tile"], inner["e"], outer["a"], outer["y"])
    )
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    assert spans[-1][1] <= plan.main.height


def test_a_loop_of_no_trips():
    check(TILED, {"x": floats(3, 16)})


def test_carried_values_trade_places_in_the_slots_of_the_results():
    model = parse("""
    g (float[4] x, float[4] z, int64 trips) => (float[4] p, float[4] q) {
        p, q = Loop(trips, "", x, z) <body = b (int64 i, bool go, float[4] u, float[4] v)
                => (bool on, float[4] s, float[4] t) {
            on = Identity(go)
            s = Add(u, v)
            t = Identity(u)
        }>
    }""")
    for trips in (0, 1, 5):
        plan = check(model, {"x": floats(4), "z": floats(4) + 1, "trips": np.array(trips)})
    assert [slot.tensors for slot in plan.main.slots] == [["p", "u"], ["q", "v"]]


def test_a_growing_value_is_held_beside_the_arena_until_an_unknown_last_trip():
    model = parse("""
    g (float[1] x) => (float[?] y, float[?] sums) <bool yes = {1}, float most = {20}> {
        y, sums = Loop("", yes, x) <body = b (int64 i, bool go, float[?] u)
                => (bool on, float[?] w, float sum) {
            w = Concat <axis = 0> (u, u)
            sum = ReduceSum <keepdims = 0> (w)
            on = Less(sum, most)
        }>
    }""")
    plan = check(model, {"x": np.ones(1, np.float32)})
    assert beside(plan) == ["u", "w"]
    assert [slot.size for slot in plan.main.slots] == [32 * 4, 5 * 4]


def test_scan_follows_axes_and_directions():
    model = parse("""
    g (float[3] start, float[3, n] x) => (float[3] last, float[3, n] y, float[n, 3] z) {
        last, y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
                body = b (float[3] sum, float[3] row) => (float[3] next, float[3] a, float[3] c) {
            next = Add(sum, row)
            a = Sin(next)
            c = Cos(next)
        }>
    }""")
    assert not beside(check(model, {"start": floats(3), "x": floats(3, 5)}))


def test_branches_share_their_room_inside_nested_loops():
    model = parse("""
    g (float[64] x) => (float[2, 3, 64] y) <int64 two = {2}, int64 three = {3}> {
        y = Loop(two, "") <body = outer (int64 i, bool go) => (bool on, float[3, 64] rows) {
            on = Identity(go)
            rows = Loop(three, "") <body = inner (int64 j, bool go2) => (bool on2, float[64] row) {
                on2 = Identity(go2)
                same = Equal(i, j)
                row = If(same) <then_branch = t () => (float[64] s) { s = Sin(x) },
                                else_branch = e () => (float[64] c) { c = Cos(x) }>
            }>
        }>
    }""")
    plan = check(model, {"x": floats(64)})
    offsets = {slot.tensors[0]: slot.offset for part in plan.main.walk() for slot in part.slots}
    assert offsets["s"] == offsets["c"]
    assert 0 <= plan.main.bound - (6 + 3 + 1 + 1) * 256 <= 3  # and the conditions


def test_strings_sequences_and_optionals_are_held_beside_the_arena():
    model = parse("""
    g (float[4, 2] x, string[2] words) => (float[4, 2] y, seq(float[1, 2]) parts, string[4] twice, bool has) {
        a = Relu(x)
        parts = SplitToSequence(a)
        maybe = Optional(a)
        b = Sin(x)
        c = ConcatFromSequence <axis = 0> (parts)
        d = OptionalGetElement(maybe)
        y = Sum(b, c, d)
        has = OptionalHasElement(maybe)
        twice = Concat <axis = 0> (words, words)
    }""")
    plan = check(
        model, {"x": floats(4, 2), "words": np.array(["a", "é"], object)}, from_json=False, runtime="plain"
    )
    assert {"parts", "maybe", "twice"} <= set(beside(plan))


def test_a_scalar_of_unproven_rank_gets_its_slot_from_the_sample_run():
    model = parse("g (seq(float[2]) parts) => (int64 y) { count = SequenceLength(parts)  y = Neg(count) }")
    assert run(model, inputs={"parts": [floats(2)] * 3}).outputs["y"] == -3


def test_calls_of_a_random_function_draw_different_numbers():
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
    g (float[50] x) => (float[50] a, float[50] b) { a = local.Noise(x)  b = local.Noise(x) }
    <domain: "local", opset_import: ["" : 21]>
    Noise (x) => (y) { y = RandomNormalLike(x) }""")
    outputs = run(model, inputs={"x": floats(50)}).outputs
    assert (outputs["a"] != outputs["b"]).all()


def test_packed_and_sparse_weights():
    model = parse("""
    g (float[3, 5] x) => (float[3, 5] y) <float scale = {0.5}> {
        w = DequantizeLinear(packed, scale)
        q = QuantizeLinear <output_dtype = 22> (x, scale)
        d = DequantizeLinear(q, scale)
        y = Sum(w, d, sparse)
    }""")
    model.graph.initializer.append(helper.make_tensor("packed", TensorProto.INT4, [3, 5], range(-7, 8)))
    values, indices = numpy_helper.from_array(floats(2), "sparse"), numpy_helper.from_array(np.array([1, 13]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 5]))
    plan = check(model, {"x": floats(3, 5)}, from_json=False)  # numpy cannot feed a kernel 4 bits
    assert next(slot.size for slot in plan.main.slots if slot.tensors == ["q"]) == 8


@pytest.mark.parametrize("opset", [11, 21])
def test_an_optimized_model_runs_its_tiles_in_a_smaller_arena(opset):
    model = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["" : {opset}]>
    g (float[n, 8] x) => (float[n, 8] y) {{ a = MatMul(x, up)  b = Relu(a)  y = MatMul(b, down) }}""")
    weights = {"up": floats(8, 512) / 8, "down": floats(512, 8) / 64}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    tiled = eopt.optimize(model, dims={"n": 4096})
    inputs = {"x": floats(4001, 8)}
    plan = check(tiled, inputs)
    assert plan.main.bodies
    assert not beside(plan)
    assert plan.main.height <= min(1.05 * plan.main.bound, run(model, inputs=inputs).planned_bytes / 4)


def test_a_carried_value_gets_the_room_of_its_largest_trip():
    model = parse("""
    g (float[8] x) => (float[?] y) <int64 trips = {3}, int64[1] two = {2}, int64[1] end = {99}> {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[?] u) => (bool on, float[?] w) {
            on = Identity(go)
            w = Slice(u, two, end)
        }>
    }""")
    plan = check(model, {"x": floats(8)})
    assert not beside(plan)
    assert [(slot.tensors, slot.size) for slot in plan.main.slots] == [(["y", "u"], 32)]
