"""The results that a loop's tiles give together: how each starts, takes in a tile, and is finished."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from onnx import TensorProto

from eopt.extract.tiling.body import TileBody
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.running import Running, centring
from eopt.ir.builder import Builder
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import Node, Op, TensorType
from eopt.ir.ops.results import result_type
from eopt.ir.shapes.dims import Dim
from eopt.ir.targets.tools import GraphTools

# The combiners that are one operator.
PLAIN_COMBINERS = {"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"}
_WIDE_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE


def _held_as(tensor: TensorType) -> TensorType:
    """A narrow float would be rounded on every trip."""
    is_narrow = tensor.dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    return TensorType(TensorProto.FLOAT if is_narrow else tensor.dtype, tensor.shape)


def can_total(node: Node, region: Region, tools: GraphTools) -> bool:
    slicing = region.members[node]
    if slicing.resumed:
        states = (result_type(node, region.graph, result) for result, _ in slicing.resumed)
        return all(state.shape is not None and tools.can_run("Expand", state.dtype) for state in states)
    dtype = _held_as(region.graph.type_of(node.writes[0])).dtype
    kind = PLAIN_COMBINERS.get(slicing.combiner)
    is_number = bool(dtype) and numpy_dtype(dtype).kind in "iuf" and tools.can_run("Expand", dtype)
    has_kernel = (
        tools.evaluator.supports(Op(kind), [dtype, dtype], [dtype]) if kind else dtype in _WIDE_FLOATS
    )
    return is_number and has_kernel


def _neutral(combiner: str, dtype: int) -> float:
    if combiner in ("max", "min") and numpy_dtype(dtype).kind != "f":
        limits = np.iinfo(numpy_dtype(dtype))
        return limits.min if combiner == "max" else limits.max
    return {"product": 1, "max": -np.inf, "log-sum-exp": -np.inf, "min": np.inf}.get(combiner, 0)


@dataclass(frozen=True)
class State:
    """A tensor that the loop carries: its `initial` value outside, and the body's names for it."""

    initial: str
    taken: str
    given: str


