"""Finds what feeds a node that turns a change in the last bit into a large one."""

from __future__ import annotations

from onnx import TensorProto

from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of
from eopt.ir.targets.target import Target

_EXACT_SUMS = {TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64}


def ahead_of_amplifiers(graph: Graph, target: Target, outputs_too: bool = False) -> set[str]:
    """Tensors whose bits must be kept, since a quantizer or an oscillator depends on them."""
    names = {product.outputs[0] for _, product in target.packed(graph)}.union(
        graph.outputs if outputs_too else ()
    )
    amplifiers = _quantizers(graph) | _oscillators(graph)
    for node in reversed(graph.nodes):
        holds_one = any(ahead_of_amplifiers(body, target) for body in node.op.graphs)
        if node in amplifiers or holds_one or not names.isdisjoint(node.writes):
            names.update(node.reads)
    return names


def _quantizers(graph: Graph) -> set[Node]:
    # QuantizeLinear may read a weight, and then amplifies nothing.
    explicit = [node for node in graph.nodes if node.op.kind == "QuantizeLinear"]
    computed = graph.activations() if explicit else set()
    inner = {node for node in graph.nodes if record_of(node.op.kind).quantizes_inside(node.op)}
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


def weights_to_leave_computed(graph: Graph, target: Target, keep_bits: set[str]) -> set[str]:
    """What the runtime computes on every run for a product whose bits must be kept. Storing it would not."""
    kept = (n for n in graph.nodes if n.op.kind in traits.PACKS_WEIGHT and not keep_bits.isdisjoint(n.writes))
    if not (pending := [name for node in kept for name in node.inputs[1:2]]):
        return set()
    settled, found = graph.activations() | target.folded(graph), set[str]()
    while pending:
        if (name := pending.pop()) in graph.producers and name not in settled and name not in found:
            found.add(name)
            pending += graph.producers[name].reads
    return found
