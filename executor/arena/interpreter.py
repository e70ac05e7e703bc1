"""Executes a layout step by step in its arena."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

from eopt.executor.arena.block import Arena
from eopt.executor.arena.control import Control
from eopt.executor.arena.kernels import Kernels
from eopt.executor.arena.layout import Layout, Slot, is_view, symbols_in
from eopt.executor.arena.values import (
    Boxed,
    RuntimeTensor,
    Value,
    detached,
    from_constant,
    from_python,
    to_python,
    weights_of,
)
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Model, Node, TensorType
from eopt.ir.shapes import dims

Sizes: TypeAlias = dict[str, int]


def execute(model: Model, layout: Layout, arena: Arena, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs, copied out. `model` is typed for `feeds`; the layout may be for other sizes."""
    graph = layout.graph
    inputs = {name: from_python(value, graph.declared[name].type) for name, value in feeds.items()}
    results = _Interpreter(model, layout, arena).run(layout, inputs, {})
    return {name: to_python(detached(value)) for name, value in zip(graph.outputs, results, strict=True)}


@dataclass(frozen=True)
class _Endings:
    """By step, the tensors that are read for the last time and the slots that fall free."""

    tensors: dict[int, list[str]]
    slots: dict[int, list[Slot]]

    @staticmethod
    def of(layout: Layout) -> _Endings:
        graph, endings = layout.graph, _Endings({}, {})
        last = {name: step for step, node in enumerate(graph.nodes) for name in (*node.reads, *node.writes)}
        outputs = set(graph.outputs)
        for name in graph.producers:
            if name not in outputs:
                endings.tensors.setdefault(last[name], []).append(name)
        for slot in layout.slots:
            endings.slots.setdefault(slot.end, []).append(slot)
        return endings


class _Interpreter:
    """Tensor names are unique across subgraphs, so one table holds every value."""

    def __init__(self, model: Model, layout: Layout, arena: Arena) -> None:
        self._arena, self._kernels = arena, Kernels(model)
        self._endings = {part: _Endings.of(part) for part in layout.walk()}
        self._types = {name: t for graph in model.graph.walk() for name, t in graph.types.items()}
        self._values: dict[str, Value] = {}
        self._weights: dict[str, Constant] = {}
        for graph in (part.graph for part in self._endings):
            self._weights |= {**weights_of(graph), **graph.defaults}
        self._loop_weights: dict[str, Value] | None = None
        self._symbols_in = cache(symbols_in)

    def run(self, layout: Layout, inputs: Mapping[str, Value], outer: Sizes) -> list[Value]:
        """The graph's results, which stay valid until the next step of the graph around it."""
        graph, endings, sizes = layout.graph, self._endings[layout], dict(outer)
        for name, value in inputs.items():
            self._define(name, value, sizes)
        for step, node in enumerate(graph.nodes):
            for slot in endings.slots.get(step, ()):
                self._arena.free(slot)
            if step in layout.bodies:
                results = self._enter(node, layout.bodies[step], sizes)
            else:
                results = self._compute(node, graph, sizes) if node.writes else {}
            for name in node.writes:
                self._define(name, results.pop(name), sizes)
            for name in endings.tensors.get(step, ()):
                del self._values[name]
        found = [self._value(name) for name in graph.outputs]
        for name in (*inputs, *(name for name in graph.outputs if name in graph.producers)):
            self._values.pop(name, None)
        return found

    def _value(self, name: str) -> Value:
        """A weight is read for each use, but only once while a loop runs."""
        if name in self._values:
            return self._values[name]
        held = {} if self._loop_weights is None else self._loop_weights
        if name not in held:
            held[name] = from_constant(self._weights[name])
        return held[name]

    def _define(self, name: str, value: Value, sizes: Sizes) -> None:
        """Also notes the sizes that the value reveals, from which later shapes follow."""
        self._values[name] = value
        if isinstance(value, RuntimeTensor):
            tensor = self._types[name]
            items = value.array().ravel().tolist() if tensor.items and not tensor.constant else ()
            for symbolic, actual in ((tensor.shape, value.shape), (tensor.items, items)):
                for dim, size in zip(symbolic or (), actual, strict=False):
                    if isinstance(atom := dims.as_atom(dim), dims.Symbol):
                        sizes[atom.name] = int(size)

    def _shape(self, tensor: TensorType, sizes: Sizes) -> tuple[int, ...] | None:
        if (shape := tensor.shape) is None or not self._symbols_in(shape) <= sizes.keys():
            return None
        return tuple([d if isinstance(d, int) else max(dims.evaluate(d, sizes), 0) for d in shape])

    def _compute(self, node: Node, graph: Graph, sizes: Sizes) -> dict[str, Value]:
        operands, types = (
            [self._value(name) for name in node.reads],
            [self._types[name] for name in node.writes],
        )
        shapes = [self._shape(tensor, sizes) for tensor in types]
        if is_view(node, graph):
            return {node.outputs[0]: self._view(node, operands, shapes[0])}
        targets = [
            self._arena.tensor(name, tensor.dtype, shape)
            if shape is not None and self._arena.holds(name)
            else None
            for name, tensor, shape in zip(node.writes, types, shapes, strict=True)
        ]
        results = self._kernels.run(node, operands, targets)
        return {
            name: self._arena.store(name, result)
            if result is not target and self._arena.holds(name)
            else result
            for name, result, target in zip(node.writes, results, targets, strict=True)
        }

    def _view(self, node: Node, operands: Sequence[Value], shape: tuple[int, ...] | None) -> Value:
        data = operands[0]
        if node.op.kind == "Identity":
            return data
        if isinstance(data, Boxed) or shape is None or math.prod(shape) != math.prod(data.shape):
            (result,) = self._kernels.run(node, operands, [None])
            if isinstance(data, Boxed) or isinstance(result, Boxed):
                return result
            shape = result.shape
        return RuntimeTensor(data.dtype, shape, data.data)

    def _enter(self, node: Node, bodies: Mapping[str, Layout], sizes: Sizes) -> dict[str, Value]:
        outer_weights = self._loop_weights
        if outer_weights is None and node.op.kind != "If":
            self._loop_weights = {}
        operands = [self._value(name) if name else None for name in node.inputs]
        results = Control(node, self._arena, partial(self.run, outer=sizes)).run(bodies, operands)
        self._loop_weights = outer_weights
        return dict(zip(node.outputs, results, strict=False))
