"""Float16 in a runtime that computes some operators in float32, and converts at the ends of their chains."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx import TensorProto

from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of, workspace_of
from eopt.ir.targets.target import Target

_WIDE, _NARROW = TensorProto.FLOAT, TensorProto.FLOAT16


class Widening(NamedTuple):
    """The `nodes` that run in float32. Of their float16 tensors, the `wide` ones exist only as float32.

    The others are `converted`, some of them `at_load`.
    """

    nodes: set[Node]
    wide: set[str]
    converted: set[str]
    at_load: Collection[str]

    def workspace(self, node: Node, graph: Graph) -> int:
        """The kernel's own with the float32 copies, beyond the float16 results that are made afterwards."""
        copied = [
            n for n in node.inputs[node.op.kind in traits.OVERWRITES_WIDENED :] if n not in self.at_load
        ]
        operands, results = (
            sum(tensor.nbytes for tensor in graph.types_of(self.converted.intersection(names)))
            for names in (copied, node.writes)
        )
        inputs, outputs = (as_float32(graph.types_of(names)) for names in (node.inputs, node.outputs))
        copies = record_of(node.op.kind).float16_copies
        own = (
            workspace_of(node.op, inputs, outputs)
            if copies is None
            else copies * sum(t.nbytes for t in inputs[:1])
        )
        return max(2 * operands + own + results, 2 * results)


_KNOWN: WeakKeyDictionary[Graph, dict[Target, Widening]] = WeakKeyDictionary()


def widening_of(graph: Graph, target: Target) -> Widening:
    if target not in (known := _KNOWN.setdefault(graph, {})):
        narrow = {
            node: names
            for node in graph.nodes
            if (names := [n for n in (*node.inputs, *node.outputs) if graph.type_of(n).dtype == _NARROW])
        }
        nodes = {node for node in narrow if target.lacks_float16(node.op)}
        touched = {name for node in nodes for name in narrow[node]}
        made = (
            name for node in nodes for name in node.writes if name in touched and name not in graph.outputs
        )
        wide = {name for name in made if nodes.issuperset(graph.consumers.get(name, ()))}
        known[target] = Widening(nodes, wide, touched - wide, graph.constants if target.optimizes else ())
    return known[target]


def as_float32(tensors: Iterable[TensorType]) -> tuple[TensorType, ...]:
    return tuple(replace(tensor, dtype=_WIDE) if tensor.dtype == _NARROW else tensor for tensor in tensors)
