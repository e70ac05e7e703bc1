"""Keeps ONNX Runtime from holding dead buffers beside the tiles.

It saves a freed buffer for the next tensor that it knows to have the same shape, however far off,
so each layer's largest tensors stay allocated throughout. Declared shapes are how it knows, and a
file may give equal sizes different names.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import cache

from onnx import ValueInfoProto

from eopt.ir.graph import Graph, Names
from eopt.ir.targets.declarations import size_names
from eopt.ir.tiles import has_tiles

_STARTS_A_NORMALIZATION = {"LayerNormalization", "RMSNormalization", "ReduceMean", "Pow", "Cast"}


def without_reuse(graph: Graph) -> Graph:
    """In a tiled graph, each inner declaration gets names of its own for its symbolic sizes."""
    return _renamed(graph, size_names(graph)) if has_tiles(graph) else graph


def _renamed(graph: Graph, taken: Names) -> Graph:
    nodes = [
        node.with_graphs(lambda body: _renamed(body, taken) if has_tiles(body) else body)
        for node in graph.nodes
    ]
    kept = _around_residual_sums(graph)
    if not kept <= graph.declared.keys():  # the runtime infers these from the others
        return replace(graph, nodes=nodes)
    kept.update(graph.outputs)
    declared = {
        name: _apart(info, taken) if name in graph.producers and name not in kept else info
        for name, info in graph.declared.items()
    }
    return replace(graph, nodes=nodes, declared=declared)


def _around_residual_sums(graph: Graph) -> set[str]:
    """A sum fuses into the normalization that reads it only if its operands are known to be alike."""
    return {
        name
        for node in graph.nodes
        if node.op.kind == "Add"
        and any(user.op.kind in _STARTS_A_NORMALIZATION for user in graph.consumers.get(node.outputs[0], ()))
        for name in node.inputs
        if name in graph.producers
    }


def _apart(info: ValueInfoProto, taken: Names) -> ValueInfoProto:
    info, anew = deepcopy(info), cache(lambda _: taken.fresh("size"))
    for dim in info.type.tensor_type.shape.dim:
        if dim.dim_param:
            dim.dim_param = anew(dim.dim_param)
    return info
