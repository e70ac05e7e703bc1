"""Operands and attributes that are likely to be valid for each operator.

A recipe only proposes: where the pattern has a term or a literal, that is what comes back. An
operator with no recipe gets operands that broadcast, which serves all the elementwise ones.
layouts.py and layers.py hold the recipes for the others.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from onnx import TensorProto, defs

from eopt.ir.constants import Array
from eopt.ir.graph import Attribute, TensorType
from eopt.rules.checking.data import DTYPES, USUAL_DTYPES, converted, dtype_of
from eopt.rules.language.operators import Kind, Parameter, Signature
from eopt.rules.language.terms import Term

_STRINGS: dict[str, tuple[str, ...]] = {
    "approximate": ("none", "tanh"),
    "direction": ("LEFT", "RIGHT"),
    "coordinate_transformation_mode": ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    "nearest_mode": ("round_prefer_floor", "floor", "ceil"),
}


class Misfit(Exception):
    """The choices made so far give no valid model."""


@dataclass(frozen=True)
class Tensor:
    name: str
    type: TensorType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.sizes

    @property
    def rank(self) -> int:
        return len(self.type.sizes)

    def like(self, shape: Sequence[int]) -> Wish:
        return Wish(self.type.dtype, tuple(shape))


@dataclass(frozen=True)
class Wish:
    """What a consumer would like an operand to be. `is_sizes` marks a value that spells a shape."""

    dtype: int = 0
    shape: tuple[int, ...] | None = None
    value: Array | None = None
    is_sizes: bool = False

    @staticmethod
    def of(values: object, dtype: int = TensorProto.INT64, *, is_sizes: bool = False) -> Wish:
        value = converted(values, dtype)
        return Wish(dtype_of(value), value.shape, value, is_sizes)


class Draft(Protocol):
    """A node being filled in. `wish` is for its result, and `dtype` is the case's usual type."""

    signature: Signature
    wish: Wish
    dtype: int
    choices: random.Random

    def shape(self, ranks: Sequence[int] = ...) -> tuple[int, ...]: ...

    def operand(self, slot: int, wish: Wish, chance: float = ...) -> Tensor | None:
        """An optional operand that the pattern leaves open is there with this `chance`."""

    def members(self, slot: int) -> list[Term]: ...

    def member(self, slot: int, term: Term, wish: Wish) -> Tensor: ...

    def is_filled(self, slot: int) -> bool: ...

    def attribute(self, name: str, *proposals: Attribute | None) -> Any: ...


Recipe = Callable[[Draft], object]
RECIPES: dict[str, Recipe] = {}


def recipe(*kinds: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(kinds, function))
        return function

    return register


def complete(draft: Draft) -> None:
    """Runs the operator's recipe, and fills in what that leaves open."""
    try:
        RECIPES.get(draft.signature.kind, _broadcasting)(draft)
    except (IndexError, TypeError, ValueError, ZeroDivisionError):  # the pattern forced another rank
        raise Misfit from None
    for slot, parameter in enumerate(draft.signature.parameters):
        if not parameter.is_operand:
            draft.attribute(parameter.name, *_proposals(parameter))
        elif not draft.is_filled(slot):
            draft.operand(slot, Wish(allowed_dtype(draft, slot, draft.dtype), ()), chance=0)


def _proposals(parameter: Parameter) -> Sequence[Attribute | None]:
    name, default = parameter.name, parameter.default
    if name == "to":
        return (*USUAL_DTYPES, *DTYPES, *DTYPES)
    if parameter.kind is Kind.FLOAT:
        return (default or 1e-5, 0.01) if name == "epsilon" else (default or 1.0, default or 1.0, 0.5, 2.0)
    if parameter.kind is Kind.INT and name in _FLAGS:
        return default, 0, 1
    if parameter.kind is Kind.INT and parameter.required:
        return 1, 2
    return _STRINGS.get(name, (default,))


_FLAGS = frozenset(
    {"keepdims", "allowzero", "fmod", "exclusive", "reverse", "upper", "largest", "select_last_index"}
    | {"detect_negative", "detect_positive", "count_include_pad", "is_causal", "noop_with_empty_axes"}
)


def allowed_dtype(draft: Draft, slot: int, wanted: int) -> int:
    if draft.signature.domain:
        return wanted
    names = defs.get_schema(draft.signature.name).inputs[slot].types
    allowed = [
        d for d in (*USUAL_DTYPES, *DTYPES) if f"tensor({TensorProto.DataType.Name(d).lower()})" in names
    ]
    return wanted if wanted in allowed or not allowed else draft.choices.choice(allowed)


