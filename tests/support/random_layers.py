"""Steps of random graphs: products, normalizations, convolutions and quantization."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from onnx import helper
from random_graphs import ROUNDING, Scope, Value
from random_steps import axis_of, one, partner, positive, slice_, step, transpose


def matrix(g: Scope, rows: int | None, dtype) -> Value:
    """A weight, as it is stored or computed from what is stored."""
    columns = one(g, 1, 2, 4, 6, 32, 32)
    match g.rng.randrange(6):
        case 0:
            return g.op("Transpose", g.weight([columns, rows], dtype))
        case 1:
            stored = g.weight([rows, columns], np.int8)
            return g.op(
                "Mul", g.op("Cast", stored, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))), 0.25
            )
        case 2 if g.opset >= 10:
            return dequantized(g, [rows, columns])
    return g.weight([rows, columns], dtype)


def dequantized(g: Scope, shape) -> Value:
    dtype = one(g, np.int8, np.uint8, *[ml_dtypes.int4, ml_dtypes.uint4] * (g.opset >= 21))
    stored = g.constant(np.abs(g.weight(shape, np.int8).samples[0]).astype(dtype))
    axis, block = one(
        g, (None, None), *[(1, None), (0, None)] * (g.opset >= 13), *[(0, 2), (0, 16)] * (g.opset >= 21)
    )
    scales = [math.ceil(shape[0] / block), *shape[1:]] if block else [] if axis is None else [shape[axis]]
    scale = np.asarray(g.draft.numbers.uniform(0.05, 0.2, scales), np.float32)
    zero = one(g, None, np.ones(scales).astype(dtype))
    # An empty name for the zero point keeps the runtime from packing the weight, and eopt writes none.
    zeros = [] if zero is None else [zero]
    return g.op("DequantizeLinear", stored, scale, *zeros, axis=axis, block_size=block)


@step(2)
def look_up(g):
    table = matrix(g, one(g, 5, 32), np.float32)
    table = dequantized(g, [one(g, 5, 32), 4]) if g.opset >= 10 and one(g, 0, 1) else table
    fixed = np.array(one(g, [[1, 0]], 1))
    ids = g.op("Mod", g.op("Cast", g.pick("iu", range(3)), to=7), 4) if one(g, 0, 1) else fixed
    one(
        g, lambda: g.op("Gather", table, ids, axis=one(g, 0, 0, 1, -2)), lambda: one(g, slice_, transpose)(g)
    )()


@step(2)
def products(g):
    x = g.pick("f", range(1, 5))
    w = matrix(g, x.shape[-1], x.dtype)
    y = g.op("MatMul", one(g, x, g.op("Expand", x, [2, 1, 1])), w)
    one(
        g,
        lambda: g.op("MatMul", y, matrix(g, y.shape[-1], x.dtype)),
        lambda: g.op("Add", y, g.op("MatMul", x, g.weight(one(g, w.shape, [w.shape[0], 1]), x.dtype))),
        lambda: g.op("Add", y, g.op("MatMul", g.op("Tanh", x), w)),
        lambda: g.op("MatMul", g.op("Transpose", y), y),
    )()


@step(6)
def product(g):
    x = g.pick("fi", range(1, 5))
    if x.rank > 1 and g.rng.random() < 0.3:
        swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        y = g.op("MatMul", x, g.op("Transpose", g.pick(where=lambda y: y.shapes == x.shapes), perm=swapped))
    elif x.rank == 2 and g.rng.random() < 0.4:
        w = matrix(g, x.shape[1], x.dtype)
        bias = g.weight(one(g, [1], w.shape[1:]), x.dtype)
        flip = one(g, 0, 1)
        w = g.op("Transpose", w) if flip else w
        y = g.op("Gemm", x, w, one(g, bias, None), transB=flip, alpha=one(g, 1.0, 0.5), beta=one(g, 1.0, 2.0))
    else:
        y = g.op("MatMul", x, matrix(g, x.shape[-1], x.dtype))
    for _ in range(g.rng.randrange(3)):
        y = g.op(one(g, "Add", "Add", "Mul"), y, partner(g, y))


@step(2)
def normalize(g):
    x = g.pick(
        "f", range(2, 5), lambda x: (x.shape[-1] or 0) > 2 and x.noise < ROUNDING[np.dtype(np.float16)]
    )
    scale, bias = (g.weight(x.shape[-1:], x.dtype) for _ in range(2))
    if g.rng.random() < 0.4:
        y = g.op(
            *one(g, ("LayerNormalization", x, scale, bias), ("RMSNormalization", x, scale)), epsilon=0.01
        )
    else:
        axes = [one(g, x.rank - 1, x.rank - 1, axis_of(g, x))]
        x = one(g, x, g.op("Sub", x, g.op("ReduceMean", x, axes=axes)))
        variance = g.op("ReduceMean", g.op(*one(g, ("Pow", x, 2), ("Mul", x, x))), axes=axes)
        y = g.op("Div", x, g.op("Sqrt", g.op("Add", variance, 0.01)))
    g.op("Add", g.op("Mul", y, scale), bias)


@step(2)
def residual(g):
    """The runtime fuses the sum into the normalization if it knows the shapes, and nothing stands between."""
    x = g.pick("f", [3], lambda x: (x.shape[-1] or 0) > 2 and x.dtype == np.float32)
    other = g.op("Tanh", x)
    other = one(g, lambda: other, lambda: g.op("Reshape", other, g.op("Shape", x)))()
    total = g.op("Add", x, other)
    total = one(g, lambda: total, lambda: total, lambda: g.op("Reshape", total, [0, 0, 0]))()
    g.op("LayerNormalization", total, *(g.weight(x.shape[-1:], x.dtype) for _ in range(2)), epsilon=0.01)


@step(4)
def attention(g):
    q = g.pick("f", (3, 4), lambda x: x.shape[-1] and x.dtype == np.float32)
    k = v = one(g, q, g.pick(where=lambda y: (y.dtype, y.shapes) == (q.dtype, q.shapes)))
    settings = {"is_causal": one(g, None, None, 1), "softcap": one(g, None, None, 2.0)}
    if g.opset >= 25:
        settings |= {f"{side}_window_size": one(g, None, None, 0, 2) for side in ("left", "right")}
    if q.rank == 3:
        settings |= dict.fromkeys(("q_num_heads", "kv_num_heads"), one(g, 1, 2))
    elif g.rng.random() < 0.3:
        k = v = g.op("Slice", k, starts=[0], ends=[1], axes=[1])
    mask = None
    if g.rng.random() < 0.5:
        rows = g.op("ReduceMax", q, axes=[0] if q.rank == 3 else [0, 1], keepdims=0)
        mask = g.op("Tanh", g.op("MatMul", rows, g.op("Transpose", rows)))
    g.op("Attention", q, k, v, mask, **settings)
    g.draft.may_be_empty = False


@step(3)
def recent(g):
    """Operators and attributes of the newest opsets."""
    x = g.pick("f", range(1, 5))

    def rotate():
        image = g.pick("f", [4], lambda x: x.shape[-1] and not x.shape[-1] % 2)
        angles = g.op(
            "ReduceMax",
            g.op("Slice", image, starts=[0], ends=[image.shape[-1] // 2], axes=[3]),
            axes=[1],
            keepdims=0,
        )
        g.op("RotaryEmbedding", image, g.op("Cos", angles), g.op("Sin", angles), interleaved=one(g, 0, 1))

    one(
        g,
        rotate,
        lambda: g.op("Swish", x, alpha=one(g, None, 0.5)),
        lambda: g.op("SwiGLU", x, g.op("Tanh", x)),
        lambda: g.op("CumProd", g.op("Tanh", x), np.int64(axis_of(g, x))),
        lambda: g.op("Celu", x, alpha=one(g, None, 2.0)),
        lambda: g.op("LpNormalization", x, axis=axis_of(g, x), p=one(g, 1, 2)),
        lambda: g.op(
            "GroupNormalization", x, *[g.weight(x.shape[1:2], x.dtype)] * 2, num_groups=1, epsilon=0.1
        ),
        lambda: g.op(one(g, "SpaceToDepth", "DepthToSpace"), x, blocksize=2, mode=one(g, "DCR", "CRD")),
        lambda: g.op("BitShift", g.pick("iu"), 1, direction=one(g, "LEFT", "RIGHT")),
    )()


@step(1)
def activation(g):
    x = g.pick("f")

    def tanh_gelu():
        cubic = g.op("Add", x, g.op("Mul", g.op("Pow", x, 3), 0.044715))
        gate = g.op("Add", g.op("Tanh", g.op("Mul", cubic, math.sqrt(2 / math.pi))), 1)
        g.op("Mul", g.op("Mul", x, 0.5), gate)

    one(
        g,
        tanh_gelu,
        lambda: g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, math.sqrt(2))), 1)), 0.5),
        lambda: g.op("Mul", x, g.op(one(g, "Sigmoid", "HardSigmoid"), x)),
        lambda: g.op("Div", g.op("Mul", x, g.op("Clip", g.op("Add", x, 3), min=0.0, max=6.0)), 6),
        lambda: g.op("Div", 1, g.op("Add", g.op("Exp", g.op("Neg", x)), 1)),
    )()


@step(5)
def window(g):
    x = g.pick("f", (3, 4), lambda x: x.shape[1] and x.dtype == np.float32)
    space, channels = x.rank - 2, x.shape[1]

    def each(*options, times=1):
        return [one(g, *options) for _ in range(space * times)]

    if g.rng.random() < 0.4:
        x = g.op(
            "Pad",
            g.op("Relu", x) if one(g, 0, 1) else x,
            pads=[0, 0, *each(0, 1), 0, 0, *each(0, 1, 2)],
            mode=one(g, None, None, "edge"),
        )
        g.draft.may_be_empty = False  # see "What eopt assumes" in docs/limits.md
    kernel, group = each(1, 2, 3), one(g, 1, 1, channels)
    pads = [g.rng.randrange(size) for size in kernel * 2]
    shared = one(g, {"pads": pads}, {"pads": pads}, {"auto_pad": one(g, "SAME_UPPER", "SAME_LOWER")})
    shared["strides"] = one(g, None, each(1, 2))
    match kind := one(g, "Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"):
        case "Conv" | "ConvTranspose":
            made = group * one(g, 1, 2, 3)
            layout = [made, channels // group] if kind == "Conv" else [channels, made // group]
            weights, bias = g.weight([*layout, *kernel], x.dtype), one(g, None, g.weight([made], x.dtype))
            y = g.op(kind, x, weights, bias, group=group, dilations=one(g, None, None, each(1, 2)), **shared)
        case _:
            counted = one(g, None, 1) if kind == "AveragePool" else None
            y = g.op(
                kind,
                x,
                kernel_shape=kernel,
                ceil_mode=one(g, None, None, 1),
                count_include_pad=counted,
                **shared,
            )
    for _ in range(g.rng.randrange(3)):
        y = per_channel(g, y)


@step(1)
def per_channel(g, x=None):
    x = x or g.pick("f", (2, 3, 4))
    if g.rng.random() < 0.5:
        return g.op(one(g, "Add", "Mul", "Sub"), x, g.weight([x.shape[1]] + [1] * (x.rank - 2), x.dtype))
    scale, bias, mean, variance = (g.weight([x.shape[1]], x.dtype) for _ in range(4))
    return g.op("BatchNormalization", x, scale, bias, mean, positive(g, variance))


@step(1)
def image(g):
    x = g.pick("f", (3, 4))
    scales = np.array([1, 1, *(one(g, 1, 2, 1.5) for _ in x.shape[2:])], np.float32)
    roi = np.zeros(0, np.float32) if g.opset in (11, 12) else None
    one(
        g,
        lambda: g.op("Resize", x, roi=roi, scales=scales, mode=one(g, "nearest", "linear")),
        lambda: g.op(one(g, "GlobalAveragePool", "GlobalMaxPool"), x),
        lambda: g.op("DepthToSpace", x, blocksize=2),
        lambda: g.op("InstanceNormalization", x, *[g.weight([x.shape[1]], x.dtype)] * 2, epsilon=0.1),
    )()


@step(3)
def quantize(g):
    # The runtime merges two pairs in a row into a different one, unless even a dead node reads between them.
    requantized = {node.output[0] for node in g.nodes if node.op_type == "DequantizeLinear"}
    x = g.pick("f", where=lambda x: x.dtype == np.float32 and x.name not in requantized)
    if g.rng.random() < 0.6:
        scale, zero = np.float32(one(g, 0.05, 0.125)), one(g, None, np.uint8(128), np.int8(0), np.int8(3))
        q = g.op("QuantizeLinear", x, scale, zero)
        g.op("DequantizeLinear", q, one(g, scale, scale, np.float32(0.1)), zero)
    else:
        q, scale, zero = g.ops("DynamicQuantizeLinear", 3, x)
        weights = g.constant(np.sign(g.weight([*x.shape[-1:], 4], np.int8).samples[0]))
        g.op("Mul", g.op("Cast", g.op("MatMulInteger", q, weights, zero), to=1), scale)
