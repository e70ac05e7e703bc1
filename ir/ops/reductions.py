"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from eopt.ir.graph import Node, Op, Shape, TensorType
from eopt.ir.ops.contents import SmallResult, greatest, is_usable, least
from eopt.ir.ops.conversion import Crossing, changed
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.records import POSITION_BYTES, Operator, Shapes, Types, record
from eopt.ir.ops.site import Site, UnprovenError, axes_of, is_exact, product, with_dim
from eopt.ir.ops.traits import RANKING, REDUCTION, SUMMING
from eopt.ir.shapes.dims import Dim


def _reduced(site: Site, axes: list[int]) -> Shape:
    if site.op.get("keepdims", 1):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(site.shape()))
    return tuple(dim for axis, dim in enumerate(site.shape()) if axis not in axes)


_reduction = partial(
    record, attributes="keepdims noop_with_empty_axes", became_operands=("axes",), axes_slot=1
)


@_reduction("ReduceMax-20", REDUCTION, RANKING, on_items=greatest)
@_reduction("ReduceMin-20", REDUCTION, RANKING, on_items=least)
@_reduction("ReduceProd-18", REDUCTION, SUMMING, on_items=lambda *items: product(items))
@_reduction("ReduceSum-13", REDUCTION, SUMMING, on_items=lambda *items: sum(items))
@_reduction("ReduceL2-18 ReduceMean-18", REDUCTION, SUMMING)
@_reduction("ReduceL1-18 ReduceSumSquare-18", REDUCTION, SUMMING, float16_copies=1, effort=80)
@_reduction("ReduceLogSum-28", REDUCTION, SUMMING, effort=60)
@_reduction("ReduceLogSumExp-28", REDUCTION, SUMMING, effort=570)
class Reduction(Operator):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        return changed(node, noop_with_empty_axes=0) if crossing.operand(node, 1).items else node

    def shape(self, site: Site) -> Shapes:
        shape = site.shape()
        axes = site.ints(1) if site.has(1) else []
        if axes is None:
            if site.op.get("keepdims", 1):
                return site.guess_like(shape)
            raise UnprovenError
        if not axes and site.op.get("noop_with_empty_axes"):
            return shape
        return _reduced(site, axes_of(axes or range(len(shape)), len(shape)))

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        if self.on_items and math.prod(result.shape) == 1 and (values := result.read(0).ravel().tolist()):
            if len(values) == 1:
                return list(values)
            if all(map(is_usable, values)):
                return [self.on_items(*values)]
        raise UnprovenError

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3, 4])
        axes = draft.choices.choice([[x.rank - 1], *[draft.some_axes(x.rank)] * 4, []])
        draft.operand(1, Request.of([draft.spelled(axis, x.rank) for axis in axes]), chance=0.85)
        draft.attribute("noop_with_empty_axes", 0, 0, 0, 1)


@record("ArgMax-13 ArgMin-13", RANKING, attributes="axis keepdims select_last_index", effort=180)
class ArgReduction(Operator):
    def shape(self, site: Site) -> Shapes:
        return _reduced(site, [site.axis()])


@record("CumSum-14", attributes="exclusive reverse", index_slot=1, effort=80)
@record("CumProd-26", attributes="exclusive reverse", index_slot=1, effort=80)
class RunningTotal(Operator):
    def shape(self, site: Site) -> Shapes:
        axes_of(site.ints(1) or (), len(site.shape()))
        return site.shape()

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        draft.required(1, Request.of(draft.choices.randrange(-x.rank, x.rank)))


@record(
    "TopK-24",
    RANKING,
    attributes="axis largest sorted",
    became_operands=("k",),
    always_took_last_axis=True,
    sizing_slots=(1,),
    effort=2400,
)
class TopK(Operator):
    def effort_on(self, op: Op, inputs: Types) -> float:
        """Finding the one largest takes no sorting."""
        return 100 if inputs[1].items == (1,) else self.effort

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """It sorts the positions along one line at a time."""
        return POSITION_BYTES * int(inputs[0].sizes[op.get("axis")])

    def shape(self, site: Site) -> Shapes:
        shape, axis = site.shape(), site.axis(-1)
        [count] = site.operand(1).items or [site.guess(shape[axis])]
        return with_dim(shape, axis, count if is_exact(count) else site.guess(shape[axis]))

    def draw(self, draft: Draft) -> None:
        x = draft.first([1, 2, 3])
        draft.required(1, Request.of([draft.choices.randint(1, x.shape[draft.axis(x.rank)])]))
