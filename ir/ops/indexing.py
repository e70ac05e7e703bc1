"""Operators that pick or replace elements by position."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array
from eopt.ir.graph import Node, Op, Shape, TensorType
from eopt.ir.onnx.schemas import NEGATIVE_AXES_SINCE
from eopt.ir.ops.contents import SmallResult
from eopt.ir.ops.conversion import Crossing, changed, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.records import POSITION_BYTES, Operator, Shapes, Types, microsoft, record, since
from eopt.ir.ops.site import Site, UnprovenError, axes_of, is_exact, product, require, with_dim
from eopt.ir.ops.traits import CONTRIBUTED, COPIES_ROWS, KEEPS_ELEMENTS, LAYER, LOOKUP, PICK, SELECTION
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

# Exporters write "to the end" as the largest int32 or int64. No axis is taken to be longer.
ENDLESS = 2**31 - 1

_TREE_ENTRY_BYTES, _SLICE_BYTES = 100, 60
_END = (1 << 63) - 1

_REDUCTIONS = {"reduction": since(0, "none add mul") | since(18, "max min") | since(29, "mean")}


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


@record(
    "Slice-13",
    PICK,
    COPIES_ROWS,
    KEEPS_ELEMENTS,
    became_operands=("starts", "ends", "axes"),
    ones_slot=4,
    negative_axes_since=NEGATIVE_AXES_SINCE,
    axes_slot=3,
    length_slot=2,
    sizing_slots=(1, 2, 3, 4),
)
class Slice(Operator):
    def shape(self, site: Site) -> Shapes:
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

    def moved(self, result: SmallResult) -> Array | None:
        array, starts = result.read(0), result.known(1)
        axes = result.known(3) if result.site.has(3) else range(len(starts))
        steps = result.known(4) if result.site.has(4) else [1] * len(starts)
        for axis, start, step in zip(axes, starts, steps, strict=True):
            size = array.shape[axis]
            first = min(max(start + size if start < 0 else start, 0), size - 1)
            array = array.take(
                np.array([first + step * i for i in range(result.shape[axis])], np.int64), axis
            )
        return array

    def draw(self, draft: Draft) -> None:
        x, choices = draft.first([1, 2, 3, 4]), draft.choices
        axes = draft.some_axes(x.rank)
        given = draft.operand(3, Request.of([draft.spelled(axis, x.rank) for axis in axes]), chance=0.8)
        sizes = [x.shape[axis] for axis in (given.type.items or axes if given else range(len(axes)))]  # type: ignore[index]
        steps = choices.choices([1, 1, 1, 1, 2, -1], k=len(sizes))
        is_stepped = draft.operand(4, Request.of(steps))
        starts = [choices.choice([0, 0, 0, 1, 1, -1, -2, size, -size - 1]) for size in sizes]
        ends = [choices.choice([_END, _END, size, size, size - 1, 1, 2, -1]) for size in sizes]
        for index, step in enumerate(steps):
            if is_stepped and step < 0 and choices.random() < 0.7:
                starts[index], ends[index] = -1, -_END
        draft.required(1, Request.of(starts))
        draft.required(2, Request.of(ends))


@record("Gather-13", PICK, COPIES_ROWS, KEEPS_ELEMENTS, LOOKUP, attributes="axis", index_slot=1, effort=1)
class Gather(Operator):
    def shape(self, site: Site) -> Shapes:
        shape, axis = site.shape(), site.axis()
        if isinstance(size := shape[axis], int):
            require(all(-size <= index < size for index in site.ints(1) or ()))
        return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])

    def moved(self, result: SmallResult) -> Array | None:
        return (
            result.read(0).take(np.array(result.known(1), np.int64), result.site.axis()).reshape(result.shape)
        )

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        draft.required(1, draft.indices(draft.shape([0, 0, 1, 1, 2]), x.shape[draft.axis(x.rank)]))


@record(
    microsoft("GatherBlockQuantized"),
    CONTRIBUTED,
    LAYER,
    LOOKUP,
    attributes="bits block_size quantize_axis",
    index_slot=1,
    dtypes=lambda site: [site.dtype(2)],
)
class QuantizedGather(Operator):
    def shape(self, site: Site) -> Shapes:
        shape = site.shape()
        [axis] = axes_of([site.op.get("gather_axis", 0)], len(shape))
        if site.operand(0).dtype == TensorProto.UINT8:
            shape = (*shape[:-1], shape[-1] * (8 // site.op.get("bits", 4)))
        return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])

    def draw(self, draft: Draft) -> None:
        rows, blocks = draft.shape([2])
        draft.attribute("block_size", 32)
        table, scales = Request(TensorProto.UINT8, (rows, 16 * blocks)), Request(draft.dtype, (rows, blocks))
        draft.all_of(0, table, draft.indices(draft.shape([1, 2]), rows), scales)


@record("GatherElements-13", PICK, KEEPS_ELEMENTS, LOOKUP, attributes="axis", index_slot=1, effort=300)
class GatherElements(Operator):
    def shape(self, site: Site) -> Shapes:
        if site.operand(0).shape is not None:
            site.axis()
            require(len(site.shape(0)) == len(site.shape(1)))
        return site.shape(1)

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        axis = draft.axis(x.rank)
        shape = [draft.choices.choice([size, size, size, size // 2]) for size in x.shape]
        indices = draft.required(1, draft.indices(shape, x.shape[axis]))
        if draft.arity > 2:
            draft.required(2, x.like(indices.shape))


@record("GatherND-29", PICK, KEEPS_ELEMENTS, attributes="batch_dims", index_slot=1, effort=40)
class GatherND(Operator):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """An offset for each slice."""
        return POSITION_BYTES * math.prod(inputs[1].sizes[:-1])

    def shape(self, site: Site) -> Shapes:
        shape, indices = site.shape(0), site.shape(1)
        if not isinstance(depth := indices[-1], int):
            raise UnprovenError
        used = site.op.get("batch_dims", 0) + depth
        require(used <= len(shape))
        return indices[:-1] + shape[used:]

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        draft.required(1, Request.of(draft.indices((*draft.shape([1, 2]), 1), x.shape[0]).value))


@record("Scatter-11", attributes="axis", index_slot=1, effort=500)
@record("ScatterElements-29", attributes="axis reduction", words=_REDUCTIONS, index_slot=1, effort=500)
class ScatterElements(SameShape, GatherElements):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The indices, counted from the front."""
        return POSITION_BYTES * inputs[1].elements

    def visits(self, op: Op, inputs: Types, elements: int) -> int:
        return inputs[1].elements

    def convert(self, node: Node, crossing: Crossing) -> Node:
        if crossing.target >= 11:
            return changed(node, "ScatterElements")
        refuse_unless(node.op.get("reduction", "none") == "none", "reduces, which it cannot there")
        return changed(node, "Scatter", reduction=None)


