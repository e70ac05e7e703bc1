"""Functions that build small tensors for a rule. Where one gives nothing, the rule does not apply."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import TensorProto, helper

from eopt.ir.constants import KNOWN_ELEMENTS, Constant, ints
from eopt.ir.dims import Dim, lower_bound
from eopt.ir.graph import TensorType

Built: TypeAlias = Constant | TensorType | None


@dataclass(frozen=True)
class Function:
    """`build` takes the types of the Tensor arguments, and numbers for the others."""

    sorts: tuple[str, ...]
    build: Callable[..., Built]


FUNCTIONS: dict[str, Function] = {}


def _function(name: str, *sorts: str) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
    def register(build: Callable[..., Built]) -> Callable[..., Built]:
        FUNCTIONS[name] = Function(sorts, build)
        return build

    return register


def vector(items: Sequence[Dim]) -> Built:
    if len(items) > KNOWN_ELEMENTS:
        return None
    numbers = [item for item in items if isinstance(item, int)]
    if len(numbers) == len(items):
        return ints(numbers)
    return TensorType(TensorProto.INT64, (len(items),), tuple(items))


def runs(items: Sequence[Dim]) -> list[tuple[Dim, ...]]:
    """A vector in pieces: each symbolic item alone, and the constants between them together."""
    groups = itertools.groupby(enumerate(items), lambda entry: -1 if isinstance(entry[1], int) else entry[0])
    return [tuple(item for _, item in group) for _, group in groups]


@_function("no-ints")
def _no_ints() -> Built:
    return ints([])


@_function("prepend", "i64", "Tensor")
def _prepend(first: int, rest: TensorType) -> Built:
    return None if rest.items is None else vector((first, *rest.items))


@_function("int", "i64")
def _int(value: int) -> Built:
    return ints(value)


@_function("like", "Tensor", "f64")
def _like(tensor: TensorType, value: float) -> Built:
    if tensor.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        return None
    with np.errstate(all="ignore"):
        return Constant.of(np.array(value).astype(helper.tensor_dtype_to_np_dtype(tensor.dtype)))


@_function("shape-vector", "Tensor")
def _shape_vector(tensor: TensorType) -> Built:
    return None if tensor.shape is None else vector(tensor.shape)


@_function("piece", "Tensor", "i64")
def _piece(tensor: TensorType, index: int) -> Built:
    pieces = runs(tensor.items or ())
    return vector(pieces[index]) if 0 <= index < len(pieces) else None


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
