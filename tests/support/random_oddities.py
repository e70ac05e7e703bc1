"""Steps of random graphs: forms that the standard leaves open and ONNX Runtime accepts."""

from __future__ import annotations

import numpy as np
from random_graphs import Refused
from random_steps import axes_of, axis_of, one, step


@step(3)
def odd_window(g):
    x = g.pick("f", (3, 4), lambda x: x.shape[1] and x.dtype == np.float32)
    space, g.draft.is_odd = x.rank - 2, True
    kernel = [one(g, 2, 3) for _ in range(space)]
    pads = [g.rng.randrange(size) for size in kernel * 2]
    if g.rng.random() < 0.3:
        x = g.op("Pad", g.op("Relu", x), pads=[0, 0, *[1] * space] * 2)
        g.draft.may_be_empty = False
    settings = {"pads": one(g, pads, [0] * len(pads)), "strides": one(g, None, [2] * space)}
    if g.rng.random() < 0.3:
        g.op("Conv", x, g.weight([2, x.shape[1], *kernel], x.dtype), auto_pad="", **settings)
    else:
        settings |= one(g, {"auto_pad": one(g, "", "VALID", "SAME_UPPER", "SAME_LOWER")}, {"ceil_mode": 2})
        g.op(one(g, "MaxPool", "AveragePool", "LpPool"), x, kernel_shape=kernel, **settings)


@step(2)
def odd_axes(g):
    x, g.draft.is_odd = g.pick("f", range(1, 6)), True
    axes = axes_of(g, x.rank, one(g, 1, min(2, x.rank)))
    twice = [*axes, axes[0] % x.rank - x.rank * (g.opset >= 11 and one(g, 0, 1))]
    kind = one(g, "ReduceSum", "ReduceMean", "ReduceMax")
    one(
        g,
        lambda: g.op(kind, x, axes=twice, keepdims=one(g, 0, 1)),
        lambda: g.op(kind, x, axes=twice, keepdims=one(g, 0, 1)),
        lambda: g.op(kind, x, axes=axes, keepdims=one(g, 2, -1)),
        lambda: g.op(kind, x, noop_with_empty_axes=2),
        lambda: g.op("Squeeze", g.op("Unsqueeze", x, axes=[0]), axes=[0, 0]),
        lambda: g.op("Reshape", x, [0] * x.rank, allowzero=2),
    )()


@step(2)
def odd_concat(g):
    x, g.draft.is_odd = g.pick(ranks=range(2, 5)), True
    shape = [size or 1 for size in x.shape]
    if None not in x.shape[: (axis := axis_of(g, x)) % x.rank] + x.shape[axis % x.rank + 1 :]:
        raise Refused  # the runtime refuses a mismatch that it can see at load
    shape[axis] = 0
    joined = g.op("Concat", *g.rng.sample([x, g.constant(np.zeros(shape, x.dtype))], 2), axis=axis)
    g.draft.may_be_empty = False  # of operands that are all empty, the first decides
    if g.rng.random() < 0.2:
        g.op("Reshape", joined, g.op("Shape", joined))