@record("ScatterND-29", attributes="reduction", words=_REDUCTIONS, index_slot=1, effort=40)
class ScatterND(SameShape, GatherND):
    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        rows = np.arange(x.shape[0])[::-2, None]
        draft.all_of(1, Request.of(rows), x.like((len(rows), *x.shape[1:])))


@record("TensorScatter-24", index_slot=2)
class TensorScatter(SameShape):
    def draw(self, draft: Draft) -> None:
        x = draft.first([3, 4])
        draft.required(1, x.like((*x.shape[:-2], 1, x.shape[-1])))


@record("NonZero-13", SELECTION, sizing_slots=(0,), copies=1, effort=800)
class NonZero(Operator):
    def shape(self, site: Site) -> Shapes:
        # For a scalar the specification has no rows and ONNX Runtime has one.
        return len(site.shape()) or site.guess(1), site.guess(site.operand(0).elements)


@record("Compress-28", SELECTION, sizing_slots=(1,))
class Compress(Operator):
    def shape(self, site: Site) -> Shapes:
        if site.op.get("axis") is None:
            return (site.guess(site.operand(0).elements),)
        return with_dim(site.shape(), site.axis(), site.guess(site.shape()[site.axis()]))

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        draft.required(1, Request(TensorProto.BOOL, (x.shape[draft.axis(x.rank)],)))


@record("Unique-28", SELECTION, sizing_slots=(0,), effort=3000)
class Unique(Operator):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """A tree with an entry for each distinct item, and the places where each occurs."""
        if (axis := op.get("axis")) is None:
            return _TREE_ENTRY_BYTES * result.elements + 2 * POSITION_BYTES * inputs[0].elements
        return (_TREE_ENTRY_BYTES + _SLICE_BYTES) * result.sizes[axis] + result.nbytes  # type: ignore[no-any-return]

    def shape(self, site: Site) -> Shapes:
        whole: Shape = (product(site.shape()),)
        axis = 0
        if site.op.get("axis") is not None:
            whole, axis = site.shape(), site.axis()
        count = site.guess(whole[axis])
        return [with_dim(whole, axis, count), (count,), (whole[axis],), (count,)]


@record("NonMaxSuppression-11", sizing_slots=(0, 1, 2, 3, 4), copies=1, effort=3000)
class NonMaxSuppression(Operator):
    def shape(self, site: Site) -> Shapes:
        batch, classes, boxes = map(dims.estimate, site.shape(1))
        [limit] = (site.ints(2) or [boxes]) if site.has(2) else [0]
        return site.guess(batch * classes * max(min(boxes, limit), 0)), 3

    def draw(self, draft: Draft) -> None:
        batch, classes, boxes = draft.shape([3])
        x = draft.first(shape=(batch, boxes, 4))
        draft.all_of(1, x.like((batch, classes, boxes)), Request.of([2]))
