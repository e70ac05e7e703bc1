"""Operators that sample an image or a signal at other places."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Constant
from eopt.ir.elements import byte_size
from eopt.ir.graph import Attribute, Node, Op, TensorType
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.conversion import Crossing, refuse_unless
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.records import Operator, Shapes, Types, Values, record, since
from eopt.ir.ops.site import Site, as_size, axes_of, is_exact, require
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

_RESIZE_WORDS = {
    "coordinate_transformation_mode": {
        **since(0, "half_pixel pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"),
        **since(19, "half_pixel_symmetric"),
        "tf_half_pixel_for_nn": range(11, 13),
    },
    "keep_aspect_ratio_policy": since(0, "stretch not_larger not_smaller"),
    "mode": since(0, "nearest linear") | since(11, "cubic"),
    "nearest_mode": since(0, "round_prefer_floor round_prefer_ceil floor ceil"),
}
_ROUNDING_SINCE = 11  # Resize used to leave it unspecified
_GRID_MODES_SINCE = 20
_GRID_MODES: dict[Attribute, Attribute] = {"bilinear": "linear", "bicubic": "cubic"}


def _scaled(site: Site, size: Dim, scale: np.float32) -> Dim:
    """The product is taken in float32. A scaled axis is taken to be short enough for that to be exact."""
    rounded = int(scale * np.float32(dims.estimate(size)))
    if site.op.get("coordinate_transformation_mode") == "tf_crop_and_resize" and scale != 1:
        return site.guess(rounded)
    if isinstance(size, int):
        return rounded
    numerator, denominator = float(scale).as_integer_ratio()
    if 1 in (numerator, denominator):
        return dims.floordiv(size * numerator, denominator)
    # A reciprocal that was rounded up still divides a multiple exactly; one rounded down may fall short.
    divisor = round(denominator / numerator)
    if divisor and scale == np.float32(1 / divisor) and numerator * divisor >= denominator:
        return dims.divide(size, divisor) or site.guess(rounded)
    return site.guess(rounded)


def _resize_by_scales(node: Node, crossing: Crossing) -> Node:
    """Until opset 11 the runtime rounds a position down where it enlarges, and up where it shrinks."""
    slot, mode = 1 if node.op.kind == "Upsample" else 2, node.op.get("mode")
    known = crossing.operand(node, slot).constant
    enlarges = node.op.kind == "Upsample" or bool(known and (known.array() >= 1).all())
    rounding = "floor" if enlarges else "ceil"
    refuse_unless(
        mode != "nearest" or enlarges or (known and (known.array() <= 1).all()),
        "rounds differently there, by scales that are not known to all enlarge or all shrink",
    )
    plain = canonical(
        Op.of("Resize", mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    )
    if crossing.source >= _ROUNDING_SINCE:
        given = node.op if mode == "nearest" else node.op.with_attributes(nearest_mode=rounding)
        refuse_unless(
            given == plain and mode != "cubic" and not any(node.inputs[3:]),
            "samples in a way that does not exist there",
        )
    data, scales = node.inputs[0], node.inputs[slot]
    if crossing.target < 10:
        refuse_unless(enlarges, "may shrink, which Upsample cannot")
        return replace(node, op=Op.of("Upsample", mode=mode), inputs=(data, scales))
    op = plain.with_attributes(legacy=1, nearest_mode="floor") if crossing.target == 10 else plain
    return replace(node, op=op, inputs=(data, "", scales))


@record(
    "Resize-19",
    attributes=f"antialias axes cubic_coeff_a exclude_outside extrapolation_value {' '.join(_RESIZE_WORDS)}",
    words=_RESIZE_WORDS,
    gained_slot=1,
    former_defaults={"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    meaning_since=_ROUNDING_SINCE,
    sizing_slots=(1, 2, 3),
    effort=100,
)
@record(
    "Upsample-10",
    attributes="mode",
    words={"mode": since(0, "nearest linear")},
    became_operands=("scales",),
    sizing_slots=(1,),
    effort=100,
)
class Resize(Operator):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        if node.op.kind == "Upsample" and crossing.target < 10:
            return node
        if crossing.source < _ROUNDING_SINCE or crossing.target < _ROUNDING_SINCE:
            node = _resize_by_scales(node, crossing)
        # From opset 11 to 12 an operand that is not used is an empty one.
        for slot in (1, 2) if crossing.target in (11, 12) else ():
            if not any(node.inputs[slot : slot + 1]):
                node = crossing.with_operand(node, slot, Constant.of(np.zeros(0, np.float32)))
        for slot in (1, 2) if crossing.rises_to(13) else ():
            if crossing.operand(node, slot).shape == (0,):
                node = crossing.with_operand(node, slot, None)
        return node

    def shape(self, site: Site) -> Shapes:
        shape = list(site.shape())
        axes = axes_of(site.op.get("axes") or range(len(shape)), len(shape))
        has_sizes = site.has(3) and site.operand(3).shape != (0,)
        stretches = site.op.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        require(has_sizes or stretches)
        if has_sizes:
            sizes = site.operand(3).items
            if sizes is None or not stretches:
                sizes = site.guess_like(sizes or [shape[axis] for axis in axes])
            sizes = tuple(map(as_size, sizes))
        elif (scales := site.array(min(len(site.inputs) - 1, 2))) is None:
            sizes = site.guess_like(shape[axis] for axis in axes)
        else:
            sizes = tuple(_scaled(site, shape[axis], scale) for axis, scale in zip(axes, scales, strict=True))
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        return tuple(shape)

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """With `antialias` it resizes the last axis first, into a tensor of its own."""
        half_done = math.prod(inputs[0].sizes[:-1]) * result.sizes[-1]
        return byte_size(result.dtype, half_done) if op.get("antialias") else 0

    def draw(self, draft: Draft) -> None:
        x, choices = draft.image(), draft.choices
        scales = [*choices.choices([1, 1, 1, 1, 1.25, 2], k=2), *choices.choices([1, 1.5, 2], k=x.rank - 2)]
        draft.attribute("mode", "nearest", "nearest", "linear")
        if self.name == "Upsample":
            draft.required(1, Request.of(scales, TensorProto.FLOAT))
        elif not draft.operand(2, Request.of(scales, TensorProto.FLOAT)):
            sizes = [int(size * scale) for size, scale in zip(x.shape, scales, strict=True)]
            draft.required(3, Request.of(sizes, is_sizes=True))
            draft.attribute("keep_aspect_ratio_policy", *["stretch"] * 4, "not_larger")


@record(
    "GridSample-22",
    attributes="align_corners mode padding_mode",
    words={"mode": since(0, "linear nearest cubic"), "padding_mode": since(0, "zeros border reflection")},
    effort=1200,
)
class GridSample(Operator):
    def read(self, values: Values) -> Values:
        return values | {"mode": _GRID_MODES.get(values["mode"], values["mode"])}

    def written(self, values: Values, opset: int) -> Values:
        former = {new: old for old, new in _GRID_MODES.items() if opset < _GRID_MODES_SINCE}
        return values | {"mode": former.get(values["mode"], values["mode"])}

    def convert(self, node: Node, crossing: Crossing) -> Node:
        refuse_unless(
            not crossing.falls_below(20) or len(crossing.shape(node.inputs[0])) == 4,
            "takes only images there",
        )
        return node

    def shape(self, site: Site) -> Shapes:
        return (*site.shape(0)[:2], *site.shape(1)[1:-1])

    def draw(self, draft: Draft) -> None:
        x = draft.first([4])
        draft.required(1, x.like((x.shape[0], *draft.shape([2]), 2)))


@record("STFT-17", attributes="onesided", sizing_slots=(1, 3), effort=2700)
class ShortTimeFourier(Operator):
    def shape(self, site: Site) -> Shapes:
        batch, samples = site.shape()[:2]
        [step] = site.items(1)
        [length] = site.items(3) if site.has(3) else site.shape(2)
        if not is_exact(step, length):
            return batch, site.guess(samples), site.guess(length), 2
        bins = dims.floordiv(length, 2) + 1 if site.op.get("onesided", 1) else length
        site.at_least.append((samples - length, 0))
        return batch, dims.floordiv(samples - length, step) + 1, bins, 2

    def draw(self, draft: Draft) -> None:
        batch, frames, step = (size or 1 for size in draft.shape([3]))
        x = draft.first(shape=(batch, (frames + 1) * step, 1))
        draft.all_of(1, Request.of(step), x.like((2 * step,)))
