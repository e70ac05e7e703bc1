"""What ONNX Runtime fuses, so that no rewrite, pin or tile gains or loses a fusion that matters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache

from onnx import TensorProto

from eopt.ir.constants import Constant
from eopt.ir.elements import BITS
from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits

_DEQUANTIZE, _QUANTIZE = "DequantizeLinear", "QuantizeLinear"
_MERGED_ELEMENTS = 8
_ONCE_TOOK_ATTRIBUTES = {"Clip", "Pad"}
_PASS_QUANTIZATION = {"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# The pieces of normalizations and activations, and the kernels that take them as an epilogue.
_POINTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu",
    "Clip", "HardSigmoid", "Gelu", "Cast", "ReduceMean", "LayerNormalization", "BatchNormalization",
}  # fmt: skip
_WITH_EPILOGUE = {"MatMul", "MatMulInteger", "Gemm", "Conv"}


def packed_products(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """The dequantizations and products that become MatMulNBits, which rounds differently."""
    lasting = cache(lambda: Counter(_bits(graph.constants[name]) for name in _lasting_constants(graph)))
    for node in graph.nodes:
        if (
            node.op.name == _DEQUANTIZE
            and not node.pinned
            and all(name in graph.constants for name in node.reads)
        ):
            readers = [graph.consumers.get(name, []) for name in (node.outputs[0], *node.inputs[:2])]
            if all(len(some) == 1 for some in readers) and _packs(node, readers[0][0], graph):
                scale = _bits(graph.constants[node.inputs[1]])
                if scale is None or lasting()[scale] <= 1:
                    yield node, readers[0][0]


def _lasting_constants(graph: Graph) -> set[str]:
    """Those that the runtime can merge, and that a node still reads after it has folded and fused."""
    computed, fused = activations(graph), fused_tensors(graph)

    def lasts(node: Node) -> bool:
        if node.op.name in (_DEQUANTIZE, _QUANTIZE):
            return True
        goes = computed.isdisjoint(node.reads) or not fused.isdisjoint((*node.reads, *node.writes))
        return not goes and node.op.kind not in _ONCE_TOOK_ATTRIBUTES

    read = {name for node in graph.nodes if lasts(node) for name in node.inputs}
    return read.intersection(graph.constants).difference(graph.outputs)


def _bits(constant: Constant) -> Hashable:
    """Equal for small constants that the runtime merges, after which a scale has several readers."""
    return (constant.dtype, constant.shape, constant.digest) if constant.size <= _MERGED_ELEMENTS else None


def _packs(dequantize: Node, product: Node, graph: Graph) -> bool:
    weight, scale = (graph.constants[name] for name in dequantize.inputs[:2])
    axis, block = dequantize.op.get("axis"), dequantize.op.get("block_size", 0)
    layout_fits = (
        (axis == 0 and block >= 16 and block.bit_count() == 1) if block else (axis == 1 or scale.size == 1)
    )
    return (
        layout_fits
        and len(weight.shape) == 2
        and BITS[weight.dtype] <= 8
        and product.op.kind in traits.MATRIX_PRODUCT
        and product.inputs[1] == dequantize.outputs[0]
        and dequantize.outputs[0] not in graph.outputs
        and not (product.op.get("transA") or product.op.get("transB"))
    )


def misfused(graph: Graph) -> Iterator[Node]:
    """The last nodes of patterns that the runtime fuses although the result then fails."""
    for node in graph.nodes:
        if (node.op.kind == "MatMul" and _has_too_many_scales(node, graph)) or (
            node.op.kind == "Mul" and _shares_half_of_gelu(node, graph)
        ):
            yield node


def _has_too_many_scales(product: Node, graph: Graph) -> bool:
    """The integer kernel for two dequantized operands takes one scale for the first."""
    first, second = (_dequantization_of(name, graph) for name in product.inputs)
    return bool(first and second) and any(t.elements > 1 for t in graph.types_of(first[-1].inputs[1:2]))


def _shares_half_of_gelu(node: Node, graph: Graph) -> bool:
    """Fusing (x * 0.5) * (1 + Tanh(...)) removes x * 0.5, whatever else reads it."""
    sources = {source.op.kind: source for source in map(graph.producers.get, node.inputs) if source}
    if sources.keys() != {"Mul", "Add"}:
        return False
    half, terms = sources["Mul"], filter(None, map(graph.producers.get, sources["Add"].inputs))
    factors = (tensor.constant for tensor in graph.types_of(half.inputs))
    return (
        (len(graph.consumers[half.outputs[0]]) > 1 or half.outputs[0] in graph.outputs)
        and any(term.op.kind == "Tanh" for term in terms)
        and any(factor and factor.size == 1 and factor.array().item() == 0.5 for factor in factors)
    )


def beside_packing(product: Node, graph: Graph) -> list[Node]:
    """Neighbours with which the runtime may form an integer product or a Gemm instead of MatMulNBits."""
    is_matrix = len(graph.type_of(product.outputs[0]).shape or ()) == 2
    sums = [
        node for node in graph.consumers.get(product.outputs[0], ()) if is_matrix and node.op.kind == "Add"
    ]
    return [*_dequantization_of(product.inputs[0], graph), *sums]


def _dequantization_of(name: str, graph: Graph) -> list[Node]:
    """The changes of layout back to a DequantizeLinear, and that node; or nothing."""
    nodes = []
    while (node := graph.producers.get(name)) and node.op.kind in _PASS_QUANTIZATION:
        nodes.append(node)
        name = node.inputs[0]
    return [*nodes, node] if node and node.op.name == _DEQUANTIZE else []


def quantized_groups(graph: Graph) -> set[Node]:
    """Quantize-dequantize pairs around activations, and the operators between them."""
    nodes: set[Node] = set()
    computed = activations(graph)
    for node in graph.nodes:
        if node.op.name == _QUANTIZE and node.inputs[0] in computed:
            nodes.add(node)
            source = graph.producers.get(node.inputs[0])
            nodes.update([source] if source else [])
        elif node.op.name == _DEQUANTIZE and node.inputs[0] in computed and _is_requantized(node, graph):
            nodes.add(node)
            for reader in graph.consumers.get(node.outputs[0], ()):
                sources = filter(None, map(graph.producers.get, reader.inputs))
                nodes.update([reader, *(source for source in sources if source.op.name == _DEQUANTIZE)])
            if graph.type_of(node.inputs[0]).dtype == TensorProto.INT8:
                nodes.update(_readers_past_layout(node, graph))
    return nodes


def _readers_past_layout(node: Node, graph: Graph) -> set[Node]:
    """The runtime quantizes again after a change of layout, and may fail to load if one node reads that."""
    found, pending = set[Node](), [node]
    while pending:
        readers = set(graph.consumers.get(pending.pop().outputs[0], ())) - found
        found |= readers
        pending += [reader for reader in readers if reader.op.kind in _PASS_QUANTIZATION]
    return found


def _is_requantized(node: Node, graph: Graph) -> bool:
    """False for rows looked up in a quantized table, which no runtime fuses."""
    source = graph.producers.get(node.inputs[0])
    return source is None or not (source.op.name == "Gather" and source.inputs[0] in graph.constants)


def activations(graph: Graph) -> set[str]:
    computed = {*graph.inputs, *graph.captures}
    for node in graph.nodes:
        if not computed.isdisjoint(node.reads):
            computed.update(node.writes)
    return computed


def half_precision(graph: Graph) -> set[Node]:
    """Nodes on float16. The runtime widens chains of them, and rounds wherever a chain is broken."""
    return {
        node
        for node in graph.nodes
        if any(tensor.dtype == TensorProto.FLOAT16 for tensor in graph.types_of((*node.reads, *node.writes)))
    }


def fused_tensors(graph: Graph) -> set[str]:
    """Tensors that probably exist only inside a fused kernel. This errs towards too many."""

    def scales(node: Node) -> bool:
        factors = (graph.constants.get(name) for name in node.inputs)
        return node.op.name in ("Mul", "Div") and any(c is not None and c.size == 1 for c in factors)

    def fuses(producer: Node, readers: list[Node]) -> bool:
        kinds = [reader.op.name for reader in readers]
        if kinds == ["MatMul"]:
            return scales(producer)
        if len(kinds) > 2 or (len(kinds) == 2 and "LayerNormalization" in kinds):
            return False
        return (
            producer.op.name in _POINTWISE or producer.op.name in _WITH_EPILOGUE
        ) and _POINTWISE.issuperset(kinds)

    producers = graph.producers
    fused = {
        name
        for name, readers in graph.consumers.items()
        if name in producers and fuses(producers[name], readers)
    }
    return fused.difference(graph.outputs)
