"""Which tensors of a model depend on random operators, in their values or even in their shapes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from eopt.ir.graph import Graph, Model, Node
from eopt.ir.onnx.forms import RANDOM_OPERATORS

# For each operator whose result's shape depends on values, the first operand that can decide it.
_FIRST_SIZING_OPERAND = {
    **dict.fromkeys(("ConstantOfShape", "NonMaxSuppression", "NonZero", "Range", "Unique"), 0),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Resize", "SequenceAt"), 1),
    **dict.fromkeys(("Slice", "Split", "SplitToSequence", "Tile", "TopK", "Upsample"), 1),
}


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
        if op.kind in ("Shape", "Size"):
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
    return node.op.kind in RANDOM_OPERATORS


def _sizing(node: Node) -> tuple[str, ...]:
    """The tensors whose values decide the shapes of a node's results."""
    if node.op.kind == "If":
        return node.inputs
    if node.op.kind == "Loop":
        return (*node.inputs[:2], node.op.graphs[0].outputs[0])
    return node.inputs[_FIRST_SIZING_OPERAND.get(node.op.kind, len(node.inputs)) :]
