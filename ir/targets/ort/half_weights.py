"""Keeps ONNX Runtime from converting a float16 weight on every trip of a Loop.

It computes most float16 operators in float32. In the main graph it converts a weight once, at load, but in a
subgraph each time. So there the reader is written in float32, and the weight gets a Cast that folds at load.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from onnx import TensorProto

from eopt.ir.builder import Builder
from eopt.ir.constants import Constant
from eopt.ir.graph import UNKNOWN, Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.targets.ort.kernels import lacks_float16
from eopt.ir.targets.tools import GraphTools
from eopt.ir.tiles import tile_graphs

_WIDE, _NARROW = TensorProto.FLOAT, TensorProto.FLOAT16


def converted_weights(node: Node, weights: Mapping[str, Constant]) -> list[str]:
    """Those that the runtime must widen for this node. Vectors are too short to matter."""
    return [
        name
        for name in node.inputs
        if (weight := weights.get(name)) and weight.dtype == _NARROW
        if len(weight.shape) > 1 and not weight.is_small and lacks_float16(node.op.domain, node.op.name)
    ]


def with_readers_widened(graph: Graph, tools: GraphTools) -> Graph:
    """`graph` is as it goes into the file, so a tile's body captures or borrows its weights."""
    weights = {name: value for part in graph.walk() for name, value in part.constants.items()}
    tiles = [body for part in graph.walk() for node in part.nodes for body in tile_graphs(node)]
    nodes = [node for body in tiles for node in body.nodes]
    borrowed = {
        node.outputs[0]: weights[node.inputs[0]]
        for node in nodes
        if node.op.kind == "Reshape" and all(name in weights for name in node.inputs)
    }
    readable = weights | borrowed
    readers = {node: found for node in nodes if (found := converted_weights(node, readable))}
    if not readers:
        return graph
    names = tools.names_beside(graph)
    captured = sorted({name for found in readers.values() for name in found} - borrowed.keys())
    wide = {name: names.fresh(f"{name}_wide") for name in captured}

    def widened(part: Graph) -> Graph:
        builder, convolved = Builder(part, names, tools.opset), dict[str, str]()
        for name in filter(wide.__contains__, part.constants):
            builder.add("Cast", [name], TensorType(_WIDE, weights[name].shape), wide[name], to=_WIDE)
        for node in part.nodes:
            for name in filter(readable.__contains__, node.inputs):
                builder.types.setdefault(name, TensorType(readable[name].dtype, readable[name].shape))
            is_typed = all(builder.types.get(name, UNKNOWN).dtype for name in (*node.reads, *node.writes))
            is_activation = _continues(node, convolved, weights)
            if is_typed and (is_activation or node in readers):
                results = _write_widened(builder, node, ChainMap(convolved, wide))
                if is_activation or node.op.kind in traits.CONVOLUTION:
                    convolved |= results
            else:
                builder.nodes.append(node.with_graphs(widened))
        return builder.graph().pruned() if convolved else builder.graph()

    return widened(graph)


def _continues(node: Node, convolved: Collection[str], weights: Collection[str]) -> bool:
    """The runtime fuses an activation or a sum into a convolution only if no Cast is between them."""
    computed = [name for name in node.reads if name not in weights]
    follows = bool(computed) and all(name in convolved for name in computed)
    return follows and node.op.kind in traits.ELEMENTWISE and lacks_float16(node.op.domain, node.op.name)


def _write_widened(builder: Builder, node: Node, wide: Mapping[str, str]) -> dict[str, str]:
    """Gives the float32 form of each float16 result."""

    def narrow(names: Iterable[str]) -> list[str]:
        return [name for name in names if builder.types[name].dtype == _NARROW]

    operands = {name: wide.get(name) or _cast(builder, name, _WIDE) for name in narrow(node.reads)}
    results = {name: builder.names.fresh(f"{name}_wide") for name in narrow(node.writes)}
    builder.nodes.append(node.renamed(operands | results))
    for name, result in results.items():
        builder.types[result] = TensorType(_WIDE, builder.types[name].shape)
        _cast(builder, result, _NARROW, name)
    return results


def with_tables_kept_narrow(graph: Graph, tools: GraphTools) -> Graph:
    """Gives what is picked from a float16 table a Cast there and back.

    The runtime widens a node that stands between widened ones, and so would convert the whole table.
    """
    stored = (entry for part in graph.walk() for entry in part.constants.items())
    tables = {name for name, value in stored if value.dtype == _NARROW and not value.is_small}
    picks = {
        node
        for part in (graph.walk() if tables else ())
        for node in part.nodes
        if node.op.kind in traits.PICK and node.inputs[0] in tables and node.outputs[0] not in part.outputs
        if all(lacks_float16(n.op.domain, n.op.name) for n in part.consumers.get(node.outputs[0], ()))
    }
    if not picks:
        return graph
    names = tools.names_beside(graph)

    def fenced(part: Graph) -> Graph:
        builder = Builder(part, names, tools.opset)
        for node in part.nodes:
            if node in picks:
                builder.types[rows := names.fresh(f"{node.outputs[0]}_rows")] = part.type_of(node.outputs[0])
                builder.nodes.append(replace(node, outputs=(rows,)))
                _cast(builder, _cast(builder, rows, _WIDE), _NARROW, node.outputs[0])
            else:
                builder.nodes.append(node.with_graphs(fenced))
        return builder.graph()

    return fenced(graph)


def _cast(builder: Builder, name: str, dtype: int, result: str = "") -> str:
    return builder.add("Cast", [name], TensorType(dtype, builder.types[name].shape), result, to=dtype)
