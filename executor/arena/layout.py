"""A plan with a slot in one arena for each buffer, those of subgraphs included.

A node's subgraphs share one block, which is live while the node runs and is reused on every trip.
A loop-carried value stays in the slot of the loop's result. A tensor in a subgraph whose size the
plan cannot bound, such as a carried value that grows, has no slot and is held beside the arena.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from onnx import TensorProto

from eopt.executor.arena.placement import most_live, place
from eopt.ir.elements import byte_size
from eopt.ir.graph import Graph, Node, Shape, TensorType
from eopt.ir.liveness import liveness_of
from eopt.ir.ops import traits
from eopt.ir.shapes import dims
from eopt.ir.targets.target import Target

FORMAT_VERSION = 1
ALIGNMENT = 64  # as ONNX Runtime aligns its own tensors

# A limit that protects the planner: trips looked at to find the largest size of a tensor in a loop.
MAX_SIZED_TRIPS = 1 << 16


@dataclass(slots=True)
class Slot:
    """Live from step `start` up to, not including, `end`. Its first tensor owns it."""

    tensors: list[str]
    start: int
    end: int
    size: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Layout:
    """One graph in execution order. `bodies` has, by step and attribute, the subgraphs that are entered.

    `beside` names the results that have no slot. `bound` is the most bytes that are live at once.
    """

    graph: Graph
    slots: list[Slot]
    bodies: Mapping[int, Mapping[str, Layout]]
    beside: list[str]
    height: int
    bound: int

    def walk(self) -> Iterator[Layout]:
        yield self
        for bodies in self.bodies.values():
            for body in bodies.values():
                yield from body.walk()

    def to_dict(self) -> dict[str, Any]:
        order: list[dict[str, Any]] = [
            {"name": node.name, "op": node.op.kind, "inputs": [*node.inputs], "outputs": [*node.outputs]}
            for node in self.graph.nodes
        ]
        for step, bodies in self.bodies.items():
            order[step]["subgraphs"] = {key: body.to_dict() for key, body in bodies.items()}
        return {
            "inputs": [*self.graph.inputs],
            "outputs": [*self.graph.outputs],
            "order": order,
            "buffers": list(map(asdict, self.slots)),
            "beside": self.beside,
        }


@dataclass(frozen=True)
class ArenaPlan:
    """The layout of a whole model, and the input sizes that it was made for."""

    main: Layout
    dims: Mapping[str, int]
    input_shapes: Mapping[str, tuple[int, ...]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "dims": dict(self.dims),
            "input_shapes": {name: [*shape] for name, shape in self.input_shapes.items()},
            "arena_bytes": self.main.height,
            "peak_bytes": self.main.bound,
            "alignment": ALIGNMENT,
            **self.main.to_dict(),
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def lay_out(graph: Graph, target: Target) -> Layout:
    """The main graph's sizes are taken at their estimates, and `runtime` gives the order."""
    known = frozenset(name for tensor in set(graph.types.values()) for name in symbols_in(tensor.shape or ()))
    return _lay_out(graph, target, _Sizer(known), is_main=True)


def symbols_in(shape: Shape) -> set[str]:
    return {symbol.name for dim in shape for symbol in dims.symbols(dim)}


def _counter_of(body: Graph) -> str | None:
    """The symbol that stands for the trip's number in a Loop's body."""
    items = body.type_of(body.inputs[0]).items
    atom = dims.as_atom(items[0]) if items else None
    return atom.name if atom else None


def carried_count(node: Node) -> int:
    if node.op.kind == "Loop":
        return len(node.op.get("body").inputs) - 2
    return len(node.inputs) - int(node.op.get("num_scan_inputs"))


