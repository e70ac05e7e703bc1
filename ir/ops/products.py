"""Matrix products, of floats and of integers."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Constant
from eopt.ir.elements import BITS, byte_size, numpy_dtype
from eopt.ir.graph import Node, Op, Shape, TensorType
from eopt.ir.ops.conversion import Crossing, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.records import Operator, Shapes, Types, microsoft, record
from eopt.ir.ops.site import Site, axis_of, broadcast, require, require_stretches, same
from eopt.ir.ops.traits import CONTRIBUTED, LAYER, MATRIX_PRODUCT, NEEDS_PACKING, QUANTIZES_INSIDE, ROW_KERNEL

# What the runtime spends on each product of a batch, however small.
EFFORT_PER_MATRIX = 7000
_BYTES_PER_MATRIX, _BYTES_PER_INTEGER_MATRIX = 88, 120
# For each element of a second operand that the runtime could not lay out for its kernel at load. It reads a
# transposed matrix along its rows, which is faster.
_EFFORT_OF_PACKING, _EFFORT_OF_PACKING_TRANSPOSED = 60, 20


def _product(site: Site, left: Shape, right: Shape) -> Shape:
    require(left and right)
    inner = right[axis_of(-min(len(right), 2), len(right))]
    same(left[-1], inner)
    site.equal.append((left[-1], inner))
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])


@record("MatMul-13", MATRIX_PRODUCT, ROW_KERNEL)
@record("MatMulInteger-10", LAYER)
class MatMul(Operator):
    def shape(self, site: Site) -> Shapes:
        return _product(site, site.shape(0), site.shape(self.weight_slot))

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        first = inputs[0].sizes
        return elements * first[-2 if op.get("transA") and len(first) > 1 else -1]

    def _matrices(self, inputs: Types, result: TensorType) -> int:
        """How many products the kernel starts. Against one matrix, a batch counts as more rows."""
        weight = inputs[self.weight_slot].sizes
        if len(weight) < 2:
            return result.elements
        is_one = math.prod(weight[:-2]) == 1 and len(weight) <= max(len(inputs[0].sizes), 2)
        return 1 if is_one else math.prod(result.sizes[:-2])

    def overhead(self, op: Op, inputs: Types, result: TensorType, has_stored_weight: bool) -> float:
        weight = inputs[self.weight_slot]
        is_one_row = (
            len(weight.sizes) == 2 and self.kind in MATRIX_PRODUCT and math.prod(result.sizes[:-1]) == 1
        )
        each = _EFFORT_OF_PACKING_TRANSPOSED if op.get("transB") else _EFFORT_OF_PACKING
        packing = 0 if has_stored_weight or is_one_row else each * weight.elements
        return EFFORT_PER_MATRIX * self._matrices(inputs, result) + packing

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """An integer result is summed in 32 bits first."""
        sums = 4 * result.elements if BITS.get(result.dtype) == 8 else 0
        each = _BYTES_PER_INTEGER_MATRIX if BITS.get(inputs[0].dtype) == 8 else _BYTES_PER_MATRIX
        return sums + each * max(self._matrices(inputs, result) - 1, 0)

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


@record(microsoft("DynamicQuantizeMatMul"), QUANTIZES_INSIDE)
@record(microsoft("MatMulIntegerToFloat"), CONTRIBUTED, LAYER, dtypes=lambda site: [site.dtype(2)])
class ScaledMatMul(MatMul):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        return inputs[0].elements if self.kind in QUANTIZES_INSIDE else 0

    def draw(self, draft: Draft) -> None:
        is_dynamic, scale = self.kind in QUANTIZES_INSIDE, Request.of(0.5, TensorProto.FLOAT)
        x = draft.required(
            0, Request(TensorProto.FLOAT if is_dynamic else TensorProto.UINT8, draft.shape([2, 3]))
        )
        weight = Request(TensorProto.INT8, (x.shape[-1], *draft.shape([1])))
        draft.all_of(1, weight, *[scale] * (2 - is_dynamic))


@record("QLinearMatMul-21", weight_slot=3)
class QLinearMatMul(MatMul):
    def draw(self, draft: Draft) -> None:
        draft.of_bytes()
        x = draft.first([2, 3, 4])
        batch = draft.choices.choice([(), draft.broadcast(x.shape[:-2])])
        draft.required(3, x.like((*batch, x.shape[-1], *draft.shape([1]))))
        draft.scales(1, 4, 6)


@record(microsoft("FusedMatMul"), CONTRIBUTED, ROW_KERNEL, attributes="alpha transA transB")
class FusedMatMul(MatMul):
    def shape(self, site: Site) -> Shapes:
        def arranged(shape: Shape, side: str) -> Shape:
            if site.op.get(f"transBatch{side}"):
                shape = (*shape[1:-1], shape[0], shape[-1])
            return shape[:-2] + shape[-2:][::-1] if site.op.get(f"trans{side}") else shape

        return _product(site, arranged(site.shape(0), "A"), arranged(site.shape(1), "B"))


@record(
    microsoft("MatMulNBits"),
    CONTRIBUTED,
    LAYER,
    NEEDS_PACKING,
    ROW_KERNEL,
    attributes="K N accuracy_level bits block_size",
    effort=1,
)
@record(
    microsoft("MatMulBnb4"), CONTRIBUTED, LAYER, ROW_KERNEL, attributes="K N block_size quant_type", effort=1
)
class PackedMatMul(MatMul):
    overhead = Operator.overhead

    def quantizes_inside(self, op: Op) -> bool:
        """The levels above float32 let the kernel narrow its first operand."""
        return op.get("accuracy_level", 0) not in (0, 1)

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        return 0 if self.name == "MatMulNBits" else byte_size(TensorProto.FLOAT, op.get("K") * op.get("N"))

    def shape(self, site: Site) -> Shapes:
        return _product(site, site.shape(), (site.op.get("K"), site.op.get("N")))

    def draw(self, draft: Draft) -> None:
        rows, blocks, columns = draft.shape([3])
        x = draft.first(shape=(rows, blocks * 32))
        for name, value in {"K": blocks * 32, "N": columns, "block_size": 32, "quant_type": 1}.items():
            draft.attribute(name, value)
        draft.attribute("accuracy_level", 0, 4)
        packed = (columns, blocks, 16) if self.name == "MatMulNBits" else (columns * blocks * 16,)
        draft.all_of(1, Request(TensorProto.UINT8, packed), x.like((columns * blocks,)))


# From opset 29 its first operand may have any rank.
@record("Gemm-13", MATRIX_PRODUCT, ROW_KERNEL, declined_from=29, attributes="alpha beta transA transB")
@record(
    microsoft("FusedGemm"),
    CONTRIBUTED,
    ROW_KERNEL,
    attributes="activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    valid_with={"activation": "Relu"},
)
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


@record(
    microsoft("QGemm"),
    CONTRIBUTED,
    LAYER,
    attributes="alpha transA transB",
    weight_slot=3,
    dtypes=lambda site: [site.dtype(8, TensorProto.FLOAT)],
)
class QuantizedGemm(Gemm):
    def draw(self, draft: Draft) -> None:
        draft.of_bytes()
        x = draft.first([2])
        draft.required(3, x.like((x.shape[1], *draft.shape([1]))))
        draft.scales(1, 4, *[7] * draft.choices.randrange(2))
