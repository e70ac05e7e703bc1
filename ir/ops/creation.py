"""Operators that make a tensor from sizes, or sizes from a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array, Constant
from eopt.ir.graph import Node, Op, TensorType
from eopt.ir.onnx.schemas import NEGATIVE_AXES_SINCE
from eopt.ir.ops.contents import SmallResult, is_usable
from eopt.ir.ops.conversion import Crossing, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.random_data import converted
from eopt.ir.ops.records import Operator, Shapes, Types, record
from eopt.ir.ops.site import UNKNOWN_LENGTH, Site, as_size, axes_of, is_exact, product, require
from eopt.ir.ops.traits import COPY, RANDOM, READS_SHAPE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


@record("Shape-25", READS_SHAPE, attributes="end start")
class ShapeOf(Operator):
    def shape(self, site: Site) -> Shapes:
        if (shape := site.operand(0).shape) is None:
            return (site.guess(4),)
        return (len(shape[site.op.get("start", 0) : site.op.get("end")]),)

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        return result.site.shape()[result.site.op.get("start", 0) : result.site.op.get("end")]

    def draw(self, draft: Draft) -> None:
        sizes = draft.request.value if draft.request.is_sizes else None
        x = draft.first(shape=draft.shape() if sizes is None else np.abs(sizes).tolist())
        draft.attribute("start", 0, 0, 0, draft.choices.randint(-x.rank, x.rank))
        draft.attribute("end", None, None, None, draft.choices.randint(-x.rank, x.rank))


@record("Size-25", READS_SHAPE)
class SizeOf(Operator):
    def shape(self, site: Site) -> Shapes:
        return ()

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        return [product(result.site.shape())]


@record(
    "ConstantOfShape-25",
    COPY,
    attributes="value",
    sizing_slots=(0,),
    dtypes=lambda site: [site.op.get("value").dtype if site.op.get("value") else TensorProto.FLOAT],
)
class ConstantOfShape(Operator):
    def shape(self, site: Site) -> Shapes:
        return tuple(map(as_size, site.vector(0)))

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        return [int(result.site.op.get("value").array().item())] * math.prod(result.shape)

    def array(self, result: SmallResult) -> Array | None:
        value = result.site.op.get("value")
        return np.full(result.shape, np.float32(0) if value is None else value.array().reshape(()))

    def draw(self, draft: Draft) -> None:
        draft.required(
            0,
            Request.of(draft.shape() if draft.request.shape is None else draft.request.shape, is_sizes=True),
        )
        fills = (Constant.of(converted([fill], draft.request.dtype or draft.dtype)) for fill in (0, 1, 2))
        draft.attribute("value", *fills)


@record("Range-27", COPY, attributes="stash_type", length_slot=1, sizing_slots=(0, 1, 2))
class Range(Operator):
    def shape(self, site: Site) -> Shapes:
        start, limit, step = (site.operand(slot).items for slot in range(3))
        if start and limit and step and isinstance(step[0], int):
            require(step[0])
            span = limit[0] - start[0] if step[0] > 0 else start[0] - limit[0]
            if is_exact(*start, *limit):
                return (dims.maximum(dims.ceildiv(span, abs(step[0])), 0),)
            if start == (0,) and step[0] > 0:
                return (dims.ceildiv(as_size(limit[0]), step[0]),)
        values = [float(array.item()) for slot in range(3) if (array := site.array(slot)) is not None]
        if len(values) < 3:
            return (site.guess(UNKNOWN_LENGTH),)
        count = max(math.ceil((values[1] - values[0]) / values[2]), 0)
        # Runtimes round the quotient at different precisions, which only whole numbers are safe from.
        whole = all(value.is_integer() and abs(value) < 2**23 for value in values)
        return (count if whole else site.guess(count),)

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        [start], [step] = result.read(0).ravel(), result.known(2)
        return [
            start + step * index if is_usable(start) else None for index in range(math.prod(result.shape))
        ]

    def draw(self, draft: Draft) -> None:
        dtype = draft.allowed_dtype(0, draft.request.dtype or TensorProto.INT64)
        for slot, values in enumerate(
            [(0, 0, 1), draft.request.shape or [math.prod(draft.shape([1, 2]))], (1, 1, 2)]
        ):
            draft.required(slot, Request.of(draft.choices.choice(values), dtype))


@record("OneHot-28", attributes="axis", sizing_slots=(1,))
class OneHot(Operator):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        refuse_unless(
            not crossing.falls_below(NEGATIVE_AXES_SINCE), "treats a negative index differently there"
        )
        return node

    def shape(self, site: Site) -> Shapes:
        shape, array = site.shape(), site.array(1)
        [axis] = axes_of([site.op.get("axis", -1)], len(shape) + 1)
        [depth] = site.items(1, UNKNOWN_LENGTH) if array is None else [int(array.item())]
        return (*shape[:axis], as_size(depth), *shape[axis:])

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The indices, counted from the front."""
        return inputs[0].nbytes

    def draw(self, draft: Draft) -> None:
        [depth] = draft.shape([1])
        draft.all_of(
            0, draft.indices(draft.shape([1, 2]), depth), Request.of(depth), Request.of([0, 1], draft.dtype)
        )


def _like_operand(site: Site) -> list[int]:
    return [site.op.get("dtype") or site.dtype(0, TensorProto.FLOAT)]


@record("EyeLike-22", dtypes=_like_operand)
@record("Bernoulli-22 RandomNormalLike-22 RandomUniformLike-22", RANDOM, dtypes=_like_operand)
class LikeOperand(SameShape):
    def draw(self, draft: Draft) -> None:
        draft.first([2])


@record("RandomNormal-22 RandomUniform-22", RANDOM, dtypes=_like_operand)
class RandomOfShape(Operator):
    def shape(self, site: Site) -> Shapes:
        return tuple(site.op.get("shape"))

    def draw(self, draft: Draft) -> None:
        draft.attribute("shape", draft.shape())
