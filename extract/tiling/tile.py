"""Writes one tile of a region: its nodes, on slices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from eopt.extract.tiling.cuts import Piece
from eopt.extract.tiling.masks import without_hidden
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.totals import Totals
from eopt.ir.builder import Builder
from eopt.ir.graph import Node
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
        operands, op = zip(node.inputs, slicing.operands, strict=True), node.op
        if unpadded and node in unpadded:
            inputs, op = (
                [unpadded[node], *(whole.get(name, name) for name in node.inputs[1:])],
                without_padding(op, slicing.cut.axis),
            )
        else:
            inputs = [named[name, cut] if cut else whole.get(name, name) for name, cut in operands]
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
            builder.reshape(inputs[0], builder.types[outputs[0]].shape or (), outputs[0])
            builder.declare(outputs[0])
            copy = builder.nodes[-1]
        elif totals and slicing.has_state:
            copy = totals.write(node, copy, whole)
        else:
            if slicing.shape_operand is not None:
                inputs[slicing.shape_operand] = builder.vector(builder.types[outputs[0]].shape or ())
            builder.nodes.append(copy := replace(copy, inputs=tuple(inputs)))
        if not slicing.resumed:  # it has other operands than its facts are for
            originals[copy] = node
    return named, originals
