"""Shapes of convolutions, pools and resampling, as ONNX Runtime computes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eopt.ir.graph import Shape
from eopt.ir.ops.site import Site, UnprovenError, as_size, axes_of, is_exact, require, same, shape_of
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


class _Window(NamedTuple):
    size: Dim
    reach: Dim
    stride: int
    before: int
    after: int


def _windows(site: Site, sizes: Shape, kernel: Shape) -> Iterator[_Window]:
    op, rank = site.op, len(sizes)
    require(rank > 0)
    explicit = op.get("auto_pad", "NOTSET") == "NOTSET"
    pads = (op.get("pads") if explicit else None) or (0,) * 2 * rank
    strides, dilations = (op.get(name) or (1,) * rank for name in ("strides", "dilations"))
    columns = zip(sizes, kernel, dilations, strides, pads[:rank], pads[rank:], strict=True)
    for size, taps, dilation, stride, before, after in columns:
        require(stride > 0 and dilation > 0)
        yield _Window(size, (taps - 1) * dilation + 1, stride, before, after)


def _pads_to_same(site: Site) -> bool:
    return site.op.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _positive(site: Site, sizes: list[Dim]) -> list[Dim]:
    require(all(size > 0 for size in sizes if isinstance(size, int)))
    site.at_least += [(size, 1) for size in sizes]
    return sizes


@shape_of("Conv ConvInteger QLinearConv", microsoft="FusedConv")
def _conv(site: Site) -> Shape:
    shape, weights = site.shape(), site.shape(site.op.weight_slot)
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


@shape_of("ConvTranspose")
def _conv_transpose(site: Site) -> Shape:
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


@shape_of("AveragePool LpPool MaxPool", microsoft="QLinearAveragePool")
def _pool(site: Site) -> Shape:
    if site.op.get("channels_last"):
        raise UnprovenError
    shape = site.shape()
    windows = _windows(site, shape[2:], site.op.get("kernel_shape"))
    return (*shape[:2], *(_pooled(site, window) for window in windows))


def _pooled(site: Site, window: _Window) -> Dim:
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
    return dims.maximum(count, dims.minimum(dims.ceildiv(room, stride) + 1, 1))


@shape_of("GlobalAveragePool GlobalLpPool GlobalMaxPool", microsoft="QLinearGlobalAveragePool")
def _global_pool(site: Site) -> Shape:
    shape = site.shape()
    require(len(shape) >= 2)
    ones = (1,) * (len(shape) - 2)
    return (shape[0], *ones, shape[-1]) if site.op.get("channels_last") else (*shape[:2], *ones)


@shape_of("Resize Upsample")
def _resize(site: Site) -> Shape:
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


@shape_of("GridSample")
def _grid_sample(site: Site) -> Shape:
    return (*site.shape(0)[:2], *site.shape(1)[1:-1])


@shape_of("STFT")
def _stft(site: Site) -> Shape:
    batch, samples = site.shape()[:2]
    [step] = site.items(1)
    [length] = site.items(3) if site.has(3) else site.shape(2)
    if not is_exact(step, length):
        return batch, site.guess(samples), site.guess(length), 2
    bins = dims.floordiv(length, 2) + 1 if site.op.get("onesided", 1) else length
    site.at_least.append((samples - length, 0))
    return batch, dims.floordiv(samples - length, step) + 1, bins, 2
