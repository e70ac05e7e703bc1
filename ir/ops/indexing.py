"""Shapes of operators that pick or replace elements by position."""

from __future__ import annotations

from onnx import TensorProto

from eopt.ir.graph import Shape
from eopt.ir.ops.site import (
    UNKNOWN_LENGTH,
    Site,
    UnprovenError,
    as_size,
    axes_of,
    is_exact,
    product,
    require,
    shape_of,
    with_dim,
)
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

# Exporters write "to the end" as the largest int32 or int64. No axis is taken to be longer.
ENDLESS = 2**31 - 1


@shape_of("Slice")
def _slice(site: Site) -> Shape:
    shape = list(site.shape())
    if site.operand(1).static_shape is None or site.operand(2).static_shape is None:
        return site.guess_like(shape)
    starts, ends = site.items(1), site.items(2)
    if (given := site.ints(3) if site.has(3) else range(len(starts))) is None:
        return site.guess_like(shape)
    steps = (site.operand(4).items or site.guess_like(starts)) if site.has(4) else (1,) * len(starts)
    axes = axes_of(given, len(shape))
    require(len(set(axes)) == len(axes) and 0 not in steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        exact = isinstance(step, int) and is_exact(start, end)
        length = _slice_length(shape[axis], start, end, dims.estimate(step)) if exact else None
        shape[axis] = site.guess(shape[axis]) if length is None else length
    return tuple(shape)


def _slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
    if step > 0:
        low, high = _position(start, size, 0), _position(end, size, 0)
    elif isinstance(end, int) and end >= ENDLESS:
        return None  # ONNX Runtime runs to the front, where the specification gives nothing
    else:
        low, high = _position(end, size, 1), _position(start, size, 1)
        # Going backwards, a start before the front is moved onto the first element.
        high = None if high is None else dims.maximum(high, dims.minimum(size, 1))
    if low is None or high is None:
        return None
    span = high - low if low == 0 or high == size else dims.maximum(high - low, 0)
    return dims.minimum(span, 1) if abs(step) >= ENDLESS else dims.ceildiv(span, abs(step))


def _position(index: Dim, size: Dim, shift: int) -> Dim | None:
    """`index + shift` counted from the front and held within `0..size`, if the sign of `index` is known."""
    if isinstance(index, int) and abs(index) >= ENDLESS and not isinstance(size, int):
        return size if index > 0 else 0
    if index == size:
        return size
    if dims.at_most(0, index):
        return dims.minimum(index + shift, size)
    return dims.maximum(size + index + shift, 0) if dims.at_most(index, -1) else None


@shape_of("Gather")
def _gather(site: Site) -> Shape:
    shape, axis = site.shape(), site.axis()
    if isinstance(size := shape[axis], int):
        require(all(-size <= index < size for index in site.ints(1) or ()))
    return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])


@shape_of(microsoft="GatherBlockQuantized")
def _gather_quantized(site: Site) -> Shape:
    shape = site.shape()
    [axis] = axes_of([site.op.get("gather_axis", 0)], len(shape))
    if site.operand(0).dtype == TensorProto.UINT8:
        shape = (*shape[:-1], shape[-1] * (8 // site.op.get("bits", 4)))
    return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])


@shape_of("GatherElements")
def _gather_elements(site: Site) -> Shape:
    if site.operand(0).shape is not None:
        site.axis()
        require(len(site.shape(0)) == len(site.shape(1)))
    return site.shape(1)


@shape_of("GatherND")
def _gather_nd(site: Site) -> Shape:
    shape, indices = site.shape(0), site.shape(1)
    if not isinstance(depth := indices[-1], int):
        raise UnprovenError
    used = site.op.get("batch_dims", 0) + depth
    require(used <= len(shape))
    return indices[:-1] + shape[used:]


@shape_of("Scatter ScatterElements ScatterND")
def _scatter(site: Site) -> Shape:
    return site.shape()


@shape_of("TopK")
def _top_k(site: Site) -> Shape:
    shape, axis = site.shape(), site.axis(-1)
    [count] = site.operand(1).items or [site.guess(shape[axis])]
    return with_dim(shape, axis, count if is_exact(count) else site.guess(shape[axis]))


@shape_of("NonZero")
def _non_zero(site: Site) -> Shape:
    # For a scalar the specification has no rows and ONNX Runtime has one.
    return len(site.shape()) or site.guess(1), site.guess(site.operand(0).elements)


@shape_of("Compress")
def _compress(site: Site) -> Shape:
    if site.op.get("axis") is None:
        return (site.guess(site.operand(0).elements),)
    return with_dim(site.shape(), site.axis(), site.guess(site.shape()[site.axis()]))


@shape_of("Unique")
def _unique(site: Site) -> list[Shape | None]:
    whole: Shape = (product(site.shape()),)
    axis = 0
    if site.op.get("axis") is not None:
        whole, axis = site.shape(), site.axis()
    count = site.guess(whole[axis])
    return [with_dim(whole, axis, count), (count,), (whole[axis],), (count,)]


@shape_of("OneHot")
def _one_hot(site: Site) -> Shape:
    shape, array = site.shape(), site.array(1)
    [axis] = axes_of([site.op.get("axis", -1)], len(shape) + 1)
    [depth] = site.items(1, UNKNOWN_LENGTH) if array is None else [int(array.item())]
    return (*shape[:axis], as_size(depth), *shape[axis:])


@shape_of("NonMaxSuppression")
def _non_max_suppression(site: Site) -> Shape:
    batch, classes, boxes = map(dims.estimate, site.shape(1))
    [limit] = (site.ints(2) or [boxes]) if site.has(2) else [0]
    return site.guess(batch * classes * max(min(boxes, limit), 0)), 3
