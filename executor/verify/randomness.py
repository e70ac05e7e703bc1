"""Which tensors of a model depend on random operators, in their values or even in their shapes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from eopt.ir.graph import Graph, Model, Node
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of


@dataclass
class Randomness:
    """Names of tensors. Those with random `shapes` are among those with random `values`."""

    values: set[str] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)


def find_randomness(model: Model, silenced: Collection[str] = ()) -> Randomness:
    """`silenced` are products of noise and a factor that is known to be zero."""
    found = Randomness()
    _Tracer(model, silenced).trace(model.graph, found)
    return found


class _Tracer:
    def __init__(self, model: Model, silenced: Collection[str]) -> None:
        self._model, self._silenced = model, silenced

    def trace(self, graph: Graph, found: Randomness) -> None:
        for node in graph.nodes:
            values, shapes = self._effect(node, graph, found)
            if shapes:
                found.shapes.update(node.writes)
            if shapes or values:
                found.values.update(name for name in node.writes if shapes or name not in self._silenced)

    def _effect(self, node: Node, graph: Graph, found: Randomness) -> tuple[bool, bool]:
        """Whether the values and the shapes of a node's results are random."""
        op = node.op
        values = not found.values.isdisjoint(node.reads)
        shapes = not found.shapes.isdisjoint(node.reads)
        if op.kind in traits.READS_SHAPE:
            return shapes, False
        if function := self._model.called_by(op):
            body = function.body
            passed = dict(zip(body.inputs, node.inputs, strict=False))
            inner = Randomness(
                {formal for formal, actual in passed.items() if actual in found.values},
                {formal for formal, actual in passed.items() if actual in found.shapes},
            )
            self.trace(body, inner)
            return not inner.values.isdisjoint(body.outputs), not inner.shapes.isdisjoint(body.outputs)
        for body in op.graphs:
            self.trace(body, found)
            values |= not found.values.isdisjoint(body.outputs)
            if values and found.values.isdisjoint(body.inputs[2:] if op.kind == "Loop" else body.inputs):
                # The state that a body carries is random from its second iteration on.
                found.values.update(body.inputs[2:] if op.kind == "Loop" else body.inputs)
                self.trace(body, found)
            shapes |= not found.shapes.isdisjoint(body.outputs)
        return values or _draws(node, graph), shapes or not found.values.isdisjoint(_sizing(node))


def _draws(node: Node, graph: Graph) -> bool:
    if node.op.kind == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]):
        return training not in graph.constants or bool(graph.constants[training].array().any())
    return node.op.kind in traits.RANDOM


def _sizing(node: Node) -> tuple[str, ...]:
    """The tensors whose values decide the shapes of a node's results."""
    slots = record_of(node.op.kind).sizing_slots
    going_on = node.op.graphs[0].outputs[:1] if node.op.kind == "Loop" else ()
    return (*(name for slot, name in enumerate(node.inputs) if slot in slots), *going_on)
