"""Runs If, Loop and Scan around their bodies, as ONNX Runtime does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from eopt.executor.arena.block import Arena
from eopt.executor.arena.bounds import carried_count
from eopt.executor.arena.layout import Layout
from eopt.executor.arena.values import Boxed, RuntimeTensor, Value, detached, from_array, is_boxed, to_python
from eopt.ir.constants import Array
from eopt.ir.elements import BITS, numpy_dtype
from eopt.ir.errors import ModelError
from eopt.ir.graph import Graph, Node
from eopt.ir.shapes.symbols import declared_shape

Operands: TypeAlias = Sequence[Value | None]


@dataclass(frozen=True)
class Control:
    """One run of one node. `run_body` gives a subgraph's results, which the next trip overwrites."""

    node: Node
    arena: Arena
    run_body: Callable[[Layout, Mapping[str, Value]], list[Value]]

    def run(self, bodies: Mapping[str, Layout], operands: Operands) -> list[Value]:
        if self.node.op.kind == "If":
            branch = bodies["then_branch" if self._item(operands[0]) else "else_branch"]
            return self._results(self.run_body(branch, {}))
        repeat = self._loop if self.node.op.kind == "Loop" else self._scan
        return repeat(bodies["body"], operands)

    def _loop(self, body: Layout, operands: Operands) -> list[Value]:
        graph, count = body.graph, carried_count(self.node)
        limit, condition = (*operands, None, None)[:2]
        carried = self._bind(graph, graph.inputs[2:], operands[2:])
        stacks = [_Stack(self.arena, name) for name in self.node.outputs[count:]]
        going = condition is None or self._item(condition)
        for trip in itertools.count() if limit is None else range(self._item(limit)):
            if not going:
                break
            control = [_single(graph, 0, np.array(trip, np.int64)), _single(graph, 1, np.array(True))]
            goes_on, *results = self._trip(body, control + carried)
            going = self._item(goes_on)
            for stack, row in zip(stacks, results[count:], strict=False):
                stack.append(row)
            carried = self._bind(graph, graph.inputs[2:], results[:count])
        rows = zip(stacks, graph.outputs[1 + count :], strict=False)
        return self._results(carried) + [s.whole() if s.count else _no_rows(graph, row) for s, row in rows]

    def _scan(self, body: Layout, operands: Operands) -> list[Value]:
        graph, count = body.graph, carried_count(self.node)
        sources = [
            _along(to_python(operand), *way)
            for operand, way in zip(operands[count:], self._ways("input", len(operands)), strict=False)
            if operand is not None
        ]
        length, *others = sorted({len(source) for source in sources})
        if others or not length:
            raise self._error(f"needs inputs of one length above zero, not {[length, *others]}")
        carried = self._bind(graph, graph.inputs[:count], operands[:count])
        names = self.node.outputs[count:]
        ways = zip(names, self._ways("output", len(names)), strict=False)
        stacks = [_Stack(self.arena, name, length, *way) for name, way in ways]
        for trip in range(length):
            rows = self._bind(graph, graph.inputs[count:], [from_array(s[trip, ...]) for s in sources])
            results = self._trip(body, carried + rows)
            for stack, row in zip(stacks, results[count:], strict=False):
                stack.append(row)
            carried = self._bind(graph, graph.inputs[:count], results[:count])
        return self._results(carried) + [stack.whole() for stack in stacks]

    def _ways(self, side: str, count: int) -> list[tuple[int, bool]]:
        """The axis that each input or output is scanned along, and whether backward."""
        axes = self.node.op.get(f"scan_{side}_axes") or [0] * count
        directions = self.node.op.get(f"scan_{side}_directions") or [0] * count
        return list(zip(axes, map(bool, directions), strict=False))

    def _trip(self, body: Layout, inputs: Sequence[Value]) -> list[Value]:
        """A result that is one of the inputs is set aside, since carried values may trade places."""
        named = dict(zip(body.graph.inputs, inputs, strict=True))
        results = zip(body.graph.outputs, self.run_body(body, named), strict=True)
        return [detached(value) if name in named else value for name, value in results]

    def _bind(self, graph: Graph, names: Sequence[str], values: Operands) -> list[Value]:
        """Moves values into a body's inputs, which may be optional where the values are not."""
        given = [value for value in values if value is not None]
        if len(given) != len(names):
            raise self._error(f"passes {len(given)} values to a body that takes {len(names)}")
        return [
            Boxed(graph.declared[name].type, to_python(detached(value)))
            if name in graph.declared and is_boxed(graph.declared[name].type)
            else self.arena.store(name, value)
            for name, value in zip(names, given, strict=True)
        ]

    def _results(self, values: Sequence[Value]) -> list[Value]:
        return [self.arena.store(name, value) for name, value in zip(self.node.outputs, values, strict=False)]

    def _item(self, value: Value | None) -> int:
        if not isinstance(value, RuntimeTensor) or value.array().size != 1:
            raise self._error("needs a single number for its condition or trip count")
        return int(value.array().item())

    def _error(self, problem: str) -> ModelError:
        return ModelError(f"the {self.node.op.kind} that makes {', '.join(self.node.writes)} {problem}")


@dataclass
class _Stack:
    """Gathers one result of every trip. Rows go straight into the result's slot, if it has one."""

    arena: Arena
    name: str
    length: int | None = None
    axis: int = 0
    backward: bool = False
    count: int = 0
    _row_shape: tuple[int, ...] | None = None
    _placed: RuntimeTensor | None = None
    _loose: list[Array] = field(default_factory=list)

    def append(self, row: Value) -> None:
        array = to_python(row)
        if self._row_shape not in (None, array.shape):
            raise ModelError(f"the rows of {self.name!r} differ in shape: {self._row_shape}, {array.shape}")
        self._row_shape, self.count = array.shape, self.count + 1
        if isinstance(row, RuntimeTensor) and BITS[row.dtype] >= 8 and self.arena.holds(self.name):
            shape = list(row.shape)
            shape.insert(self.axis % (len(shape) + 1), self.length or self.count)
            self._placed = self.arena.tensor(self.name, row.dtype, tuple(shape))
            _along(self._placed.array(), self.axis, self.backward)[self.count - 1] = array
        else:
            self._loose.append(array.copy())

    def whole(self) -> Value:
        if self._placed:
            return self._placed
        rows = self._loose[::-1] if self.backward else self._loose
        return self.arena.store(self.name, from_array(np.stack(rows, self.axis)))


def _along(array: Array, axis: int, backward: bool) -> Array:
    return np.moveaxis(array, axis, 0)[:: -1 if backward else 1]


def _single(graph: Graph, position: int, item: Array) -> Value:
    """A scalar or a vector of one, whichever the body declares."""
    return from_array(item.reshape(1) if declared_shape(graph.declared.get(graph.inputs[position])) else item)


def _no_rows(graph: Graph, name: str) -> Value:
    """The result of no trips, in which any size that is not fixed is zero."""
    row = graph.type_of(name)
    known = declared_shape(graph.declared.get(name)) or row.shape or ()
    shape = (0, *(size if isinstance(size, int) else 0 for size in known))
    return from_array(np.empty(shape, numpy_dtype(row.dtype)))