@dataclass(frozen=True)
class _Sizer:
    """Bounds sizes in a subgraph. `known` symbols are at their estimates; counters run to `trips`."""

    known: frozenset[str]
    trips: Mapping[str, int] = field(default_factory=dict)
    _counts: dict[Shape, int | None] = field(default_factory=dict)

    def inside(self, node: Node, graph: Graph) -> _Sizer:
        if node.op.kind != "Loop" or (counter := _counter_of(node.op.get("body"))) is None:
            return self
        limit = graph.type_of(node.inputs[0]).items
        most = self._most(limit) if limit else None
        return self if most is None else replace(self, trips={**self.trips, counter: most}, _counts={})

    def most_bytes(self, tensor: TensorType) -> int | None:
        count = None if tensor.shape is None else self._most(tensor.shape)
        return None if count is None else byte_size(tensor.dtype, count)

    def _most(self, shape: Shape) -> int | None:
        if shape not in self._counts:
            counters = sorted(symbols_in(shape) - self.known)
            lengths = [self.trips.get(counter, MAX_SIZED_TRIPS + 1) for counter in counters]
            self._counts[shape] = None
            if math.prod(max(length, 1) for length in lengths) <= MAX_SIZED_TRIPS:
                trips = (
                    dict(zip(counters, at, strict=True)) for at in itertools.product(*map(range, lengths))
                )
                counts = (math.prod(max(dims.evaluate(dim, at), 0) for dim in shape) for at in trips)
                self._counts[shape] = max(counts, default=0)
        return self._counts[shape]


def _lay_out(
    graph: Graph, target: Target, sizer: _Sizer, *, is_main: bool = False, rows: tuple[str, ...] = ()
) -> Layout:
    """`rows` are inputs that need a slot: what a Scan cuts from its operands."""
    graph = target.ordered(graph)
    sizes = {
        name: tensor.nbytes if is_main else sizer.most_bytes(tensor)
        for name in (*rows, *graph.producers)
        if (tensor := graph.type_of(name)).dtype not in (0, TensorProto.STRING)
    }
    plan = liveness_of(graph, target)
    lifetimes = [(name, 0, max(len(graph.nodes), 1)) for name in rows]
    lifetimes += [(buffer.name, buffer.start, buffer.end) for buffer in plan.buffers]
    owned = {
        name: Slot([name], start, end, size)
        for name, start, end in lifetimes
        if (size := sizes.get(name)) is not None
    }
    for name, buffer in plan.home.items():
        if name != buffer.name and buffer.name in owned:
            owned[buffer.name].tensors.append(name)
    bodies = {
        step: _enter(node, graph, target, sizer, owned)
        for step, node in enumerate(graph.nodes)
        if node.op.kind in traits.CONTROL_FLOW and not node.op.get("legacy")
    }
    slots = list(owned.values())
    blocks = [Slot([], step, step + 1, max(b.height for b in bodies[step].values())) for step in bodies]
    offsets = place([(slot.start, slot.end, slot.size) for slot in slots + blocks], ALIGNMENT)
    for slot, offset in zip(slots + blocks, offsets, strict=True):
        slot.offset = offset
    for block in blocks:
        for part in (part for body in bodies[block.start].values() for part in body.walk()):
            for slot in part.slots:
                slot.offset += block.offset
    height = max((slot.offset + slot.size for slot in slots + blocks), default=0)
    beside = [name for name, _, _ in lifetimes if name not in owned]
    return Layout(graph, slots, bodies, beside, height, _bound(slots, bodies))


def _enter(
    node: Node, graph: Graph, target: Target, outer: _Sizer, owned: Mapping[str, Slot]
) -> dict[str, Layout]:
    sizer = outer.inside(node, graph)
    if node.op.kind == "If":
        return {key: _lay_out(node.op.get(key), target, sizer) for key in ("then_branch", "else_branch")}
    body: Graph = node.op.get("body")
    count, first = carried_count(node), 2 if node.op.kind == "Loop" else 0
    unplaced = []
    for name, result in zip(body.inputs[first : first + count], (*node.outputs, *[""] * count), strict=False):
        if result in owned and outer.most_bytes(body.type_of(name)) is not None:
            owned[result].tensors.append(name)
        else:
            unplaced.append(name)
    layout = _lay_out(body, target, sizer, rows=body.inputs[first + count :])
    return {"body": replace(layout, beside=unplaced + layout.beside)}


def _bound(slots: list[Slot], bodies: Mapping[int, Mapping[str, Layout]]) -> int:
    spans = [(slot.start, slot.end, slot.size) for slot in slots]
    spans += [(step, step + 1, max(b.bound for b in inner.values())) for step, inner in bodies.items()]
    return most_live(spans)