class Totals:
    """A trip has `width` units, and `done` counts them with those of the trips before."""

    def __init__(self, outer: Builder, body: TileBody, region: Region, width: Dim, done: str) -> None:
        self._outer, self._body, self._region, self._width, self._done = outer, body, region, width, done
        pairs = (running for node in region.members if (running := centring(node, region.graph)))
        self._pairs = {
            node: running
            for running in pairs
            if running.first in region.with_state
            for node in (running.first, running.second)
        }
        self._moves: dict[Running, str] = {}
        self._state_of: dict[str, State] = {}
        self.states: list[State] = []

    def write(self, node: Node, copy: Node, whole: MutableMapping[str, str]) -> Node:
        """Appends the tile's `copy` of a node. `whole` gets what later nodes read for its result."""
        if self._region.members[node].resumed:
            return self._resuming(node, copy)
        body, combiner, name = self._body, self._region.members[node].combiner, node.outputs[0]
        held = _held_as(self._region.graph.type_of(name))
        body.nodes.append(copy)
        taken, part = body.state(held), _as_type(body, copy.outputs[0], held.dtype)
        if (running := self._pairs.get(node)) is None:
            given = self._combined(combiner, taken, part)
        elif node is running.first:
            given, whole[name] = self._moved(running, taken, part)
        else:
            given = self._corrected(running, taken, part)
        self._note(name, State(self._outer.filled(_neutral(combiner, held.dtype), held), taken, given))
        return copy

    def finish(self, name: str, last: Callable[[State], str], result: str) -> None:
        """Writes the total `name` as `result`. `last` names what the loop gives for a state."""
        outer, node, tensor = (
            self._outer,
            self._region.graph.producers[name],
            self._region.graph.type_of(name),
        )
        total, compute = last(self._state_of[name]), partial(_alike, outer)
        if self._region.members[node].combiner == "norm":
            total = compute("Sqrt", total)
        elif (running := self._pairs.get(node)) and node is running.second and node.op.kind == "ReduceSum":
            # Centred on an infinite maximum, the whole would be NaN.
            most = last(self._state_of[running.first.outputs[0]])
            total = compute("Add", total, compute("Sub", most, most))
        if outer.types[total].dtype == tensor.dtype:
            outer.add("Identity", [total], tensor, result)
        else:
            outer.add("Cast", [total], tensor, result, to=tensor.dtype)

    def _note(self, name: str, state: State) -> None:
        self.states.append(state)
        self._state_of[name] = state

    def _resuming(self, node: Node, copy: Node) -> Node:
        graph, body, outer = self._region.graph, self._body, self._outer
        inputs, outputs = dict(enumerate(copy.inputs)), dict(enumerate(copy.outputs))
        for result, slot in self._region.members[node].resumed:
            tensor = TensorType((known := result_type(node, graph, result)).dtype, known.shape)
            initial = "".join(node.inputs[slot : slot + 1]) or outer.filled(0, tensor)
            if graph.type_of(initial).shape != tensor.shape and initial in node.inputs:
                initial = outer.add("Expand", [initial, outer.vector(tensor.shape or ())], tensor)
            inputs[slot], outputs[result] = body.state(tensor), outputs.get(result) or body.state(tensor)
            self._note(
                "".join(node.outputs[result : result + 1]), State(initial, inputs[slot], outputs[result])
            )
        listed = (tuple(names.get(slot, "") for slot in range(max(names) + 1)) for names in (inputs, outputs))
        body.nodes.append(copy := replace(copy, inputs=next(listed), outputs=next(listed)))
        return copy

    def _combined(self, combiner: str, taken: str, part: str) -> str:
        body, held = self._body, self._body.types[taken]
        compute = partial(_alike, body)
        if combiner == "mean":
            return compute("Add", taken, compute("Mul", part, self._share(self._units, held.dtype)))
        if combiner == "norm":
            return compute("Add", taken, compute("Mul", part, part))
        if combiner == "log-sum-exp":
            one, two = (TensorType(held.dtype, (count, *(held.shape or ()))) for count in (1, 2))
            both = body.add(
                "Concat", [body.add("Unsqueeze", [x, body.ints(0)], one) for x in (taken, part)], two, axis=0
            )
            return body.add("ReduceLogSumExp", [both, body.ints(0)], held, keepdims=0)
        return compute(PLAIN_COMBINERS[combiner], taken, part)

    def _moved(self, running: Running, taken: str, part: str) -> tuple[str, str]:
        """The first total after this tile, and the value that the tile is centred on."""
        compute, dtype = partial(_alike, self._body), self._body.types[taken].dtype
        if running.first.op.kind == "ReduceMean":
            move = self._moves[running] = compute("Sub", part, taken)
            return compute("Add", taken, compute("Mul", move, self._share(self._done, dtype))), part
        # While all is minus infinity, a finite centre keeps the sum at zero.
        lowest = self._body.filled(float(np.finfo(numpy_dtype(dtype)).min), TensorType(dtype, ()))
        centre = compute("Max", most := compute("Max", taken, part), lowest)
        self._moves[running] = compute("Sub", taken, centre)
        return most, centre

    def _corrected(self, running: Running, taken: str, part: str) -> str:
        compute, move, dtype = (
            partial(_alike, self._body),
            self._moves[running],
            self._body.types[taken].dtype,
        )
        if running.first.op.kind == "ReduceMax":
            return compute("Add", compute("Mul", taken, compute("Exp", move)), part)
        # Chan's formula for the variance of two sets, from theirs and the gap between their means.
        new = self._share(self._done, dtype)
        old = compute("Sub", self._body.filled(1, TensorType(dtype, ())), new)
        gap = compute("Mul", compute("Mul", move, old), move)
        return compute("Add", compute("Mul", taken, old), compute("Mul", compute("Add", part, gap), new))

    @cached_property
    def _units(self) -> str:
        return self._body.size(self._region.units)

    def _share(self, of: str, dtype: int) -> str:
        """This trip's units over that many, as a scalar."""
        body = self._body
        sides = body.size(self._width), body.maximum(of, body.ints(1))
        return _alike(body, "Div", *(_as_type(body, body.count(side), dtype) for side in sides))


def _alike(builder: Builder, kind: str, *operands: str) -> str:
    """An elementwise node whose result has the type of its first operand."""
    return builder.add(kind, operands, builder.types[operands[0]])


def _as_type(builder: Builder, name: str, dtype: int) -> str:
    if (tensor := builder.types[name]).dtype == dtype:
        return name
    return builder.add("Cast", [name], TensorType(dtype, tensor.shape), to=dtype)
