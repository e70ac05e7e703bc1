"""`--slice`: an output becomes a part of itself, and the work for the rest goes."""

import json
import random

import decoders
import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from decoders import drawn

import eopt

LAST = "logits[:, -1:]"
PROMPT = {"b": 1, "s": 1024, "p": 0}
LAYERS = model_of(
    """g (float[n,m,6] x) => (float[n,m,5] y) <int64[2] rows = {-1,6}, int64[1] five = {5}> {
        flat = Reshape(x, rows)  wide = MatMul(flat, w)  front = Shape<end = 2>(x)
        sizes = Concat<axis = 0>(front, five)  back = Reshape(wide, sizes)  y = Tanh(back) }""",
    w=drawn(6, 5),
)


def assert_is_slice(model, result, index, feeds, name="y"):
    for defaults in (False, True):
        [whole], [part] = (session(one, defaults=defaults).run([name], feeds) for one in (model, result))
        np.testing.assert_allclose(part, whole[index], rtol=1e-4, atol=1e-5, strict=True)


def random_index(choices):
    def item():
        ends = (choices.choice([None, None, *range(-6, 7)]) for _ in range(2))
        return slice(*ends, choices.choice([None, None, 1, 2, -1, -2]))

    items = [choices.choice([item(), item(), slice(None), choices.randint(-1, 0)]) for _ in range(3)]
    index = items[: choices.randint(1, 3)]
    for word in (..., None):
        if choices.random() < 0.3:
            index.insert(choices.randint(0, len(index)), word)
    return tuple(index)


@pytest.mark.parametrize("seed", range(16))
def test_a_slice_is_numpys_at_every_size(seed):
    index = random_index(random.Random(seed))
    result = eopt.optimize(LAYERS, slices={"y": index}, dims={"n": 64, "m": 64})
    onnx.checker.check_model(result)
    for shape in ((1, 1, 6), (2, 9, 6), (7, 4, 6)):
        assert_is_slice(LAYERS, result, index, {"x": drawn(*shape)})


@pytest.mark.parametrize(
    "spelled",
    [
        "y[:, -1:]",
        [" y [ : , -1 : , ] "],
        {"y": ":, -1:"},
        {"y": np.s_[:, np.int64(-1) :, ...]},
        {"y[:,-1::1]"},
    ],
    ids=str,
)
def test_spellings_give_one_model(spelled):
    assert eopt.optimize(LAYERS, slices=spelled) == eopt.optimize(LAYERS, slices={"y": np.s_[:, -1:]})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("y", "name and an index"),
        ("y[]", "takes whole numbers"),
        ("y[1.5]", "'1.5'"),
        ("y[:, −1:]", "'−1:'"),
        ({"y": [0, 1]}, r"\[0, 1\]"),
        ("y[::0]", "step of 0"),
        ("y[..., ...]", "more than once"),
        ("y[0, 0, 0, 0]", "indexes 4 axes, but that has 3"),
        ("y[..., 5]", "has 5 elements"),
        ("wide[0]", "no output"),
        ({3: 0}, "no output"),
        (["y[0]", "y[1]"], "two different"),
    ],
    ids=str,
)
def test_a_wrong_slice_is_refused(given, message):
    with pytest.raises(eopt.OptionError, match=message):
        eopt.optimize(LAYERS, slices=given)


def test_names_may_hold_brackets_and_old_opsets_take_plain_slices():
    model = model_of('g (float[n,4] x) => (float[n,4] "y[0]") { "y[0]" = Relu(x) }', 9)
    result = eopt.optimize(model, slices="y[0][-1:, 1]")
    assert_is_slice(model, result, np.s_[-1:, 1], {"x": drawn(3, 4)}, "y[0]")
    with pytest.raises(eopt.OptionError, match="--opset 10"):
        eopt.optimize(model, slices="y[0][::2]")


@pytest.mark.parametrize("index", [np.s_[:, -1:], np.s_[:, -1], np.s_[:, 2:9:3, :100]], ids=str)
def test_a_decoder_drops_the_work_behind_the_other_tokens(index):
    model = decoders.exported()
    result, stats = eopt.optimize_with_stats(model, slices={"logits": index}, dims=PROMPT)
    # The projections of all keys and values are left.
    assert (
        stats.after.flops < stats.before.flops / 20 and stats.after.peak_bytes < stats.before.peak_bytes / 10
    )
    assert stats.after.stored_bytes <= stats.before.stored_bytes + 1000
    for sizes in ((1, 40, 0), (2, 5, 9), (1, 1, 33)):
        feeds = decoders.feeds(model, *sizes)
        assert_is_slice(model, result, index, feeds, "logits")
        assert_is_slice(model, result, ..., feeds, "k")


