"""Operators that rearrange, join, cut or repeat tensors."""

from __future__ import annotations

from functools import partial

import numpy as np

from eopt.ir.constants import Array, ints
from eopt.ir.graph import Node, Op
from eopt.ir.ops.contents import SmallResult
from eopt.ir.ops.conversion import Crossing, changed, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.elementwise import HadFloatAttributes, SameShape
from eopt.ir.ops.records import Operator, Shapes, Types, Values, record, since
from eopt.ir.ops.site import Site, as_size, axes_of, broadcast, is_exact, require, same, with_dim
from eopt.ir.ops.traits import COPIES_ROWS, COPY, KEEPS_ELEMENTS, OVERWRITES_WIDENED, PER_SAMPLE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


@record("Transpose-25", COPY, KEEPS_ELEMENTS, attributes="perm", effort=60)
class Transpose(Operator):
    def implied(self, op: Op, rank: int, inputs: Types) -> Values:
        return {"perm": tuple(reversed(range(rank)))} if rank else {}

    def shape(self, site: Site) -> Shapes:
        shape, order = site.shape(), site.op.get("perm")
        if order is None:
            return shape[::-1]
        require(sorted(order) == list(range(len(shape))))
        return tuple(shape[axis] for axis in order)

    def moved(self, result: SmallResult) -> Array | None:
        return result.read(0).transpose(result.site.op.get("perm"))

    def draw(self, draft: Draft) -> None:
        shape = draft.request.shape or draft.shape([1, 2, 2, 3, 3, 4])

        def orders(rank: int) -> list[tuple[int, ...]]:
            same, shuffled = tuple(range(rank)), tuple(draft.choices.sample(range(rank), rank))
            return [same, *[same[:-2] + same[-2:][::-1]] * 2, *[shuffled] * 4]

        order = draft.choices.choice(orders(len(shape)))
        x = draft.first(shape=[shape[order.index(axis)] for axis in range(len(shape))])
        draft.attribute("perm", *([order] * 9 if x.rank == len(shape) else orders(x.rank)), None)


@record("Concat-13", COPY, COPIES_ROWS, KEEPS_ELEMENTS, attributes="axis", effort=1)
class Concat(Operator):
    def shape(self, site: Site) -> Shapes:
        shapes = site.shapes()
        axis = site.axis()
        require(all(len(shape) == len(shapes[0]) for shape in shapes))
        # ONNX Runtime ignores the other axes of an empty operand, such as a cache before its first step.
        filled = [shape for shape in shapes if 0 not in shape] or shapes[:1]
        sure = [shape for shape in filled if dims.at_most(1, shape[axis])]

        def size(index: int) -> Dim:
            column = list(dict.fromkeys(shape[index] for shape in sure or filled))
            site.equal += [(column[0], other) for other in column[1:] if sure]
            return same(*column) if sure or len(column) == 1 else site.guess(max(map(dims.estimate, column)))

        length = dims.total(shape[axis] for shape in shapes)
        return tuple(length if index == axis else size(index) for index in range(len(shapes[0])))

    def moved(self, result: SmallResult) -> Array | None:
        return np.concatenate(list(map(result.read, range(len(result.site.inputs)))), result.site.axis())

    def draw(self, draft: Draft) -> None:
        head, *rest = draft.members()
        x = head(Request(draft.request.dtype, draft.request.shape or draft.shape([1, 2, 2, 3])))
        axis = draft.axis(x.rank)
        for member in rest:
            member(x.like((*x.shape[:axis], *draft.shape([1]), *x.shape[axis + 1 :])))


