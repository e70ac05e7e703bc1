"""Makes a plan survive ONNX Runtime, which would reorder, merge or fold its copies away.

A pin reshapes an operand to its own shape. The shape has an empty slice of an activation appended,
so the runtime must wait for that activation, yet no value of it, not even NaN, can reach the result.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnx import TensorProto

from eopt.ir.builder import SIZE, Builder
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Names, Node, Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.forms import attribute_operands
from eopt.ir.ops import traits
from eopt.ir.targets.ort.fusions import fused_tensors, misfused, packed_products
from eopt.ir.targets.quantized import DEQUANTIZE
from eopt.ir.targets.target import is_view_of_weight
from eopt.ir.targets.tools import GraphTools

_INT64 = TensorProto.INT64
_TO_INT64 = Op.of("Cast", to=_INT64)
_LOOK_BACK = 8  # nodes to search for a better anchor than the nearest


def pinnable_slot(node: Node, graph: Graph, tools: GraphTools) -> int | None:
    """The operand to pin, which is usually the first.

    But a dequantization's weights have few kernels, and the runtime would merge a view with its pin.
    """
    fixed = attribute_operands(node.op, {"": tools.opset})
    has_sizes = node.op.kind in traits.RESHAPING and [
        len(t.sizes) for t in graph.types_of(node.inputs[1:])
    ] == [1]
    slots = [1, 0] if node.op.name == DEQUANTIZE or has_sizes else range(len(node.inputs))
    for slot in slots:
        tensor = graph.type_of(node.inputs[slot])
        if slot in fixed or _is_dequantized(node.inputs[slot], graph):
            continue
        if tensor.shape is not None and tools.can_run("Reshape", tensor.dtype):
            return slot
    return None


def without_new_fusions(graph: Graph, original: Graph) -> Graph:
    """Marks nodes, so that nothing is misfused, and only the original's weights go into MatMulNBits."""
    packed = (node for node, _ in packed_products(graph))
    new = {node for node in packed if graph.constants[node.inputs[0]] not in _packed_weights(original)}
    new.update(misfused(graph))
    if not new:
        return graph
    return replace(graph, nodes=[replace(node, pinned=True) if node in new else node for node in graph.nodes])


@memoized
def _packed_weights(graph: Graph) -> set[Constant]:
    return {part.constants[node.inputs[0]] for part in graph.walk() for node, _ in packed_products(part)}


def with_pins(graph: Graph, original: Graph, tools: GraphTools, names: Names | None = None) -> Graph:
    """Replaces marks with pins. A body draws on the `names` of the graph around it."""
    graph = without_new_fusions(graph, original)
    if not any(node.pinned for part in graph.walk() for node in part.nodes):
        return graph
    names = names or tools.names_beside(graph)
    builder, fused = Builder(graph, names, tools.opset), fused_tensors(graph)
    activations = _given_anchors(graph, tools)
    depends, anchor = {*graph.inputs, *graph.captures}, ""
    for marked in graph.nodes:
        node = marked.with_graphs(lambda body: with_pins(body, original, tools, names))
        slot = pinnable_slot(node, graph, tools) if node.pinned else None
        if slot is not None and activations and is_view_of_weight(node, graph):
            # It takes no memory, so it need not wait, and all such views share one shape.
            _pin(builder, node.inputs[0], activations[0], node.outputs[0])
            continue
        if slot is not None and activations:
            # The tiles of one weight all wait for the activation that they meet.
            if anchor not in _met_by(marked, graph, depends):
                recent = activations[: -_LOOK_BACK - 1 : -1]
                anchor = next((name for name in recent if name not in fused), recent[0])
            pin = _pin_sizes if slot and node.op.kind in traits.RESHAPING else _pin
            inputs = (*node.inputs[:slot], pin(builder, node.inputs[slot], anchor), *node.inputs[slot + 1 :])
            node = replace(node, inputs=inputs)
        builder.nodes.append(replace(node, pinned=False) if node.pinned else node)
        if not depends.isdisjoint(marked.reads):
            depends.update(node.writes)
            if node.op.kind not in traits.VIEW | traits.READS_SHAPE and not _only_sizes(node, graph):
                plain = [name for name in node.writes if not _is_dequantized(name, graph)]
                activations += [name for name in plain if _can_anchor(graph.type_of(name), tools)]
    return builder.graph()


def _given_anchors(graph: Graph, tools: GraphTools) -> list[str]:
    return [name for name in (*graph.inputs, *graph.captures) if _can_anchor(graph.type_of(name), tools)]


def first_anchor(graph: Graph, tools: GraphTools) -> str | None:
    return next(iter(_given_anchors(graph, tools)), None)


def _met_by(node: Node, graph: Graph, depends: Collection[str]) -> list[str]:
    """The activations beside which a chain of nodes on weights is first used."""
    for _ in range(_LOOK_BACK):
        if not (readers := graph.consumers.get(node.writes[0])):
            break
        node = readers[0]
        if met := [name for name in node.reads if name in depends]:
            return met
    return []


def _is_dequantized(name: str, graph: Graph) -> bool:
    """The runtime quantizes a Reshape of such an activation again, and may then fail to load."""
    node = graph.producers.get(name)
    return node is not None and node.op.name == DEQUANTIZE and node.inputs[0] not in graph.constants


def _only_sizes(node: Node, graph: Graph) -> bool:
    """The runtime may know such a tensor at load."""
    return any(tensor.items is not None or tensor is SIZE for tensor in graph.types_of(node.writes))


def _can_anchor(tensor: TensorType, tools: GraphTools) -> bool:
    casts = bool(tensor.dtype) and tools.evaluator.supports(_TO_INT64, [tensor.dtype], [_INT64])
    return casts and tools.can_run("Reshape", tensor.dtype) and tools.can_run("Slice", tensor.dtype)


def nothing_of(builder: Builder, anchor: str) -> str:
    """An empty vector of sizes that the runtime has only once it has the anchor."""
    source, zero = builder.types[anchor], builder.ints(0)
    flat = builder.add("Reshape", [anchor, builder.ints(-1)], TensorType(source.dtype, (source.elements,)))
    return builder.add("Cast", [builder.slice(flat, 0, zero, zero, 0)], TensorType(_INT64, (0,)), to=_INT64)


def _pin_sizes(builder: Builder, sizes: str, anchor: str) -> str:
    """Without a Reshape, which the runtime would take for one of the view's data."""
    tensor = TensorType(_INT64, builder.types[sizes].shape)
    return builder.add("Concat", [sizes, nothing_of(builder, anchor)], tensor, axis=0)


def _pin(builder: Builder, operand: str, anchor: str, name: str = "") -> str:
    tensor, nothing = builder.types[operand], nothing_of(builder, anchor)
    rank = len(tensor.shape or ())
    # Zeros copy the operand's own sizes, whatever they are.
    shape = builder.add("Concat", [builder.ints(*[0] * rank), nothing], TensorType(_INT64, (rank,)), axis=0)
    pinned = builder.add("Reshape", [operand, shape], TensorType(tensor.dtype, tensor.shape), name)
    builder.declare(pinned)
    return pinned
