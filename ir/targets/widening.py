"""Float16 in a runtime that computes some operators in float32, and converts at the ends of their chains."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from onnx import TensorProto

from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of, workspace_of
from eopt.ir.targets.target import Target

_WIDE, _NARROW = TensorProto.FLOAT, TensorProto.FLOAT16


def has_float16(graph: Graph) -> bool:
    return any(tensor.dtype == _NARROW for tensor in graph.types.values())


def as_float32(tensors: Iterable[TensorType]) -> tuple[TensorType, ...]:
    return tuple(replace(tensor, dtype=_WIDE) if tensor.dtype == _NARROW else tensor for tensor in tensors)


def stays_wide(name: str, graph: Graph, target: Target) -> bool:
    """Whether a float16 tensor only ever exists as float32."""
    if graph.type_of(name).dtype != _NARROW or name not in graph.producers or name in graph.outputs:
        return False
    return all(target.widens(node, graph) for node in (graph.producers[name], *graph.consumers.get(name, ())))


def is_converted(name: str, graph: Graph, target: Target) -> bool:
    """For an operand or a result of a node that is widened."""
    return graph.type_of(name).dtype == _NARROW and not stays_wide(name, graph, target)


def widened_workspace(node: Node, graph: Graph, target: Target) -> int:
    """The kernel's workspace with the float32 copies, beyond the float16 results that are made afterwards."""
    copied = node.inputs[node.op.kind in traits.IN_PLACE :]
    operands, results = (
        sum(graph.type_of(name).nbytes for name in set(names) if is_converted(name, graph, target))
        for names in (copied, node.writes)
    )
    inputs, outputs = (as_float32(graph.types_of(names)) for names in (node.inputs, node.outputs))
    copies = record_of(node.op.kind).float16_copies
    own = workspace_of(node.op, inputs, outputs) if copies is None else copies * inputs[0].nbytes
    return max(2 * operands + own + results, 2 * results)
