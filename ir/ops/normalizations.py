"""Operators that rescale a tensor by statistics of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from eopt.ir.builder import ALLOWZERO_SINCE
from eopt.ir.elements import byte_size
from eopt.ir.graph import Node, Op, TensorType
from eopt.ir.onnx.schemas import LEGACY, canonical
from eopt.ir.ops.conversion import Crossing, changed, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.records import Operator, Shapes, Types, Values, microsoft, ml, record
from eopt.ir.ops.site import Site, require_stretches
from eopt.ir.ops.traits import CONTRIBUTED, LAYER, OVERWRITES_WIDENED, PER_SAMPLE, RANKING
from eopt.ir.shapes import dims

SOFTMAX_EFFORT = 70
_softmax = partial(record, attributes="axis", meaning_since=13, always_took_last_axis=True)


@record("LpNormalization-22", LAYER, attributes="axis p", effort=240)
class AlongAxis(Operator):
    def shape(self, site: Site) -> Shapes:
        site.axis(-1)
        return site.shape()


@_softmax("Hardmax-13", RANKING, effort=250)
@_softmax("Softmax-13 LogSoftmax-13", effort=SOFTMAX_EFFORT, float16_copies=0)
class Flattening(AlongAxis):
    """It used to work on all the axes from `axis` on, as one."""

    def is_unchanged(self, values: Values, moved: int, results: int) -> bool:
        return self.has_old_equal(values)

    def has_old_equal(self, values: Values) -> bool:
        return values["axis"] == -1

    def modernized(self, op: Op, data: TensorType) -> Op | None:
        is_last = data.shape is not None and op.get("axis") == len(data.shape) - 1
        return op.with_attributes(axis=-1) if is_last else None

    def convert(self, node: Node, crossing: Crossing) -> Node:
        builder, data, axis = crossing.builder, node.inputs[0], node.op.get("axis")
        kind, like = node.op.kind, TensorType(crossing.operand(node, 0).dtype)
        if node.op.get(LEGACY) and crossing.rises_to(self.meaning_since):
            rows = builder.add(kind, [builder.add("Flatten", [data], like, axis=axis)], like, axis=-1)
            reshape = canonical(Op.of("Reshape", allowzero=int(crossing.target >= ALLOWZERO_SINCE)))
            return replace(
                node, op=reshape, inputs=(rows, builder.add("Shape", [data], TensorType(TensorProto.INT64)))
            )
        if node.op.get(LEGACY) or crossing.target >= self.meaning_since:
            return node
        if axis == -1 and crossing.operand(node, 0).shape is None:
            return node
        order = list(range(len(crossing.shape(data))))
        last = len(order) - 1
        if order[axis] == last:
            return changed(node, axis=last, legacy=1)
        order[axis], order[last] = last, order[axis]
        moved = builder.add("Transpose", [data], like, perm=tuple(order))
        result = builder.add(kind, [moved], like, axis=last, legacy=1)
        return replace(node, op=Op.of("Transpose", perm=tuple(order)), inputs=(result,))

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """Any axis but the last is transposed there and back."""
        is_last = op.get("legacy") or result.shape is None or op.get("axis") in (-1, len(result.shape) - 1)
        return 0 if is_last else 2 * result.nbytes


@record("MeanVarianceNormalization-29", LAYER, copies=2, effort=150)
@record(microsoft("BiasSoftmax GroupNorm"))
@record(ml("Normalizer"), effort=160)
class WholeNormalization(SameShape):
    def draw(self, draft: Draft) -> None:
        draft.first([2] if self.name == "Normalizer" else [4])


@record("LRN-13", LAYER, PER_SAMPLE, attributes="alpha beta bias size", effort=3000)
class LocalResponse(SameShape):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """Each element's scale, and the padded squares of one image."""
        squares = (result.sizes[1] + op.get("size") - 1) * math.prod(result.sizes[2:])
        return result.nbytes + byte_size(result.dtype, squares)

    def draw(self, draft: Draft) -> None:
        draft.image()
        draft.attribute("size", 1, 3)


@record("InstanceNormalization-22", LAYER, PER_SAMPLE, attributes="epsilon", effort=80)
class ByChannel(SameShape):
    def draw(self, draft: Draft) -> None:
        x = draft.image()
        draft.attribute("num_groups", 1, x.shape[1])
        for slot in (1, 2):
            draft.required(slot, x.like(x.shape[1:2]))


