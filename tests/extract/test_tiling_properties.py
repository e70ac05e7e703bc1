"""Tiled random graphs equal their originals at sizes other than the one that they were planned for."""

import random
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from case_checks import session
from fuzz import Trial, check_result, optimized
from random_graphs import Draft, Refused, names_read
from random_steps import one

from eopt.cost_models import MemoryCost

PLANNED = {"n": 6, "m": 96}
GOALS = [{"cost": MemoryCost(work_weight=0.05, process_weight=0)}, {"budget": 0.5}, {"budget": 0.25}]
OTHER_SIZES = [(0, 5), (2, 0), (1, 1), (1, 2), (7, 97), (6, 96), (2, 211)]


def pointwise(g, x):
    return one(
        g, lambda: g.op(one(g, "Relu", "Tanh", "Erf"), x), lambda: g.op("Mul", x, g.op("Sigmoid", x))
    )()


def dense(g, x, columns):
    weights = g.draft.array([x.shape[-1], columns], np.float32) / np.float32(x.shape[-1] ** 0.5)
    return g.op("Add", g.op("MatMul", x, weights), g.weight([columns], np.float32))


def attention(g):
    x, heads = g.draft.input(["n", "m", 12]), one(g, 1, 2, 3)
    mask = g.draft.input(one(g, ["n", 1, 1, "m"], ["m", "m"], ["n", 1, "m", "m"][2:]))
    split = [g.op("Reshape", dense(g, x, 12), [0, 0, heads, 12 // heads]) for _ in range(3)]
    perms = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (g.op("Transpose", part, perm=perm) for part, perm in zip(split, perms, strict=True))
    scores = g.op("Softmax", g.op("Add", g.op("Div", g.op("MatMul", q, k), 4), mask), axis=3)
    mixed = g.op("Transpose", g.op("MatMul", scores, v), perm=[0, 2, 1, 3])
    return g.op("Add", x, g.op("Reshape", mixed, [0, 0, 12]))


def mlp(g):
    x = g.draft.input(["n", "m", 8])
    hidden = pointwise(g, dense(g, x, 256))
    return g.op("Add", x, dense(g, one(g, hidden, g.op("Mul", hidden, dense(g, x, 256))), 8))


def reduction(g):
    x = g.draft.input(["n", "m", 4])
    gaps = g.op("Sub", g.op("Unsqueeze", x, axes=[1]), g.op("Unsqueeze", x, axes=[2]))
    kind = one(g, "ReduceSum", "ReduceMax", "ReduceL1", "ReduceSumSquare")
    return g.op(kind, pointwise(g, gaps), axes=one(g, [1], [2], [2, 3], [3, 1]), keepdims=one(g, 0, 1))


def windows(g):
    """With a batch of one, only a spatial axis is left to tile."""
    space = one(g, ["m"], ["m", 3], [3, "m"])
    x = g.op("Conv", g.draft.input([1, 2, *space]), g.weight([64, 2] + [1] * len(space), np.float32))
    for stride in g.rng.sample([1, 1, one(g, 2, 3)], g.rng.randint(1, 3)):
        kernel = [one(g, 1, 2, 3, 5) if size == "m" else 1 for size in space]
        strides, dilations = ([n if size == "m" else 1 for size in space] for n in (stride, one(g, 1, 1, 2)))
        pads, weights = [g.rng.randrange(k) for k in kernel * 2], g.weight([64, 1, *kernel], np.float32)
        with suppress(Refused):
            if (kind := one(g, "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool")).startswith("Conv"):
                x = g.op(kind, x, weights, group=64, pads=pads, strides=strides, dilations=dilations)
            else:
                x = g.op(kind, x, kernel_shape=kernel, pads=pads, strides=strides, ceil_mode=one(g, None, 1))
        x = g.op("Tanh", x)
    return g.op("Conv", x, g.weight([1, 64] + [1] * len(space), np.float32))


def batched_convolutions(g):
    """The kernels are too large to copy, so the loop borrows them."""
    x = g.op("Conv", g.draft.input(["m", 4, 4, 4]), g.weight([96, 4, 2, 2], np.float32))
    return g.op("GlobalAveragePool", g.op("Conv", g.op("Tanh", x), g.weight([4, 96, 2, 2], np.float32)))


def enlarging(g):
    x = g.op("Conv", g.draft.input([1, 2, "m", 3]), g.weight([64, 2, 1, 1], np.float32))
    how = one(g, "half_pixel", "asymmetric", "pytorch_half_pixel")
    scales, roi = np.array([1, 1, one(g, 2, 4), 1], np.float32), np.zeros(0, np.float32)
    x = g.op(
        "Resize",
        x,
        roi,
        scales,
        mode=one(g, "nearest", "linear", "cubic"),
        coordinate_transformation_mode=how,
    )
    return g.op("Conv", g.op("Tanh", x), g.weight([1, 64, 1, 1], np.float32))


def group_normalization(g):
    """As PyTorch exports it: the shape of a tensor inside the tiles is asked for, and is no input's."""
    x = g.op("Conv", g.draft.input(["n", 2, "m"]), g.weight([64, 2, 1], np.float32), strides=[2])
    scale, bias = np.ones(4, np.float32), np.zeros(4, np.float32)
    groups = g.op("InstanceNormalization", g.op("Reshape", x, [0, 4, -1]), scale, bias)
    return g.op("Conv", g.op("Reshape", groups, g.op("Shape", x)), g.weight([1, 64, 1], np.float32))


def integer_layers(g):
    scale, zero, is_conv = np.float32(0.05), np.uint8(128), one(g, 0, 1)
    x = g.op("QuantizeLinear", g.draft.input([1, 4, "m"] if is_conv else ["n", "m", 4]), scale, zero)
    for rows, columns in ((4, 96), (96, 4)):
        weight = g.draft.array([columns, rows, 3] if is_conv else [rows, columns], np.int8)
        operands = x, scale, zero, weight, scale, np.int8(0), scale, zero
        x = g.op("QLinearConv", *operands, pads=[1, 1]) if is_conv else g.op("QLinearMatMul", *operands)
    return x


def merged_axes(g):
    x = g.draft.input(["n", "m", 8])
    rows = g.op("Reshape", x, [-1, 8])
    return g.op("Reshape", dense(g, pointwise(g, dense(g, rows, 256)), 8), g.op("Shape", x))


def dequantization(g):
    x = g.draft.input(["n", "m", 32])
    for shape in ([32, 256], [256, 16]):
        dtype = one(g, ml_dtypes.int4, ml_dtypes.uint4) if g.opset >= 21 else np.int8
        stored = g.constant(np.abs(g.draft.array(shape, np.int8)).astype(dtype))
        if g.opset >= 21:
            block = one(g, 16, 32)
            scales = g.draft.array([shape[0] // block, shape[1]], np.float32) / np.float32(20)
            weights = g.op("DequantizeLinear", stored, scales, axis=0, block_size=block)
        elif g.opset >= 10 and one(g, 0, 1):
            weights = g.op("DequantizeLinear", stored, np.float32(0.01))
        else:
            weights = g.op("Mul", g.op("Cast", stored, to=1), 0.01)
        x = g.op("Tanh", g.op("MatMul", x, weights))
    return x


def large_weights(g):
    """The peak is a dequantized weight, so its columns or rows are tiled."""
    x, dtype = (
        g.draft.input(["n", 128]),
        one(g, np.int8, *[ml_dtypes.int4, ml_dtypes.uint4] * (g.opset >= 21)),
    )
    columns = one(g, 126, 128, 150)
    stored = g.constant(np.abs(g.draft.array([columns, 128], np.int8)).astype(dtype))
    if g.opset >= 21:
        axis, block, scales = one(g, (1, 32, [columns, 4]), (0, 2, [columns // 2, 128]), (0, None, [columns]))
        scale, zero = g.draft.array(scales, np.float32) / np.float32(20), np.ones(scales).astype(dtype)
        weights = g.op("DequantizeLinear", stored, scale, zero, axis=axis, block_size=block)
    else:
        weights = g.op(
            "Mul", g.op("Cast", stored, to=1), g.draft.array([columns, 1], np.float32) / np.float32(20)
        )
    return g.op("MatMul", x, g.op("Transpose", weights))


def chosen_rows(g, change):
    """The number of rows depends on the data, and only a size computed from it is at hand."""
    rows = g.op("Reshape", g.draft.input(["n", "m", 8]), [-1, 8])
    rows = g.op("Compress", rows, g.op("Greater", g.op("Gather", rows, np.int64(0), axis=1), 0), axis=0)
    rows = g.op("Softmax", change(g, rows), axis=0)
    return dense(g, pointwise(g, dense(g, rows, 96)), 4)


def doubled_rows(g):
    return chosen_rows(g, lambda g, rows: g.op("Concat", rows, rows, g.weight([1, 8], np.float32), axis=0))


FAMILIES = [
    attention,
    mlp,
    reduction,
    windows,
    batched_convolutions,
    merged_axes,
    dequantization,
    large_weights,
]


def planned(family, opset, seed, goals=GOALS):
    rng = random.Random(f"{family.__name__} {opset} {seed}")
    draft = Draft(rng, opset, [{"n": 2, "m": 13}, {"n": 3, "m": 17}], exact=False)
    if opset < 11:  # eopt writes no Loop before this opset, so only a fixed size is tiled
        draft.fixed = {"m": 20}
    result = family(draft.main)
    dims = {dim: PLANNED[dim] for shape in draft.inputs.values() for dim in shape if dim in PLANNED}
    # ONNX Runtime would pack a weight again for each unrolled tile.
    options = {"dims": dims, "runtime": "plain" if draft.fixed else rng.choice(["onnxruntime", "plain"])}
    options |= rng.choice(goals)
    trial = Trial.of(draft, [result], options, [{"n": n, "m": m} for n, m in OTHER_SIZES])
    tiled, stats = optimized(trial.model, options)
    check_result(trial, tiled)
    return trial, tiled, stats


def check_tiled(family, opset, goals=GOALS):
    """Tiles do not pay for every graph and goal, so it takes the first of a few for which they do."""
    for seed in range(8):
        trial, tiled, stats = planned(family, opset, seed, goals)
        if any(decision.kind == "tiled" for decision in stats.decisions):
            return trial, tiled
    pytest.fail("nothing was tiled")


# Each family meets every other opset, which halves the time.
@pytest.mark.parametrize(
    ("family", "opset"),
    [(f, opset) for i, f in enumerate(FAMILIES) for opset in (9, 11, 13, 17, 21, 23)[i % 2 :: 2]],
)
def test_tiles_change_no_result(family, opset):
    check_tiled(family, opset)


@pytest.mark.parametrize("family", [enlarging, group_normalization, integer_layers])
@pytest.mark.parametrize("opset", [11, 13, 19, 21])
def test_tiles_pass_through_layers_of_image_models(family, opset):
    check_tiled(family, opset)


@pytest.mark.parametrize(("family", "opset"), [(batched_convolutions, 13), (dequantization, 21)])
def test_lent_weights_are_stored_once_and_survive_a_second_run(family, opset):
    trial, tiled = check_tiled(family, opset, [GOALS[0] | {"runtime": "onnxruntime"}])
    again, _ = optimized(tiled, trial.options)
    check_result(trial, again)
    for model in (tiled, again):
        stored = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) > 1}
        bodies = [attribute.g for node in model.graph.node for attribute in node.attribute]
        assert stored & {name for body in bodies for node in body.node for name in names_read(node)}
        assert model.ByteSize() < trial.model.ByteSize() + 6000


def test_a_size_that_is_linear_in_a_count_of_the_data_is_tiled():
    check_tiled(doubled_rows, 17)


@pytest.mark.parametrize(
    "change",
    [
        lambda g, rows: g.op("Slice", rows, starts=[0], ends=[2**62], axes=[0], steps=[2]),
        lambda g, rows: g.op("Concat", rows, g.op("Compress", rows, np.array([True, False]), axis=0), axis=0),
    ],
)
def test_a_size_whose_parts_are_not_at_hand_is_no_fault(change):
    planned(lambda g: chosen_rows(g, change), 17, 0)


@pytest.mark.parametrize("zero", [np.int8(3), np.uint8(130)])
def test_tiles_keep_the_runtimes_quantized_kernels(zero):
    """Computed in floats instead, some results would be off by a step."""

    def quantized_mlp(g):
        def requantized(x):
            return g.op("DequantizeLinear", g.op("QuantizeLinear", x, 0.053, zero), np.float32(0.053), zero)

        x = requantized(g.draft.input(["n", "m", 8]))
        for shape in ([8, 256], [256, 8]):
            weights = g.op("DequantizeLinear", g.draft.array(shape, np.int8), np.float32(0.05), np.int8(0))
            x = requantized(g.op("MatMul", x, weights))
        return x

    trial, tiled = check_tiled(quantized_mlp, 21, [GOALS[0] | {"runtime": "onnxruntime"}])
    before, after = session(trial.model, defaults=True), session(tiled, defaults=True)
    for feed, _ in trial.runs:
        np.testing.assert_array_equal(after.run(None, feed), before.run(None, feed))
