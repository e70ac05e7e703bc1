"""Pairs of totals that one pass can gather, although the second is centred on the first.

A variance follows a mean, and a softmax's sum a maximum. Each tile centres on what is known so far,
and the second total is corrected whenever the first moves.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from eopt.ir.graph import Graph, Node


class Running(NamedTuple):
    """`second` reduces a function of `centred`, which is the operand of `first` less its result."""

    first: Node
    centred: Node
    function: Node
    second: Node


def centring(node: Node, graph: Graph) -> Running | None:
    """The pair that this node centres, if nothing else reads what depends on the running total."""
    for running in pairs_at(node, graph):
        inner = running.centred.outputs[0], running.function.outputs[0]
        if all(len(graph.consumers[name]) == 1 and name not in graph.outputs for name in inner):
            return running
    return None


def pairs_at(node: Node, graph: Graph) -> list[Running]:
    first = graph.producers.get(node.inputs[1]) if node.op.kind == "Sub" and len(node.inputs) == 2 else None
    if first is None or first.inputs[:1] != node.inputs[:1] or not first.op.get("keepdims"):
        return []
    if graph.type_of(first.outputs[0]).dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        return []
    return [
        Running(first, node, function, second)
        for function in graph.consumers.get(node.outputs[0], ())
        for second in graph.consumers.get(function.writes[0], ())
        if (first.op.kind, _name_of(function, graph), second.op.kind) in _PAIRS
        and graph.type_of(second.outputs[0]).shape == graph.type_of(first.outputs[0]).shape
        and graph.type_of(function.outputs[0]).shape == graph.type_of(node.outputs[0]).shape
    ]


_PAIRS = ("ReduceMean", "square", "ReduceMean"), ("ReduceMax", "Exp", "ReduceSum")


def _name_of(function: Node, graph: Graph) -> str:
    if function.op.kind == "Pow" and (power := graph.type_of(function.inputs[1]).constant):
        return "square" if (power.array() == 2).all() else ""
    return "square" if function.op.kind == "Mul" and len(set(function.inputs)) == 1 else function.op.kind