@record(
    "Split-18",
    COPY,
    KEEPS_ELEMENTS,
    attributes="axis num_outputs",
    became_operands=("split",),
    count_attribute="num_outputs",
    sizing_slots=(1,),
)
class Split(Operator):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        if any(node.inputs[1:]) or not crossing.falls_below(18):
            return node
        size, count = crossing.shape(node.inputs[0])[node.op.get("axis")], len(node.outputs)
        if dims.divide(size, count) is not None:
            return node
        refuse_unless(isinstance(size, int), "may have a smaller last part, which it cannot there")
        part = dims.estimate(dims.ceildiv(size, count))
        sizes = ints([*[part] * (count - 1), dims.estimate(size) - part * (count - 1)])
        return crossing.with_operand(changed(node, num_outputs=None), 1, sizes)

    def shape(self, site: Site) -> Shapes:
        shape, axis, count = site.shape(), site.axis(), len(site.outputs)
        if site.has(1):
            require(site.operand(1).shape != (0,))
            known = site.operand(1).items
            parts = known or site.guess_like([dims.estimate(shape[axis]) // count] * count)
            require(len(parts) == count)
            same(shape[axis], dims.total(parts))
        else:
            require(site.op.get("num_outputs", count) == count)
            part = dims.ceildiv(shape[axis], count)
            parts = (*[part] * (count - 1), shape[axis] - part * (count - 1))
        return [with_dim(shape, axis, as_size(part)) for part in parts]

    def moved(self, result: SmallResult) -> Array | None:
        site, array, axis = result.site, result.read(0), result.site.axis()
        start = -(-array.shape[axis] // len(site.outputs)) * result.index
        if site.has(1) and site.operand(1).elements:
            start = sum(result.known(1)[: result.index])
        return array.take(np.arange(start, start + result.shape[axis]), axis)

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        size = x.shape[draft.axis(x.rank)]
        cuts = [
            0,
            *sorted(draft.choices.choices(range(size + 1), k=draft.choices.choice([0, 1, 1, 1, 2]))),
            size,
        ]
        sizes = draft.operand(1, Request.of(np.diff(cuts)))
        draft.attribute("num_outputs", *([None] if sizes else [n for n in (1, 2, 3) if size % n == 0]))


@record("Expand-13", COPY, KEEPS_ELEMENTS, sizing_slots=(1,))
class Expand(Operator):
    def shape(self, site: Site) -> Shapes:
        return broadcast(site.shape(), tuple(map(as_size, site.vector(1))))

    def moved(self, result: SmallResult) -> Array | None:
        return np.broadcast_to(result.read(0), result.shape)

    def draw(self, draft: Draft) -> None:
        target = draft.shape() if draft.request.shape is None else draft.request.shape
        x = draft.first(shape=draft.broadcast(target, may_grow=False))
        draft.required(
            1, Request.of(draft.choices.choice([target, target, draft.broadcast(x.shape)]), is_sizes=True)
        )


@record("Tile-13", COPY, KEEPS_ELEMENTS, sizing_slots=(1,))
class Repetition(Operator):
    def shape(self, site: Site) -> Shapes:
        shape = site.shape()
        repeats = site.operand(1).items or site.guess_like([1] * len(shape))
        return tuple(dim * as_size(count) for dim, count in zip(shape, repeats, strict=True))

    def moved(self, result: SmallResult) -> Array | None:
        return np.tile(result.read(0), result.known(1))

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        draft.required(1, Request.of(draft.choices.choices([1, 1, 2, 3], k=x.rank)))


@record(
    "Pad-25",
    COPY,
    KEEPS_ELEMENTS,
    attributes="mode",
    words={"mode": since(0, "constant reflect edge") | since(19, "wrap")},
    became_operands=("pads", "value"),
    meaning_since=11,
    sizing_slots=(1, 3),
)
class Pad(HadFloatAttributes):
    def is_unchanged(self, values: Values, moved: int, results: int) -> bool:
        return moved == 1

    def convert(self, node: Node, crossing: Crossing) -> Node:
        return self.with_values(node, crossing, 2)

    def shape(self, site: Site) -> Shapes:
        shape = list(site.shape())
        axes = site.ints(3) if site.has(3) else range(len(shape))
        require(len(site.operand(1).sizes) <= 1)
        if axes is None or (pads := site.operand(1).items) is None:
            return site.guess_like(shape)
        require(len(pads) == 2 * len(axes) == 2 * len(set(axes_of(axes, len(shape)))))
        for axis, before, after in zip(axes_of(axes, len(shape)), pads, pads[len(axes) :], strict=False):
            shape[axis] = shape[axis] + before + after if is_exact(before, after) else site.guess(shape[axis])
        return tuple(shape)

    def draw(self, draft: Draft) -> None:
        x, choices = draft.first([1, 2, 3, 4]), draft.choices
        axes = draft.operand(3, Request.of(draft.some_axes(x.rank)), chance=0.15)
        count, spared = axes.shape[0] if axes else x.rank, choices.choice([0, 1, 2, 2, 2, 4])
        amounts = choices.choice([[0, 1], [0, 1, 2], [1], [-1, 0, 1]])
        draft.required(
            1, Request.of([choices.choice(amounts) * (i % count >= spared) for i in range(2 * count)])
        )
        draft.operand(2, x.like(()), chance=0.5)
        draft.attribute("mode", *["constant"] * 4, "reflect", "edge")


_in_blocks = partial(record, attributes="blocksize mode", words={"mode": since(0, "DCR CRD")})


@_in_blocks("DepthToSpace-28", COPY, PER_SAMPLE, effort=250)
class DepthToSpace(Operator):
    def shape(self, site: Site) -> Shapes:
        (batch, channels, height, width), block = site.shape(), site.op.get("blocksize")
        return batch, dims.floordiv(channels, block * block), height * block, width * block

    def draw(self, draft: Draft) -> None:
        draft.first(shape=(*draft.shape([1]), 8, *(2 * size for size in draft.shape([2]))))
        draft.attribute("blocksize", 2)
        draft.attribute("mode", "DCR", "CRD")


@_in_blocks("SpaceToDepth-28", COPY, PER_SAMPLE, effort=80)
class SpaceToDepth(DepthToSpace):
    def shape(self, site: Site) -> Shapes:
        (batch, channels, height, width), block = site.shape(), site.op.get("blocksize")
        return batch, channels * block * block, dims.floordiv(height, block), dims.floordiv(width, block)


@record("Trilu-14", COPY, OVERWRITES_WIDENED, attributes="upper", index_slot=1)
class Triangle(Operator):
    def shape(self, site: Site) -> Shapes:
        require(len(site.shape()) >= 2)
        return site.shape()

    def draw(self, draft: Draft) -> None:
        draft.first([2, 3, 4])
        draft.operand(1, Request.of(draft.choices.randint(-1, 1)))


@record("ReverseSequence-28", attributes="batch_axis time_axis", length_slot=1)
class ReverseSequence(SameShape):
    def draw(self, draft: Draft) -> None:
        steps, batch = draft.first([2, 3]).shape[:2]
        draft.required(1, Request.of(draft.choices.choices(range(steps + 1), k=batch)))
