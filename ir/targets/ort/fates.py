"""What became of each node when the runtime loaded a model: it was kept, or went into another.

Fusions round differently. Two models get the same ones if the nodes that they share have the same fates.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

from onnx import NodeProto, helper

from eopt.ir.amplifiers import ahead_of_amplifiers
from eopt.ir.constants import Constant
from eopt.ir.elements import BITS, numpy_dtype
from eopt.ir.graph import Graph, Model, Node, TensorType
from eopt.ir.onnx.forms import is_pure
from eopt.ir.onnx.wire import stays_inline
from eopt.ir.ops import traits
from eopt.ir.targets.ort.target import ONNXRUNTIME

KEPT, ABSORBED = "kept", "absorbed"
# The runtime has moved a Transpose past a sum, which then adds in another order.
_TRANSPOSED = "transposed"
# It ends the name of a BatchNormalization that runs as a convolution of its own, with its own rounding.
_AS_CONVOLUTION = "_bn_nchwc"

# These change no bit, so the runtime may move or drop them. Where it fuses one, its neighbour shows that.
_PICKING = traits.VIEW | {"Dropout", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
_MOVING = _PICKING | {"Cast", "CastLike", "Concat"}
# The runtime copies these for each reader, and the readers show what it fuses.
_SHARED = "DequantizeLinear", "DynamicQuantizeLinear"
# The first quantizes its operand, and then runs the kernel of the second.
_SAME_BITS = {"DynamicQuantizeMatMul": "MatMulIntegerToFloat"}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_LABEL = re.compile(r"eopt([0-9]+)node(_token_[0-9]+)*$")  # the runtime adds to a name that it moves


@dataclass(frozen=True)
class Probe:
    """A model to hand to the runtime, in which the names of nodes point into `nodes`.

    `axes` has those of each sum, and `homes` the graph of each node.
    """

    model: Model
    nodes: list[Node]
    axes: Mapping[Node, list[int]]
    homes: Mapping[Node, Graph]

    @staticmethod
    def of(model: Model, known: Mapping[str, TensorType], hides_quantized: bool) -> Probe:
        """Large tensors that the runtime would fold become weights, which spares it the work.

        `known` has types for a model that has none. With `hides_quantized`, quantized matrices become
        inputs, which it does not repack.
        """
        nodes: list[Node] = []
        axes, homes = dict[Node, list[int]](), dict[Node, Graph]()

        def labelled(graph: Graph) -> Graph:
            folded = {name: known.get(name) or graph.type_of(name) for name in ONNXRUNTIME.folded(graph)}
            large = {
                name: Constant(tensor.dtype, shape, b"")
                for name, tensor in folded.items()
                if (shape := tensor.static_shape) is not None and numpy_dtype(tensor.dtype or 8).kind != "O"
                if not stays_inline(tensor.dtype, len(shape), tensor.nbytes)
                if len(graph.producers[name].outputs) == 1 and name not in graph.outputs
                if all(reader.op.kind != "OneHot" for reader in graph.consumers.get(name, ()))
            }
            named = []
            for node in graph.nodes:
                if large.keys().isdisjoint(node.writes):
                    name = ""
                    if _rounds(node, graph):
                        name = f"eopt{len(nodes)}node"
                        nodes.append(node)
                        homes[node] = graph
                    if (
                        node.op.kind in traits.SUMMING
                        and node.inputs[1:]
                        and (given := _value(node.inputs[1], graph))
                    ):
                        axes[node] = given.array().ravel().tolist()
                    named.append(replace(node, name=name).with_graphs(labelled))
            return replace(graph, nodes=named, constants={**graph.constants, **large})

        graph = labelled(model.graph)
        return Probe(
            replace(model, graph=_without_quantized(graph) if hides_quantized else graph), nodes, axes, homes
        )

    def fates(self, loaded: Iterable[NodeProto], integers: Mapping[str, list[int]]) -> dict[Node, str]:
        """`KEPT`, the operator that gives the node's result now, or else `ABSORBED`."""
        kept, makers, convolved = dict[Node, NodeProto](), dict[str, str](), set[str]()
        for proto in loaded:
            makers.update(dict.fromkeys(proto.output, _kernel(proto)))
            if (label := _LABEL.search(proto.name)) and (
                node := self.nodes[int(label[1])]
            ).op.name == proto.op_type:
                kept[node] = proto
            if proto.name.endswith(_AS_CONVOLUTION):
                convolved.add(proto.name.removesuffix(_AS_CONVOLUTION))

        def fate(node: Node) -> str:
            if (
                node in kept
                and node in self.axes
                and _axes(kept[node], integers) not in (None, self.axes[node])
            ):
                return _TRANSPOSED
            if not convolved.isdisjoint(node.writes):
                return _AS_CONVOLUTION
            if node in kept:  # a rule may have formed what the runtime otherwise would
                return node.op.name if node.op.domain else KEPT
            maker = makers.get(next(iter(node.writes), ""), ABSORBED)
            return ABSORBED if maker in _MOVING else _SAME_BITS.get(maker, maker)

        return {node: fate(node) for node in self.nodes}


def _axes(reduction: NodeProto, integers: Mapping[str, list[int]]) -> list[int] | None:
    written = (list(attribute.ints) for attribute in reduction.attribute if attribute.name == "axes")
    return next(written, integers.get(reduction.input[-1]))


