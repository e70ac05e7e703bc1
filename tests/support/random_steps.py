"""The steps that random graphs are made of: single operators, and the idioms that simplifiers rewrite."""

from __future__ import annotations

import contextlib

import numpy as np
from onnx import helper, numpy_helper
from random_graphs import Refused, Scope, Value

DTYPES = [np.float32] * 5 + [
    np.float64,
    np.float16,
    np.int64,
    np.int64,
    np.int32,
    np.int8,
    np.uint8,
    np.bool_,
]
LAST = 2**63 - 1
STEPS = []


def step(weight: int):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def grow(g: Scope, count: int) -> None:
    """A step often follows itself, as many rules merge two of a kind."""
    steps = sorted(STEPS, key=lambda function: function.__name__)  # whatever the order of imports
    chosen = g.rng.choice(steps)
    for _ in range(count * 5):
        chosen = chosen if g.rng.random() < 0.25 else g.rng.choice(steps)
        with contextlib.suppress(Refused):
            chosen(g)
            if not (count := count - 1):
                return


def widen(g: Scope) -> None:
    """With `narrow`, makes the middle of a graph its peak, so that tiles and recomputation pay."""
    with contextlib.suppress(Refused):
        x = g.values[-1]
        g.op("Mul", g.op("Unsqueeze", x, axes=[x.rank]), g.weight([one(g, 6, 32, 32)], x.dtype))


def narrow(g: Scope, keeps_long_axes: bool = False) -> None:
    for x in g.unread():
        with contextlib.suppress(Refused):
            wide = g.op("Cast", x, to=1) if x.dtype.kind != "f" else x
            axes = list(range(x.rank))[one(g, 1, 1, -1, -2) :]
            kind = one(g, "ReduceMean", "ReduceMax")
            if keeps_long_axes:  # tiles along those are exact under a maximum
                axes = [axis for axis, size in enumerate(x.shape) if size] or axes
                kind = "ReduceMax" if g.draft.exact else kind
            g.op(kind, wide, axes=axes or None, keepdims=one(g, 0, 1))


def one(g: Scope, *options):
    return g.rng.choice(options)


def axis_of(g: Scope, x: Value, extra: int = 0) -> int:
    return g.rng.randrange(x.rank + extra) - (x.rank + extra) * (g.opset >= 11 and g.rng.random() < 0.4)


def axes_of(g: Scope, rank: int, count: int | None = None) -> list[int]:
    axes = g.rng.sample(range(rank), count or g.rng.randint(1, rank))
    return [axis - rank * (g.opset >= 11 and g.rng.random() < 0.3) for axis in axes]


def broadcasts(x: Value, y: Value) -> bool:
    pairs = (zip(a[::-1], b[::-1], strict=False) for a, b in zip(x.shapes, y.shapes, strict=True))
    return all(a == b or 1 in (a, b) for pair in pairs for a, b in pair)


def partner(g: Scope, x: Value, dtype=None) -> Value:
    """An operand that broadcasts against x: another tensor, a weight or a special number."""
    dtype = dtype or x.dtype
    others = [y for y in g.values if y.dtype == dtype and broadcasts(x, y)]
    if others and g.rng.random() < 0.45:
        return g.rng.choice(others)
    shape = [
        one(g, size, size, 1) if size and size > 1 else one(g, 1, 1, size and 3) or 1 for size in x.shape
    ]
    shape = one(g, [], [1], shape[g.rng.randint(0, x.rank) :], shape, [1, *shape])
    if g.rng.random() < 0.5:
        return g.weight(shape, dtype)
    return g.constant(np.full(shape, one(g, 0, 0, 1, 1, -1, 2, 0.5, 3, -0.0)).astype(dtype))


def positive(g: Scope, x: Value) -> Value:
    return g.constant(np.abs(x.samples[0]) + x.dtype.type(1)) if x.stored else g.op("Add", g.op("Abs", x), 1)


def size_of(g: Scope, x: Value, axis: int) -> Value:
    """A vector of one size, in each of the ways that exporters write it."""
    match g.rng.randrange(4 if g.opset >= 15 else 3):
        case 0:
            return g.op("Unsqueeze", g.op("Gather", g.op("Shape", x), np.int64(axis)), axes=[0])
        case 1:
            return g.op("Gather", g.op("Shape", x), [axis])
        case 2:
            return g.op("Slice", g.op("Shape", x), starts=[axis], ends=[axis + 1 or LAST])
    return g.op("Shape", x, start=axis, end=axis + 1 or None)


