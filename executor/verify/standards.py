"""How close each tensor of a model must come to count as equal."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from onnx import TensorProto

from eopt.executor.sessions import SessionMode
from eopt.ir.closeness import TOLERANCES, Gap, Standard, gap
from eopt.ir.graph import Graph, Model, Node
from eopt.ir.ops import traits
from eopt.ir.shapes.symbols import declared_dtype

_HALVES = TensorProto.FLOAT16, TensorProto.BFLOAT16
# Errors in the result of a saturating function are taken relative to this magnitude at least.

FLOOR = 1e-2
_SELECTING = {"AveragePool", "Gather", "MaxPool", "ReduceMax", "ReduceMean", "Resize", "Slice", "Split"}
_KEEP_THE_SCALE = traits.VIEW | _SELECTING | {"Cast", "Transpose"}


class Standards:
    """`tolerance` replaces those of the float types. Under the settings in `exact_in`, bits must be equal."""

    def __init__(self, model: Model, tolerance: float | None, exact_in: Collection[SessionMode]) -> None:
        self._tolerance, self._exact_in = tolerance, exact_in
        self._halved = _through_half_precision(model)
        self.floored = _saturating(model.graph)
        self._inexact = _through_a_folded_weight(model) if exact_in else set()
        if "default" not in exact_in:  # a model for another runtime may break a chain of float16
            self._inexact |= self._halved

    def demands_bits(self, name: str, settings: SessionMode) -> bool:
        return settings in self._exact_in and name not in self._inexact

    def admits_noise(self, name: str, settings: SessionMode) -> bool:
        return self._tolerance is None and not self.demands_bits(name, settings)

    def gap(self, name: str, settings: SessionMode, wanted: Any, got: Any) -> Gap:
        if self.demands_bits(name, settings):
            # The runtime's own rewrites turn -0.0 + 0 into -0.0.
            return gap(wanted, got, Standard(0, signed_zeros=settings == "plain"))
        tolerance = TOLERANCES[2] if self._tolerance is None and name in self._halved else self._tolerance
        return gap(wanted, got, Standard(tolerance, floor=FLOOR * (name in self.floored)))


def _downstream(model: Model, is_source: Callable[[Node], bool], inputs: Collection[str] = ()) -> set[str]:
    """The tensors of the main graph whose values depend on such a node, at any depth, or on these inputs."""
    known: dict[Graph, bool] = {}

    def holds_one(node: Node) -> bool:
        function = model.called_by(node.op)
        return is_source(node) or any(map(has_one, (*node.op.graphs, *([function.body] if function else []))))

    def has_one(body: Graph) -> bool:
        if body not in known:
            known[body] = False  # a function may call itself
            known[body] = any(map(holds_one, body.nodes))
        return known[body]

    found = set(inputs)
    for node in model.graph.nodes:
        if node.op.kind not in traits.READS_SHAPE and (holds_one(node) or not found.isdisjoint(node.reads)):
            found.update(node.writes)
    return found


def _through_half_precision(model: Model) -> set[str]:
    """Whatever their own type. A weight that is only stored so narrow does not count."""
    narrow = [name for name in model.graph.inputs if declared_dtype(model.graph.declared[name]) in _HALVES]
    return _downstream(model, lambda node: node.op.kind == "Cast" and node.op.get("to") in _HALVES, narrow)


def _through_a_folded_weight(model: Model) -> set[str]:
    """A product takes another kernel once it, or a weight that was computed, has been folded."""
    varying, stored = set[str](), set[str]()
    for graph in model.walk():
        varying.update(graph.inputs)
        stored.update(graph.constants)
        for node in graph.nodes:
            if node.op.graphs or (
                node.op.kind not in traits.READS_SHAPE and not varying.isdisjoint(node.reads)
            ):
                varying.update(node.writes)

    def may_fold(node: Node) -> bool:
        if node.op.kind not in traits.PACKS_WEIGHT or node.inputs[1] in varying:
            return False
        return node.inputs[1] not in stored or node.outputs[0] not in varying

    return _downstream(model, may_fold)


def _saturating(graph: Graph) -> set[str]:
    found: set[str] = set()
    for node in graph.nodes:
        if node.op.kind in traits.SATURATING or (node.op.kind in _KEEP_THE_SCALE and node.inputs[0] in found):
            found.update(node.writes)
    return found
