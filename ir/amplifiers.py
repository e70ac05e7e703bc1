"""Finds what feeds a node that turns a change in the last bit into a large one."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TensorProto

from eopt.ir.fusions import activations, packed_products
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits

_EXACT_SUMS = {TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64}


def ahead_of_amplifiers(
    graph: Graph, packed: Iterable[tuple[Node, Node]], outputs_too: bool = False
) -> set[str]:
    """Tensors whose bits must be kept, since a quantizer or an oscillator depends on them."""
    names = {product.outputs[0] for _, product in packed}.union(graph.outputs if outputs_too else ())
    amplifiers = _quantizers(graph) | _oscillators(graph)
    for node in reversed(graph.nodes):
        holds_one = any(ahead_of_amplifiers(body, packed_products(body)) for body in node.op.graphs)
        if node in amplifiers or holds_one or not names.isdisjoint(node.writes):
            names.update(node.reads)
    return names


def _quantizers(graph: Graph) -> set[Node]:
    # QuantizeLinear may read a weight, and then amplifies nothing.
    explicit = [node for node in graph.nodes if node.op.kind == "QuantizeLinear"]
    computed = activations(graph) if explicit else set()
    inner = {node for node in graph.nodes if node.op.kind in traits.QUANTIZES_INSIDE}
    return inner.union(node for node in explicit if node.inputs[0] in computed)


def _oscillators(graph: Graph) -> set[Node]:
    """Periodic functions of a running sum. The phase grows without bound, and its rounding error with it."""
    phases, found = set[str](), set[Node]()
    for node in graph.nodes:
        if node.op.kind == "CumSum" and graph.type_of(node.outputs[0]).dtype not in _EXACT_SUMS:
            phases.update(node.writes)
        elif phases and not phases.isdisjoint(node.reads):
            if node.op.kind in traits.PERIODIC:
                found.add(node)
            elif node.op.kind not in traits.READS_SHAPE:
                phases.update(node.writes)
    return found


def computed_scales(graph: Graph, exact: bool) -> set[Node]:
    """Nodes that compute a product's scale from a shape, where bits must be kept.

    The runtime moves a constant scale into the product, which rounds differently.
    """
    pending = []
    for product in graph.nodes:
        if product.op.kind == "MatMul":
            before = filter(None, map(graph.producers.get, product.inputs))
            for node in (*before, *graph.consumers.get(product.outputs[0], ())):
                scales = [name for name in node.inputs if name in graph.producers]
                if node.op.kind in ("Mul", "Div"):
                    pending += [(node, name) for name in scales if _is_known_scalar(graph.type_of(name))]
    if not pending:
        return set()
    keep_bits, computed = ahead_of_amplifiers(graph, packed_products(graph), exact), activations(graph)
    names, nodes = [name for node, name in pending if node.outputs[0] in keep_bits], set[Node]()
    while names:
        if (
            (name := names.pop()) in computed
            and (source := graph.producers.get(name))
            and source not in nodes
        ):
            nodes.add(source)
            names += () if source.op.kind in traits.READS_SHAPE else source.reads
    return nodes


def _is_known_scalar(tensor: TensorType) -> bool:
    return tensor.constant is not None and tensor.constant.size == 1
