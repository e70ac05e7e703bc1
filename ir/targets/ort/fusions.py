"""What ONNX Runtime fuses, so that no rewrite, pin or tile gains or loses a fusion that matters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import cache

from onnx import TensorProto

from eopt.ir.constants import Constant
from eopt.ir.elements import BITS
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.targets.ort.loading import has_only_a_size
from eopt.ir.targets.quantized import DEQUANTIZE, PASS_QUANTIZATION, QUANTIZE

_MERGED_ELEMENTS = 8
_ONCE_TOOK_ATTRIBUTES = {"Clip", "Pad"}
# The pieces of normalizations and activations, and the kernels that take them as an epilogue.
_POINTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu",
    "Clip", "HardSigmoid", "Gelu", "Cast", "ReduceMean", "LayerNormalization", "BatchNormalization",
}  # fmt: skip
_RECTIFIERS = {"Relu", "LeakyRelu", "HardSigmoid"}
_WITH_EPILOGUE = {"MatMul", "MatMulInteger", "Gemm", "Conv"}


def packed_products(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """The dequantizations and products that become MatMulNBits, which rounds differently."""
    lasting = cache(lambda: Counter(_bits(graph.constants[name]) for name in _lasting_constants(graph)))
    for node in graph.nodes:
        if (
            node.op.name == DEQUANTIZE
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
    computed, fused = graph.activations(), fused_tensors(graph)

    def lasts(node: Node) -> bool:
        if node.op.name in (DEQUANTIZE, QUANTIZE):
            return True
        goes = computed.isdisjoint(node.reads) or not fused.isdisjoint((*node.reads, *node.writes))
        return not goes and node.op.kind not in _ONCE_TOOK_ATTRIBUTES

    read = {name for node in graph.nodes if lasts(node) for name in node.inputs}
    return read.intersection(graph.constants).difference(graph.outputs)


def _bits(constant: Constant) -> Hashable:
    """Equal for small constants that the runtime merges, after which a scale has several readers."""
    is_compared = constant.size <= _MERGED_ELEMENTS and not has_only_a_size(constant)
    return (constant.dtype, constant.shape, constant.digest) if is_compared else None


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


def taken_into_products(graph: Graph) -> set[str]:
    """Operands that products read as they lie, with no node to scale them or to swap their last two axes."""
    taken: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op.kind not in (*traits.SCALING, "Transpose") or not node.writes:
            continue
        result, readers = graph.type_of(name := node.writes[0]), graph.consumers.get(node.writes[0], [node])
        if name in graph.outputs or result.dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            continue
        if node.op.kind in traits.SCALING:
            factors = map(graph.constants.get, node.inputs[node.op.kind == "Div" :])
            fits = [reader.op.kind for reader in readers] == ["MatMul"] and any(
                f and f.size == 1 for f in factors
            )
        else:
            axes = tuple(range(len(result.sizes)))
            fits = len(axes) > 1 and node.op.get("perm", axes[::-1]) == (*axes[:-2], *axes[:-3:-1])
            fits = fits and all(
                (reader.op.kind in traits.MATRIX_PRODUCT and name not in reader.inputs[2:])
                or (reader.op.kind in traits.SCALING and reader.writes[0] in taken)
                for reader in readers
            )
        taken.update([name] * fits)
    return taken


def epilogues(graph: Graph) -> set[str]:
    """The results of activations that a convolution applies as it writes, in no pass of their own."""
    return {
        reader.outputs[0]
        for node in graph.nodes
        if node.op.kind == "Conv" and graph.type_of(node.outputs[0]).dtype == TensorProto.FLOAT
        if node.outputs[0] not in graph.outputs
        and len(readers := graph.consumers.get(node.outputs[0], ())) == 1
        for reader in readers
        if reader.op.kind in _RECTIFIERS and not reader.pinned
    }


def gates(graph: Graph) -> set[str]:
    """The Sigmoid of each x * Sigmoid(x), which becomes one kernel."""
    return {
        name
        for node in graph.nodes
        if node.op.kind == "Sigmoid" and graph.type_of(name := node.outputs[0]).dtype == TensorProto.FLOAT
        if name not in graph.outputs and len(graph.consumers.get(name, ())) == 1
        for reader in graph.consumers[name]
        if reader.op.kind == "Mul" and not reader.pinned and {*reader.inputs} == {name, node.inputs[0]}
    }


def scaled_integer_products(graph: Graph) -> Iterator[list[str]]:
    """The results of each MatMulInteger, its Cast, its scaling and any bias, which become one kernel."""

    def sole_reader(name: str, kind: str) -> Node | None:
        readers = [] if name in graph.outputs else graph.consumers.get(name, [])
        fits = len(readers) == 1 and readers[0].op.kind == kind and not readers[0].pinned
        return readers[0] if fits else None

    def multiplies_scales(name: str) -> bool:
        source = graph.producers.get(name)
        return bool(source and source.op.kind == "Mul" and sole_reader(name, "Mul"))

    def is_bias(name: str) -> bool:
        bias = graph.constants.get(name)
        return bool(bias and bias.size > 1 and bias.shape[-1] == bias.size)

    for node in graph.nodes:
        if (
            node.op.kind == "MatMulInteger"
            and (cast := sole_reader(node.outputs[0], "Cast"))
            and (scaling := sole_reader(cast.outputs[0], "Mul"))
            and graph.type_of(scaling.outputs[0]).dtype == TensorProto.FLOAT
            and any(map(multiplies_scales, scaling.inputs))
        ):
            shift = sole_reader(scaling.outputs[0], "Add")
            shifts = [shift] if shift and is_bias(shift.inputs[1]) else []
            yield [step.outputs[0] for step in (node, cast, scaling, *shifts)]


def replaced_targets(graph: Graph) -> set[str]:
    """Sizes that are computed only for Reshapes, for which the runtime writes a constant with 0 and -1."""

    def takes_constant(node: Node, name: str) -> bool:
        if node.op.kind != "Reshape" or node.inputs[0] == name or node.op.get("allowzero"):
            return False
        source, result = (graph.type_of(n).shape for n in (node.inputs[0], node.outputs[0]))
        is_copied = [
            isinstance(d, int) or (source or ())[i : i + 1] == (d,) for i, d in enumerate(result or ())
        ]
        return result is not None and is_copied.count(False) <= 1

    gone: set[str] = set()
    for node in reversed(graph.nodes):
        if node.writes and graph.type_of(name := node.writes[0]).items and name not in graph.outputs:
            readers, is_target = graph.consumers.get(name, ()), node.op.kind == "Concat"
            if readers and all(
                gone.issuperset(r.writes) or (is_target and takes_constant(r, name)) for r in readers
            ):
                gone.add(name)
    return gone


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
    while (node := graph.producers.get(name)) and node.op.kind in PASS_QUANTIZATION:
        nodes.append(node)
        name = node.inputs[0]
    return [*nodes, node] if node and node.op.name == DEQUANTIZE else []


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
        return node.op.name in traits.SCALING and any(c is not None and c.size == 1 for c in factors)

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


def computed_scales(graph: Graph, ask_for_kept_bits: Callable[[], set[str]]) -> set[Node]:
    """Nodes that compute a product's scale from a shape, where bits must be kept.

    The runtime moves a constant scale into the product, which rounds differently.
    """
    pending = []
    for product in graph.nodes:
        if product.op.kind == "MatMul":
            before = filter(None, map(graph.producers.get, product.inputs))
            for node in (*before, *graph.consumers.get(product.outputs[0], ())):
                scales = [name for name in node.inputs if name in graph.producers]
                if node.op.kind in traits.SCALING:
                    pending += [(node, name) for name in scales if _is_known_scalar(graph.type_of(name))]
    if not pending:
        return set()
    keep_bits, computed = ask_for_kept_bits(), graph.activations()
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