@step(6)
def unary(g):
    kinds = (
        "Neg Neg Abs Relu Relu Identity Sigmoid Tanh Exp Erf Sin Cos Softplus Softsign HardSigmoid HardSwish"
    )
    kinds += " Elu Selu Gelu Mish Floor Ceil Round Sign Not Not Dropout IsNaN LeakyRelu BitwiseNot"
    kind = g.rng.choice(kinds.split())
    x = g.op(kind, g.pick("b" if kind == "Not" else "fi"))
    if g.rng.random() < 0.25:
        g.op(kind, x)


@step(2)
def of_positive(g):
    x = positive(g, g.pick("f"))
    for _ in range(one(g, 1, 2)):
        kind = one(g, "Sqrt", "Log", "Reciprocal", "Pow")
        x = g.op(kind, x, *[one(g, 0, 1, 2, 3, 0.5, -1, -0.5)] * (kind == "Pow"))
        if kind == "Log":
            return g.op("Exp", x)
    return g.op(one(g, "Mul", "Div"), partner(g, x), x)


@step(12)
def binary(g):
    x = g.pick()
    kinds = (
        "And Or Xor Equal"
        if x.dtype == bool
        else "Add Add Add Sub Sub Mul Mul Mul Div Div Max Min Mod Pow PRelu"
    )
    kind, y = g.rng.choice(kinds.split()), partner(g, x)
    if kind in ("Div", "Mod"):
        y = y if y.stored and np.abs(y.samples[0]).min() > 0.3 else positive(g, y)
        g.op(kind, x, y, fmod=int(x.dtype.kind == "f" or one(g, 0, 1)) if kind == "Mod" else None)
    elif kind == "Pow":
        g.op(kind, x, one(g, 1, 2, 3))
    else:
        x, y = g.rng.sample([x, y], 2)
        if kind == "PRelu" and list(map(np.broadcast_shapes, x.shapes, y.shapes)) != x.shapes:
            raise Refused  # the runtime lets the slope widen x, but the standard does not
        g.op(kind, x, y)


@step(1)
def variadic(g):
    x = g.pick("f")
    g.op(one(g, "Sum", "Mean", "Max", "Min"), x, *(partner(g, x) for _ in range(g.rng.randrange(3))))


