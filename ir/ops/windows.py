"""Convolutions and pools, as ONNX Runtime computes them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from onnx import TensorProto

from eopt.ir.elements import byte_size
from eopt.ir.graph import Node, Op, Shape, TensorType
from eopt.ir.ops.conversion import Crossing, changed, refuse_unless
from eopt.ir.ops.drafts import Draft, DrawnTensor, Request
from eopt.ir.ops.records import Operator, Shapes, Types, Values, microsoft, record
from eopt.ir.ops.site import Site, UnprovenError, require, same
from eopt.ir.ops.traits import (
    CONTRIBUTED,
    CONVOLUTION,
    HIDES_TRAFFIC,
    LAYER,
    PACKS_WEIGHT,
    PER_SAMPLE,
    RANKING,
    SLIDING,
)
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

_CONV = "auto_pad dilations group kernel_shape pads strides"
_EFFORT_PER_PATCH_ROW, _EFFORT_PER_PATCH_ITEM = 300, 40
# Without the direct kernel for images, arithmetic is slower by a share, each image reads the filters anew,
# and the bias, a residual and the activation each take a pass over the result.
_INDIRECT_SHARE, _EFFORT_PER_FILTER_ITEM, _EFFORT_PER_RESULT = 0.2, 18, 60
_POOL = "auto_pad ceil_mode dilations kernel_shape pads strides"


class _Slide(NamedTuple):
    size: Dim
    reach: Dim
    stride: int
    before: int
    after: int


def _windows(site: Site, sizes: Shape, kernel: Shape) -> Iterator[_Slide]:
    op, rank = site.op, len(sizes)
    require(rank > 0)
    explicit = op.get("auto_pad", "NOTSET") == "NOTSET"
    pads = (op.get("pads") if explicit else None) or (0,) * 2 * rank
    strides, dilations = (op.get(name) or (1,) * rank for name in ("strides", "dilations"))
    columns = zip(sizes, kernel, dilations, strides, pads[:rank], pads[rank:], strict=True)
    for size, taps, dilation, stride, before, after in columns:
        require(stride > 0 and dilation > 0)
        yield _Slide(size, (taps - 1) * dilation + 1, stride, before, after)


def _pads_to_same(site: Site) -> bool:
    return site.op.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _positive(site: Site, sizes: list[Dim]) -> list[Dim]:
    require(all(size > 0 for size in sizes if isinstance(size, int)))
    site.at_least += [(size, 1) for size in sizes]
    return sizes


def _pooled(site: Site, window: _Slide) -> Dim:
    size, reach, stride, before, after = window
    if _pads_to_same(site):
        count = dims.ceildiv(size, stride)
        # ONNX Runtime pads as if there were no dilation.
        return site.guess(count) if max(site.op.get("dilations") or [1]) > 1 else count
    room = size + before + after - reach
    if site.op.get("ceil_mode"):
        # A last window that starts in the padding is dropped.
        return dims.minimum(dims.ceildiv(room, stride) + 1, dims.ceildiv(size + before, stride))
    count = dims.floordiv(room, stride) + 1
    if stride == 1 or dims.at_most(0, room):
        return count
    # The runtime rounds towards zero, so a window a little larger than the input still fits once.
    if (unclamped := _without_least_of_one(size)) is not None and _pooled(site, window._replace(size=1)) == 1:
        return dims.maximum(dims.floordiv(unclamped + before + after - reach, stride) + 1, 1)
    return dims.maximum(count, dims.minimum(dims.ceildiv(room, stride) + 1, 1))


def _without_least_of_one(size: Dim) -> Dim | None:
    """The `x` of `max(x, 1)`. A chain of pools then keeps one such maximum, and its sizes stay short."""
    atoms = (atom for monomial in dims.terms(size) for atom in monomial if isinstance(atom, dims.Operation))
    sides = (side for atom in atoms if atom.function == "min" for side in (atom.left, atom.right))
    return next((side for side in sides if side != 1 and dims.maximum(side, 1) == size), None)


def _window(draft: Draft, x: DrawnTensor) -> tuple[int, ...]:
    """Sets the attributes that convolutions and pools share, and proposes a kernel."""

    def several(options: list[int], count: int = x.rank - 2) -> tuple[int, ...]:
        return tuple(draft.choices.choices(options, k=count))

    kernel = tuple(draft.choices.randint(1, max(1, min(size, 3))) for size in x.shape[2:])
    draft.attribute("strides", None, several([1]), several([1, 2, 3]))
    draft.attribute("dilations", None, None, several([1]), several([1, 2]))
    if draft.attribute("auto_pad", *["NOTSET"] * 9, "SAME_UPPER", "SAME_LOWER", "VALID") == "NOTSET":
        draft.attribute("pads", None, tuple(draft.choices.randrange(size) for size in kernel * 2))
    return kernel


def _pooled_image(draft: Draft) -> DrawnTensor:
    if draft.arity > 1:  # the others are scales and zero points
        draft.of_bytes()
        draft.scales(1, 3)
    return draft.image()


def _patches(weight: TensorType, image: TensorType, dtype: int) -> int:
    """One group of one image, laid out as a matrix with a column for each position."""
    return byte_size(dtype, math.prod(weight.sizes[1:]) * math.prod(image.sizes[2:])) if weight.sizes else 0


class Windowed(Operator):
    def implied(self, op: Op, rank: int, inputs: Types) -> Values:
        values: Values = {"strides": (1,) * (rank - 2), "dilations": (1,) * (rank - 2)}
        if op.get("auto_pad") == "NOTSET" and op.get("output_shape") is None:
            values["pads"] = (0, 0) * (rank - 2)
        if len(inputs) > self.weight_slot and (kernel := inputs[self.weight_slot].static_shape):
            values["kernel_shape"] = kernel[2:]
        return values if rank > 2 and not op.domain else {}


@record("Conv-22", CONVOLUTION, SLIDING, PER_SAMPLE, HIDES_TRAFFIC, attributes=_CONV)
@record(
    microsoft("FusedConv"),
    CONTRIBUTED,
    LAYER,
    attributes=f"{_CONV} activation",
    valid_with={"activation": "Relu"},
)
class Conv(Windowed):
    def shape(self, site: Site) -> Shapes:
        shape, weights = site.shape(), site.shape(self.weight_slot)
        same(shape[1], weights[1] * site.op.get("group", 1))
        if site.op.name == "Conv" and site.has(2) and (bias := site.operand(2).shape) is not None:
            require(len(bias) == 1)
            same(bias[0], weights[0])
        sizes = [
            dims.ceildiv(size, stride)
            if _pads_to_same(site)
            else dims.floordiv(size + before + after - reach, stride) + 1
            for size, reach, stride, before, after in _windows(site, shape[2:], weights[2:])
        ]
        return (shape[0], weights[0], *_positive(site, sizes))

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return elements * math.prod(inputs[self.weight_slot].sizes[1:])

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """It lays out a few columns of patches at a time, unless there are more filters than positions."""
        weight = inputs[1].sizes
        is_whole = math.prod(weight[2:]) > 1 and weight[0] // op.get("group", 1) > math.prod(result.sizes[2:])
        return _patches(inputs[1], result, result.dtype) if is_whole else 0

    def overhead(self, op: Op, inputs: Types, result: TensorType, has_stored_weight: bool) -> float:
        """Only a stored weight gets the direct kernel, and no volume. Others take patches, by rows."""
        weight = inputs[self.weight_slot].sizes
        if has_stored_weight and len(weight) <= 4:
            return 0
        rows = math.prod(weight[1:]) * op.get("group", 1) * result.sizes[0] * math.prod(result.sizes[2:-1])
        each = _EFFORT_PER_PATCH_ROW * (math.prod(weight[2:]) > 1) + _EFFORT_PER_PATCH_ITEM * result.sizes[-1]
        if len(weight) != 4:
            return float(rows * each * (math.prod(weight[2:]) > 1))
        results = result.elements * (2 * _INDIRECT_SHARE * math.prod(weight[1:]) + _EFFORT_PER_RESULT)
        return float(rows * each + results + _EFFORT_PER_FILTER_ITEM * math.prod(weight) * result.sizes[0])

    def draw(self, draft: Draft) -> None:
        x = draft.image()
        kernel, channels = _window(draft, x), x.shape[1]
        groups = draft.attribute("group", 1, 1, 1, channels or 1)
        results = draft.shape([1])[0] * groups
        is_transposed = self.name == "ConvTranspose"
        pair = (channels, results // groups) if is_transposed else (results, channels // groups)
        weight = draft.required(1, x.like((*pair, *kernel)))
        draft.attribute("kernel_shape", None, weight.shape[2:])
        if self.name == "ConvInteger":
            draft.operand(2, x.like(()))
            draft.operand(3, weight.like(()))
        else:
            draft.operand(2, x.like([weight.shape[1] * groups if is_transposed else weight.shape[0]]))


@record("ConvInteger-10", SLIDING, PER_SAMPLE, attributes=_CONV)
class ConvInteger(Conv):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        is_pointwise = len(inputs) < 2 or math.prod(inputs[1].sizes[2:]) == 1
        return 0 if is_pointwise else _patches(inputs[1], result, inputs[0].dtype)


@record("QLinearConv-10", SLIDING, PER_SAMPLE, attributes=_CONV, weight_slot=3)
class QLinearConv(Conv):
    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """For one image: operand and result with their channels last, 32-bit sums, and the patches."""
        is_pointwise = (
            math.prod(inputs[3].sizes[2:]) == 1
            and set(op.get("strides", ())) <= {1}
            and not any(op.get("pads", ()))
        )
        patches = 0 if is_pointwise else _patches(inputs[3], result, result.dtype)
        return (inputs[0].nbytes + 5 * result.nbytes) // result.sizes[0] + patches

    def draw(self, draft: Draft) -> None:
        draft.of_bytes()
        x = draft.image()
        weight = draft.required(3, x.like((*draft.shape([1]), x.shape[1], *_window(draft, x))))
        draft.operand(8, Request(TensorProto.INT32, weight.shape[:1]))
        draft.scales(1, 4, 6)


@record(
    "ConvTranspose-22",
    CONVOLUTION,
    PACKS_WEIGHT,
    PER_SAMPLE,
    attributes=f"{_CONV} output_padding output_shape",
)
class ConvTranspose(Conv):
    overhead = Operator.overhead

    def shape(self, site: Site) -> Shapes:
        shape, weights = site.shape(0), site.shape(1)
        same(shape[1], weights[0])
        rank = len(shape) - 2
        extras = site.op.get("output_padding") or (0,) * rank
        sizes: list[Dim] = []
        for window, extra in zip(_windows(site, shape[2:], weights[2:]), extras, strict=True):
            full = (window.size - 1) * window.stride + window.reach + extra - window.before - window.after
            sizes.append(dims.minimum(full, window.size * window.stride) if _pads_to_same(site) else full)
        if given := site.op.get("output_shape"):
            require(len(given) == rank)
            sizes = list(given)
        return (shape[0], weights[1] * site.op.get("group", 1), *_positive(site, sizes))

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return inputs[0].elements * math.prod(inputs[1].sizes[1:])

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        return _patches(inputs[1], inputs[0], result.dtype) if len(inputs) > 1 else 0


@record("AveragePool-22", SLIDING, PER_SAMPLE, attributes=f"{_POOL} count_include_pad", effort=50)
@record("LpPool-22", SLIDING, PER_SAMPLE, attributes=f"{_POOL} p", effort=2000)
@record("MaxPool-22", SLIDING, PER_SAMPLE, RANKING, attributes=f"{_POOL} storage_order", effort=25)
@record(
    microsoft("QLinearAveragePool"), CONTRIBUTED, LAYER, attributes=f"{_POOL} channels_last count_include_pad"
)
class Pooling(Windowed):
    def read(self, values: Values) -> Values:
        """The runtime ignores `pads` beside `auto_pad`."""
        return {
            k: v for k, v in values.items() if k != "pads" or values.get("auto_pad", "NOTSET") == "NOTSET"
        }

    def convert(self, node: Node, crossing: Crossing) -> Node:
        op, kernel = node.op, node.op.get("kernel_shape")
        if op.kind == "AveragePool" and op.get("auto_pad").startswith("SAME") and crossing.falls_below(19):
            refuse_unless(
                all(stride <= size for stride, size in zip(op.get("strides", ()), kernel, strict=False)),
                "may need a negative padding, which the runtime refuses there",
            )
        refuse_unless(
            not (op.kind == "AveragePool" and crossing.keeps_bits and crossing.crosses(19)),
            "takes a kernel that rounds differently there, which --exact forbids",
        )
        if op.get("count_include_pad") and crossing.crosses(19):
            image = crossing.operand(node, 0).shape
            windows = (
                _windows(Site(op, (), ()), image[2:], kernel)
                if image and not op.get("auto_pad").startswith("SAME")
                else ()
            )
            overhangs = any(dims.at_most(w.size + w.before + w.after + 1, w.reach) for w in windows)
            refuse_unless(
                not (op.get("ceil_mode") or overhangs), "divides its last window by another count there"
            )
        if op.get("ceil_mode"):
            ends, strides = (
                op.get("pads", (0, 0) * len(kernel))[len(kernel) :],
                op.get("strides", (1,) * len(kernel)),
            )
            may_start_outside = any(
                end + stride > size for end, stride, size in zip(ends, strides, kernel, strict=True)
            )
            refuse_unless(
                not (may_start_outside and crossing.falls_below(22)), "may have one more window there"
            )
        return changed(node, dilations=None) if set(op.get("dilations", ())) == {1} else node

    def shape(self, site: Site) -> Shapes:
        if site.op.get("channels_last"):
            raise UnprovenError
        shape = site.shape()
        windows = _windows(site, shape[2:], site.op.get("kernel_shape"))
        return (*shape[:2], *(_pooled(site, window) for window in windows))

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """A quantized pool takes its operand to float32 first."""
        return byte_size(TensorProto.FLOAT, inputs[0].elements) if len(inputs) > 1 else 0

    def visits(self, op: Op, inputs: Types, elements: int) -> int:
        window = math.prod(map(min, op.get("kernel_shape", ()), inputs[0].sizes[2:]))
        return max(inputs[0].elements, elements, elements * window)

    def draw(self, draft: Draft) -> None:
        draft.attribute("kernel_shape", _window(draft, _pooled_image(draft)))
        draft.attribute("ceil_mode", 0, 0, 1)


@record("GlobalAveragePool-22", LAYER, PER_SAMPLE)
@record("GlobalLpPool-22", LAYER, PER_SAMPLE, attributes="p")
@record("GlobalMaxPool-22", LAYER, PER_SAMPLE, RANKING)
@record(microsoft("QLinearGlobalAveragePool"), CONTRIBUTED, LAYER, attributes="channels_last")
class GlobalPooling(Operator):
    def shape(self, site: Site) -> Shapes:
        shape = site.shape()
        require(len(shape) >= 2)
        ones = (1,) * (len(shape) - 2)
        return (shape[0], *ones, shape[-1]) if site.op.get("channels_last") else (*shape[:2], *ones)

    def draw(self, draft: Draft) -> None:
        _pooled_image(draft)