@pytest.mark.parametrize("index", [np.s_[1:], np.s_[:-1], np.s_[3:5], np.s_[-5:-3], np.s_[-9:2]], ids=str)
def test_an_empty_slice_never_reaches_a_kernel_that_rejects_it(index):
    model = model_of("g (float[n,2,256,8] x) => (float[n,2,256,8] y) { y = Attention(x, x, x) }", 23)
    result, stats = eopt.optimize_with_stats(model, slices={"y": index}, dims={"n": 64})
    if index in (np.s_[3:5], np.s_[-5:-3]):
        assert stats.after.flops < stats.before.flops / 10
    for batch in (1, 3, 4, 12):
        assert_is_slice(model, result, index, {"x": drawn(batch, 2, 256, 8)})


def test_a_models_own_slice_may_be_empty():
    model = model_of(
        """g (float[1,2,n,8] q, float[1,2,512,8] k) => (float[1,2,?,8] y)
        <int64[1] start = {1000}, int64[1] end = {9223372036854775807}, int64[1] axis = {2}> {
            a = Attention(q, k, k)  y = Slice(a, start, end, axis) }""",
        23,
    )
    result = eopt.optimize(model, dims={"n": 1024})
    assert_is_slice(model, result, ..., {"q": drawn(1, 2, 5, 8), "k": drawn(1, 2, 512, 8)})


def test_a_slice_stays_behind_an_if_whose_branches_differ_in_rank():
    model = model_of(
        """g (bool flat, float[n,4] x) => (float[n,4] y) <int64[1] all = {-1}> { y = If(flat) <
            then_branch = t () => (float[?] one) { one = Reshape(x, all) },
            else_branch = e () => (float[n,4] other) { other = Neg(x) }> }"""
    )
    result = eopt.optimize(model, slices="y[:, -1:]")
    assert_is_slice(model, result, np.s_[:, -1:], {"flat": np.array(False), "x": drawn(3, 4)})


def test_the_last_token_is_declared_as_one_for_clients():
    result = eopt.optimize(decoders.built(), slices=LAST, dims=PROMPT)
    assert session(result).get_outputs()[0].shape == ["b", 1, decoders.WORDS]
    assert session(eopt.optimize(result, dims=PROMPT)).get_outputs()[0].shape == ["b", 1, decoders.WORDS]


def test_both_branches_of_an_if_drop_their_work():
    model = model_of(
        """g (bool cached, float[b,s,64] x) => (float[b,s,2048] logits) { logits = If(cached) <
            then_branch = t () => (float[b,s,2048] one) { a = Relu(x)  one = MatMul(a, head) },
            else_branch = e () => (float[b,s,2048] other) { c = Neg(x)  other = MatMul(c, head) }> }""",
        head=drawn(64, 2048),
    )
    result, stats = eopt.optimize_with_stats(model, slices=LAST, dims={"b": 1, "s": 1024})
    assert stats.after.flops < stats.before.flops / 500 and stats.after.stored_bytes < 1.01 * 64 * 2048 * 4
    for cached in (False, True):
        assert_is_slice(
            model, result, np.s_[:, -1:], {"cached": np.array(cached), "x": drawn(2, 7, 64)}, "logits"
        )


def test_a_slice_stops_at_a_dynamic_quantizer_and_keeps_every_bit():
    model = model_of(
        """g (float[n,64] x) => (float[n,512] y) {
            q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
            real = Cast<to = 1>(sums)  y = Mul(real, scale) }""",
        w=np.random.default_rng(0).integers(-60, 60, (64, 512), np.int8),
    )
    result, stats = eopt.optimize_with_stats(model, slices="y[-1:]", dims={"n": 1024}, exact=True)
    assert stats.after.flops < stats.before.flops / 100
    assert eopt.verify(model, result, slices="y[-1:]", exact=True).ok


def test_the_commands_verify_the_same_slice_and_suggest_one(command):
    onnx.save(decoders.exported(), "m.onnx")
    sizes = "--dim", "b=1", "--dim", "s=1024"
    whole = command("extract", "m.onnx", *sizes, "--stats", "whole.json")
    assert "as in --slice 'logits[:, -1:]'" in whole.out
    sliced = command("extract", "m.onnx", *sizes, "--slice", LAST, "--verify", "--stats", "s.json")
    assert sliced.code == 0 and "--slice" not in sliced.out
    with open("s.json") as file:  # noqa: PTH123
        stats = json.load(file)
    changes = [step["private_change_bytes"] for step in stats["steps"]]
    assert stats["before"]["private_bytes"] + sum(changes) == stats["after"]["private_bytes"]
    codes = [
        command("verify", "m.onnx", "m.opt.onnx", *flags).code
        for flags in (("--slice", LAST), ("--slice", "logits[:, :1]"), (), ("--slice", "logit[0]"))
    ]
    assert codes == [0, 1, 1, 2]
