"""Operators that compute each element from the elements at the same place."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from eopt.ir.constants import Array, Constant
from eopt.ir.elements import byte_size, numpy_dtype
from eopt.ir.graph import Node, Op, TensorType
from eopt.ir.onnx.attributes import read_attribute
from eopt.ir.ops import contents
from eopt.ir.ops.contents import ITEM_RANGES, SmallResult
from eopt.ir.ops.conversion import Crossing, changed, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.random_data import DTYPES, USUAL_DTYPES, converted
from eopt.ir.ops.records import Operator, Shapes, Types, Values, microsoft, ml, record, since
from eopt.ir.ops.site import Site, UnprovenError, broadcast
from eopt.ir.ops.traits import (
    APPROXIMATED,
    ARITHMETIC,
    BINARY,
    COMMUTATIVE,
    COMPARISON,
    CONTRIBUTED,
    CONVERSION,
    ELEMENTWISE,
    EXACT_BINARY,
    EXACT_UNARY,
    LAYER,
    ORDER_TEST,
    OVERWRITES_WIDENED,
    PERIODIC,
    SATURATING,
    SCALING,
    VECTORIZED,
)
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

_CATEGORIES: dict[int, int] = {TensorProto.STRING: TensorProto.INT64, TensorProto.INT64: TensorProto.STRING}
_LABELS = {
    "values_floats": TensorProto.FLOAT,
    "values_int64s": TensorProto.INT64,
    "values_strings": TensorProto.STRING,
}


def _lists(**lists: list[float]) -> Values:
    return {name: read_attribute(helper.make_attribute(name, values)) for name, values in lists.items()}


def _labels(op: Op) -> int:
    if (tensor := op.get("values_tensor")) is not None:
        return int(tensor.dtype)
    return next((dtype for name, dtype in _LABELS.items() if op.get(name) is not None), 0)


@record("Abs-13", EXACT_UNARY, on_items=lambda item: dims.maximum(item, -item))
@record("Neg-13", EXACT_UNARY, on_items=operator.neg)
@record("Not-1", EXACT_UNARY, on_items=contents.negated)
@record("Relu-14", EXACT_UNARY, OVERWRITES_WIDENED, on_items=lambda item: dims.maximum(item, 0))
@record("BitwiseNot-18 Ceil-13 Floor-13 Round-22", EXACT_UNARY)
@record("Sign-13", EXACT_UNARY, effort=200)
@record("IsInf-20", EXACT_UNARY, attributes="detect_negative detect_positive", effort=25)
@record("IsNaN-20", EXACT_UNARY, effort=25)
@record("Exp-13 Reciprocal-13 Sqrt-13", APPROXIMATED, effort=25)
@record("Tanh-13", APPROXIMATED, OVERWRITES_WIDENED, effort=40)
@record("Sigmoid-13", APPROXIMATED, SATURATING, OVERWRITES_WIDENED, effort=25)
@record("HardSigmoid-22", APPROXIMATED, SATURATING, OVERWRITES_WIDENED, attributes="alpha beta")
@record("HardSwish-22", APPROXIMATED, copies=1)
@record("Softsign-22", APPROXIMATED, OVERWRITES_WIDENED)
@record("LeakyRelu-16 ThresholdedRelu-22", APPROXIMATED, OVERWRITES_WIDENED, attributes="alpha")
@record("Swish-24", APPROXIMATED, attributes="alpha", copies=1, effort=60)
@record("Celu-28 Elu-22", APPROXIMATED, VECTORIZED, OVERWRITES_WIDENED, attributes="alpha", effort=250)
@record("Selu-22", APPROXIMATED, VECTORIZED, OVERWRITES_WIDENED, attributes="alpha gamma", effort=250)
@record("Shrink-9", APPROXIMATED, attributes="bias lambd", effort=600)
@record("Erf-13", APPROXIMATED, effort=70)
@record(
    "Gelu-20",
    APPROXIMATED,
    attributes="approximate",
    words={"approximate": since(0, "none tanh")},
    effort=100,
    float16_copies=1,
)
@record("Log-13", APPROXIMATED, VECTORIZED, effort=250)
@record("Cos-22 Sin-22", APPROXIMATED, VECTORIZED, PERIODIC, effort=250)
@record("Tan-22", APPROXIMATED, PERIODIC, effort=1000)
@record("Acos-22 Asin-22 Atan-22", APPROXIMATED, VECTORIZED, effort=160)
@record("Softplus-22", APPROXIMATED, VECTORIZED, OVERWRITES_WIDENED, effort=1300)
@record("Mish-22", APPROXIMATED, VECTORIZED, copies=1, effort=1700)
@record("Acosh-22 Cosh-22 Sinh-22", APPROXIMATED, effort=1000)
@record("Asinh-22 Atanh-22", APPROXIMATED, effort=2500)
@record("RegexFullMatch-20")
@record(microsoft("Gelu QuickGelu"), CONTRIBUTED, attributes="alpha", effort=100, float16_copies=1)
@record(ml("Binarizer"), effort=120)
@record(ml("Imputer"), valid_with=_lists(imputed_value_floats=[0.0]), effort=120)
@record(ml("Scaler"), valid_with=_lists(offset=[0.5], scale=[2.0]), effort=200)
@record(ml("CategoryMapper"), dtypes=lambda site: [_CATEGORIES.get(site.dtype(0), 0)])
@record(
    ml("LabelEncoder"),
    valid_with=_lists(keys_floats=[1.0], values_floats=[2.0]),
    dtypes=lambda site: [_labels(site.op)],
)
class SameShape(Operator):
    def shape(self, site: Site) -> Shapes:
        return site.shape()

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        if (function := self.on_items) is None:
            raise UnprovenError
        return [function(*row) if all(map(contents.is_usable, row)) else None for row in result.rows()]


@record(microsoft("BiasAdd"), effort=100)
@record(microsoft("BiasGelu FastGelu"), CONTRIBUTED, LAYER, effort=100)
class Biased(SameShape):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        return result.nbytes if inputs[1].dtype else 0

    def draw(self, draft: Draft) -> None:
        x = draft.first([2, 3])
        draft.operand(1, x.like(x.shape[-1:]))


@record("Add-14", COMMUTATIVE, ARITHMETIC, on_items=operator.add, on_floats=np.add)
@record("Mul-14", COMMUTATIVE, SCALING, on_items=operator.mul, on_floats=np.multiply)
@record("Sub-14", EXACT_BINARY, ARITHMETIC, on_items=operator.sub, on_floats=np.subtract)
@record("Div-14", EXACT_BINARY, SCALING, on_items=contents.truncated_quotient, on_floats=np.divide, effort=25)
@record("And-7", COMMUTATIVE, on_items=operator.and_)
@record("Or-7", COMMUTATIVE, on_items=operator.or_)
@record("Xor-7", COMMUTATIVE, on_items=operator.xor)
@record("BitwiseAnd-18 BitwiseOr-18 BitwiseXor-18", COMMUTATIVE, effort=70)
@record(
    "BitShift-28",
    EXACT_BINARY,
    attributes="direction",
    words={"direction": since(0, "LEFT RIGHT")},
    effort=60,
)
@record("Equal-19", COMMUTATIVE, COMPARISON, on_items=contents.equal)
@record("Greater-13", EXACT_BINARY, ORDER_TEST, on_items=lambda a, b: contents.at_most(b + 1, a))
@record("GreaterOrEqual-16", EXACT_BINARY, ORDER_TEST, on_items=lambda a, b: contents.at_most(b, a))
@record("Less-13", EXACT_BINARY, ORDER_TEST, on_items=lambda a, b: contents.at_most(a + 1, b))
@record("LessOrEqual-16", EXACT_BINARY, ORDER_TEST, on_items=contents.at_most)
@record("PRelu-16", ELEMENTWISE)
@record("StringConcat-20")
class Broadcasting(SameShape):
    def shape(self, site: Site) -> Shapes:
        # Before opset 7 the second operand is stretched to the first, from a given axis.
        return site.shape() if site.op.get("broadcast") else broadcast(*site.shapes())

    def array(self, result: SmallResult) -> Array | None:
        if self.on_floats is None or result.dtype != TensorProto.FLOAT:
            return None
        with np.errstate(all="ignore"):
            array = np.asarray(self.on_floats(result.read(0), result.read(1)))
        return None if np.isnan(array).any() else array


@record("Max-13", ELEMENTWISE, on_items=contents.greatest)
@record("Min-13", ELEMENTWISE, on_items=contents.least)
@record("Mean-13 Sum-13", ELEMENTWISE)
class Variadic(Broadcasting):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        is_same = not crossing.falls_below(8) or len(set(map(crossing.shape, node.inputs))) == 1
        refuse_unless(is_same, "may broadcast, which it cannot there")
        return node

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """More than two operands are combined in pairs."""
        return result.nbytes if len(inputs) > 2 else 0


@record("Pow-15", BINARY, effort=700)
class Power(Broadcasting):
    def effort_on(self, op: Op, inputs: Types) -> float:
        """Squares and cubes are multiplied out."""
        power = inputs[1].constant
        return 25 if power and power.size == 1 and power.array().item() in (2, 3) else self.effort


@record("Mod-28", EXACT_BINARY, attributes="fmod", effort=500)
class Mod(Broadcasting):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        dtype = crossing.operand(node, 0).dtype
        is_integer = dtype and numpy_dtype(dtype).kind in "iu"
        refuse_unless(
            is_integer or node.op.get("fmod") or not crossing.falls_below(28), "needs fmod=1 for floats there"
        )
        return node

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        function = contents.truncated_remainder if result.site.op.get("fmod") else contents.floored_remainder
        return SameShape.items(replace(self, on_items=function), result)

    def draw(self, draft: Draft) -> None:
        super().draw(draft)
        draft.attribute("fmod", 0, 1)


@record("Where-16", ELEMENTWISE, effort=160)
class Where(Broadcasting):
    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        return [
            yes if test == 1 or yes == no else no if test == 0 else None for test, yes, no in result.rows()
        ]

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """It selects from each side into a tensor of its own, and then merges the two."""
        sides = (itertools.zip_longest(inputs[0].sizes[::-1], t.sizes[::-1], fillvalue=1) for t in inputs[1:])
        counts = (math.prod(b if a == 1 else a for a, b in side) for side in sides)
        return byte_size(result.dtype, sum(counts))

    def draw(self, draft: Draft) -> None:
        shape = draft.shape() if draft.request.shape is None else draft.request.shape
        draft.required(0, Request(TensorProto.BOOL, draft.broadcast(shape)))
        x = draft.required(1, Request(draft.request.dtype or draft.dtype, draft.broadcast(shape)))
        draft.required(2, x.like(draft.broadcast(shape)))


@record(
    "Cast-28",
    EXACT_UNARY,
    CONVERSION,
    attributes="round_mode saturate to",
    dtypes=lambda site: [TensorProto.DataType.Value(TensorProto.DataType.Name(site.op.get("to")))],
)
class Cast(SameShape):
    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        return [contents.cast(item, result.site.dtype(0), result.dtype) for (item,) in result.rows()]

    def array(self, result: SmallResult) -> Array | None:
        is_exact = result.dtype == TensorProto.FLOAT and result.site.dtype(0) in (result.dtype, *ITEM_RANGES)
        return result.read(0).astype(np.float32) if is_exact else None

    def draw(self, draft: Draft) -> None:
        x = draft.first()
        draft.attribute(
            "to", *[draft.request.dtype or x.type.dtype] * (12 if draft.request.dtype else 4), *DTYPES
        )


@record("CastLike-25", CONVERSION, attributes="round_mode saturate")
class CastLike(SameShape):
    def draw(self, draft: Draft) -> None:
        draft.first()
        draft.required(1, Request(draft.request.dtype or draft.choices.choice(USUAL_DTYPES)))


class HadFloatAttributes(Operator):
    """Until `meaning_since`, some operands were float32 attributes, whatever the type of the data."""

    def has_old_equal(self, values: Values) -> bool:
        return True

    def modernized(self, op: Op, data: TensorType) -> Op | None:
        return op if data.dtype == TensorProto.FLOAT else None

    def with_values(self, node: Node, crossing: Crossing, *slots: int) -> Node:
        dtype, is_old = crossing.operand(node, 0).dtype, crossing.target < self.meaning_since
        if not crossing.crosses(self.meaning_since) or dtype == TensorProto.FLOAT:
            return node
        refuse_unless(dtype, "can only be converted if its element type is known")
        for slot in slots:
            if value := crossing.operand(node, slot).constant:
                array = converted(value.array(), TensorProto.FLOAT if is_old else dtype)
                refuse_unless(not is_old or array == value.array(), "has a value that float32 cannot hold")
                node = crossing.with_operand(node, slot, Constant.of(array))
        return changed(node, legacy=1 if is_old else None)


@record("Clip-13", ELEMENTWISE, became_operands=("min", "max"), meaning_since=11, on_items=contents.clip)
class Clip(HadFloatAttributes, SameShape):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        low, high = (crossing.operand(node, slot).constant for slot in (1, 2))
        is_crossed = crossing.target < self.meaning_since and low and high and low.array() > high.array()
        refuse_unless(not is_crossed, "has a min above its max, which it cannot there")
        return self.with_values(node, crossing, 1, 2)

    def draw(self, draft: Draft) -> None:
        x = draft.first()
        draft.operand(1, x.like(()))
        draft.operand(2, x.like(()))


@record("Dropout-22", attributes="seed", became_operands=("ratio",), meaning_since=12)
class Dropout(SameShape):
    """It used to leave its mask unspecified."""

    def is_unchanged(self, values: Values, moved: int, results: int) -> bool:
        return results == 1

    def has_old_equal(self, values: Values) -> bool:
        return True

    def convert(self, node: Node, crossing: Crossing) -> Node:
        if not crossing.crosses(self.meaning_since) and not crossing.crosses(10):
            return node
        graph = crossing.builder.base
        refuse_unless(
            not any(node.inputs[2:]) or crossing.operand(node, 2).items == (0,), "may be in training"
        )
        refuse_unless(
            not any(n in graph.consumers or n in graph.outputs for n in node.writes[1:]),
            "gives another mask there",
        )
        return replace(node, op=Op("Identity"), inputs=node.inputs[:1], outputs=node.outputs[:1], notes=b"")

    def draw(self, draft: Draft) -> None:
        draft.first()
        draft.operand(1, Request.of(0.5, TensorProto.FLOAT))
        draft.operand(2, Request.of(False, TensorProto.BOOL), chance=0.2)


@record(microsoft("BiasSplitGelu"))
class SplitGelu(Operator):
    def shape(self, site: Site) -> Shapes:
        return (*site.shape()[:-1], dims.floordiv(site.shape()[-1], 2))
