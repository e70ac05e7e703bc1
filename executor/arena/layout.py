"""A plan with a slot in one arena for each buffer, those of subgraphs included.

A node's subgraphs share one block, which is live while the node runs and is reused on every trip.
A loop-carried value stays in the slot of the loop's result. A tensor in a subgraph whose size the
plan cannot bound, as in a loop of unknown length, has no slot and is held beside the arena.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from onnx import TensorProto

from eopt.executor.arena.bounds import carried_count, is_entered, largest_types
from eopt.executor.arena.placement import most_live, place
from eopt.ir.graph import Graph, Node, Shape, TensorType
from eopt.ir.liveness import liveness_of
from eopt.ir.ops import traits
from eopt.ir.shapes import dims
from eopt.ir.shapes.engine import Inference
from eopt.ir.targets.target import Target

ALIGNMENT = 64  # as ONNX Runtime aligns its own tensors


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
    `workspaces` has, by step, the most that the kernel takes beside the arena.
    """

    graph: Graph
    slots: list[Slot]
    bodies: Mapping[int, Mapping[str, Layout]]
    beside: list[str]
    height: int
    bound: int
    workspaces: list[int]

    def walk(self) -> Iterator[Layout]:
        yield self
        for bodies in self.bodies.values():
            for body in bodies.values():
                yield from body.walk()


def lay_out(graph: Graph, target: Target, inference: Inference) -> Layout:
    """The main graph's sizes are taken at their estimates, and `target` gives the order."""
    known = frozenset(name for tensor in set(graph.types.values()) for name in symbols_in(tensor.shape or ()))
    return _lay_out(graph, target, _Sizer(known, largest_types(graph, inference)), is_main=True)


def symbols_in(shape: Shape) -> set[str]:
    return {symbol.name for dim in shape for symbol in dims.symbols(dim)}


def is_view(node: Node, graph: Graph) -> bool:
    """Whether its result is the bytes of its first operand. A graph's output has bytes of its own."""
    return node.op.kind in traits.VIEW and node.outputs[0] not in graph.outputs


@dataclass(frozen=True)
class _Sizer:
    """Bounds sizes in a subgraph. `known` symbols are at their estimates."""

    known: frozenset[str]
    largest: Mapping[str, TensorType]

    def most_bytes(self, name: str, graph: Graph) -> int | None:
        tensor = self.largest.get(name, graph.type_of(name))
        return tensor.nbytes if tensor.shape is not None and symbols_in(tensor.shape) <= self.known else None


def _lay_out(
    graph: Graph, target: Target, sizer: _Sizer, *, is_main: bool = False, rows: tuple[str, ...] = ()
) -> Layout:
    """`rows` are inputs that need a slot: what a Scan cuts from its operands."""
    graph = target.ordered(graph)
    sizes = {
        name: tensor.nbytes if is_main else sizer.most_bytes(name, graph)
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
        step: _enter(node, target, sizer, owned) for step, node in enumerate(graph.nodes) if is_entered(node)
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
    largest = replace(graph, types={name: sizer.largest.get(name, t) for name, t in graph.types.items()})
    workspaces = [target.workspace(node, largest) for node in graph.nodes]
    return Layout(graph, slots, bodies, beside, height, _bound(slots, bodies), workspaces)


def _enter(node: Node, target: Target, sizer: _Sizer, owned: Mapping[str, Slot]) -> dict[str, Layout]:
    if node.op.kind == "If":
        return {key: _lay_out(node.op.get(key), target, sizer) for key in ("then_branch", "else_branch")}
    body: Graph = node.op.get("body")
    count, first = carried_count(node), 2 if node.op.kind == "Loop" else 0
    unplaced = []
    for name, result in zip(body.inputs[first : first + count], (*node.outputs, *[""] * count), strict=False):
        if result in owned and (size := sizer.most_bytes(name, body)) is not None:
            owned[result].size = max(owned[result].size, size)
            owned[result].tensors.append(name)
        else:
            unplaced.append(name)
    layout = _lay_out(body, target, sizer, rows=body.inputs[first + count :])
    return {"body": replace(layout, beside=unplaced + layout.beside)}


def _bound(slots: list[Slot], bodies: Mapping[int, Mapping[str, Layout]]) -> int:
    spans = [(slot.start, slot.end, slot.size) for slot in slots]
    spans += [(step, step + 1, max(b.bound for b in inner.values())) for step, inner in bodies.items()]
    return most_live(spans)