def first(draft: Draft, ranks: Sequence[int] = (), shape: Sequence[int] | None = None) -> Tensor:
    """The first operand: like the wished result, unless that has none of these ranks."""
    shape = draft.wish.shape if shape is None else shape
    if shape is None or (ranks and len(shape) not in ranks):
        shape = draft.shape(ranks) if ranks else draft.shape()
    wanted = draft.wish.dtype if draft.signature.kind not in _CHANGE_TYPE else 0
    return required(draft, 0, Wish(allowed_dtype(draft, 0, wanted or draft.dtype), tuple(shape)))


_CHANGE_TYPE = frozenset(
    {"Cast", "CastLike", "Shape", "Size", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)


def required(draft: Draft, slot: int, wish: Wish) -> Tensor:
    if (tensor := draft.operand(slot, wish, chance=1)) is None:
        raise Misfit
    return tensor


def broadcast(draft: Draft, shape: Sequence[int], may_grow: bool = True) -> tuple[int, ...]:
    """A shape that broadcasts with this one."""
    choices, way = draft.choices, draft.choices.random()
    if way < 0.3:
        return tuple(shape)
    if way < 0.45:
        return ()
    if way < 0.65 and len(shape) > 1:  # by channel, or by column
        return choices.choice(
            [(shape[1], *[1] * (len(shape) - 2)), (1, shape[1], *[1] * (len(shape) - 2)), (shape[-1],)]
        )
    if way < 0.85 or not may_grow:
        return tuple(choices.choice([1, size]) for size in shape[choices.randint(0, len(shape)) :])
    widened = [draft.shape([1])[0] if size == 1 else choices.choice([1, size]) for size in shape]
    return (*draft.shape([0, 1] if len(shape) < 4 else [0]), *widened)


def spelled(draft: Draft, axis: int, rank: int) -> int:
    return axis - rank if draft.choices.random() < 0.35 else axis


def axis_of(draft: Draft, rank: int) -> int:
    """Sets the `axis` attribute, and gives it counted from the front."""
    return int(draft.attribute("axis", spelled(draft, draft.choices.randrange(rank), rank)) % rank)


def some_axes(draft: Draft, rank: int) -> list[int]:
    count = min(rank, draft.choices.choice([1, 1, 1, 2, 2, rank]))
    axes = draft.choices.sample(range(rank), count)
    return sorted(axes) if draft.choices.random() < 0.7 else axes


def _broadcasting(draft: Draft) -> None:
    operands = [parameter for parameter in draft.signature.parameters if parameter.is_operand]
    if operands and operands[0].kind is Kind.OPERANDS:
        head, *rest = draft.members(0)
        x = draft.member(0, head, replace(draft.wish, value=None))
        for term in rest:
            draft.member(0, term, x.like(broadcast(draft, x.shape)))
    elif operands:
        x = first(draft)
        for slot in range(1, len(operands)):
            draft.operand(slot, Wish(allowed_dtype(draft, slot, x.type.dtype), broadcast(draft, x.shape)))
        if x.rank and any(parameter.name == "axis" for parameter in draft.signature.parameters):
            axis_of(draft, x.rank)


@recipe("Where")
def _where(draft: Draft) -> None:
    shape = draft.shape() if draft.wish.shape is None else draft.wish.shape
    required(draft, 0, Wish(TensorProto.BOOL, broadcast(draft, shape)))
    x = required(draft, 1, Wish(draft.wish.dtype or draft.dtype, broadcast(draft, shape)))
    required(draft, 2, x.like(broadcast(draft, shape)))


@recipe("Cast")
def _cast(draft: Draft) -> None:
    x = first(draft)
    draft.attribute("to", *[draft.wish.dtype or x.type.dtype] * (12 if draft.wish.dtype else 4), *DTYPES)


@recipe("CastLike")
def _cast_like(draft: Draft) -> None:
    first(draft)
    required(draft, 1, Wish(draft.wish.dtype or draft.choices.choice(USUAL_DTYPES)))


@recipe("Clip")
def _clip(draft: Draft) -> None:
    x = first(draft)
    draft.operand(1, x.like(()))
    draft.operand(2, x.like(()))


@recipe("Dropout")
def _dropout(draft: Draft) -> None:
    first(draft)
    draft.operand(1, Wish.of(0.5, TensorProto.FLOAT))
    draft.operand(2, Wish.of(False, TensorProto.BOOL), chance=0.2)
