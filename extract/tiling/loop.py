"""Writes a region as a Loop over tiles, right at every extent.

A Loop stacks results of one shape. So the last tile moves back until it is full, and the part that
it repeats is cut out afterwards. An extent under one tile is one smaller tile; an empty one, none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eopt.extract.tiling.body import TileBody
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.stacks import TileStack, has_long_rows
from eopt.extract.tiling.tile import write_tile
from eopt.extract.tiling.trips import TripUnroller
from eopt.ir.builder import ALLOWZERO_SINCE, SIZE, Builder, resized
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tile_sizes import TripCount


class Extents(NamedTuple):
    """In units: what a tile keeps, and its `width` with the halo."""

    trips: Dim
    kept: Dim
    width: Dim


def extents(region: Region, size: Dim) -> Extents:
    """The body runs only if there is a unit, or a whole tile of them if tiles divide the extent."""
    fits = not isinstance(size, int) or dims.divide(region.units, size) is not None
    kept = size if fits else dims.minimum(size, region.units)
    width = dims.minimum(size + 2 * region.halo, region.units) if region.halo else kept
    return Extents(TripCount.of(region.units, size), kept, width)


def trimming_copies(result: TensorType, axis: int) -> int:
    """How often a result is copied to cut out what the last tile repeats."""
    return 1 if has_long_rows(result, axis) else 2


def loop_body(
    outer: Builder, region: Region, size: Dim, stacks: Mapping[str, TileStack]
) -> tuple[Graph, dict[Node, Node]]:
    """Also gives the original of each node that the body copies."""
    body = TileBody(outer, region, stacks)
    _, kept, width = extents(region, size)
    low = first = body.arithmetic("Mul", body.trip, body.size(size))
    if dims.divide(region.units, size) is None:
        low = first = body.minimum(first, body.size(region.units - kept))
    if region.halo:
        back = body.add("Sub", [first, body.minimum(first, body.ints(region.halo))], SIZE)
        low = body.minimum(back, body.size(region.units - width))
    slices = {piece: body.cut(region, piece[0], piece, low, width) for piece in region.inputs}
    named, originals = write_tile(body, region, slices, width)
    outputs = []
    for piece in region.outputs:
        cropped = region.halo and body.cut(
            region, named[piece], piece, body.add("Sub", [first, low], SIZE), kept
        )
        outputs.append(cropped or named[piece])
    return body.of_loop([], outputs, originals)


def write_loop(builder: Builder, region: Region, size: Dim, body: Graph, results: Sequence[str]) -> None:
    """`results` names the region's outputs."""
    trips, kept, _ = extents(region, size)
    count = builder.count(builder.size(trips))
    stacks = [builder.names.fresh(f"{name}_tiles") for name, _ in region.outputs]
    for stack, tile in zip(stacks, body.types_of(body.outputs[1:]), strict=True):
        builder.types[stack] = TensorType(tile.dtype, (trips, *(tile.shape or ())))
    builder.nodes.append(Node(Op.of("Loop", body=body), (count, ""), tuple(stacks)))
    for stack, piece, name in zip(stacks, region.outputs, results, strict=True):
        whole, axis, step = region.graph.type_of(piece[0]), piece[1].axis, region.steps[piece]
        if dims.divide(region.units, size) is not None:
            _merged(builder, stack, axis, step, whole, name)
        else:
            padded = _merged(builder, stack, axis, step, resized(whole, axis, trips * kept * step), "")
            _trim(builder, padded, axis, (trips - 1) * size * step, whole, name)
        if name not in builder.declared:
            builder.declare(name)


def write_trips(
    builder: Builder, region: Region, size: int, unroller: TripUnroller, body: Graph, results: Sequence[str]
) -> None:
    """Like `write_loop`, with no Loop. The region has a static number of units."""
    trips = dims.estimate(extents(region, size).trips)
    repeated = trips * size - dims.estimate(region.units)
    each = zip(unroller.write(body, trips).tiles, region.outputs, results, strict=True)
    for (*tiles, last), (name, cut), result in each:
        if repeated:
            start, end = (units * region.steps[name, cut] for units in (repeated, size))
            last = builder.slice(last, cut.axis, builder.size(start), builder.size(end), end - start)
        unroller.join([*tiles, last], cut.axis, region.graph.type_of(name), result)


def _trim(builder: Builder, padded: str, axis: int, before_last: Dim, whole: TensorType, name: str) -> None:
    """Cuts out what `padded` has beyond the `whole`, starting at the last tile."""
    end, extent = ((tensor.shape or ())[axis] for tensor in (builder.types[padded], whole))
    if trimming_copies(whole, axis) == 1:
        rows = builder.range(builder.ints(0), builder.size(extent), extent)
        is_ahead = builder.arithmetic("Less", rows, builder.size(before_last))
        moved = builder.arithmetic("Add", rows, builder.size(end - extent))
        builder.add(
            "Gather", [padded, builder.arithmetic("Where", is_ahead, rows, moved)], whole, name, axis=axis
        )
    else:
        rest = extent - before_last
        head = builder.slice(padded, axis, builder.ints(0), builder.size(before_last), before_last)
        tail = builder.slice(padded, axis, builder.size(end - rest), builder.size(end), rest)
        builder.add("Concat", [head, tail], whole, name, axis=axis)


def _merged(builder: Builder, stack: str, axis: int, step: Dim, result: TensorType, name: str) -> str:
    """Moves the stack's first axis in front of `axis` and merges the two. A unit is `step` long there."""
    stacked, shape = builder.types[stack].shape or (), result.shape or ()
    # Without `allowzero`, a size that is 0 at run time must find a 0 at its own position.
    is_careful = builder.opset < ALLOWZERO_SINCE and any(dims.lower_bound(dim) < 1 for dim in shape[axis:])
    if any(dim != 1 for dim in shape[:axis]) or (axis and is_careful):
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(stacked)))
        moved = TensorType(result.dtype, tuple(stacked[index] for index in order))
        stack = builder.add("Transpose", [stack], moved, perm=order)
    if builder.opset >= ALLOWZERO_SINCE:
        return builder.add("Reshape", [stack, builder.vector(shape)], result, name, allowzero=1)
    # The merged size is 0 for want of trips, or else because each tile is empty.
    has_empty_tiles = dims.lower_bound(step) < 1
    if not has_empty_tiles and all(dims.lower_bound(dim) >= 1 for dim in shape[axis + 1 :]):
        return builder.add("Reshape", [stack, builder.vector(shape)], result, name)
    spare = axis if has_empty_tiles else axis + 1
    spaced = (*shape[:spare], 1, *shape[spare:])
    aligned = builder.add("Reshape", [stack, builder.vector(spaced)], TensorType(result.dtype, spaced))
    return builder.add("Squeeze", [aligned, builder.ints(spare)], result, name)
