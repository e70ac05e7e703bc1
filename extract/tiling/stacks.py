"""A tensor that lives as its tiles, from the loop that makes it to those that read it.

A Scan writes each tile straight into its place in a stack, where a Loop would hold all of them twice. Unlike
a sequence, a stack needs no opset above 11, and its readers may take tiles of any other size and overlap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from eopt.ir.builder import ALLOWZERO_SINCE, SIZE, Builder, resized
from eopt.ir.elements import byte_size
from eopt.ir.graph import Shape, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

# Gather copies a row at a time, so only rows of this many bytes make it faster than slicing twice.
_GATHERED_ROW_BYTES = 64


def has_long_rows(tensor: TensorType, axis: int) -> bool:
    return byte_size(tensor.dtype, math.prod(tensor.sizes[axis + 1 :])) >= _GATHERED_ROW_BYTES


def keeps_layout(tensor: TensorType, axis: int, opset: int) -> bool:
    """Whether tiles are stacked as they are. If not, their tiled axis is moved to the front.

    Without `allowzero`, a Reshape cannot take apart the axes behind if one of them may be empty.
    """
    behind = (tensor.shape or ())[axis + 1 :]
    can_part = opset >= ALLOWZERO_SINCE or len(behind) == 1 or all(dims.at_most(1, dim) for dim in behind)
    return axis > 0 and has_long_rows(tensor, axis) and can_part


def stacked_tile(body: Builder, tile: str, axis: int, start: str, end: str, length: Dim) -> str:
    """The tile's rows from `start` to `end`. The last is repeated up to the `length` of all tiles."""
    rows = body.arithmetic("Add", body.range(body.ints(0), body.size(length), length), start)
    rows = body.minimum(rows, body.arithmetic("Sub", end, body.ints(1)))
    return body.add("Gather", [tile, rows], resized(body.types[tile], axis, length), axis=axis)


def moved_axis(builder: Builder, source: str, axis: int, to: int, name: str = "") -> str:
    tensor = builder.types[source]
    order = list(range(len(shape := tensor.shape or ())))
    order.insert(to, order.pop(axis))
    result = TensorType(tensor.dtype, tuple(shape[index] for index in order))
    return builder.add("Transpose", [source], result, name, perm=tuple(order))


@dataclass(frozen=True)
class TileStack:
    """`flat` has the tiles of the `whole`, each `length` long. `starts` is from `_line_starts`."""

    whole: TensorType
    axis: int
    length: Dim
    flat: tuple[str, TensorType]
    starts: tuple[str, TensorType] | None

    @staticmethod
    def of(builder: Builder, tiles: str, whole: TensorType, axis: int, length: Dim) -> TileStack:
        trips, *tile = builder.types[tiles].shape or ()
        if not keeps_layout(whole, axis, builder.opset):
            # A size that is 0 at run time finds a 0 at its own position. If it were the only one to be
            # computed, the runtime would write -1 for it, and fail on an empty tensor.
            spaced = TensorType(whole.dtype, (1, trips * length, *tile[1:]))
            sizes = [builder.minimum(builder.size(trips), builder.ints(1)), builder.size(trips * length)]
            copied = [builder.ints(*[0] * len(tile[1:]))] * (len(tile) > 1)
            target = builder.add(
                "Concat", [*sizes, *copied], TensorType(SIZE.dtype, (1 + len(tile),)), axis=0
            )
            merged = TensorType(whole.dtype, (trips * length, *tile[1:]))
            flat = builder.add(
                "Squeeze", [builder.add("Reshape", [tiles, target], spaced), builder.ints(0)], merged
            )
            return TileStack(whole, axis, length, (flat, merged), None)
        merged = TensorType(
            whole.dtype, (trips * dims.product(tile[: axis + 1]), dims.product(tile[axis + 1 :]))
        )
        flat = builder.add("Flatten", [tiles], merged, axis=axis + 2)
        starts = _line_starts(builder, tuple(tile[:axis]), length)
        return TileStack(whole, axis, length, (flat, merged), (starts, builder.types[starts]))

    def rows(self, builder: Builder, start: str, end: str, extent: Dim, name: str = "") -> str:
        """What a Slice of the whole would give."""
        (flat, builder.types[flat]), result = self.flat, resized(self.whole, self.axis, extent)
        if self.starts is None:
            part = builder.slice(flat, 0, start, end, extent, "" if self.axis else name)
            return moved_axis(builder, part, 0, self.axis, name) if self.axis else part
        (starts, builder.types[starts]), shape = self.starts, result.shape or ()
        ahead, behind, compute = shape[: self.axis], shape[self.axis + 1 :], builder.arithmetic
        rows, length = builder.range(start, end, extent), builder.size(self.length)
        tiles = compute("Div", rows, builder.maximum(length, builder.ints(1)))
        skipped = compute("Mul", tiles, builder.size((dims.product(ahead) - 1) * self.length))
        lines = builder.add(
            "Add", [starts, compute("Add", rows, skipped)], TensorType(SIZE.dtype, (*ahead, extent))
        )
        if len(behind) == 1:
            return builder.add("Gather", [flat, lines], result, name)
        found = builder.add(
            "Gather", [flat, lines], TensorType(result.dtype, (*ahead, extent, dims.product(behind)))
        )
        is_exact = int(builder.opset >= ALLOWZERO_SINCE)
        return builder.add("Reshape", [found, builder.vector(shape)], result, name, allowzero=is_exact)

    def join(self, builder: Builder, name: str) -> None:
        extent = (self.whole.shape or ())[self.axis]
        self.rows(builder, builder.ints(0), builder.size(extent), extent, name)


def _line_starts(builder: Builder, ahead: Shape, length: Dim) -> str:
    """For each place along the axes `ahead`, its first row in a tile, with a last axis of 1."""
    total = builder.ints(0)
    for axis, size in enumerate(ahead):
        places = builder.range(builder.ints(0), builder.size(size), size)
        stride = builder.size(dims.product(ahead[axis + 1 :]) * length)
        starts = builder.add("Mul", [places, stride], builder.types[places])
        if axis:
            starts = builder.add("Add", [total, starts], TensorType(SIZE.dtype, ahead[: axis + 1]))
        total = builder.add(
            "Unsqueeze", [starts, builder.ints(axis + 1)], TensorType(SIZE.dtype, (*ahead[: axis + 1], 1))
        )
    return total
