"""Writes a region as a Loop over tiles, right at every extent.

A Loop stacks results of one shape. So the last tile moves back until it is full, and the part that
it repeats is cut out afterwards. An extent under one tile is one smaller tile; an empty one, none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from eopt.extract.tiling.region import Piece, Region
from eopt.extract.tiling.tile import write_tile
from eopt.ir.builder import ALLOWZERO_SINCE, SIZE, Builder, resized
from eopt.ir.elements import byte_size
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tile_sizes import TripCount
from eopt.ir.tiles import TILE_SHELL

_COUNTER = TensorType(TensorProto.INT64, ())


# Gather copies a row at a time, so only rows of this many bytes make it faster than two Slices and a Concat.
_GATHERED_ROW_BYTES = 64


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
    return 1 if byte_size(result.dtype, math.prod(result.sizes[axis + 1 :])) >= _GATHERED_ROW_BYTES else 2


def loop_body(outer: Builder, region: Region, size: Dim) -> tuple[Graph, dict[Node, Node]]:
    """The body holds every weight that it reads. Also gives the original of each node that it copies."""
    graph, names = region.graph, outer.names
    read = [name for node in (*region.companions, *region.members) for name in node.reads]
    trip, going = names.fresh("trip"), names.fresh("going")
    types = {**region.sources, **{name: graph.type_of(name) for name in read}}
    types |= {trip: _COUNTER, going: TensorType(TensorProto.BOOL, ())}
    constants = {name: graph.constants[name] for name in read if name in graph.constants}
    body = Builder(
        Graph((trip, going), (), (), constants, types, shell=TILE_SHELL), names, outer.opset, outer
    )
    _, kept, width = extents(region, size)
    low = first = body.arithmetic("Mul", trip, body.size(size))
    if dims.divide(region.units, size) is None:
        low = first = body.minimum(first, body.size(region.units - kept))
    if region.halo:
        back = body.add("Sub", [first, body.minimum(first, body.ints(region.halo))], SIZE)
        low = body.minimum(back, body.size(region.units - width))

    def sliced(source: str, piece: Piece, unit: str, units: Dim) -> str:
        axis = piece[1].axis
        extent = (region.tile_type(piece, units).shape or ())[axis]
        start = body.scaled(unit, region.steps[piece])
        name = body.slice(source, axis, start, body.add("Add", [start, body.size(extent)], SIZE), extent)
        body.declare(name)
        return name

    slices = {piece: sliced(piece[0], piece, low, width) for piece in region.inputs}
    named, originals = write_tile(body, region, slices, width)
    outputs = [body.add("Identity", [going], types[going])]
    for piece in region.outputs:
        cropped = region.halo and sliced(named[piece], piece, body.add("Sub", [first, low], SIZE), kept)
        outputs.append(cropped or named[piece])
    for name in (trip, going, *outputs):
        body.declare(name)
    # A slice depends on the trip, so the runtime can neither fold nor move what follows from it.
    moved = {node: replace(node, pinned=False) for node in originals if node.pinned}
    nodes = [moved.get(node, node) for node in body.nodes]
    finished = replace(body.graph(), nodes=nodes, outputs=tuple(outputs)).pruned()
    return finished, {moved.get(node, node): original for node, original in originals.items()}


def write_loop(builder: Builder, region: Region, size: Dim, body: Graph, results: Sequence[str]) -> None:
    """`results` names the region's outputs."""
    trips, kept, _ = extents(region, size)
    count = builder.add("Squeeze", [builder.size(trips), builder.ints(0)], _COUNTER)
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


def _trim(builder: Builder, padded: str, axis: int, before_last: Dim, whole: TensorType, name: str) -> None:
    """Cuts out what `padded` has beyond the `whole`, starting at the last tile."""
    end, extent = ((tensor.shape or ())[axis] for tensor in (builder.types[padded], whole))
    if trimming_copies(whole, axis) == 1:
        count = builder.add("Squeeze", [builder.size(extent), builder.ints(0)], _COUNTER)
        bounds = [builder.scalar(0), count, builder.scalar(1)]
        rows = builder.add("Range", bounds, TensorType(SIZE.dtype, (extent,)))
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
