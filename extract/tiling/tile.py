"""Writes one tile of a region: its nodes, on slices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from eopt.extract.tiling.masks import without_hidden
from eopt.extract.tiling.region import Piece, Region
from eopt.ir.builder import Builder
from eopt.ir.graph import Node
from eopt.ir.shapes.dims import Dim


def write_tile(
    builder: Builder, region: Region, slices: Mapping[Piece, str], width: Dim
) -> tuple[dict[Piece, str], dict[Node, Node]]:
    """Gives each tensor's name in the tile, and the original of each node that was written.

    Copies drop their node's notes: an exporter's stack traces would be held many times over.
    """
    graph, named, whole, originals = region.graph, dict(slices), dict[str, str](), {}
    builder.nodes += [builder.copy_of(node, whole, "tile") for node in region.companions]
    for node, slicing in region.members.items():
        operands = zip(node.inputs, slicing.operands, strict=True)
        inputs = [named[name, cut] if cut else whole.get(name, name) for name, cut in operands]
        if node in region.hiding:
            inputs = without_hidden(builder, inputs, region.hiding[node])
        for name in node.writes:
            tiled = named[name, slicing.cut] = builder.names.fresh(f"{name}_tile")
            builder.types[tiled] = region.tile_type((name, slicing.cut), width)
            if name in graph.declared:
                builder.declare(tiled)
        outputs = tuple(name and named[name, slicing.cut] for name in node.outputs)
        shape = builder.types[named[node.writes[0], slicing.cut]].shape or ()
        if slicing.shape_operand and node.op.kind in ("Reshape", "Squeeze"):
            builder.reshape(inputs[0], shape, outputs[0])
            builder.declare(outputs[0])
        else:
            if slicing.shape_operand is not None:
                inputs[slicing.shape_operand] = builder.vector(shape)
            builder.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs, notes=b""))
        originals[builder.nodes[-1]] = node
    return named, originals
