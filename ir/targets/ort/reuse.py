"""Keeps ONNX Runtime from holding dead buffers beside the tiles, or in a branch.

It saves a freed buffer for the next tensor that it knows to have the same shape, however far off,
so each layer's largest tensors stay allocated throughout. Declared shapes are how it knows, and a
file may give equal sizes different names.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

from onnx import ValueInfoProto

from eopt.ir.builder import declaration
from eopt.ir.graph import Graph, Names, Node
from eopt.ir.targets.declarations import size_names
from eopt.ir.targets.quantized import DEQUANTIZE
from eopt.ir.tiles import has_tiles, tile_graphs

_STARTS_A_NORMALIZATION = {"LayerNormalization", "RMSNormalization", "ReduceMean", "Pow", "Cast"}
# The runtime infers what is not declared, so a tensor this large beside the largest gets a declaration.
_LARGE_SHARE = 1 / 8


def without_reuse(graph: Graph, keeps_bits: bool) -> Graph:
    """In a tiled graph and in subgraphs, each inner declaration gets names of its own for its sizes."""
    has_subgraphs = any(node.op.graphs for node in graph.nodes)
    if not (has_subgraphs or has_tiles(graph)):
        return graph
    renamed = _renamed(graph, graph.outputs, size_names(graph), keeps_bits)
    return renamed if has_tiles(graph) else replace(renamed, declared=graph.declared)


def _renamed(graph: Graph, ends: tuple[str, ...], taken: Names, keeps_bits: bool) -> Graph:
    def inside(node: Node, body: Graph) -> Graph:
        # The names of a branch's results would pass to those of its If.
        ends = () if tile_graphs(node) and node.op.kind == "If" else body.outputs
        return _renamed(body, ends, taken, keeps_bits)

    # The fused kernel is several times slower than its parts. So a sum's operands stay alike only where
    # the file says that they are, or where losing that fusion would change bits that must be kept.
    summed = _around_residual_sums(graph)
    kept = {*ends, *(summed if keeps_bits else summed.intersection(graph.declared))}
    computed = {name: graph.type_of(name) for name in graph.producers if name not in graph.outputs}
    least = _LARGE_SHARE * max((tensor.nbytes for tensor in computed.values()), default=0)
    added = {
        name: declaration(name, tensor)
        for name, tensor in computed.items()
        if (name in summed or tensor.nbytes >= least) and name not in graph.declared
        if tensor.dtype and tensor.shape and tensor.static_shape is None
    }
    declared = {
        name: _apart(info, taken) if name in graph.producers and name not in kept else info
        for name, info in {**graph.declared, **added}.items()
    }
    nodes = [node.with_graphs(partial(inside, node)) for node in graph.nodes]
    return replace(graph, nodes=nodes, declared=declared)


def _around_residual_sums(graph: Graph) -> set[str]:
    """A sum fuses into the normalization that reads it only if its operands are known to be alike.

    The runtime repeats a dequantization for each reader, and a copy gets its shape from the integers.
    """
    operands = {
        name
        for node in graph.nodes
        if node.op.kind == "Add"
        and any(user.op.kind in _STARTS_A_NORMALIZATION for user in graph.consumers.get(node.outputs[0], ()))
        for name in node.inputs
        if name in graph.producers
    }
    sources = (graph.producers[name] for name in operands)
    return operands | {source.inputs[0] for source in sources if source.op.name == DEQUANTIZE}


def _apart(info: ValueInfoProto, taken: Names) -> ValueInfoProto:
    info, anew = deepcopy(info), cache(lambda _: taken.fresh("size"))
    for dim in info.type.tensor_type.shape.dim:
        if dim.dim_param:
            dim.dim_param = anew(dim.dim_param)
    return info