@step(4)
def choose(g):
    x = g.pick("fi", where=lambda x: not x.noise)
    mask = g.op(one(g, "Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), x, partner(g, x))
    mask = one(g, lambda: mask, lambda: g.op("Not", mask), lambda: partner(g, x, np.bool_))()
    y = g.pick(where=lambda y: broadcasts(y, mask))
    g.op("Where", mask, *g.rng.sample([y, partner(g, y)], 2))


@step(2)
def clip(g):
    g.op("Clip", g.pick("fi"), min=one(g, None, 0.0, -1.0, 1.0), max=one(g, None, 6.0, 0.5, -2.0))


@step(4)
def cast(g):
    x, to = g.pick(), np.dtype(g.rng.choice(DTYPES))
    if to.kind == "u" and x.dtype.kind == "f":  # undefined for negative numbers
        x = g.op("Abs", x)
    if g.rng.random() < 0.15:
        y = g.op("CastLike", x, g.pick("fi"))
    else:
        y = g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(to))
    if g.rng.random() < 0.3:
        g.op("Cast", y, to=x.code)


@step(5)
def transpose(g):
    x = g.pick(ranks=range(1, 6))
    perm = one(g, None, *[g.rng.sample(range(x.rank), x.rank)] * 4)
    y = g.op("Transpose", x, perm=perm)
    if perm and g.rng.random() < 0.4:
        one(g, unary, binary, reduce, softmax, concat, pad, slice_)(g)
        g.op("Transpose", g.pick(ranks=[y.rank]), perm=np.argsort(perm).tolist())


@step(5)
def reshape(g):
    x = g.pick(ranks=range(1, 6))
    shape, at = [size or 0 for size in x.shape], g.rng.randrange(x.rank)
    merged, split = [*shape[:at], -1, *x.shape[at + 2 :]], [*shape[:at], 2, -1, *x.shape[at + 1 :]]
    target = one(g, shape, [-1], merged, split, [-1, x.shape[-1]], [*shape, 1], [*shape[:at], -1])
    if None in target:
        raise Refused
    y = g.op("Reshape", x, target, allowzero=one(g, None, None, None, 1))
    if g.rng.random() < 0.4:
        one(g, unary, binary, cast)(g)
        g.op("Reshape", g.pick(where=lambda z: z.shapes == y.shapes), g.op("Shape", x))


@step(4)
def computed_reshape(g):
    x = g.pick(ranks=range(1, 5))
    sizes = [size_of(g, x, axis - x.rank * (g.opset >= 11 and one(g, 0, 1))) for axis in range(x.rank)]
    if x.rank > 1 and g.rng.random() < 0.5:
        at = g.rng.randrange(x.rank - 1)
        sizes[at : at + 2] = [g.op("Mul", *sizes[at : at + 2])]
    if g.rng.random() < 0.3:
        g.rng.shuffle(sizes)
    if g.rng.random() < 0.4:
        sizes[g.rng.randrange(len(sizes))] = [-1]
        g.draft.may_be_empty = False  # see "What eopt assumes" in docs/limits.md
    sizes.insert(g.rng.randint(0, len(sizes)), [1]) if g.rng.random() < 0.3 else None
    g.op("Reshape", x, g.op("Concat", *sizes, axis=0), allowzero=one(g, None, None, 1))


@step(4)
def shape_arithmetic(g):
    x = g.pick(ranks=range(1, 6))
    size = size_of(g, x, g.rng.randrange(x.rank))
    for _ in range(g.rng.randrange(4)):
        kind, number = one(g, "Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"), one(g, 1, 2, 3, -2)
        other = number if kind in ("Div", "Mod") else one(g, number, size_of(g, x, g.rng.randrange(x.rank)))
        size = g.op(kind, size, other)
    one(
        g,
        lambda: g.op("Slice", x, starts=[0], ends=size, axes=[axis_of(g, x)]),
        lambda: g.op("Slice", x, starts=size, ends=[LAST], axes=[axis_of(g, x)]),
        lambda: g.op("Range", np.int64(one(g, 0, -3)), g.op("Squeeze", size), np.int64(one(g, 1, 2))),
        lambda: g.op("Where", g.op(one(g, "Equal", "Less", "Greater"), size, one(g, -1, 0, 1, 3)), [1], size),
        lambda: g.op("Mul", x, g.op("Cast", size, to=x.code)),
        lambda: g.op("Cast", g.op("Ceil", g.op("Div", g.op("Cast", size, to=1), 2)), to=7),
        lambda: g.op("Size", x),
    )()


@step(3)
def expand(g):
    x = g.pick()
    target = g.op("Shape", partner(g, x)) if g.rng.random() < 0.6 else one(g, [1], [2] + [1] * x.rank, [1, 3])
    if g.rng.random() < 0.4:
        fill = numpy_helper.from_array(np.array([one(g, 0, 1, 2)]).astype(x.dtype))
        g.op(one(g, "Add", "Mul", "Sub"), x, g.op("ConstantOfShape", target, value=fill))
    else:
        g.op("Expand", x, target)
        one(g, unary, binary, choose, cast, lambda g: None)(g)


@step(4)
def unit_axes(g):
    x, count = g.pick(), one(g, 1, 1, 2)
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    if units and g.rng.random() < 0.7:
        g.op("Squeeze", x, axes=one(g, None, units, units[:1], [units[-1] - x.rank]))
    elif x.rank and g.rng.random() < 0.3:
        g.op("Flatten", x, axis=one(g, axis_of(g, x), x.rank))
    else:
        g.op("Unsqueeze", x, axes=axes_of(g, x.rank + count, count))


@step(4)
def slice_(g):
    x = g.pick(ranks=range(1, 6))
    axes = axes_of(g, x.rank, one(g, 1, 1, min(2, x.rank)))
    forward = [
        (one(g, 0, 0, 1, -1, -2, -9), one(g, LAST, LAST, 2**31 - 1, 1, 2, 4, -1), one(g, 1, 1, 2))
        for _ in axes
    ]
    bounds = [one(g, *[ahead] * 4, (one(g, -1, 2, LAST), one(g, -LAST, -9, 0), -1)) for ahead in forward]
    starts, ends, steps = map(list, zip(*bounds, strict=True))
    steps = None if set(steps) == {1} and one(g, 0, 1, 1) else steps
    g.op("Slice", x, starts=starts, ends=ends, axes=one(g, axes, axes, axes, None), steps=steps)
    if g.rng.random() < 0.2:
        g.op("Squeeze", g.values[-1], axes=axes[:1])


@step(3)
def concat(g):
    x = g.pick(ranks=range(1, 6))
    axis = axis_of(g, x)
    rest = [np.delete(shape, axis).tolist() for shape in x.shapes]
    alike = [y for y in g.values if (y.dtype, y.rank) == (x.dtype, x.rank)]
    fitting = [y for y in alike if [np.delete(shape, axis).tolist() for shape in y.shapes] == rest]
    joined = g.op("Concat", x, *g.rng.choices(fitting, k=g.rng.randrange(3)), axis=axis)
    if (size := x.shape[axis]) and g.rng.random() < 0.3:
        start, end = one(g, (0, size), (size, LAST), (1, size + 1))
        g.op("Slice", joined, starts=[start], ends=[end], axes=[axis])


@step(2)
def split(g):
    x = g.pick(ranks=range(1, 6))
    size = x.shape[axis := axis_of(g, x)]
    if size and size > 1 and g.rng.random() < 0.3:
        cuts = (0, size // 2), (size // 2, one(g, size, LAST))
        parts = [g.op("Slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in cuts]
    elif size and g.rng.random() < 0.5:
        parts = g.ops("Split", 2, x, axis=axis, split=[1, size - 1])
    else:
        parts = g.ops("Split", 2, x, axis=axis, num_outputs=2 if g.opset >= 18 else None)
    if g.rng.random() < 0.5:
        g.op("Concat", *g.rng.sample(parts, 2), axis=one(g, axis, axis, axis_of(g, x)))


@step(3)
def gather(g):
    x = g.pick(ranks=range(1, 6))
    size = x.shape[axis := axis_of(g, x)] or 1
    indices = g.draft.numbers.integers(-size * (g.opset >= 11), size, one(g, [], [1], [3], [2, 2]))
    g.op("Gather", x, one(g, indices, indices, np.arange(size)).astype(one(g, np.int64, np.int32)), axis=axis)


@step(2)
def pad(g):
    x = g.pick("f", range(1, 5))
    pads = [one(g, 0, 0, 0, 1, 2) for _ in range(2 * x.rank)]
    fill = {"constant_value" if g.opset >= 11 else "value": one(g, None, 0.0, 1.5)}
    g.op("Pad", x, pads=pads, mode=one(g, None, None, "edge"), **fill)


@step(4)
def reduce(g):
    x = g.pick("fi", range(1, 6))
    kind = one(g, "Sum", "Sum", "Mean", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    axes, noop = one(g, None, *[axes_of(g, x.rank)] * 4), one(g, *[None] * 6, 1)
    y = g.op(f"Reduce{kind}", x, axes=axes, keepdims=one(g, 0, 1), noop_with_empty_axes=noop)
    if axes and g.rng.random() < 0.3:
        g.op("Squeeze" if y.rank == x.rank else "Unsqueeze", y, axes=one(g, axes, axes, [0]))


@step(2)
def softmax(g):
    x = g.pick("f", range(1, 6))
    if g.rng.random() < 0.7:
        g.op(one(g, "Softmax", "Softmax", "LogSoftmax", "Hardmax"), x, axis=one(g, None, axis_of(g, x)))
    else:
        powers = g.op("Exp", g.op("Tanh", x))
        g.op("Div", powers, g.op("ReduceSum", powers, axes=[axis_of(g, x)], keepdims=one(g, 1, 1, 0)))


@step(3)
def rarer(g):
    x = g.pick(ranks=range(1, 5))
    axis, k = axis_of(g, x), {"K": [1]} if g.opset >= 10 else {"k": 1}
    one(
        g,
        lambda: g.op(one(g, "ArgMax", "ArgMin"), x, axis=axis, keepdims=one(g, 0, 1)),
        lambda: g.ops("TopK", 2, x, axis=axis, **k),
        lambda: g.op("CumSum", x, np.int64(axis), reverse=one(g, 0, 1), exclusive=one(g, 0, 1)),
        lambda: g.op("Trilu", x, upper=one(g, 0, 1)),
        lambda: g.op("Tile", x, [one(g, 1, 1, 2) for _ in x.shape]),
        lambda: g.op("NonZero", x),
        lambda: g.op("Compress", x, np.array([True]), axis=one(g, None, axis)),
        lambda: g.op("GatherElements", x, np.zeros([1] * x.rank, np.int64), axis=axis),
        lambda: g.op("GatherND", x, np.zeros([2, 1], np.int64)),
        lambda: g.op("ScatterND", x, np.zeros([1, x.rank], np.int64), g.weight([1], x.dtype)),
        lambda: g.op("Einsum", x, x, equation=one(g, "ab,cb->ac", "abc,adc->abd", "...a,...a->...")),
        lambda: g.op("Einsum", x, equation=one(g, "ab->ba", "abc->ca", "abc->abc")),
    )()


@step(3)
def repeat(g):
    """The same node again, with its operands perhaps swapped or an attribute dropped."""
    plain = [n for n in g.nodes if n.input and not n.domain and not any(a.HasField("g") for a in n.attribute)]
    if not plain:
        raise Refused
    node = type(plain[0]).FromString(g.rng.choice(plain).SerializeToString())
    node.output[:] = [g.draft.name() for _ in node.output]
    if node.op_type in ("Add", "Sub", "Mul", "Max", "Less", "MatMul", "Concat") and one(g, 0, 1):
        node.input.reverse()
    elif node.op_type in ("Transpose", "Softmax", "Gather", "Flatten") and one(g, 0, 1):
        del node.attribute[:]
    g.add(node)
