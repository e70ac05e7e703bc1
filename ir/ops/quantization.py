"""Operators that take tensors to integers and back, and elementwise ones on those integers."""

from __future__ import annotations

from onnx import TensorProto

from eopt.ir.elements import BITS
from eopt.ir.graph import Node, Op
from eopt.ir.ops.conversion import Crossing, changed, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.records import Operator, Shapes, Types, microsoft, record
from eopt.ir.ops.site import Site, axis_of, broadcast, require, same, with_dim
from eopt.ir.ops.traits import CONTRIBUTED, LAYER, QUANTIZES_INSIDE
from eopt.ir.shapes import dims


@record(
    "QuantizeLinear-28",
    attributes="axis block_size output_dtype precision saturate",
    dtypes=lambda site: [site.dtype(2, site.op.get("output_dtype") or TensorProto.UINT8)],
    effort=60,
)
@record(
    "DequantizeLinear-28",
    attributes="axis block_size output_dtype",
    dtypes=lambda site: [site.op.get("output_dtype") or site.dtype(1)],
    effort=30,
)
class Quantization(Operator):
    def effort_on(self, op: Op, inputs: Types) -> float:
        """Packed types and blocks have no vectorized kernel."""
        return 170 if op.get("block_size") or BITS.get(inputs[0].dtype, 8) < 8 else self.effort

    def convert(self, node: Node, crossing: Crossing) -> Node:
        if not crossing.falls_below(13):
            return node
        refuse_unless(
            crossing.operand(node, 1).static_shape in ((), (1,)),
            "may have several scales, which it cannot there",
        )
        return changed(node, axis=1)

    def shape(self, site: Site) -> Shapes:
        shape, scale = site.shape(), site.operand(1).static_shape
        # ONNX Runtime takes a vector of one for a single scale, which cannot have blocks.
        require(not (site.op.get("block_size") and scale in ((), (1,))))
        if scale is not None and site.operand(1).elements != 1:
            if site.op.get("block_size"):
                require(len(scale) == len(shape))
            elif len(scale) == 1:
                same(shape[site.axis(1)], scale[0])
        return shape

    def draw(self, draft: Draft) -> None:
        choices, is_quantizer = draft.choices, self.name == "QuantizeLinear"
        narrow: int = choices.choice([TensorProto.INT8, TensorProto.UINT8])
        wide = choices.choice([TensorProto.FLOAT] * 5 + [TensorProto.FLOAT16])
        if is_quantizer:
            narrow = draft.allowed_dtype(2, draft.request.dtype or narrow) if draft.request.dtype else narrow
        elif draft.request.dtype == TensorProto.FLOAT16:
            wide = TensorProto.FLOAT16
        x = draft.required(
            0, Request(wide if is_quantizer else narrow, draft.request.shape or draft.shape([1, 2, 2, 3]))
        )
        axis, block = draft.axis(x.rank), draft.attribute("block_size", 0, 0, 0, 2)
        if block:
            shape = tuple(-(-size // block) if at == axis else size for at, size in enumerate(x.shape))
        else:
            shape = choices.choice([(), (), (1,), x.shape[axis : axis + 1], x.shape[axis : axis + 1]])
        scale = draft.required(1, Request(wide, shape))
        draft.operand(2, Request(narrow if is_quantizer else x.type.dtype, scale.shape))


@record("DynamicQuantizeLinear-11", QUANTIZES_INSIDE, effort=40)
class DynamicQuantization(Operator):
    def shape(self, site: Site) -> Shapes:
        return [site.operand(0).shape, (), ()]


@record(
    microsoft("QuantizeLinear"),
    CONTRIBUTED,
    QUANTIZES_INSIDE,
    attributes="axis",
    dtypes=lambda site: [site.dtype(2, TensorProto.UINT8)],
    effort=60,
)
@record(
    microsoft("DequantizeLinear"),
    CONTRIBUTED,
    attributes="axis",
    dtypes=lambda site: [site.dtype(1)],
    effort=30,
)
@record(microsoft("QLinearLeakyRelu QLinearSigmoid"), CONTRIBUTED, attributes="alpha")
@record(microsoft("QLinearSoftmax"), CONTRIBUTED, LAYER, attributes="axis opset", valid_with={"opset": 13})
class QuantizedUnary(SameShape):
    def draw(self, draft: Draft) -> None:
        draft.of_bytes()
        draft.required(
            0,
            Request(draft.dtype if self.name == "QuantizeLinear" else draft.request.dtype, draft.shape([2])),
        )
        draft.scales(*range(1, draft.arity, 2))


@record(microsoft("QLinearConcat"), dtypes=lambda site: [site.dtype(2)])
class QuantizedConcat(Operator):
    """After the result's scale and zero point, each operand comes with its own."""

    def shape(self, site: Site) -> Shapes:
        shapes = [site.shape(slot) for slot in range(2, len(site.inputs), 3)]
        axis = axis_of(site.op.get("axis"), len(shapes[0]))
        return with_dim(shapes[0], axis, dims.total(shape[axis] for shape in shapes))

    def draw(self, draft: Draft) -> None:
        draft.of_bytes()
        x = draft.required(2, Request(draft.request.dtype, draft.shape([2, 4])))
        draft.required(5, x.like(x.shape))
        draft.scales(0, 3, 6)
        draft.axis(x.rank)


@record(microsoft("QLinearAdd QLinearMul"), CONTRIBUTED)
class QuantizedBinary(Operator):
    def shape(self, site: Site) -> Shapes:
        return broadcast(site.shape(0), site.shape(3))

    def draw(self, draft: Draft) -> None:
        draft.of_bytes()
        x = draft.first()
        draft.required(3, x.like(draft.broadcast(x.shape)))
        draft.scales(1, 4, 6)
