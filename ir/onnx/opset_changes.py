"""The operators whose meaning or spelling changed between opsets, and the way across each change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from eopt.ir.builder import ALLOWZERO_SINCE, Builder
from eopt.ir.constants import Constant, ints
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import UNKNOWN, Attribute, Node, Op, Shape, TensorType
from eopt.ir.onnx.forms import LEGACY, canonical
from eopt.ir.onnx.versions import FLATTENING, MEANING_SINCE, NEGATIVE_AXES_SINCE, REDUCTIONS
from eopt.ir.shapes import dims


class NoEqualError(Exception):
    """The message completes a sentence whose subject is the node."""


@dataclass(frozen=True)
class Crossing:
    """Nodes that must come first go into `builder`. Containers are sequences and optionals."""

    source: int
    target: int
    builder: Builder
    has_containers: bool

    def rises_to(self, opset: int) -> bool:
        return self.source < opset <= self.target

    def falls_below(self, opset: int) -> bool:
        return self.target < opset <= self.source

    def crosses(self, opset: int) -> bool:
        return self.rises_to(opset) or self.falls_below(opset)

    def operand(self, node: Node, slot: int) -> TensorType:
        return self.builder.types.get(node.inputs[slot], UNKNOWN) if slot < len(node.inputs) else UNKNOWN

    def shape(self, name: str) -> Shape:
        if (shape := self.builder.types.get(name, UNKNOWN).shape) is None:
            raise NoEqualError(f"can only be converted if the rank of {name!r} is known")
        return shape

    def with_operand(self, node: Node, slot: int, value: Constant | None) -> Node:
        inputs = [*node.inputs, *[""] * (slot + 1 - len(node.inputs))]
        inputs[slot] = self.builder.constant(value, f"{node.op.name}_operand") if value else ""
        return replace(node, inputs=tuple(inputs))


_Adapter: TypeAlias = Callable[[Node, Crossing], Node]
_ADAPTERS: dict[str, _Adapter] = {}


def adapted(node: Node, crossing: Crossing) -> Node:
    """The node that gives the same results at the target opset."""
    if node.op.kind in _ADAPTERS:
        node = _ADAPTERS[node.op.kind](node, crossing)
    return _with_axes_from_front(node, crossing) if crossing.falls_below(NEGATIVE_AXES_SINCE) else node


def _adapts(*kinds: str) -> Callable[[_Adapter], None]:
    return lambda adapter: _ADAPTERS.update(dict.fromkeys(kinds, adapter))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoEqualError(otherwise)


def _changed(node: Node, name: str = "", /, **changes: Attribute | None) -> Node:
    """With these attributes, and perhaps as another operator. None removes one."""
    attributes = {k: v for k, v in (dict(node.op.attributes) | changes).items() if v is not None}
    return replace(node, op=Op.of(name or node.op.name, **attributes))


def _with_axes_from_front(node: Node, crossing: Crossing) -> Node:
    kind, axis = node.op.kind, node.op.get("axis", 0)
    if axis < 0 and (kind, axis) not in (("TopK", -1), *((name, -1) for name in FLATTENING)):
        return _changed(node, axis=axis + len(crossing.shape(node.inputs[0])))
    slot = 3 if kind == "Slice" else 1 if kind in (*REDUCTIONS, "Squeeze", "Unsqueeze") else len(node.inputs)
    axes = [dims.estimate(item) for item in crossing.operand(node, slot).items or ()]
    if crossing.operand(node, slot).constant is None or min(axes, default=0) >= 0:
        return node
    rank = len(crossing.shape(node.outputs[0] if kind == "Unsqueeze" else node.inputs[0]))
    return crossing.with_operand(node, slot, ints([item % rank for item in axes]))


@_adapts(*FLATTENING)
def _softmax(node: Node, crossing: Crossing) -> Node:
    builder, data, axis = crossing.builder, node.inputs[0], node.op.get("axis")
    kind, like = node.op.kind, TensorType(crossing.operand(node, 0).dtype)
    if node.op.get(LEGACY) and crossing.rises_to(MEANING_SINCE[kind]):
        rows = builder.add(kind, [builder.add("Flatten", [data], like, axis=axis)], like, axis=-1)
        reshape = canonical(Op.of("Reshape", allowzero=int(crossing.target >= ALLOWZERO_SINCE)))
        return replace(
            node, op=reshape, inputs=(rows, builder.add("Shape", [data], TensorType(TensorProto.INT64)))
        )
    if node.op.get(LEGACY) or crossing.target >= MEANING_SINCE[kind]:
        return node
    if axis == -1 and crossing.operand(node, 0).shape is None:
        return node
    order = list(range(len(crossing.shape(data))))
    last = len(order) - 1
    if order[axis] == last:
        return _changed(node, axis=last, legacy=1)
    order[axis], order[last] = last, order[axis]
    moved = builder.add("Transpose", [data], like, perm=tuple(order))
    result = builder.add(kind, [moved], like, axis=last, legacy=1)
    return replace(node, op=Op.of("Transpose", perm=tuple(order)), inputs=(result,))


@_adapts("Resize", "Upsample")
def _resize(node: Node, crossing: Crossing) -> Node:
    if node.op.kind == "Upsample" and crossing.target < 10:
        return node
    if crossing.source < MEANING_SINCE["Resize"] or crossing.target < MEANING_SINCE["Resize"]:
        node = _resize_by_scales(node, crossing)
    # From opset 11 to 12 an operand that is not used is an empty one.
    for slot in (1, 2) if crossing.target in (11, 12) else ():
        if not any(node.inputs[slot : slot + 1]):
            node = crossing.with_operand(node, slot, Constant.of(np.zeros(0, np.float32)))
    for slot in (1, 2) if crossing.rises_to(13) else ():
        if crossing.operand(node, slot).shape == (0,):
            node = crossing.with_operand(node, slot, None)
    return node


def _resize_by_scales(node: Node, crossing: Crossing) -> Node:
    """Until opset 11 the runtime rounds a position down where it enlarges, and up where it shrinks."""
    slot, mode = 1 if node.op.kind == "Upsample" else 2, node.op.get("mode")
    known = crossing.operand(node, slot).constant
    enlarges = node.op.kind == "Upsample" or bool(known and (known.array() >= 1).all())
    rounding = "floor" if enlarges else "ceil"
    _require(
        mode != "nearest" or enlarges or (known and (known.array() <= 1).all()),
        "rounds differently there, by scales that are not known to all enlarge or all shrink",
    )
    plain = canonical(
        Op.of("Resize", mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    )
    if crossing.source >= MEANING_SINCE["Resize"]:
        given = node.op if mode == "nearest" else node.op.with_attributes(nearest_mode=rounding)
        _require(
            given == plain and mode != "cubic" and not any(node.inputs[3:]),
            "samples in a way that does not exist there",
        )
    data, scales = node.inputs[0], node.inputs[slot]
    if crossing.target < 10:
        _require(enlarges, "may shrink, which Upsample cannot")
        return replace(node, op=Op.of("Upsample", mode=mode), inputs=(data, scales))
    op = plain.with_attributes(legacy=1, nearest_mode="floor") if crossing.target == 10 else plain
    return replace(node, op=op, inputs=(data, "", scales))


@_adapts("Scatter", "ScatterElements")
def _scatter(node: Node, crossing: Crossing) -> Node:
    if crossing.target >= 11:
        return _changed(node, "ScatterElements")
    _require(node.op.get("reduction", "none") == "none", "reduces, which it cannot there")
    return _changed(node, "Scatter", reduction=None)


@_adapts("Clip", "Pad")
def _with_values(node: Node, crossing: Crossing) -> Node:
    """Their values were float32 attributes, whatever the type of the data."""
    dtype, is_old = crossing.operand(node, 0).dtype, crossing.target < MEANING_SINCE[node.op.kind]
    if node.op.kind == "Clip" and is_old:
        low, high = (crossing.operand(node, slot).constant for slot in (1, 2))
        _require(
            not (low and high and low.array() > high.array()),
            "has a min above its max, which it cannot there",
        )
    if not crossing.crosses(MEANING_SINCE[node.op.kind]) or dtype == TensorProto.FLOAT:
        return node
    _require(dtype, "can only be converted if its element type is known")
    for slot in (1, 2) if node.op.kind == "Clip" else (2,):
        if value := crossing.operand(node, slot).constant:
            with np.errstate(over="ignore"):
                converted = value.array().astype(np.float32 if is_old else numpy_dtype(dtype))
            _require(not is_old or converted == value.array(), "has a value that float32 cannot hold")
            node = crossing.with_operand(node, slot, Constant.of(converted))
    return _changed(node, legacy=1 if is_old else None)


@_adapts("Dropout")
def _dropout(node: Node, crossing: Crossing) -> Node:
    if not crossing.crosses(MEANING_SINCE["Dropout"]) and not crossing.crosses(10):
        return node
    graph = crossing.builder.base
    _require(not any(node.inputs[2:]) or crossing.operand(node, 2).items == (0,), "may be in training")
    _require(
        not any(n in graph.consumers or n in graph.outputs for n in node.writes[1:]),
        "gives another mask there",
    )
    return replace(node, op=Op("Identity"), inputs=node.inputs[:1], outputs=node.outputs[:1], notes=b"")


@_adapts("BatchNormalization")
def _batch_normalization(node: Node, crossing: Crossing) -> Node:
    _require(
        len(node.outputs) == 1 or not crossing.crosses(14), "is in training, which has other results there"
    )
    return node


@_adapts("GroupNormalization")
def _group_normalization(node: Node, crossing: Crossing) -> Node:
    if not crossing.rises_to(MEANING_SINCE["GroupNormalization"]):
        return node
    builder, channels, groups = crossing.builder, crossing.shape(node.inputs[0])[1], node.op.get("num_groups")
    _require(isinstance(channels, int), "can only be converted if its number of channels is fixed")
    owners = builder.ints(*np.repeat(range(groups), dims.estimate(channels) // groups).tolist())
    like = TensorType(crossing.operand(node, 0).dtype)
    by_channel = [builder.add("Gather", [name, owners], like) for name in node.inputs[1:]]
    return replace(_changed(node, legacy=None), inputs=(node.inputs[0], *by_channel))


@_adapts("LayerNormalization")
def _layer_normalization(node: Node, crossing: Crossing) -> Node:
    """The runtime had it before the standard did."""
    return replace(node, op=canonical(_changed(node, legacy=None).op))


@_adapts("Split")
def _split(node: Node, crossing: Crossing) -> Node:
    if any(node.inputs[1:]) or not crossing.falls_below(18):
        return node
    size, count = crossing.shape(node.inputs[0])[node.op.get("axis")], len(node.outputs)
    if dims.divide(size, count) is not None:
        return node
    _require(isinstance(size, int), "may have a smaller last part, which it cannot there")
    part = dims.estimate(dims.ceildiv(size, count))
    sizes = ints([*[part] * (count - 1), dims.estimate(size) - part * (count - 1)])
    return crossing.with_operand(_changed(node, num_outputs=None), 1, sizes)


@_adapts(*REDUCTIONS)
def _reduction(node: Node, crossing: Crossing) -> Node:
    return _changed(node, noop_with_empty_axes=0) if crossing.operand(node, 1).items else node


@_adapts("Reshape")
def _reshape(node: Node, crossing: Crossing) -> Node:
    target = crossing.operand(node, 1).items
    has_no_zero = target is not None and all(size == -1 or dims.at_most(1, size) for size in target)
    return _changed(node, allowzero=0) if has_no_zero and crossing.target < ALLOWZERO_SINCE else node


@_adapts("AveragePool", "LpPool", "MaxPool")
def _pool(node: Node, crossing: Crossing) -> Node:
    op, kernel = node.op, node.op.get("kernel_shape")
    if op.kind == "AveragePool" and op.get("auto_pad").startswith("SAME") and crossing.falls_below(19):
        _require(
            all(stride <= size for stride, size in zip(op.get("strides", ()), kernel, strict=False)),
            "may need a negative padding, which the runtime refuses there",
        )
    if op.get("ceil_mode"):
        _require(
            not (op.get("count_include_pad") and crossing.crosses(19)),
            "divides its last window by another count there",
        )
        ends, strides = (
            op.get("pads", (0, 0) * len(kernel))[len(kernel) :],
            op.get("strides", (1,) * len(kernel)),
        )
        may_start_outside = any(
            end + stride > size for end, stride, size in zip(ends, strides, kernel, strict=True)
        )
        _require(not (may_start_outside and crossing.falls_below(22)), "may have one more window there")
    return _changed(node, dilations=None) if set(op.get("dilations", ())) == {1} else node


@_adapts("DequantizeLinear", "QuantizeLinear")
def _quantization(node: Node, crossing: Crossing) -> Node:
    if not crossing.falls_below(13):
        return node
    _require(
        crossing.operand(node, 1).static_shape in ((), (1,)), "may have several scales, which it cannot there"
    )
    return _changed(node, axis=1)


@_adapts("Gemm")
def _gemm(node: Node, crossing: Crossing) -> Node:
    _require(
        not crossing.falls_below(29) or len(crossing.shape(node.inputs[0])) == 2, "takes only matrices there"
    )
    if crossing.target >= 11 or any(node.inputs[2:]) or not (dtype := crossing.operand(node, 0).dtype):
        return node
    return crossing.with_operand(node, 2, Constant.of(np.zeros(1, numpy_dtype(dtype))))


@_adapts("DFT")
def _fourier_transform(node: Node, crossing: Crossing) -> Node:
    """The default axis changed."""
    return node if any(node.inputs[2:]) else crossing.with_operand(node, 2, ints(-2))


@_adapts("GridSample")
def _grid_sample(node: Node, crossing: Crossing) -> Node:
    _require(
        not crossing.falls_below(20) or len(crossing.shape(node.inputs[0])) == 4, "takes only images there"
    )
    return node


@_adapts("Max", "Mean", "Min", "Sum")
def _variadic(node: Node, crossing: Crossing) -> Node:
    is_same = not crossing.falls_below(8) or len(set(map(crossing.shape, node.inputs))) == 1
    _require(is_same, "may broadcast, which it cannot there")
    return node


@_adapts("Mod")
def _remainder(node: Node, crossing: Crossing) -> Node:
    dtype = crossing.operand(node, 0).dtype
    is_integer = dtype and numpy_dtype(dtype).kind in "iu"
    _require(
        is_integer or node.op.get("fmod") or not crossing.falls_below(28), "needs fmod=1 for floats there"
    )
    return node


@_adapts("OneHot")
def _one_hot(node: Node, crossing: Crossing) -> Node:
    _require(not crossing.falls_below(NEGATIVE_AXES_SINCE), "treats a negative index differently there")
    return node


@_adapts("Identity", "If", "Loop")
def _passing_containers(node: Node, crossing: Crossing) -> Node:
    """They came to take sequences and optionals, which have no element type here, by opset 16."""
    dtypes = [crossing.builder.types.get(name, UNKNOWN).dtype for name in node.writes]
    may_hold_one = crossing.has_containers and not all(dtypes)
    _require(not (may_hold_one and crossing.target < min(crossing.source, 16)), "may give what is no tensor")
    return node
