"""Functions that build tensors for a rule. Where one gives nothing, the rule does not apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import KNOWN_ELEMENTS, Constant, ints
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import TensorType
from eopt.ir.shapes.dims import Dim, divide, lower_bound, product
from eopt.ir.weights import narrowed

Built: TypeAlias = Constant | TensorType | None

# What a function is given for `none`.
OMITTED = TensorType(shape=(0,), items=())


@dataclass(frozen=True)
class TensorFunction:
    """`build` takes the types of the Tensor arguments, and numbers for the others."""

    sorts: tuple[str, ...]
    build: Callable[..., Built]


FUNCTIONS: dict[str, TensorFunction] = {}


def _function(name: str, *sorts: str) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
    def register(build: Callable[..., Built]) -> Callable[..., Built]:
        FUNCTIONS[name] = TensorFunction(sorts, build)
        return build

    return register


def vector(items: Sequence[Dim]) -> Built:
    if len(items) > KNOWN_ELEMENTS:
        return None
    numbers = [item for item in items if isinstance(item, int)]
    if len(numbers) == len(items):
        return ints(numbers)
    return TensorType(TensorProto.INT64, (len(items),), tuple(items))


@_function("no-ints")
def _no_ints() -> Built:
    return ints([])


@_function("prepend", "i64", "Tensor")
def _prepend(first: int, rest: TensorType) -> Built:
    return None if rest.items is None else vector((first, *rest.items))


@_function("int", "i64")
def _int(value: int) -> Built:
    return ints(value)


@_function("repeat", "i64", "i64")
def _repeat(value: int, count: int) -> Built:
    return ints([value] * count) if 0 <= count <= KNOWN_ELEMENTS else None


@_function("count-up", "i64")
def _count_up(count: int) -> Built:
    return ints(range(count)) if 0 <= count <= KNOWN_ELEMENTS else None


@_function("joined", "Tensor", "Tensor")
def _joined(first: TensorType, second: TensorType) -> Built:
    return None if first.items is None or second.items is None else vector(first.items + second.items)


@_function("or-else", "Tensor", "Tensor")
def _or_else(optional: TensorType, default: TensorType) -> Built:
    items = (default if optional is OMITTED else optional).items
    return None if items is None else vector(items)


@_function("like", "Tensor", "f64")
def _like(tensor: TensorType, value: float) -> Built:
    if tensor.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        return None
    with np.errstate(all="ignore"):
        return Constant.of(np.array(value).astype(numpy_dtype(tensor.dtype)))


@_function("floored", "Tensor", "f64")
def _floored(tensor: TensorType, floor: float) -> Built:
    """A stored or known tensor with `floor` for each -inf, if it has any."""
    if tensor.constant is None or tensor.dtype == TensorProto.STRING:
        return None
    array = tensor.constant.array()
    found = array == -np.inf
    return Constant.of(np.where(found, np.array(floor).astype(array.dtype), array)) if found.any() else None


@_function("eopt/narrowed", "Tensor")
def _narrowed(tensor: TensorType) -> Built:
    return tensor.constant and narrowed(tensor.constant)


@_function("shape-vector", "Tensor")
def _shape_vector(tensor: TensorType) -> Built:
    return None if tensor.shape is None else vector(tensor.shape)


@_function("last-sizes", "Tensor", "i64")
def _last_sizes(tensor: TensorType, count: int) -> Built:
    return vector(tensor.shape[-count:]) if tensor.shape and 0 < count <= len(tensor.shape) else None


@_function("stretch", "Tensor", "i64", "i64")
def _stretch(tensor: TensorType, start: int, end: int) -> Built:
    items = tensor.items or ()
    return vector(items[start:end]) if 0 <= start < end <= len(items) else None


@_function("reshape-target", "Tensor", "Tensor")
def _reshape_target(source: TensorType, result: TensorType) -> Built:
    """A constant that reshapes `source` like `result` at every size, with 0 for "as it is"."""
    if source.shape is None or result.shape is None:
        return None
    target = [
        dim if isinstance(dim, int) and dim > 0 else 0 if source.shape[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result.shape)
    ]
    # Beside an axis that may be empty, -1 has no single value.
    may_be_empty = any(
        entry == 0 and lower_bound(dim) < 1 for entry, dim in zip(target, result.shape, strict=True)
    )
    return None if target.count(-1) > 1 or (-1 in target and may_be_empty) else vector(target)


def _axes(listed: TensorType, rank: int) -> list[int] | None:
    """Known and distinct axes, counted from the front."""
    items = listed.items or ()
    axes = [item % rank for item in items if isinstance(item, int) and -rank <= item < rank]
    return axes if listed.items is not None and len(set(axes)) == len(items) else None


@_function("distinct-axes", "Tensor", "i64")
def _distinct_axes(listed: TensorType, rank: int) -> Built:
    axes = _axes(listed, rank)
    return None if axes is None else ints(axes)


@_function("inverse", "Tensor")
def _inverse(perm: TensorType) -> Built:
    axes = _axes(perm, perm.elements)
    return None if axes is None or perm is OMITTED else ints([axes.index(axis) for axis in range(len(axes))])


@_function("permuted", "Tensor", "Tensor")
def _permuted(tensor: TensorType, perm: TensorType) -> Built:
    if tensor.items is None or (axes := _axes(perm, len(tensor.items))) is None:
        return None
    return vector([tensor.items[axis] for axis in axes]) if len(axes) == len(tensor.items) else None


def added_axes(short: TensorType, long: TensorType) -> list[int] | None:
    """The axes of size 1 that `long` has beyond those of `short`, if that is all the difference."""
    if short.shape is None or long.shape is None:
        return None
    added: list[int] = []
    for axis, dim in enumerate(long.shape):
        matched = axis - len(added)
        if short.shape[matched : matched + 1] != (dim,):
            added.append(axis)
    fits = len(long.shape) - len(added) == len(short.shape) and all(long.shape[axis] == 1 for axis in added)
    return added if added and fits else None


@_function("added-axes", "Tensor", "Tensor")
def _added_axes(short: TensorType, long: TensorType) -> Built:
    return None if (added := added_axes(short, long)) is None else ints(added)


def remaining_perm(perm: Sequence[int], dropped: Sequence[int]) -> tuple[int, ...]:
    """What `perm` does to the axes that are left once those in `dropped` are gone."""
    kept = [axis for axis in perm if axis not in dropped]
    return tuple(map(sorted(kept).index, kept))


@_function("eopt/remaining-perm", "Tensor", "Tensor")
def _remaining_perm(perm: TensorType, dropped: TensorType) -> Built:
    order, gone = _axes(perm, perm.elements), _axes(dropped, perm.elements)
    return ints(remaining_perm(order, gone)) if order and gone else None


@_function("squeezed-perm", "Tensor", "Tensor")
def _squeezed_perm(tensor: TensorType, perm: TensorType) -> Built:
    """What `perm` does to the tensor's axes, leaving out those of size 1."""
    if tensor.shape is None or (axes := _axes(perm, len(tensor.shape))) is None:
        return None
    kept = [axis for axis in axes if tensor.shape[axis] != 1]
    return ints([sorted(kept).index(axis) for axis in kept])