def _kernel(fused: NodeProto) -> str:
    """A product can take in a scale that also stays for other readers, so only its `alpha` shows that."""
    scales = (f" times {a.f}" for a in fused.attribute if a.name == "alpha" and a.f != 1)
    return fused.op_type + "".join(scales) if fused.op_type == "FusedMatMul" else fused.op_type


def _rounds(node: Node, graph: Graph) -> bool:
    if node.op.kind in _MOVING or node.op.graphs or node.op.kind in _SHARED:
        return False
    if node.op.kind == "QuantizeLinear":
        return not _undoes_a_dequantization(node, graph)
    # The runtime drops `x + 0` and `x * 1`.
    operands = node.inputs[node.op.kind in ("Sub", "Div") :] if node.op.kind in _NEUTRAL else ()
    values = (_value(name, graph) for name in operands)
    return not any(
        value and value.size == 1 and value.array().item() == _NEUTRAL[node.op.kind] for value in values
    )


def _value(name: str, graph: Graph) -> Constant | None:
    return graph.constants.get(name) or graph.type_of(name).constant


def _undoes_a_dequantization(quantize: Node, graph: Graph) -> bool:
    def grid(node: Node) -> list[Hashable]:
        values = (_value(name, graph) for name in node.inputs[1:] if name)
        return [(value.dtype, value.digest) if value and value.size == 1 else node for value in values]

    source = graph.producers.get(quantize.inputs[0])
    while source and source.op.kind in _PICKING:
        source = graph.producers.get(source.inputs[0])
    return source is not None and source.op.kind == "DequantizeLinear" and grid(source) == grid(quantize)


def quantized_matrices(graph: Graph) -> dict[str, Constant]:
    weights = graph.constants.items()
    return {name: w for name, w in weights if BITS[w.dtype] <= 8 and len(w.shape) == 2 and not w.is_small}


def _without_quantized(graph: Graph) -> Graph:
    hidden = quantized_matrices(graph)
    declared = {name: helper.make_tensor_value_info(name, w.dtype, w.shape) for name, w in hidden.items()}
    constants = {name: value for name, value in graph.constants.items() if name not in hidden}
    inputs = (*graph.inputs, *hidden)
    return replace(graph, inputs=inputs, constants=constants, declared={**graph.declared, **declared})


def rounding_nodes(graph: Graph, exact: bool) -> set[str]:
    """The origins of those that round what comes from the inputs' values, where bits must be kept."""
    found: set[str] = set()
    varying = set(graph.inputs)

    def visit(part: Graph, all_bits: bool) -> None:
        keep_bits = ahead_of_amplifiers(part, ONNXRUNTIME, all_bits)
        for node in part.nodes:
            is_kept = not keep_bits.isdisjoint(node.writes)
            for body in node.op.graphs:
                varying.update(body.inputs)
                visit(body, is_kept)
            if node.op.kind in traits.READS_SHAPE or varying.isdisjoint(node.reads):
                continue
            varying.update(node.writes)
            is_float = any(numpy_dtype(t.dtype or 1).kind in "fV" for t in part.types_of(node.writes))
            if (node.op.kind == "QuantizeLinear" or (is_kept and is_float)) and _rounds(node, part):
                found.add(node.origin)

    visit(graph, exact)
    return found


def twins(graph: Graph) -> dict[str, str]:
    """For each computed tensor, the first that repeats it. The runtime keeps any one of those."""
    first: dict[Hashable, str] = {}
    same: dict[str, str] = {}

    def visit(part: Graph) -> None:
        for name, value in part.constants.items():
            if value.is_small:
                same[name] = first.setdefault((value.dtype, value.shape, value.digest), name)
        for node in part.nodes:
            for body in node.op.graphs:
                visit(body)
            operands = tuple(same.get(name, name) for name in node.inputs)
            if node.op.kind == "Identity":
                same[node.outputs[0]] = operands[0]
            elif node.writes and is_pure(node.op, node.inputs, node.outputs):
                same[node.writes[0]] = first.setdefault((part, node.op, operands), node.writes[0])

    visit(graph)
    return same


def gained_and_lost(
    before: Mapping[Node, str],
    after: Mapping[Node, str],
    homes: Mapping[Node, Graph],
    watched: Collection[str],
    same: Mapping[str, str],
) -> tuple[dict[Node, str], set[Node]]:
    """The nodes of `after` that gained a fusion, with their fates, and those that lost one or have another.

    `watched` has the origins that count, and `same` their twins. A node of `after` may seem absorbed
    because a twin was kept in its place, but only if both have the same home.
    """

    def grouped(fates: Mapping[Node, str], homes: Mapping[Node, Graph]) -> dict[Hashable, set[str]]:
        groups: dict[Hashable, set[str]] = {}
        for node, fate in fates.items():
            groups.setdefault((same.get(node.origin, node.origin), homes.get(node)), set()).add(fate)
        return {key: some - {ABSORBED} or some for key, some in groups.items()}

    old, new = grouped(before, {}), grouped(after, homes)
    gained, lost = dict[Node, str](), set[Node]()
    for node, fate in after.items():
        value = same.get(node.origin, node.origin)
        was = old.get((value, None), {node.op.name if node.op.domain else KEPT})
        if node.origin not in watched or fate not in new[value, homes.get(node)] - was:
            continue
        if KEPT in was:
            gained[node] = fate
        elif fate == KEPT or ABSORBED not in (fate, *was):  # else the runtime only renamed a result
            lost.add(node)
    return gained, lost