@record(
    "GroupNormalization-21",
    LAYER,
    PER_SAMPLE,
    OVERWRITES_WIDENED,
    attributes="epsilon num_groups stash_type",
    meaning_since=21,
    copies=2,
    effort=200,
)
class GroupNormalization(ByChannel):
    """It used to have a scale and a bias for each group, not each channel."""

    def convert(self, node: Node, crossing: Crossing) -> Node:
        if not crossing.rises_to(self.meaning_since):
            return node
        builder, channels, groups = (
            crossing.builder,
            crossing.shape(node.inputs[0])[1],
            node.op.get("num_groups"),
        )
        refuse_unless(isinstance(channels, int), "can only be converted if its number of channels is fixed")
        owners = builder.ints(*np.repeat(range(groups), dims.estimate(channels) // groups).tolist())
        like = TensorType(crossing.operand(node, 0).dtype)
        by_channel = [builder.add("Gather", [name, owners], like) for name in node.inputs[1:]]
        return replace(changed(node, legacy=None), inputs=(node.inputs[0], *by_channel))


@record("BatchNormalization-15", LAYER, attributes="epsilon momentum training_mode", meaning_since=9)
class BatchNormalization(Operator):
    """It used to have statistics for each position if `spatial` was 0."""

    def needs_results(self, has_operand: Sequence[bool], wanted: Sequence[bool]) -> Collection[int]:
        """Any result beyond the first used to mean training."""
        return range(len(wanted))

    def read(self, values: Values) -> Values:
        return {name: value for name, value in values.items() if (name, value) != ("spatial", 1)}

    def is_unchanged(self, values: Values, moved: int, results: int) -> bool:
        return "spatial" not in values

    def has_old_equal(self, values: Values) -> bool:
        return True

    def convert(self, node: Node, crossing: Crossing) -> Node:
        refuse_unless(
            len(node.outputs) == 1 or not crossing.crosses(14),
            "is in training, which has other results there",
        )
        return node

    def shape(self, site: Site) -> Shapes:
        return [site.shape(), *[site.operand(3).shape] * 4]

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """Each channel's inverse deviation, and its scale and bias with the statistics folded in."""
        return 3 * inputs[1].nbytes

    def draw(self, draft: Draft) -> None:
        x = draft.first([2, 3, 4])
        for slot in (1, 2, 3):
            draft.required(slot, x.like(x.shape[1:2]))
        draft.required(
            4, Request.of([draft.choices.uniform(0.2, 3) for _ in range(x.shape[1])], x.type.dtype)
        )


def _with_statistics(slot: int) -> Callable[[Site], list[int]]:
    return lambda site: [site.dtype(slot), *[site.op.get("stash_type", TensorProto.FLOAT)] * 2]


@record("RMSNormalization-23", LAYER, attributes="axis epsilon stash_type", effort=80)
@record(
    "SimplifiedLayerNormalization",
    CONTRIBUTED,
    LAYER,
    attributes="axis epsilon stash_type",
    dtypes=_with_statistics(1),
    effort=100,
)
class OverLastAxes(Operator):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The kernel for float16 widens the scale and the bias."""
        rows = sum(tensor.nbytes for tensor in inputs[1:]) * (result.dtype == TensorProto.FLOAT16)
        return 2 * rows

    def shape(self, site: Site) -> Shapes:
        shape, axis = site.shape(), site.axis(-1)
        for slot in (1, 2):
            if site.has(slot):
                require_stretches(site.operand(slot).shape or (), shape)
        statistics = shape[:axis] + (1,) * (len(shape) - axis)
        return [shape, statistics, statistics]

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 2, 3, 3])
        draft.attribute("axis", -1, x.rank - 1, draft.choices.randrange(x.rank))
        shape = x.shape[draft.axis(x.rank) :]
        draft.required(
            1, x.like(draft.choices.choice([shape, shape, shape, draft.broadcast(x.shape, False)]))
        )
        if draft.arity > 2:
            draft.operand(2, x.like(shape))


@record(
    "LayerNormalization-17",
    LAYER,
    attributes="axis epsilon stash_type",
    dtypes=_with_statistics(0),
    effort=100,
)
class LayerNormalization(OverLastAxes):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        """The runtime had it before the standard did."""
        return replace(node, op=canonical(changed(node, legacy=None).op))


@record(
    microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"),
    CONTRIBUTED,
    LAYER,
    attributes="epsilon",
    dtypes=lambda site: [site.dtype(0), TensorProto.FLOAT, TensorProto.FLOAT],
    effort=100,
)
class SkipNormalization(Operator):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The kernel for float16 widens both operands and the result."""
        return (
            2 * (inputs[0].nbytes + inputs[1].nbytes + result.nbytes) * (result.dtype == TensorProto.FLOAT16)
        )

    def shape(self, site: Site) -> Shapes:
        statistics = (*site.shape()[:-1], 1)
        return [site.shape(), statistics, statistics, site.shape()]

    def draw(self, draft: Draft) -> None:
        x = draft.first([2, 3, 3])
        skips = [x.shape, x.shape, *([(1, *x.shape[1:]), x.shape[1:]] if x.rank == 3 else [])]
        draft.all_of(1, x.like(draft.choices.choice(skips)), x.like(x.shape[-1:]))
        draft.operand(3, x.like(x.shape[-1:]))


@record(
    microsoft("EmbedLayerNormalization"),
    CONTRIBUTED,
    LAYER,
    attributes="epsilon mask_index_type",
    dtypes=lambda site: [site.dtype(2), TensorProto.INT32, site.dtype(2)],
    effort=100,
    tables_by_slot={0: 2, 1: 4},
    positions_slot=3,
)
class EmbedNormalization(Operator):
    def needs_results(self, has_operand: Sequence[bool], wanted: Sequence[bool]) -> Collection[int]:
        return (1,)

    def shape(self, site: Site) -> Shapes:
        shape = (*site.shape(0), site.shape(2)[1])
        return [shape, shape[:1], shape]

    def draw(self, draft: Draft) -> None:
        batch, length, words, width = draft.shape([4])
        draft.required(0, Request.of(draft.indices((batch, length), words).value, TensorProto.INT32))
        draft.all_of(2, Request(draft.dtype, (words, width)), Request(draft.dtype, (length, width)))
        draft.all_of(5, *[Request(draft.dtype, (width,))] * 2)
        draft.operand(7, Request.of(np.ones((batch, length)), TensorProto.INT32))
        places = draft.choices.choices(range(length), k=batch * length)
        rows = draft.choices.choice([1, batch])
        draft.operand(8, Request.of([places[row::batch] for row in range(rows)], TensorProto.INT32))
