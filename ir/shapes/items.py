"""The contents of small tensors: symbolic for integers and bools, and by numpy where that is exact."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import KNOWN_ELEMENTS, Array
from eopt.ir.elements import BITS
from eopt.ir.ops.site import LONGEST_EXPRESSION, Site, UnprovenError, complexity, is_exact, product
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

# Sizes are taken to fit these types, and no narrower one.
SIZE_TYPES = TensorProto.INT64, TensorProto.INT32
_SIZE_LIMIT = 2**31

ITEM_RANGES: dict[int, range] = {
    TensorProto.BOOL: range(2),
    **{
        dtype: range(2 ** BITS[dtype]) if name[0] == "U" else range(-(half := 2 ** (BITS[dtype] - 1)), half)
        for name, dtype in TensorProto.DataType.items()
        if "INT" in name and BITS[dtype] >= 8
    },
}

_Reader = Callable[[int], Array]
_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


def result_items(site: Site, index: int, dtype: int, shape: tuple[int, ...]) -> tuple[Dim, ...] | None:
    """The contents of a small integer or bool result, with a guess for each that is unknown."""

    def read(slot: int) -> Array:
        operand = site.operand(slot)
        if operand.static_shape is None or operand.elements > KNOWN_ELEMENTS:
            raise UnprovenError
        items = (None,) * operand.elements if operand.items is None else operand.items
        return np.array(items, object).reshape(operand.sizes)

    try:
        moved = _moved(site, read, index, shape)
        found = _computed(site, read, dtype, shape) if moved is None else moved.ravel().tolist()
    except UnprovenError:
        return None
    kept = [item if item is not None and _fits(item, dtype) else None for item in found]
    if kept and all(item is None for item in kept):
        return None
    return tuple(site.guess(1) if item is None else item for item in kept)


def result_array(site: Site, index: int, dtype: int, shape: tuple[int, ...]) -> Array | None:
    """A small result of constant operands, if numpy surely gives the bits that the runtime would."""

    def read(slot: int) -> Array:
        if (array := site.array(slot)) is None:
            raise UnprovenError
        return array

    try:
        if (moved := _moved(site, read, index, shape)) is not None:
            return moved
    except UnprovenError:
        return None
    if site.op.kind == "ConstantOfShape":
        value = site.op.get("value")
        return np.zeros(shape, np.float32) if value is None else np.full(shape, value.array().reshape(()))
    if dtype != TensorProto.FLOAT:
        return None
    if site.op.kind == "Cast" and site.operand(0).dtype in (dtype, *ITEM_RANGES):
        return read(0).astype(np.float32)
    if (function := _ROUNDED_ONCE.get(site.op.kind)) is None:
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(function(*map(read, range(len(site.inputs)))))
    return None if np.isnan(result).any() else result


_ROUNDED_ONCE: dict[str, np.ufunc] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def _fits(item: Dim, dtype: int) -> bool:
    if isinstance(item, int):
        return item in ITEM_RANGES[dtype]
    if dims.as_atom(item) and not is_exact(item):
        return True
    return dtype in SIZE_TYPES and all(abs(factor) < _SIZE_LIMIT for _, factor in item.terms)


def _known(site: Site, slot: int) -> list[int]:
    if (values := site.ints(slot)) is None:
        raise UnprovenError
    return values


def _moved(site: Site, read: _Reader, index: int, shape: tuple[int, ...]) -> Array | None:
    """The result of an operator that only moves elements, or None for any other."""
    op = site.op
    match op.kind:
        case kind if kind in _RESHAPES:
            return read(0).reshape(shape)
        case "Concat":
            return np.concatenate([read(slot) for slot in range(len(site.inputs))], site.axis())
        case "Expand":
            return np.broadcast_to(read(0), shape)
        case "Gather":
            return read(0).take(np.array(_known(site, 1), np.int64), site.axis()).reshape(shape)
        case "Slice":
            return _sliced(site, read(0), shape)
        case "Split":
            array, axis = read(0), site.axis()
            part = -(-array.shape[axis] // len(site.outputs))
            start = sum(_known(site, 1)[:index]) if site.has(1) and site.operand(1).elements else part * index
            return array.take(np.arange(start, start + shape[axis]), axis)
        case "Tile":
            return np.tile(read(0), _known(site, 1))
        case "Transpose":
            return read(0).transpose(op.get("perm"))
    return None


def _sliced(site: Site, array: Array, shape: tuple[int, ...]) -> Array:
    starts = _known(site, 1)
    axes = _known(site, 3) if site.has(3) else range(len(starts))
    steps = _known(site, 4) if site.has(4) else [1] * len(starts)
    for axis, start, step in zip(axes, starts, steps, strict=True):
        size = array.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        array = array.take(np.array([first + step * count for count in range(shape[axis])], np.int64), axis)
    return array


def _computed(site: Site, read: _Reader, dtype: int, shape: tuple[int, ...]) -> Sequence[Dim | None]:
    op, count = site.op, int(np.prod(shape))
    if op.kind in ("Shape", "Size"):
        if (sizes := site.operand(0).shape) is None:
            raise UnprovenError
        return [product(sizes)] if op.kind == "Size" else sizes[op.get("start", 0) : op.get("end")]
    if op.kind == "ConstantOfShape":
        return [int(op.get("value").array().item())] * count
    if op.kind == "Range":
        [start], [step] = read(0).ravel(), _known(site, 2)
        return [start + step * index if _is_usable(start) else None for index in range(count)]
    if op.kind in _REDUCTIONS and count == 1 and (values := read(0).ravel().tolist()):
        if len(values) == 1:
            return list(values)
        if not all(map(_is_usable, values)):
            raise UnprovenError
        return [_REDUCTIONS[op.kind](values)]
    if (
        op.get("broadcast")
        or None in site.inputs
        or not (op.kind in _ELEMENTWISE or op.kind in ("Cast", "Mod", "Where"))
    ):
        raise UnprovenError
    columns = [np.broadcast_to(read(slot), shape).ravel().tolist() for slot in range(len(site.inputs))]
    if op.kind == "Where":
        return list(itertools.starmap(_where, zip(*columns, strict=True)))
    if op.kind == "Cast":
        return [_cast(item, site.operand(0).dtype, dtype) for item in columns[0]]
    function = _ELEMENTWISE.get(op.kind) or (_truncated_remainder if op.get("fmod") else _floored_remainder)
    return [function(*row) if all(map(_is_usable, row)) else None for row in zip(*columns, strict=True)]


def _is_usable(item: Dim | None) -> bool:
    return item is not None and is_exact(item)


def _where(condition: Dim | None, chosen: Dim | None, other: Dim | None) -> Dim | None:
    return chosen if condition == 1 or chosen == other else other if condition == 0 else None


def _cast(item: Dim | None, source: int, target: int) -> Dim | None:
    if item is None or source == target:
        return item
    if not is_exact(item):
        return item if (source, target) == (TensorProto.INT32, TensorProto.INT64) else None
    if target == TensorProto.BOOL:
        return _negated(_equal(item, 0))
    return item if target in SIZE_TYPES or isinstance(item, int) else None


def _negated(truth: int | None) -> int | None:
    return None if truth is None else 1 - truth


def _at_most(left: Dim, right: Dim) -> int | None:
    return 1 if dims.at_most(left, right) else 0 if dims.at_most(right + 1, left) else None


def _equal(left: Dim, right: Dim) -> int | None:
    return 1 if left == right else 0 if 0 in (_at_most(left, right), _at_most(right, left)) else None


def _sign(item: Dim) -> int | None:
    return 1 if dims.at_most(0, item) else -1 if dims.at_most(item, 0) else None


def _truncated_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    if (exact := dims.divide(dividend, divisor)) is not None:
        return exact
    above, below = _sign(dividend), _sign(divisor)
    if above and below:
        return dims.floordiv(dividend * above, divisor * below) * (above * below)
    if below:
        positive, negative = dims.maximum(dividend, 0), dims.maximum(-dividend, 0)
        return (dims.floordiv(positive, divisor * below) - dims.floordiv(negative, divisor * below)) * below
    return None


def _truncated_remainder(dividend: Dim, divisor: Dim) -> Dim | None:
    # The runtime takes this remainder in floating point.
    if isinstance(dividend, int) and abs(dividend) >= _SIZE_LIMIT:
        return None
    quotient = _truncated_quotient(dividend, divisor)
    return None if quotient is None else dividend - quotient * divisor


def _floored_remainder(dividend: Dim, divisor: Dim) -> Dim | None:
    return None if divisor == 0 else dividend - dims.floordiv(dividend, divisor) * divisor


def _clip(item: Dim, low: Dim | None = None, high: Dim | None = None) -> Dim:
    item = item if low is None else dims.maximum(item, low)
    return item if high is None else dims.minimum(item, high)


def _extreme(choose: Callable[[Dim, Dim], Dim], items: Sequence[Dim]) -> Dim | None:
    best = items[0]
    for item in items[1:]:
        if complexity(best := choose(best, item)) > LONGEST_EXPRESSION:
            return None
    return best


_REDUCTIONS: dict[str, Callable[[Sequence[Dim]], Dim | None]] = {
    "ReduceMax": lambda items: _extreme(dims.maximum, items),
    "ReduceMin": lambda items: _extreme(dims.minimum, items),
    "ReduceProd": product,
    "ReduceSum": sum,
}

_ELEMENTWISE: dict[str, Callable[..., Dim | None]] = {
    "Abs": lambda item: dims.maximum(item, -item),
    "Add": operator.add,
    "And": operator.and_,
    "Clip": _clip,
    "Div": _truncated_quotient,
    "Equal": _equal,
    "Greater": lambda left, right: _at_most(right + 1, left),
    "GreaterOrEqual": lambda left, right: _at_most(right, left),
    "Less": lambda left, right: _at_most(left + 1, right),
    "LessOrEqual": _at_most,
    "Max": lambda *items: _extreme(dims.maximum, items),
    "Min": lambda *items: _extreme(dims.minimum, items),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": _negated,
    "Or": operator.or_,
    "Relu": lambda item: dims.maximum(item, 0),
    "Sub": operator.sub,
    "Xor": operator.xor,
}
