"""Finds the largest size of each tensor in a loop, by typing its body once for each trip.

With the trip's number known, so are the bounds of a tile, however intricate their formula would be.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Constant
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.shapes.engine import Inference
from eopt.ir.tiles import tile_graphs

# A limit that protects the planner: the nodes that it types, over all trips.
MAX_TYPED_NODES = 1 << 21

Types = Sequence[TensorType]


def is_entered(node: Node) -> bool:
    return node.op.kind in traits.CONTROL_FLOW and not node.op.get("legacy")


def carried_count(node: Node) -> int:
    if node.op.kind == "Loop":
        return len(node.op.get("body").inputs) - 2
    return len(node.inputs) - int(node.op.get("num_scan_inputs"))


def largest_types(graph: Graph, inference: Inference) -> dict[str, TensorType]:
    """For the tensors in subgraphs whose size varies, and follows from the trips' numbers."""
    tracer = _TripTyper(inference)
    for node in filter(is_entered, graph.nodes):
        parts = (part for body in node.op.graphs for part in body.walk())
        if any(tensor.static_shape is None for part in parts for tensor in part.types.values()):
            tracer.results(node, graph.types)
    return {name: tensor for name, tensor in tracer.largest.items() if name not in tracer.unbounded}


class _TripTyper:
    """The methods for a node give None where they know no more than its graph does."""

    def __init__(self, inference: Inference) -> None:
        self._inference, self._nodes_left = inference, MAX_TYPED_NODES
        self.largest: dict[str, TensorType] = {}
        self.unbounded: set[str] = set()

    def results(self, node: Node, types: Mapping[str, TensorType]) -> Types | None:
        operands = [types[name] if name else None for name in node.inputs]
        if not node.op.graphs:
            return self._inference.node(node.op, operands, [bool(name) for name in node.outputs])
        if not is_entered(node):
            return None
        if node.op.kind == "If":
            return self._branch(node, types)
        return self._loop(node, types) if node.op.kind == "Loop" else self._scan(node, types)

    def _graph(self, graph: Graph, inputs: Types, outer: Mapping[str, TensorType]) -> Types:
        types = {**graph.types, **{name: outer[name] for name in graph.captures}}
        self._nodes_left -= len(graph.nodes)
        self._define(graph.inputs, inputs, types)
        for node in graph.nodes:
            self._define(node.outputs, self.results(node, types) or graph.types_of(node.outputs), types)
        return [types[name] for name in graph.outputs]

    def _define(self, names: Sequence[str], found: Types, types: dict[str, TensorType]) -> None:
        """A symbol in what was found may be of another trip, so then the graph's own type stays."""
        for name, tensor in zip(names, found, strict=False):
            if name and tensor.dtype and tensor.static_shape is not None:
                types[name] = tensor if tensor.constant else TensorType(tensor.dtype, tensor.shape)
                self.largest[name] = max(self.largest.get(name, tensor), tensor, key=lambda t: t.nbytes)
            else:
                self.unbounded.add(name)

    def _branch(self, node: Node, types: Mapping[str, TensorType]) -> Types | None:
        found = [self._graph(node.op.get(key), (), types) for key in ("else_branch", "then_branch")]
        return None if (taken := _item(types[node.inputs[0]])) is None else found[taken != 0]

    def _loop(self, node: Node, types: Mapping[str, TensorType]) -> Types | None:
        body, (limit, condition), initial = node.op.get("body"), (*node.inputs, "", "")[:2], node.inputs[2:]
        carried, rows = [types[name] for name in initial if name], list[TensorType]()
        counter, going = body.types_of(body.inputs[:2])
        trips = self._affordable(_item(types[limit]) if limit else None, body)
        is_sure = not condition or _item(types[condition]) == 1
        for trip in range(max(trips, 1)):  # a body that never runs gets its slots too
            goes_on, *found = self._graph(
                body, [self._single(trip, counter), self._single(1, going), *carried], types
            )
            carried, rows = found[: len(carried)], found[len(carried) :]
            is_sure &= _item(goes_on) == 1
        return [*carried, *(_stacked(row, trips, 0) for row in rows)] if trips and is_sure else None

    def _scan(self, node: Node, types: Mapping[str, TensorType]) -> Types | None:
        body, count = node.op.get("body"), carried_count(node)
        operands, rows, lengths = [types[name] for name in node.inputs], list[TensorType](), list[int]()
        for tensor, axis in zip(operands[count:], _axes(node, "input"), strict=False):
            if shape := list(tensor.static_shape or ()):
                lengths.append(shape.pop(axis % len(shape)))
            rows.append(TensorType(tensor.dtype, tuple(shape) if tensor.static_shape else None))
        trips, found = self._affordable(min(lengths, default=None), body), operands[:count]
        for trip in range(trips):
            if tile_graphs(node) and (rows[-1].dtype, rows[-1].shape) == (TensorProto.INT64, ()):
                rows[-1] = self._single(trip, rows[-1])  # a Scan over tiles counts its trips
            found = [*self._graph(body, [*found[:count], *rows], types)]
        stacks = zip(found[count:], _axes(node, "output"), strict=False)
        return [*found[:count], *(_stacked(row, trips, axis) for row, axis in stacks)] if trips else None

    def _affordable(self, trips: int | None, body: Graph) -> int:
        """The trips to type: all, or none and then nothing in the body has a bound."""
        if trips is not None and trips * max(len(body.nodes), 1) <= self._nodes_left:
            return max(trips, 0)
        self.unbounded.update(name for part in body.walk() for name in part.defined)
        return 0

    def _single(self, item: int, declared: TensorType) -> TensorType:
        """A scalar or a vector of one, whichever the body declares."""
        if declared.shape is None:
            return declared
        return self._inference.constant(
            Constant.of(np.full(declared.sizes, item, numpy_dtype(declared.dtype)))
        )


def _axes(scan: Node, side: str) -> Iterable[int]:
    return scan.op.get(f"scan_{side}_axes") or itertools.repeat(0)


def _item(tensor: TensorType) -> int | None:
    match tensor.items:
        case (int(item),):
            return item
    return None


def _stacked(row: TensorType, trips: int, axis: int) -> TensorType:
    if row.static_shape is None:
        return TensorType(row.dtype)
    shape = list(row.static_shape)
    shape.insert(axis % (len(shape) + 1), trips)
    return TensorType(row.dtype, tuple(shape))
