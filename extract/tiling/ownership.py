"""Gives each weight to the innermost tile body that holds all its readers.

ONNX Runtime repacks and fuses only the weights that a graph owns, and fails to load a fused
dequantization of captured ones. Small constants are copied to wherever they are read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from eopt.extract.context import Context
from eopt.extract.tiling.loop import TILE_SHELL
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Names, Node


def with_constants_settled(graph: Graph, context: Context) -> Graph:
    if not any(map(_body, graph.nodes)):
        return graph
    values = {name: value for part in _tree(graph) for name, value in part.constants.items()}
    return _settled(graph, values, frozenset(), context.names_beside(graph), is_root=True)


def _body(node: Node) -> Graph | None:
    return node.op.graphs[0] if node.op.graphs and node.op.graphs[0].shell is TILE_SHELL else None


def _tree(graph: Graph) -> Iterator[Graph]:
    yield graph
    for body in filter(None, map(_body, graph.nodes)):
        yield from _tree(body)


def _read_directly(graph: Graph) -> dict[str, None]:
    return dict.fromkeys(
        [*graph.outputs, *(n for node in graph.nodes for n in (node.inputs if _body(node) else node.reads))]
    )


def _settled(
    graph: Graph, values: dict[str, Constant], above: frozenset[str], names: Names, is_root: bool
) -> Graph:
    """`above` are the constants that an enclosing graph owns."""
    direct = _read_directly(graph)
    owned = {name: None for name in direct if name in values and name not in above}
    below: set[str] = set()
    for body in filter(None, map(_body, graph.nodes)):
        read = [
            name
            for part in _tree(body)
            for name in _read_directly(part)
            if name in values and name not in above
        ]
        owned.update(dict.fromkeys(name for name in read if name in below))
        below.update(read)
    within = above.union(owned)
    nodes = [
        node.with_graphs(lambda body: _settled(body, values, within, names, False)) if _body(node) else node
        for node in graph.nodes
    ]
    shadowed = {} if is_root else {n: names.fresh(n) for n in direct if n in above and values[n].is_small}
    constants = {name: values[name] for name in owned} | {
        copy: values[name] for name, copy in shadowed.items()
    }
    settled = replace(graph, nodes=nodes, constants=constants)
    if shadowed:
        types = {**graph.types, **{copy: graph.type_of(name) for name, copy in shadowed.items()}}
        settled = replace(settled, nodes=[node.reading(shadowed) for node in nodes], types=types)
    return settled.pruned()
