"""Keeps ONNX Runtime from converting a float16 weight on every trip of a Loop.

It computes a product of float16 in float32. In the main graph it converts the weight once, at load, but in a
subgraph each time. So there the product is written in float32, and the weight gets a Cast that folds at load.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from onnx import TensorProto

from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.ops import traits
from eopt.ir.targets.tools import GraphTools
from eopt.ir.tiles import tile_graphs

_WIDE = TensorProto.FLOAT


def with_products_widened(graph: Graph, tools: GraphTools, lacks_float16: Callable[[Op], bool]) -> Graph:
    """`graph` is as it goes into the file, so no tile's body holds a weight."""
    weights = {name: value for part in graph.walk() for name, value in part.constants.items()}
    tiles = (body for part in graph.walk() for node in part.nodes for body in tile_graphs(node))
    products = {
        n for body in tiles for n in body.nodes if _has_half_weight(n, body, weights) and lacks_float16(n.op)
    }
    if not products:
        return graph
    names = tools.names_beside(graph)
    wide = {name: names.fresh(f"{name}_wide") for name in sorted({node.inputs[1] for node in products})}

    def widened(part: Graph) -> Graph:
        builder = Builder(part, names, tools.opset)
        for name in filter(wide.__contains__, part.constants):
            builder.add("Cast", [name], TensorType(_WIDE, weights[name].shape), wide[name], to=_WIDE)
        for node in part.nodes:
            if node in products:
                operands = tuple(
                    name and (wide.get(name) or _cast(builder, name, _WIDE)) for name in node.inputs
                )
                result = names.fresh(f"{node.outputs[0]}_wide")
                builder.types[result] = TensorType(_WIDE, part.type_of(node.outputs[0]).shape)
                builder.nodes.append(replace(node, inputs=operands, outputs=(result,)))
                _cast(builder, result, TensorProto.FLOAT16, node.outputs[0])
            else:
                builder.nodes.append(node.with_graphs(widened))
        return builder.graph()

    return widened(graph)


def with_tables_kept_narrow(graph: Graph, tools: GraphTools, lacks_float16: Callable[[Op], bool]) -> Graph:
    """Gives what is picked from a float16 table a Cast there and back.

    The runtime widens a node that stands between widened ones, and so would convert the whole table.
    """
    stored = (entry for part in graph.walk() for entry in part.constants.items())
    tables = {name for name, value in stored if value.dtype == TensorProto.FLOAT16 and not value.is_small}
    picks = {
        node
        for part in (graph.walk() if tables else ())
        for node in part.nodes
        if node.op.kind in traits.PICK and node.inputs[0] in tables and node.outputs[0] not in part.outputs
        if all(lacks_float16(reader.op) for reader in part.consumers.get(node.outputs[0], ()))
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
                _cast(builder, _cast(builder, rows, _WIDE), TensorProto.FLOAT16, node.outputs[0])
            else:
                builder.nodes.append(node.with_graphs(fenced))
        return builder.graph()

    return fenced(graph)


def _has_half_weight(node: Node, graph: Graph, weights: Collection[str]) -> bool:
    is_half = all(tensor.dtype == TensorProto.FLOAT16 for tensor in graph.types_of(node.reads))
    return node.op.kind in traits.MATRIX_PRODUCT and is_half and node.inputs[1] in weights


def _cast(builder: Builder, name: str, dtype: int, result: str = "") -> str:
    return builder.add("Cast", [name], TensorType(dtype, builder.types[name].shape), result, to=dtype)
