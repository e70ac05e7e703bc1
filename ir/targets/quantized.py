"""Groups of nodes that a runtime with integer kernels runs as one, and that must reach it whole."""

from __future__ import annotations

from onnx import TensorProto

from eopt.ir.graph import Graph, Node

DEQUANTIZE, QUANTIZE = "DequantizeLinear", "QuantizeLinear"

PASS_QUANTIZATION = {"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def quantized_groups(graph: Graph) -> set[Node]:
    """Quantize-dequantize pairs around activations, and the operators between them."""
    nodes: set[Node] = set()
    computed = graph.activations()
    for node in graph.nodes:
        if node.op.name == QUANTIZE and node.inputs[0] in computed:
            nodes.add(node)
            source = graph.producers.get(node.inputs[0])
            nodes.update([source] if source else [])
        elif node.op.name == DEQUANTIZE and node.inputs[0] in computed and _is_requantized(node, graph):
            nodes.add(node)
            for reader in graph.consumers.get(node.outputs[0], ()):
                sources = filter(None, map(graph.producers.get, reader.inputs))
                nodes.update([reader, *(source for source in sources if source.op.name == DEQUANTIZE)])
            if graph.type_of(node.inputs[0]).dtype == TensorProto.INT8:
                nodes.update(_readers_past_layout(node, graph))
    return nodes


def _readers_past_layout(node: Node, graph: Graph) -> set[Node]:
    """The runtime quantizes again after a change of layout, and may fail to load if one node reads that."""
    found, pending = set[Node](), [node]
    while pending:
        readers = set(graph.consumers.get(pending.pop().outputs[0], ())) - found
        found |= readers
        pending += [reader for reader in readers if reader.op.kind in PASS_QUANTIZATION]
    return found


def _is_requantized(node: Node, graph: Graph) -> bool:
    """False for rows looked up in a quantized table, which no runtime fuses."""
    source = graph.producers.get(node.inputs[0])
    return source is None or not (source.op.name == "Gather" and source.inputs[0] in graph.constants)
