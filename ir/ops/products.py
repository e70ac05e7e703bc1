"""Matrix products, of floats and of integers."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Constant
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import Node, Op, Shape
from eopt.ir.ops.conversion import Crossing, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.quantization import draw_scales
from eopt.ir.ops.records import Operator, Shapes, Types, microsoft, record
from eopt.ir.ops.site import Site, axis_of, broadcast, require, require_stretches, same
from eopt.ir.ops.traits import LAYER, MATRIX_PRODUCT, QUANTIZES_INSIDE
from eopt.ir.shapes.dims import Dim

_EQUATIONS = (
    "ij,jk->ik",
    "bij,bjk->bik",
    "bhqd,bhkd->bhqk",
    "ij->ji",
    "bij->bi",
    "ii->i",
    "...ij,...jk->...ik",
)


def _product(site: Site, left: Shape, right: Shape) -> Shape:
    require(left and right)
    inner = right[axis_of(-min(len(right), 2), len(right))]
    same(left[-1], inner)
    site.equal.append((left[-1], inner))
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])


@record("MatMul-13", MATRIX_PRODUCT)
@record("MatMulInteger-10", LAYER)
@record(microsoft("DynamicQuantizeMatMul"), QUANTIZES_INSIDE)
@record(microsoft("MatMulIntegerToFloat"), LAYER, dtypes=lambda site: [site.dtype(2)])
class MatMul(Operator):
    def shape(self, site: Site) -> Shapes:
        return _product(site, site.shape(0), site.shape(self.weight_slot))

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        first = inputs[0].sizes
        return elements * first[-2 if op.get("transA") and len(first) > 1 else -1]

    def draw(self, draft: Draft) -> None:
        requested = draft.request.shape
        a = draft.first([1, 2, 2, 2, 3, 3, 4], (*requested[:-1], *draft.shape([1])) if requested else None)
        columns = requested[-1:] if requested else draft.shape([1])
        batch = draft.choices.choice([(), (), draft.broadcast(a.shape[:-2])])
        b = draft.required(
            1, a.like(draft.choices.choice([(*batch, a.shape[-1], *columns)] * 9 + [a.shape[-1:]]))
        )
        if self.name == "MatMulInteger":
            draft.operand(2, a.like(()))
            draft.operand(3, b.like(draft.choices.choice([(), b.shape[-1:]])))


@record("QLinearMatMul-21", weight_slot=3)
class QLinearMatMul(MatMul):
    def draw(self, draft: Draft) -> None:
        draft.request = Request(draft.choices.choice([TensorProto.UINT8, TensorProto.INT8]))
        x = draft.first([2, 3, 4])
        batch = draft.choices.choice([(), draft.broadcast(x.shape[:-2])])
        draft.required(3, x.like((*batch, x.shape[-1], *draft.shape([1]))))
        draw_scales(draft, 1, 4, 6)


@record(microsoft("FusedMatMul"))
class FusedMatMul(MatMul):
    def shape(self, site: Site) -> Shapes:
        def arranged(shape: Shape, side: str) -> Shape:
            if site.op.get(f"transBatch{side}"):
                shape = (*shape[1:-1], shape[0], shape[-1])
            return shape[:-2] + shape[-2:][::-1] if site.op.get(f"trans{side}") else shape

        return _product(site, arranged(site.shape(0), "A"), arranged(site.shape(1), "B"))


@record(microsoft("MatMulNBits"), QUANTIZES_INSIDE)
@record(microsoft("MatMulBnb4"))
class PackedMatMul(MatMul):
    def shape(self, site: Site) -> Shapes:
        return _product(site, site.shape(), (site.op.get("K"), site.op.get("N")))


# From opset 29 its first operand may have any rank.
@record("Gemm-13", MATRIX_PRODUCT, declined_from=29, attributes="alpha beta transA transB")
@record(microsoft("FusedGemm"))
@record(microsoft("QGemm"), weight_slot=3, dtypes=lambda site: [site.dtype(8, TensorProto.FLOAT)])
class Gemm(MatMul):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        refuse_unless(
            not crossing.falls_below(29) or len(crossing.shape(node.inputs[0])) == 2,
            "takes only matrices there",
        )
        if crossing.target >= 11 or any(node.inputs[2:]) or not (dtype := crossing.operand(node, 0).dtype):
            return node
        return crossing.with_operand(node, 2, Constant.of(np.zeros(1, numpy_dtype(dtype))))

    def shape(self, site: Site) -> Shapes:
        left, right, bias = site.shape(0), site.shape(self.weight_slot), 2 * self.weight_slot
        require(len(left) == len(right) == 2)
        left, right = (
            left[:: -1 if site.op.get("transA") else 1],
            right[:: -1 if site.op.get("transB") else 1],
        )
        shape = _product(site, left, right)
        if site.has(bias):
            require_stretches(site.operand(bias).shape or (), shape)
        return shape

    def draw(self, draft: Draft) -> None:
        requested = draft.request.shape if len(draft.request.shape or ()) == 2 else None
        rows, columns = requested or draft.shape([2])
        way_a, way_b = (-1 if draft.attribute(name, 0, 0, 1) else 1 for name in ("transA", "transB"))
        a = draft.first(shape=(rows, *draft.shape([1]))[::way_a])
        rows, inner = a.shape[::way_a]
        b = draft.required(1, a.like((inner, columns)[::way_b]))
        draft.operand(2, a.like(draft.broadcast((rows, b.shape[::way_b][1]), may_grow=False)))


@record("Einsum-28", attributes="equation")
class Einsum(Operator):
    def shape(self, site: Site) -> Shapes:
        operands, arrow, result = site.op.get("equation").replace(" ", "").replace("...", ".").partition("->")
        sizes: dict[str, Shape] = {}
        for labels, shape in zip(operands.split(","), site.shapes(), strict=True):
            spare = len(shape) - len(labels.replace(".", ""))
            require(spare == 0 or (spare > 0 and "." in labels))
            for label in labels:
                width = spare if label == "." else 1
                sizes[label], shape = broadcast(sizes.get(label, ()), shape[:width]), shape[width:]
        if not arrow:
            result = "".join(sorted(label for label in sizes if label == "." or operands.count(label) == 1))
        found: list[Dim] = [dim for label in result for dim in ({".": ()} | sizes)[label]]
        return tuple(found)

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        terms = str(op.get("equation")).replace(" ", "").partition("->")[0].split(",")
        pairs = (
            zip(reversed(t), reversed(i.sizes), strict=False) for t, i in zip(terms, inputs, strict=False)
        )
        return max(math.prod(dict(pair for some in pairs for pair in some).values()), elements)

    def draw(self, draft: Draft) -> None:
        members = draft.members()
        equation = draft.attribute("equation", *(e for e in _EQUATIONS if e.count(",") + 1 == len(members)))
        sizes: dict[str, int] = {}
        for member, letters in zip(
            members, equation.replace(" ", "").partition("->")[0].split(","), strict=True
        ):
            shape = [sizes.setdefault(letter, draft.shape([1])[0]) for letter in letters.replace("...", ".")]
            member(Request(draft.dtype, tuple(draft.choices.choice([s] * 9 + [1]) for s in shape)))
