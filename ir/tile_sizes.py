"""The size of a Loop's tiles, which the graph computes from the sizes of each run.

A tile takes as many units of its axis as fit under a level of bytes. All tiles of a Loop have one size, so
the last repeats part of the one before. Of a few counts of trips, the one that repeats the least is taken.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from eopt.ir.builder import Builder, Computed
from eopt.ir.graph import TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Symbol

# With this many counts to choose from, under a tenth of the work is ever repeated.
_COUNTS = 8
# Each trip counts as one part in this many of a full tile, so a small gain buys no further trips.
_PARTS = 64


@dataclass(frozen=True)
class Sizing:
    """How an axis of `units` is cut, where one unit takes `unit_bytes` and a tile has a `halo` at each end.

    With `in_pairs`, no tile is a single unit unless the whole axis is. For every `growth` units that the axis
    has beyond the planned ones, the least tile gets one more.
    """

    units: Dim
    unit_bytes: Dim
    halo: int = 0
    in_pairs: bool = False
    growth: int = 0

    def fitted(self, units: ArrayLike, unit_bytes: ArrayLike, level: ArrayLike, floor: ArrayLike) -> Any:
        """The sizes that `TileSize.write` gives for these numbers, which broadcast."""

        def column(values: ArrayLike) -> NDArray[np.float64]:
            return np.asarray(values, np.float64)[..., None]

        last = np.maximum(column(units) - 1, 0)
        more = np.maximum(last - dims.estimate(self.units), 0) // self.growth if self.growth else 0
        most = np.maximum(column(level) // column(unit_bytes) - 2 * self.halo, column(floor) + more)
        counts = last // most + np.arange(1, _COUNTS + 1)
        sizes = np.maximum(last // counts, np.minimum(last, int(self.in_pairs))) + 1
        efforts = counts * (_PARTS * (sizes + 2 * self.halo) + most)
        best = np.minimum(efforts, np.finfo(np.float32).max).astype(np.float32).argmin(-1)
        return np.take_along_axis(sizes, best[..., None], -1)[..., 0]

    def size(self, level: int, floor: int) -> Dim:
        """For tiles of at most `level` bytes. Larger inputs do not shrink them below about `floor` units."""
        # A runtime takes declared sizes of one name to be equal, so the name follows from the formula.
        digest = hashlib.blake2s(repr((self, level, floor)).encode(), digest_size=5).hexdigest()
        size = TileSize(f"tile_{digest}", 0, 1, sizing=self, level=level, floor=floor)
        is_fixed = isinstance(self.unit_bytes, int) and (
            isinstance(self.units, int)
            or (max(level // self.unit_bytes - 2 * self.halo, floor) == 1 and not self.growth)
        )
        return size.at({}) if is_fixed else dims.from_atom(replace(size, estimate=size.at({})))


@dataclass(frozen=True, kw_only=True)
class TileSize(Computed):
    """At least 1, and at most the number of units if there are any."""

    sizing: Sizing
    level: int
    floor: int

    @property
    def operands(self) -> tuple[Dim, ...]:
        return self.sizing.units, self.sizing.unit_bytes

    def at(self, sizes: Mapping[str, int]) -> int:
        units, unit_bytes = (dims.evaluate(dim, sizes) for dim in self.operands)
        return int(self.sizing.fitted(float(units), float(max(unit_bytes, 1)), float(self.level), self.floor))

    def write(self, builder: Builder) -> str:
        sizing, ints, compute = self.sizing, builder.ints, builder.arithmetic
        last = builder.maximum(builder.size(sizing.units - 1), ints(0))
        most = compute("Div", ints(self.level), builder.size(sizing.unit_bytes))
        if sizing.halo:
            most = compute("Sub", most, ints(2 * sizing.halo))
        floor = ints(self.floor)
        if sizing.growth:
            beyond = builder.maximum(compute("Sub", last, ints(dims.estimate(sizing.units))), ints(0))
            floor = compute("Add", floor, compute("Div", beyond, ints(sizing.growth)))
        most = builder.maximum(most, floor)
        counts = compute("Add", compute("Div", last, most), ints(*range(1, _COUNTS + 1)))
        below = compute("Div", last, counts)
        if sizing.in_pairs:
            below = builder.maximum(below, builder.minimum(last, ints(1)))
        sizes = compute("Add", below, ints(1))
        widths = compute("Add", sizes, ints(2 * sizing.halo)) if sizing.halo else sizes
        efforts = compute("Mul", counts, compute("Add", compute("Mul", widths, ints(_PARTS)), most))
        # Not every runtime has an ArgMin for integers.
        real = builder.add("Cast", [efforts], TensorType(TensorProto.FLOAT, (_COUNTS,)), to=TensorProto.FLOAT)
        best = builder.add("ArgMin", [real], builder.types[last], axis=0, keepdims=1)
        return builder.add("Gather", [sizes, best], builder.types[last])


@dataclass(frozen=True, kw_only=True)
class Reach(Symbol):
    """A size that changes from trip to trip. Memory goes by the `most`, and work by the `mean`."""

    most: Dim
    mean: Dim

    def at(self, sizes: Mapping[str, int]) -> int:
        return dims.evaluate(self.most, sizes)


@memoized
def on_average(tensor: TensorType) -> TensorType:
    reaches = {
        s.name: s.mean for dim in tensor.shape or () for s in dims.symbols(dim) if isinstance(s, Reach)
    }
    if not reaches:
        return tensor
    return replace(tensor, shape=tuple(dims.substitute(dim, reaches) for dim in tensor.shape or ()))


@dataclass(frozen=True, kw_only=True)
class TripCount(Computed):
    """`units` over `size`, rounded up. Proofs may not know that an extent is never negative; this does."""

    units: Dim
    size: Dim

    @staticmethod
    def of(units: Dim, size: Dim, least: int = 0) -> Dim:
        if isinstance(size, int):
            return dims.maximum(dims.ceildiv(units, size), least) if least else dims.ceildiv(units, size)
        count = TripCount(f"{'some_' * least}trips_of_{size}", 0, least, units=units, size=size)
        return dims.from_atom(replace(count, estimate=count.at({})))

    @property
    def operands(self) -> tuple[Dim, ...]:
        return self.units, self.size

    def at(self, sizes: Mapping[str, int]) -> int:
        return -(-max(dims.evaluate(self.units, sizes), self.least) // dims.evaluate(self.size, sizes))

    def write(self, builder: Builder) -> str:
        count = builder.arithmetic("Div", builder.size(self.units + self.size - 1), builder.size(self.size))
        return builder.maximum(count, builder.ints(self.least)) if self.least else count
