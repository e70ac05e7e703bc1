"""Simplifications that span a whole network: layouts, affine maps and chains of products."""

import functools
import itertools
import random

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from random_layouts import WIDTH, ChannelsLast

import eopt
from eopt.rules.engine.cuts import source_side


def kinds(model):
    return [node.op_type for node in model.graph.node]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def assert_alike(old, new, tolerance=1e-4, **feeds):
    for wanted, got in zip(*(session(model).run(None, feeds) for model in (old, new)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(("seed", "depth", "opset"), [(0, 8, 13), (1, 8, 18), (2, 40, 18)])
def test_a_network_with_channels_last_keeps_two_transposes(seed, depth, opset):
    old = ChannelsLast(seed, opset).model(depth)
    new = eopt.optimize(old, cost="size", dims={"n": 1, "h": 16, "w": 16}, strict=True)
    assert kinds(new).count("Transpose") == 2
    assert "BatchNormalization" not in kinds(new)
    assert_alike(old, new, x=normal(2, 3, 5, WIDTH))


def test_turning_keeps_the_bits_where_they_must_be_kept():
    old = ChannelsLast(3, 18).model(8)
    new = eopt.optimize(old, cost="size", dims={"n": 1, "h": 16, "w": 16}, exact=True)
    assert kinds(new).count("Transpose") < kinds(old).count("Transpose")
    assert_alike(old, new, 0, x=normal(2, 3, 5, WIDTH))


def test_a_long_residual_stream_turns_as_one_region():
    network, x = ChannelsLast(0, 18), "x"
    for _ in range(60):
        x = network.op("Relu", network.block_residual(x))
    old = network.ending_in(x)
    new = eopt.optimize(old, cost="size", dims={"n": 1, "h": 16, "w": 16}, strict=True)
    assert kinds(new).count("Transpose") == 2


def test_a_convolution_along_one_axis_takes_in_the_maps_behind_its_view():
    steps = """a = Unsqueeze(x, one) b = Transpose<perm=[0,3,1,2]>(a) c = Conv(b, w)
        d = Transpose<perm=[0,2,3,1]>(c) e = Squeeze(d, one) f = Add(e, t) h = Mul(f, k) y = Add(h, t)"""
    weights = {"one": np.array([1]), "w": normal(2, 3, 1, 1), "t": normal(2), "k": normal(2, seed=1)}
    old = model_of(f"g (float[2,5,3] x) => (float[2,5,2] y) {{ {steps} }}", **weights)
    new = eopt.optimize(old, cost="size")
    assert {"Add", "Mul"}.isdisjoint(kinds(new))
    assert_alike(old, new, x=normal(2, 5, 3))


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_least(seed):
    choices, free = random.Random(seed), range(6)
    edges = [
        (choices.sample([*free, "s", "t"], choices.randint(2, 3)), choices.randint(1, 5)) for _ in range(9)
    ]

    def weight(side):
        return sum(w for members, w in edges if len({m == "s" or m in side for m in members}) == 2)

    sides = [set(side) for count in range(7) for side in itertools.combinations(free, count)]
    assert source_side(edges, "s", "t") == min(sides, key=weight)


@pytest.mark.parametrize("seed", range(4))
def test_a_chain_of_16_products_gets_its_best_order(seed):
    widths = np.random.default_rng(seed).choice([8, 24, 64, 200, 512], 18).tolist()
    shapes = list(itertools.pairwise(widths))
    inputs = ", ".join(f"float[{rows},{columns}] m{i}" for i, (rows, columns) in enumerate(shapes))
    steps = " ".join(f"p{i} = MatMul({f'p{i - 1}' if i > 1 else 'm0'}, m{i})" for i in range(1, 17))
    old = model_of(f"g ({inputs}) => (float[{widths[0]},{widths[-1]}] p16) {{ {steps} }}")
    new, stats = eopt.optimize_with_stats(old, cost="flops", strict=True)

    @functools.cache
    def fewest(start, end):
        splits = range(start + 1, end)
        costs = (fewest(start, k) + fewest(k, end) + widths[start] * widths[k] * widths[end] for k in splits)
        return min(costs, default=0)

    sizes, multiplications = {f"m{i}": shape for i, shape in enumerate(shapes)}, 0
    for node in new.graph.node:
        (rows, inner), (_, columns) = (sizes[name] for name in node.input)
        sizes[node.output[0]], multiplications = (rows, columns), multiplications + rows * inner * columns
    assert multiplications == fewest(0, 17)
    assert max(stats.egraph.sizes) < 100
    assert_alike(old, new, **{f"m{i}": normal(*s, seed=i) / s[0] ** 0.5 for i, s in enumerate(shapes)})


@pytest.mark.parametrize(
    ("window", "left"),
    [('auto_pad="VALID"', []), ("pads=[0,0,0,1]", ["Sub"]), ('auto_pad="SAME_UPPER"', ["Sub"])],
)
def test_only_a_convolution_without_padding_takes_in_a_shift(window, left):
    steps = f"a = Sub(x, t) b = Div(a, k) c = Transpose<perm=[0,3,1,2]>(b) y = Conv<{window}>(c, w)"
    weights = {"t": normal(3), "k": normal(3, seed=1), "w": normal(2, 3, 3, 3)}
    old = model_of(f"g (float[1,5,5,3] x) => (float[1,2,h,v] y) {{ {steps} }}", **weights)
    new = eopt.optimize(old, cost="size")
    assert sorted(kinds(new)) == sorted(["Transpose", "Conv", *left])
    assert_alike(old, new, x=normal(1, 5, 5, 3))


def test_a_large_mean_is_subtracted_before_the_product():
    mean, deviation = np.float32([0, 1.7e6]), np.float32([1, 2])
    steps = "a = Sub(x, mean) b = Div(a, deviation) y = MatMul(b, w)"
    old = model_of(
        f"g (float[9,2] x) => (float[9,3] y) {{ {steps} }}", mean=mean, deviation=deviation, w=normal(2, 3)
    )
    new = eopt.optimize(old, cost="size")
    assert kinds(new) == ["Sub", "MatMul"]
    assert_alike(old, new, x=normal(9, 2) * deviation + mean)


@pytest.mark.parametrize(
    ("arithmetic", "is_scaled"),
    [
        ("m = Mul(f, twice) r = Floor(m)", True),
        ("m = Div(f, half) r = Ceil(m)", True),
        ("m = Mul(f, half) r = Ceil(m)", False),
        ("m = Mul(f, twice) p = Sub(m, half) r = Add(p, twice)", False),
    ],
)
def test_sizes_become_scales_only_at_a_constant_ratio(arithmetic, is_scaled):
    steps = (
        f's = Shape(x) f = Cast<to=1>(s) {arithmetic} z = Cast<to=7>(r) y = Resize<mode="linear">(x, , , z)'
    )
    factors = {"twice": np.float32([1, 1, 2, 2]), "half": np.float32([1, 1, 0.5, 0.5])}
    old = model_of(f"g (float[1,2,h,w] x) => (float[a,b,c,d] y) {{ {steps} }}", **factors)
    new = eopt.optimize(old, cost="size", dims={"h": 8, "w": 8})
    assert (kinds(new) == ["Resize"]) == is_scaled
    onnx.checker.check_model(new)
    assert_alike(old, new, 0, x=normal(1, 2, 3, 4))
