"""Writes one tile of a region: its nodes, on slices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from eopt.extract.tiling.cuts import Piece, operands_of, pieces_made, pieces_read
from eopt.extract.tiling.masks import without_hidden
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.totals import Totals
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node
from eopt.ir.renaming import with_fresh_names
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import without_padding


def write_tile(
    builder: Builder,
    region: Region,
    slices: Mapping[Piece, str],
    width: Dim,
    totals: Totals | None = None,
    unpadded: Mapping[Node, str] | None = None,
) -> tuple[dict[Piece, str], dict[Node, Node]]:
    """Gives each tensor's name in the tile, and the original of each node that was written.

    The `unpadded` windows get operands with the rows that they reach.
    Copies drop their node's notes: an exporter's stack traces would be held many times over.
    """
    graph, named, whole, originals = region.graph, dict(slices), dict[str, str](), {}
    builder.nodes += [builder.copy_of(node, whole, "tile") for node in region.companions]
    for node, slicing in region.members.items():
        operands, op = zip(operands_of(node), slicing.operands, strict=True), node.op
        if unpadded and node in unpadded:
            inputs, op = (
                [unpadded[node], *(whole.get(name, name) for name in node.inputs[1:])],
                without_padding(op, slicing.cut.axis),
            )
        else:
            inputs = [named[name, cut] if cut else whole.get(name, name) for name, cut in operands]
        if op.graphs:
            captured = dict(zip(node.captures, inputs[len(node.inputs) :], strict=True))
            body = _sliced_body(builder, region, node, captured, width)
            inputs, op = inputs[: len(node.inputs)], op.with_attributes(body=body)
        if node in region.hiding:
            inputs = without_hidden(builder, inputs, region.hiding[node])
        outputs = [name and builder.names.fresh(f"{name}_tile") for name in node.outputs]
        for name, tiled, cut in zip(node.outputs, outputs, slicing.results, strict=True):
            if name:
                builder.types[tiled] = region.tile_type((name, cut), width) if cut else graph.type_of(name)
            if name and cut:
                named[name, cut] = tiled
            if name in graph.declared:
                builder.declare(tiled)
        copy = replace(node, op=op, inputs=tuple(inputs), outputs=tuple(outputs), notes=b"")
        if slicing.shape_operand and node.op.kind in ("Reshape", "Squeeze"):
            given = graph.type_of(node.inputs[-1]).items or () if node.op.kind == "Reshape" else ()
            inferred = given.index(-1) if -1 in given else None
            builder.reshape(inputs[0], builder.types[outputs[0]].shape or (), outputs[0], inferred)
            builder.declare(outputs[0])
            copy = builder.nodes[-1]
        elif totals and slicing.has_state:
            copy = totals.write(node, copy, whole)
        else:
            if slicing.shape_operand is not None:
                inputs[slicing.shape_operand] = builder.vector(builder.types[outputs[0]].shape or ())
            builder.nodes.append(copy := replace(copy, inputs=tuple(inputs)))
        if not (slicing.resumed or op.graphs):  # those are no longer what their facts are for
            originals[copy] = node
    return named, originals


def _sliced_body(
    outer: Builder, region: Region, node: Node, captured: Mapping[str, str], width: Dim
) -> Graph:
    """The body of a model's own loop, for one tile. `captured` has the tile's names for outer tensors."""
    body, band = node.op.graphs[0], region.members[node].inside
    if band is None:
        return with_fresh_names(body.reading(captured), outer.names)
    pieces = {p for inner, own in band.items() for p in (*pieces_read(inner, own), *pieces_made(inner, own))}
    steps = {
        (name, cut): dims.divide(cut.span(body.type_of(name)), region.units) or 0 for name, cut in pieces
    }
    part = replace(region, graph=body, members=dict(band), companions=(), steps=steps, hiding={})
    builder = Builder(replace(body, declared={}), outer.names, outer.opset, outer)
    builder.types |= {name: part.tile_type((name, cut), width) for name, cut in pieces}
    builder.nodes += [inner for inner in body.nodes if inner not in band]
    named, _ = write_tile(builder, part, {piece: piece[0] for piece in pieces}, width)
    renamed = {name: tiled for (name, _), tiled in named.items()}
    for name in (*body.inputs, *body.outputs):
        if name in renamed:
            builder.declare(renamed[name])
        elif name in body.declared:
            builder.declared[name] = body.declared[name]
    sliced = replace(
        builder.graph(), outputs=tuple(renamed.get(name, name) for name in body.outputs)
    ).pruned()
    return with_fresh_names(sliced.reading(captured), outer.names)
