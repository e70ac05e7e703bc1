"""Made-up inputs for a model, with values that suit each input's role."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from eopt.executor.inputs.axes import Axes, InputAxes, Shapes, Sizes
from eopt.executor.inputs.roles import Role, find_roles
from eopt.executor.room import require_room
from eopt.executor.sessions import Feeds
from eopt.ir.constants import Array
from eopt.ir.errors import OptionError
from eopt.ir.graph import Model

_Purpose: TypeAlias = Literal[
    "words", "mask", "flags", "floats", "positions", "ids", "lengths", "keys", "unknown"
]


@dataclass(frozen=True)
class Sample:
    feeds: Feeds
    sizes: Sizes

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes.items()) or "the fixed sizes"


class Sampler:
    def __init__(self, model: Model) -> None:
        self._roles = find_roles(model)
        inputs = {name: InputAxes.of(name, model.graph.declared[name].type) for name in self._roles}
        self._inputs = {name: value for name, value in inputs.items() if value is not None}
        self._purposes = {
            name: _purpose(name, value, self._roles[name]) for name, value in self._inputs.items()
        }
        self.axes = Axes(
            self._inputs, {name for name, purpose in self._purposes.items() if purpose == "mask"}
        )
        for name, role in self._roles.items():
            self.axes.pin(name, role.demanded)

    def given(self, feeds: Feeds) -> Sample:
        """The sample that a user's own inputs make."""
        return Sample(
            feeds, self.axes.sizes({name: getattr(value, "shape", ()) for name, value in feeds.items()})
        )

    def candidates(self, choices: Sequence[Sizes], seed: int) -> Iterator[Sample]:
        """A sample for each choice of sizes; then again, with safer values for unknown integers."""
        fills = (None, 1, 0) if "unknown" in self._purposes.values() else (None,)
        for fill, sizes in itertools.product(fills, choices):
            yield self.draw(self.axes.shapes(sizes), sizes, seed, fill)

    def draw(self, shapes: Shapes, sizes: Sizes, seed: int, fill: int | None = None) -> Sample:
        """`fill` is the value for integers of unknown purpose, which are otherwise small and random."""
        if missing := [name for name in self._roles if name not in self._inputs]:
            raise OptionError(
                f"cannot make up a value for input {missing[0]!r}, which is no tensor; give inputs"
            )
        # Values are drawn in 64 bits, and then converted.
        require_room(
            sum(math.prod(shapes[n]) * (8 + v.dtype.itemsize) for n, v in self._inputs.items()), "the inputs"
        )
        rng = np.random.default_rng(seed)

        def values(name: str) -> Array:
            role, shape = self._roles[name], shapes[name]
            match self._purposes[name]:
                case "words":
                    return _pick(role.words or ["one", "two", "three words in all"], shape, rng)
                case "keys":
                    return _pick(role.keys, shape, rng)
                case "mask":
                    return _mask(shape)
                case "flags":  # successive seeds take both ways
                    return np.full(shape, seed % 2 == 0)
                case "floats":
                    return _floats(role, shape, rng)
                case "positions":
                    return np.broadcast_to(np.arange(shape[-1]) % self._limit(name, sizes), shape)
                case "ids":
                    return rng.integers(0, self._limit(name, sizes), shape)
                case "lengths":
                    longest = self.axes.measured_by(name, shapes)
                    return np.maximum(longest - np.arange(math.prod(shape)) % 3, min(longest, 1)).reshape(
                        shape
                    )
                case "unknown":
                    return rng.integers(1, 4, shape) if fill is None else np.full(shape, fill)

        feeds: dict[str, Any] = {}
        for name, value in self._inputs.items():
            arrays = [np.array(values(name), value.dtype, order="C") for _ in range(1 + value.is_sequence)]
            feeds[name] = arrays if value.is_sequence else arrays[0]
        return Sample(feeds, sizes)

    def is_fixed_number(self, name: str) -> bool:
        """Whether an input is one number that need not change with the sizes."""
        is_lone = name in self._inputs and self._inputs[name].axes in ((), (1,))
        return is_lone and self._purposes[name] not in ("lengths", "positions")

    def silenced(self, feeds: Feeds) -> set[str]:
        """The products of noise that these inputs turn into zeros."""
        return {
            product
            for name, role in self._roles.items()
            for product, index in role.noise_gates.items()
            if not np.any(feeds[name][index] if role.is_setting else feeds[name])
        }

    def _limit(self, name: str, sizes: Sizes) -> int:
        """The first value that is too large for an input's type, or for an axis that it indexes."""
        extents = (
            sizes.get(axis, 1) if isinstance(axis, str) else axis for axis in self._roles[name].indexes
        )
        return max(min([*extents, int(np.iinfo(self._inputs[name].dtype).max)]), 1)


def _purpose(name: str, value: InputAxes, role: Role) -> _Purpose:
    """The graph decides where it can. Names only settle what it leaves open."""
    kind, name = value.dtype.kind, name.lower()
    if kind == "O":
        return "words"
    if kind == "b":
        return "mask" if value.axes not in ((), (1,)) else "flags"
    if kind not in "iu":
        # Floats reach `1 - x` for many reasons other than being a mask.
        return "mask" if value.axes and "mask" in name else "floats"
    if value.axes and (role.is_position or "position" in name):
        return "positions"
    if role.indexes:
        return "ids"
    if role.is_length:
        return "lengths"
    if role.keys:
        return "keys"
    if value.axes and (role.is_mask or "mask" in name):
        return "mask"
    if re.search(r"len(gth)?s?$", name):
        return "lengths"
    return "ids" if value.dtype.itemsize == 1 else "unknown"  # bytes are pixels or quantized data


def _pick(options: Sequence[int] | Sequence[str], shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return np.asarray(np.array(options, object)[rng.integers(0, len(options), shape)], object)


def _mask(shape: tuple[int, ...]) -> Array:
    """Ones, but for some padding at the end of the last row."""
    mask = np.ones(shape, np.int8)
    if mask.size and shape[-1] > 2:
        mask.reshape(-1)[-max(shape[-1] // 8, 1) :] = 0
    return mask


def _floats(role: Role, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    is_setting = role.is_setting and len(shape) == 1
    if not is_setting and math.prod(shape) != 1:
        return rng.standard_normal(shape, np.float32)
    # A lone number is often a rate, a scale or a temperature, so it is positive and near one.
    values = np.asarray(rng.uniform(0.75, 1.25, shape))
    # Without noise, two models can be compared.
    np.put(values, list(role.noise_gates.values()), 0, mode="wrap")
    return values
