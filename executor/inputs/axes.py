"""The dynamic axes of a model's inputs, and sizes to try for them.

A file does not say how its axes relate, so each choice of sizes has several variants, likeliest
first. Only running the model shows which of them it accepts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from eopt.ir.elements import numpy_dtype
from eopt.ir.errors import OptionError, unknown_name
from eopt.ir.shapes.symbols import declared_dtype, declared_shape, spelled

Sizes: TypeAlias = dict[str, int]
Shapes: TypeAlias = dict[str, tuple[int, ...]]

# Limits that keep a check affordable: the elements of a made-up input, and the guesses of one kind.
MAX_INPUT_ELEMENTS = 1 << 20
MAX_GUESSES = 12

_PRIMES = 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31
# Three tiles of 128 and a remainder; then what strided, windowed and audio models tend to need.
_LARGE = 389, 256, 224, 128, 61, 32, 16001
_MODERATE = 32, 64, 224, 4001


@dataclass(frozen=True)
class InputAxes:
    """An axis is a size or a name. A file's unnamed axes are named like `x:0`."""

    dtype: np.dtype[Any]
    axes: tuple[int | str, ...]
    has_rank: bool
    is_sequence: bool

    @staticmethod
    def of(name: str, declared: onnx.TypeProto) -> InputAxes | None:
        """None for a map, or any other input that is not made of tensors."""
        if declared.HasField("optional_type"):
            declared = declared.optional_type.elem_type
        is_sequence = declared.HasField("sequence_type")
        tensor = onnx.ValueInfoProto(type=declared.sequence_type.elem_type if is_sequence else declared)
        dtype, shape = declared_dtype(tensor), declared_shape(tensor)
        if not dtype:
            return None
        written: list[int | str] = [""] if shape is None else shape
        axes = tuple(f"{name}:{index}" if axis == "" else axis for index, axis in enumerate(written))
        return InputAxes(numpy_dtype(dtype), axes, shape is not None, is_sequence)