@_function("unmerged-perm", "Tensor", "Tensor", "Tensor")
def _unmerged_perm(source: TensorType, merged: TensorType, perm: TensorType) -> Built:
    """What `perm` does to the axes of `source`, if each axis of `merged` is a run of them."""
    if source.shape is None or not merged.shape or (axes := _axes(perm, len(merged.shape))) is None:
        return None
    bounds = [0]
    for dim in merged.shape:
        ends = range(bounds[-1], len(source.shape) + 1)
        if not (fitting := [end for end in ends if product(source.shape[bounds[-1] : end]) == dim]):
            return None
        bounds.append(fitting[-1])
    order = [part for axis in axes for part in range(bounds[axis], bounds[axis + 1])]
    return ints(order) if len(order) == len(source.shape) else None


@_function("window-pads", "Tensor", "Tensor", "Tensor", "Tensor")
def _window_pads(source: TensorType, pads: TensorType, axes: TensorType, own: TensorType) -> Built:
    """A window's `own` pads plus those of a Pad of `source`, if that only widens spatial axes."""
    if source.shape is None or pads.constant is None or own.items is None:
        return None
    rank = len(source.shape)
    listed = list(range(rank)) if axes is OMITTED else _axes(axes, rank)
    if listed is None or pads.elements != 2 * len(listed) or len(own.items) not in (0, 2 * (rank - 2)):
        return None
    added = np.zeros((2, rank), np.int64)
    added[:, listed] = pads.constant.array().reshape(2, len(listed))
    if added[:, :2].any() or (added < 0).any():
        return None
    return ints((added[:, 2:].ravel() + np.array(own.items or 0, np.int64)).tolist())


@_function("channel-count", "Tensor", "Tensor")
def _channel_count(operand: TensorType, layer: TensorType) -> Built:
    """[C] for a layer of C channels, if the operand broadcasts against it and varies along no other axis."""
    if operand.shape is None or layer.shape is None or len(layer.shape) < max(len(operand.shape), 2):
        return None
    count = layer.shape[1]
    aligned = enumerate(operand.shape, len(layer.shape) - len(operand.shape))
    fits = all(dim == 1 or (axis, dim) == (1, count) for axis, dim in aligned)
    return ints([count]) if fits and isinstance(count, int) and count else None


@_function("eopt/feature-count", "Tensor", "Tensor")
def _feature_count(operand: TensorType, layer: TensorType) -> Built:
    """As `channel-count`, for the last axis."""
    if operand.shape is None or not layer.shape or len(layer.shape) < len(operand.shape):
        return None
    count = layer.shape[-1]
    fits = all(dim == 1 for dim in operand.shape[:-1]) and operand.shape[-1:] in ((), (1,), (count,))
    return ints([count]) if fits and isinstance(count, int) and count else None


@_function("eopt/reciprocals", "Tensor")
def _reciprocals(tensor: TensorType) -> Built:
    """Of a stored or known tensor, if no element is so large or small that a product could overflow."""
    if tensor.constant is None or tensor.dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        return None
    array = tensor.constant.array()
    return Constant.of(np.asarray(1 / array)) if ((abs(array) > 1e-6) & (abs(array) < 1e6)).all() else None


@_function("eopt/scales", "Tensor", "Tensor", "Tensor")
def _scales(source: TensorType, result: TensorType, axes: TensorType) -> Built:
    """The float32 ratios of the sizes along `axes`, if they are constant and give those sizes back."""
    if source.shape is None or result.shape is None or len(source.shape) != len(result.shape):
        return None
    listed = list(range(len(source.shape))) if axes is OMITTED else _axes(axes, len(source.shape))
    ratios = [_ratio(source.shape[axis], result.shape[axis]) for axis in listed or ()]
    return Constant.of(np.array(ratios, np.float32)) if ratios and all(ratios) else None


def _ratio(before: Dim, after: Dim) -> float | None:
    if isinstance(before, int) and isinstance(after, int) and before:
        ratio = np.float32(after) / np.float32(before)
        return float(ratio) if int(ratio * np.float32(before)) == after else None
    if isinstance(times := divide(after, before), int):
        return times
    parts = divide(before, after)
    return 1 / parts if isinstance(parts, int) and parts.bit_count() == 1 else None
