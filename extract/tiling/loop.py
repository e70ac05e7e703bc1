"""Writes a region as a Loop over tiles, right at every extent.

A Loop stacks results of one shape. So the last tile moves back until it is full, and the part that
it repeats is cut out afterwards. An extent under one tile is one smaller tile; an empty one, none.
"""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from eopt.extract.tiling.region import Piece, Region
from eopt.extract.tiling.tile import write_tile
from eopt.ir.builder import ALLOWZERO_SINCE, SIZE, Builder, Sources, resized
from eopt.ir.graph import Graph, Names, Node, Op, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import TILE_SHELL

_COUNTER = TensorType(TensorProto.INT64, ())


def _at_most(region: Region, units: int) -> Dim:
    """The body runs only if there is a unit, or a whole tile of them if tiles divide the extent."""
    return units if dims.divide(region.units, units) is not None else dims.minimum(units, region.units)


def loop_body(region: Region, size: int, names: Names, opset: int) -> tuple[Graph, dict[Node, Node]]:
    """The body holds every weight that it reads. Also gives the original of each node that it copies."""
    graph = region.graph
    read = [name for node in (*region.companions, *region.members) for name in node.reads]
    trip, going = names.fresh("trip"), names.fresh("going")
    types = {**region.sources, **{name: graph.type_of(name) for name in read}}
    types |= {trip: _COUNTER, going: TensorType(TensorProto.BOOL, ())}
    constants = {name: graph.constants[name] for name in read if name in graph.constants}
    body = Builder(Graph((trip, going), (), (), constants, types, shell=TILE_SHELL), names, opset)
    body.sources = Sources(region.sources)

    kept = _at_most(region, size)
    width = dims.minimum(size + 2 * region.halo, region.units) if region.halo else kept
    low = first = body.scaled(body.add("Unsqueeze", [trip, body.ints(0)], SIZE), size)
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


def write_loop(builder: Builder, region: Region, size: int, body: Graph) -> None:
    trips, kept = dims.ceildiv(region.units, size), _at_most(region, size)
    count = builder.add("Squeeze", [builder.size(trips), builder.ints(0)], _COUNTER)
    stacks = [builder.names.fresh(f"{name}_tiles") for name, _ in region.outputs]
    for stack, tile in zip(stacks, body.types_of(body.outputs[1:]), strict=True):
        builder.types[stack] = TensorType(tile.dtype, (trips, *(tile.shape or ())))
    builder.nodes.append(Node(Op.of("Loop", body=body), (count, ""), tuple(stacks)))
    for stack, piece in zip(stacks, region.outputs, strict=True):
        name, axis, step = piece[0], piece[1].axis, region.steps[piece]
        whole = region.graph.type_of(name)
        if dims.divide(region.units, size) is not None:
            _merged(builder, stack, axis, step, whole, name)
        else:
            padded = _merged(builder, stack, axis, step, resized(whole, axis, trips * kept * step), "")
            before_last = (trips - 1) * size * step
            rest = region.units * step - before_last
            end = trips * kept * step
            head = builder.slice(padded, axis, builder.ints(0), builder.size(before_last), before_last)
            tail = builder.slice(padded, axis, builder.size(end - rest), builder.size(end), rest)
            builder.add("Concat", [head, tail], whole, name, axis=axis)
        if name not in builder.declared:
            builder.declare(name)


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
