"""Random graphs whose tiles must hand something on: totals, rows, or a recurrent state."""

import numpy as np
from random_steps import one

WIDE = 48


def _weights(g, *shape):
    return g.draft.array(list(shape), np.float32) / np.float32(np.prod(shape[1:]) ** 0.5 + 1)


def _wide(g):
    """[n, m, WIDE], from a far smaller input."""
    return g.op("Tanh", g.op("MatMul", g.draft.input(["n", "m", 2]), _weights(g, 2, WIDE)))


def _conv(g, x, channels, stride=1, same=True):
    size, dilation, others = one(g, 1, 2, 3, 3, 5), one(g, 1, 1, 2), len(x.shape) - 3
    reach = (size - 1) * dilation
    front = g.rng.randint(0, reach)
    pads = [front, *[0] * others, reach - front if same else g.rng.randint(0, reach), *[0] * others]
    along = {"strides": [stride, *[1] * others], "dilations": [dilation, *[1] * others]}
    return g.op("Conv", x, _weights(g, channels, x.shape[1], size, *[1] * others), pads=pads, **along)


def _image(g):
    return g.draft.input([one(g, 1, "n"), 2, "m", *one(g, [], [3], [16], [4, 4])])


def reduced(g):
    kind = one(
        g,
        *(
            f"Reduce{name}"
            for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
        ),
    )
    x = _wide(g)
    x = g.op("Add", g.op("Mul", x, 0.01), 1) if kind == "ReduceProd" else x
    if one(g, 0, 0, 1) and kind in ("ReduceSum", "ReduceMax", "ReduceMin") and g.opset >= 13:
        x = g.op("Mul", g.draft.input(["n", "m", 1], np.int32), g.weight([WIDE], np.int32))
    return g.op(kind, x, axes=one(g, [1], [0, 1], [1, 2], [0, 1, 2]), keepdims=one(g, 0, 1))


def inner_products(g):
    rows = g.op("Reshape", _wide(g), [-1, WIDE])
    return one(
        g,
        lambda: g.op("MatMul", g.op("Transpose", rows), g.op("Sigmoid", rows)),
        lambda: g.op("Gemm", rows, rows, g.weight([WIDE], np.float32), transA=1, alpha=0.5),
        lambda: (
            g.op("Einsum", rows, rows, equation="ra,rb->ab")
            if g.opset >= 12
            else g.op("Gemm", rows, rows, transA=1)
        ),
    )()


def scattered(g):
    x = g.draft.input(["m", 1])
    rows = g.op("Tanh", g.op("Mul", x, _weights(g, 1, WIDE)))
    ids = g.op("Cast", g.op("Greater", x, _weights(g, 1, WIDE)), to=7)
    how = {"reduction": one(g, "add", "add", "max" if g.opset >= 18 else "add")} if g.opset >= 16 else {}
    return g.op("ScatterElements", g.weight([2, WIDE], np.float32), ids, rows, axis=0, **how)


def running_statistics(g):
    x = g.op("Add", _wide(g), one(g, 0, 20))
    if one(g, 0, 1):
        centred = g.op("Sub", x, first := g.op("ReduceMean", x, axes=[1]))
        square = one(g, lambda: g.op("Mul", centred, centred), lambda: g.op("Pow", centred, 2))()
        return g.op("Concat", first, g.op("ReduceMean", square, axes=[1]), axis=1)
    x = g.op("Mul", x, 5)
    powers = g.op("Exp", g.op("Sub", x, first := g.op("ReduceMax", x, axes=[1])))
    return g.op("Concat", first, g.op("ReduceSum", powers, axes=[1]), axis=1)


def recurrent(g):
    kind, gates = one(g, ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    x, hidden = g.op("Transpose", _wide(g), perm=[1, 0, 2]), 16
    weights = _weights(g, 1, gates * hidden, WIDE), _weights(g, 1, gates * hidden, hidden)
    steps, last = g.ops(kind, 2, x, *weights, hidden_size=hidden)
    return one(g, last, g.op("MatMul", steps, _weights(g, hidden, 2)))


def deep_windows(g):
    x = _conv(g, _image(g), 16)
    for _ in range(g.rng.randint(2, 5)):
        y = g.op("Tanh", _conv(g, x, 16, one(g, 1, 1, 1, 1, 2), same=one(g, 1, 1, 1, 1, 0)))
        x = g.op("Add", x, _conv(g, g.op("Relu", _conv(g, x, 16)), 16)) if one(g, 0, 0, 1) else y
    pooled = lambda: g.op(one(g, "GlobalAveragePool", "GlobalMaxPool"), x)  # noqa: E731
    return one(g, lambda: _conv(g, x, 1), lambda: _conv(g, x, 1), pooled)()


def skips(g):
    """A U-Net that doubles its input first, so that it runs at every size."""
    x = _image(g)
    others = [1] * (len(x.shape) - 3)

    def doubled(x):
        size = one(g, 2, 4)
        pads = [size // 2 - 1, *[0] * len(others)] * 2
        return g.op(
            "ConvTranspose", x, _weights(g, x.shape[1], 8, size, *others), strides=[2, *others], pads=pads
        )

    skip = g.op("Relu", _conv(g, doubled(x), 8))
    x = g.op(one(g, "MaxPool", "AveragePool"), skip, kernel_shape=[2, *others], strides=[2, *others])
    x = g.op("Concat", doubled(_conv(g, _conv(g, x, 8), 8)), skip, axis=1)
    return _conv(g, g.op("Tanh", _conv(g, x, 8)), 1)


def normalized(g):
    """Each normalization needs a pass of its own."""
    x = _conv(g, _image(g), 16)
    for _ in range(2):
        ones = np.ones(groups := one(g, 4, 16), np.float32)
        view = x if groups == 16 else g.op("Reshape", x, [0, groups, -1])
        y = g.op("InstanceNormalization", view, ones, ones)
        x = _conv(g, g.op("Tanh", y if groups == 16 else g.op("Reshape", y, g.op("Shape", x))), 16)
    return _conv(g, x, 1)


FAMILIES = [
    reduced,
    inner_products,
    scattered,
    running_statistics,
    recurrent,
    deep_windows,
    skips,
    normalized,
]
