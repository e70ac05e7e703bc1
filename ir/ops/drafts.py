"""What a record has at hand to draw a random valid node, for checking rules, fuzzing and measuring."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array
from eopt.ir.graph import Attribute, Op, TensorType
from eopt.ir.onnx.schemas import NEWEST, schema_at
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import DTYPES, USUAL_DTYPES, converted, dtype_of

USUAL_RANKS = 0, 1, 1, 2, 2, 2, 3, 3, 4


class Misfit(Exception):
    """The choices made so far give no valid model."""


@dataclass(frozen=True)
class DrawnTensor:
    name: str
    type: TensorType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.sizes

    @property
    def rank(self) -> int:
        return len(self.type.sizes)

    def like(self, shape: Sequence[int]) -> Request:
        return Request(self.type.dtype, tuple(shape))


@dataclass(frozen=True)
class Request:
    """What a reader would like an operand to be. `is_sizes` marks a value that spells a shape."""

    dtype: int = 0
    shape: tuple[int, ...] | None = None
    value: Array | None = None
    is_sizes: bool = False

    @staticmethod
    def of(values: object, dtype: int = TensorProto.INT64, *, is_sizes: bool = False) -> Request:
        value = converted(values, dtype)
        return Request(dtype_of(value), value.shape, value, is_sizes)


class Draft(ABC):
    """A node being filled in. A record only proposes: where a rule's pattern has a term, that comes back.

    `request` is for the node's result, and `dtype` is the type to use where nothing else decides.
    """

    op: Op
    arity: int
    is_variadic: bool
    request: Request
    dtype: int
    choices: random.Random

    def fill_in(self, draw: Callable[[Draft], None], attributes: Mapping[str, Attribute]) -> None:
        try:
            draw(self)
        except (IndexError, TypeError, ValueError, ZeroDivisionError):  # a pattern forced another rank
            raise Misfit from None
        for name, value in attributes.items():
            self.attribute(name, value)

    @abstractmethod
    def shape(self, ranks: Sequence[int] = USUAL_RANKS) -> tuple[int, ...]: ...

    @abstractmethod
    def operand(self, slot: int, request: Request, chance: float = 0.6) -> DrawnTensor | None:
        """An optional operand is there with this `chance`."""

    @abstractmethod
    def members(self) -> list[Callable[[Request], DrawnTensor]]:
        """For each operand of a variadic operator, the function that draws it."""

    @abstractmethod
    def has_attribute(self, name: str) -> bool: ...

    @abstractmethod
    def attribute(self, name: str, *proposals: Attribute | None) -> Any: ...

    def allowed_dtype(self, slot: int, wanted: int) -> int:
        schema = schema_at(self.op.domain, self.op.name, NEWEST)
        names = schema.inputs[slot].types if schema else set()
        allowed = [
            d for d in (*USUAL_DTYPES, *DTYPES) if f"tensor({TensorProto.DataType.Name(d).lower()})" in names
        ]
        return wanted if wanted in allowed or not allowed else self.choices.choice(allowed)

    def required(self, slot: int, request: Request) -> DrawnTensor:
        if (tensor := self.operand(slot, request, chance=1)) is None:
            raise Misfit
        return tensor

    def all_of(self, slot: int, *requests: Request) -> None:
        """Required operands from this slot on."""
        for offset, request in enumerate(requests):
            self.required(slot + offset, request)

    def scales(self, *slots: int) -> None:
        """A scale in each of these slots, and a zero point of the requested type after it."""
        for slot in slots:
            scale = Request.of(self.choices.uniform(0.3, 1), TensorProto.FLOAT)
            self.all_of(slot, scale, Request.of(0, self.request.dtype))

    def of_bytes(self) -> None:
        """Makes the node one on 8-bit integers."""
        self.request = Request(self.choices.choice([TensorProto.UINT8, TensorProto.INT8]))

    def first(self, ranks: Sequence[int] = (), shape: Sequence[int] | None = None) -> DrawnTensor:
        """The first operand: like the requested result, unless that has none of these ranks."""
        shape = self.request.shape if shape is None else shape
        if shape is None or (ranks and len(shape) not in ranks):
            shape = self.shape(ranks) if ranks else self.shape()
        changes_type = any(
            self.op.kind in t for t in (traits.CONVERSION, traits.COMPARISON, traits.READS_SHAPE)
        )
        wanted = self.dtype if changes_type else self.request.dtype or self.dtype
        return self.required(0, Request(self.allowed_dtype(0, wanted), tuple(shape)))

    def image(self) -> DrawnTensor:
        """A first operand with a batch, channels and one or two axes that a window can slide along."""
        if len(self.request.shape or ()) in (3, 4):
            return self.first()
        return self.first(shape=self.image_shape())

    def image_shape(self) -> tuple[int, ...]:
        lengths = self.choices.choice([(1, 2, 3), (3, 4, 5), (7, 8, 9, 12, 13)])
        return (*self.shape([2]), *self.choices.choices(lengths, k=self.choices.randint(1, 2)))

    def indices(self, shape: Sequence[int], size: int) -> Request:
        count, choices = math.prod(shape), self.choices
        values = choices.choices(range(-size * (choices.random() < 0.3), size), k=count)
        dtype = choices.choice([TensorProto.INT64] * 3 + [TensorProto.INT32])
        return Request.of(
            np.reshape(range(count) if count <= size and choices.random() < 0.3 else values, shape), dtype
        )

    def broadcast(self, shape: Sequence[int], may_grow: bool = True) -> tuple[int, ...]:
        """A shape that broadcasts with this one."""
        choices, way = self.choices, self.choices.random()
        if way < 0.3:
            return tuple(shape)
        if way < 0.45:
            return ()
        if way < 0.65 and len(shape) > 1:  # by channel, or by column
            by_channel = shape[1], *[1] * (len(shape) - 2)
            return choices.choice([by_channel, (1, *by_channel), (shape[-1],)])
        if way < 0.85 or not may_grow:
            return tuple(choices.choice([1, size]) for size in shape[choices.randint(0, len(shape)) :])
        widened = [self.shape([1])[0] if size == 1 else choices.choice([1, size]) for size in shape]
        return (*self.shape([0, 1] if len(shape) < 4 else [0]), *widened)

    def spelled(self, axis: int, rank: int) -> int:
        return axis - rank if self.choices.random() < 0.35 else axis

    def axis(self, rank: int) -> int:
        """Sets the `axis` attribute, and gives it counted from the front."""
        return int(self.attribute("axis", self.spelled(self.choices.randrange(rank), rank)) % rank)

    def some_axes(self, rank: int) -> list[int]:
        axes = self.choices.sample(range(rank), min(rank, self.choices.choice([1, 1, 1, 2, 2, rank])))
        return sorted(axes) if self.choices.random() < 0.7 else axes