class Axes:
    """`masks` names the inputs that are masks."""

    def __init__(self, inputs: Mapping[str, InputAxes], masks: Collection[str]) -> None:
        self._inputs, self._masks = inputs, masks
        self._pinned: Sizes = {}
        self._places: dict[str, list[tuple[str, int]]] = {}
        self._by_position: dict[str, str] = {}
        for name, value in inputs.items():
            for index, axis in enumerate(value.axes):
                if isinstance(axis, str):
                    self._places.setdefault(axis, []).append((name, index))
                    self._by_position[f"{name}:{index}"] = axis

    def pin(self, name: str, sizes: Mapping[int, int]) -> None:
        """From now on, keeps some axes of an input, given by position, at these sizes."""
        axes = self._inputs[name].axes if name in self._inputs and self._inputs[name].has_rank else ()
        for index, size in sizes.items():
            if -len(axes) <= index < len(axes) and isinstance(axis := axes[index], str):
                self._pinned[axis] = size

    def check(self, dims: Mapping[str, int]) -> None:
        for name, size in dims.items():
            if name not in self._places and name not in self._by_position:
                raise unknown_name("input dimension", name, self._places)
            if not isinstance(size, int | np.integer) or size < 0:
                raise OptionError(f"the size of {name!r} must be a whole number of at least 0, not {size!r}")

    def shapes(self, sizes: Sizes) -> Shapes:
        return {
            name: tuple(sizes[axis] if isinstance(axis, str) else axis for axis in value.axes)
            for name, value in self._inputs.items()
        }

    def sizes(self, shapes: Shapes) -> Sizes:
        places = ((axis, name, index) for axis, found in self._places.items() for name, index in found)
        return {axis: shapes[name][index] for axis, name, index in places if index < len(shapes[name])}

    def at(self, dims: Mapping[str, int]) -> list[Sizes]:
        """Candidates with the given sizes, and small ones for the other axes."""
        dims = {
            name if name in self._places else self._by_position[name]: size for name, size in dims.items()
        }
        primes = self._primes(0) | dict.fromkeys(self._outer(), 1)
        return self._variants([primes, *(self._spread(1, size) for size in (*_MODERATE, 1))], dims)

    def around(self, sizes: Sizes, changed: Sizes) -> list[Sizes]:
        """Candidates with the `changed` sizes, and otherwise near these."""
        return self._variants(
            [sizes], {axis: size for axis, size in changed.items() if axis not in self._pinned}
        )

    def of(self, inputs: Collection[str]) -> list[str]:
        return [axis for axis, places in self._places.items() if any(name in inputs for name, _ in places)]

    def survey(self) -> list[list[Sizes]]:
        """Candidates for each of the kinds of size at which mistakes show, smallest first."""
        return [
            self._variants([self._spread(1, 1)], {}),
            self._variants([self._primes(0), *(self._spread(3, size) for size in _MODERATE)], {}),
            self._variants([self._primes(1)], {}),
            self._variants([self._affordable(size) for size in _LARGE], {}),
        ]

    def unequal(self, sizes: Sizes) -> Iterator[tuple[str, str, Shapes]]:
        """Each is an axis name, an input, and shapes in which only that input has another size there."""
        shapes = self.shapes(sizes)
        for axis, places in self._places.items():
            if len(places) > 1 and axis not in self._pinned:
                for (name, index), size in itertools.product(places[:MAX_GUESSES], (sizes[axis] + 2, 1)):
                    shape = (*shapes[name][:index], size, *shapes[name][index + 1 :])
                    if shape != shapes[name]:
                        yield axis, name, shapes | {name: shape}

    def measured_by(self, name: str, shapes: Shapes) -> int:
        """A size that fits whichever axis an input of lengths refers to."""
        own, outer = self._inputs[name].axes, self._outer()
        others = [
            (axis, size)
            for other, value in self._inputs.items()
            if len(value.axes) > len(own)
            for axis, size in zip(value.axes, shapes[other], strict=True)
            if axis not in own
        ]
        dynamic = [
            (axis, size) for axis, size in others if isinstance(axis, str) and axis not in self._pinned
        ]
        inner = [(axis, size) for axis, size in dynamic if axis not in outer]
        return min((size for _, size in inner or dynamic or others), default=_PRIMES[1])

    def _outer(self) -> Collection[str]:
        """The axes that look like a batch: first in an input, and not all that is dynamic."""
        free = [axis for axis in self._places if axis not in self._pinned]
        leading = [axis for axis in free if all(index == 0 for _, index in self._places[axis])]
        return dict.fromkeys(leading if len(leading) < len(free) else [])

    def _primes(self, skipped: int) -> Sizes:
        """Another prime for each name. Unnamed axes share theirs with those at the same position."""
        unnamed = {f"{name}:{index}": index for places in self._places.values() for name, index in places}
        groups: dict[int | str, int] = {}
        ranks = {axis: groups.setdefault(unnamed.get(axis, axis), len(groups)) for axis in self._places}
        return {axis: _PRIMES[(rank + skipped) % len(_PRIMES)] for axis, rank in ranks.items()}

    def _spread(self, outer: int, inner: int) -> Sizes:
        return dict.fromkeys(self._places, inner) | dict.fromkeys(self._outer(), outer)

    def _elements(self, sizes: Sizes) -> int:
        return max(map(math.prod, self.shapes(sizes).values()), default=0)

    def _affordable(self, size: int) -> Sizes:
        while size > 3 and self._elements(self._spread(2, size) | self._pinned) > MAX_INPUT_ELEMENTS:
            size = size * 3 // 4 | 1  # odd, so that tiles leave a remainder
        return self._spread(2, size)

    def _variants(self, choices: Sequence[Sizes], dims: Mapping[str, int]) -> list[Sizes]:
        fixed = self._pinned | dict(dims)
        related = (sizes for choice in choices for sizes in self._related(choice | fixed, fixed))
        return list({tuple(sizes.values()): sizes for sizes in related}.values())

    def _related(self, sizes: Sizes, fixed: Sizes) -> Iterator[Sizes]:
        """Variants of `sizes` in which the axes that are not fixed relate in the usual ways."""
        outer = self._outer()
        inner = [axis for axis in sizes if axis not in outer]

        def sums(totals: Sequence[str]) -> Iterator[Sizes]:
            triples = (
                (t, a, b) for t in totals for a, b in itertools.combinations(inner, 2) if t not in (a, b)
            )
            for total, first, second in itertools.islice(triples, MAX_GUESSES):
                if total not in fixed:
                    yield sizes | {total: sizes[first] + sizes[second]}
                for known, rest in (first, second), (second, first):
                    if total in fixed and rest not in fixed and sizes[total] >= sizes[known]:
                        yield sizes | {rest: sizes[total] - sizes[known]}

        def equal(axes: Collection[str]) -> Sizes:
            leader = next((axis for axis in axes if axis in fixed and axis not in self._pinned), None)
            free = [axis for axis in axes if axis not in fixed]
            return dict.fromkeys(free, sizes[leader or free[-1]]) if free else {}

        # A decoder's mask covers the cached tokens and the new ones, whatever its axis is called.
        yield from sums(
            [axis for axis in inner if all(name in self._masks for name, _ in self._places[axis])]
        )
        totals = {axis: spelled(axis, sizes) for axis in sizes if axis not in fixed}
        yield sizes | {axis: total for axis, total in totals.items() if isinstance(total, int)}
        yield sizes | equal(outer)
        yield from sums(inner)
        yield sizes | equal(outer) | equal(inner)
        # A batch as large as a length can be more than any machine holds.
        if self._elements(cube := sizes | equal(list(sizes))) <= max(
            self._elements(sizes), MAX_INPUT_ELEMENTS
        ):
            yield cube
