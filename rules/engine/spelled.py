"""Nodes that runtimes fuse with their neighbours, and that should therefore stay as they are spelled."""

from __future__ import annotations

from collections.abc import Collection

from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.rules.engine.surroundings import only_reader


def feeds_product(transpose: Node, graph: Graph) -> bool:
    """Whether it swaps the last two axes for a product, which can read them either way."""
    axes = tuple(range(len(graph.type_of(transpose.inputs[0]).shape or ())))
    reader = only_reader(transpose.outputs[0], graph)
    if reader and reader.op.kind in traits.SCALING and reader.writes:
        is_scaling = any(tensor.shape in ((), (1,)) for tensor in graph.types_of(reader.inputs))
        reader = only_reader(reader.writes[0], graph) if is_scaling else None
    is_swap = tuple(transpose.op.get("perm") or axes[::-1]) == (*axes[:-2], *axes[:-3:-1])
    return is_swap and reader is not None and reader.op.kind in traits.MATRIX_PRODUCT


def is_layer_statistic(node: Node, graph: Graph) -> bool:
    """Whether this is the mean or the variance of a normalization along the last axis."""
    if node.op.kind != "ReduceMean" or len(node.inputs) < 2:
        return False
    source, axes = graph.types_of(node.inputs[:2])
    if axes.items not in ((-1,), (len(source.shape or ()) - 1,)):
        return False
    ways = ["Add", "Sqrt", "Div"], ["Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div"]
    return any(_leads_through(node, kinds, graph) for kinds in ways)


def _leads_through(node: Node, kinds: list[str], graph: Graph) -> bool:
    readers = (reader for name in node.writes for reader in graph.consumers.get(name, ()))
    return not kinds or any(r.op.kind == kinds[0] and _leads_through(r, kinds[1:], graph) for r in readers)


def ends_layer(node: Node, graph: Graph, computed: Collection[str]) -> bool:
    """Whether this is the scale or the bias of a normalization, or the half of a GELU."""

    def sources(reader: Node) -> list[Node]:
        found = [graph.producers[n] for n in reader.inputs if n in computed and n in graph.producers]
        return [graph.producers.get(n.inputs[0], n) if n.op.kind == "Cast" else n for n in found]

    def reaches(start: Node, kinds: Collection[str]) -> bool:
        """Whether it combines two tensors, of which one comes from such an operator by a node at most."""
        near = sources(start) if sum(name in computed for name in start.inputs) > 1 else []
        return any(n.op.kind in kinds for source in near for n in (source, *sources(source)))

    scalings = sources(node) if node.op.kind == "Add" else [node]
    factors = [tensor.constant for tensor in graph.types_of(node.inputs)]
    is_half = any(factor and factor.size == 1 and factor.array().item() == 0.5 for factor in factors)
    return any(
        reaches(core, ["Sqrt"]) or (is_half and scaling is node and reaches(core, ["Erf", "Tanh"]))
        for scaling in scalings
        if scaling.op.kind == "Mul"
        for core in sources(scaling)
    )
