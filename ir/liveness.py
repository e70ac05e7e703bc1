"""A graph in execution order, with the lifetime of each buffer and the bytes live at each step.

Weights and inputs belong to the caller and are not counted. No operator works in place, but a
reshaped tensor is a view of its operand, as in ONNX Runtime. So is what its reader's kernel takes in.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.site import is_made_up
from eopt.ir.shapes.dims import Dim, estimate
from eopt.ir.shapes.points import SizePoint
from eopt.ir.targets.target import Target
from eopt.ir.targets.widening import widening_of


@dataclass(slots=True)
class Buffer:
    """Live from step `start` up to, not including, `end`."""

    name: str
    start: int
    end: int
    size: int
    is_output: bool


@dataclass(frozen=True, eq=False)
class Liveness:
    """`home` has the buffer of each tensor that has one; `inside`, the bytes that a step needs within."""

    graph: Graph
    buffers: list[Buffer]
    home: Mapping[str, Buffer]
    inside: Mapping[int, int]

    def _profile(self, with_outputs: bool) -> NDArray[np.float64]:
        # Floats, since sizes at careless dimensions can pass 2**63. They are exact below 2**53.
        kept = [buffer for buffer in self.buffers if with_outputs or not buffer.is_output]
        sizes, steps = np.array([b.size for b in kept], np.float64), len(self.graph.nodes) + 1
        starts, ends = np.array([b.start for b in kept], np.intp), np.array([b.end for b in kept], np.intp)
        change = np.bincount(starts, sizes, steps) - np.bincount(ends, sizes, steps)
        live = np.cumsum(change, dtype=np.float64)[:-1]
        for step, size in self.inside.items():
            live[step] += size
        return live

    @cached_property
    def live(self) -> NDArray[np.float64]:
        return self._profile(with_outputs=True)

    @cached_property
    def scratch(self) -> NDArray[np.float64]:
        """`live` without the graph's outputs."""
        return self._profile(with_outputs=False)

    @property
    def peak(self) -> int:
        return int(self.live.max(initial=0))

    def own_bytes(self, node: Node, with_outputs: bool = True) -> int:
        """The buffers that a node reads and writes, and what it needs within."""
        buffers = {b.name: b for b in map(self.home.get, (*node.reads, *node.writes)) if b}
        held = sum(buffer.size for buffer in buffers.values() if with_outputs or not buffer.is_output)
        return held + self.inside.get(self.position[node], 0)

    def floor(self, nodes: Iterable[Node], with_outputs: bool = True) -> int:
        """The largest single step among these: no order and no recomputation gets below it."""
        return max((self.own_bytes(node, with_outputs) for node in nodes), default=0)

    @property
    def output_bytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.is_output)

    @cached_property
    def _spans(self) -> NDArray[np.intp]:
        return np.array([[b.start for b in self.buffers], [b.end for b in self.buffers]], np.intp)

    @property
    def carried(self) -> NDArray[np.float64]:
        """The bytes that are live just before each step."""
        fresh = np.bincount(self._spans[0], [float(b.size) for b in self.buffers], len(self.live))
        return self.live - fresh - [self.inside.get(step, 0) for step in range(len(self.live))]

    def during(self, first: int, last: int) -> list[Buffer]:
        """The buffers that are live at any of these steps."""
        starts, ends = self._spans
        return [self.buffers[index] for index in np.flatnonzero((starts <= last) & (ends > first))]

    def at_peak(self) -> list[Buffer]:
        """The buffers live at the peak, largest first."""
        step = int(self.live.argmax()) if len(self.live) else 0
        return sorted(self.during(step, step), key=lambda b: -b.size)

    @cached_property
    def position(self) -> dict[Node, int]:
        return {node: step for step, node in enumerate(self.graph.nodes)}


def liveness_of(graph: Graph, target: Target, absent: Collection[str] = ()) -> Liveness:
    """For the nodes as listed. `target` orders subgraphs; `absent` tensors are free."""
    buffers: list[Buffer] = []
    home: dict[str, Buffer] = {}
    inside: dict[int, int] = {}
    outputs, steps, widening = set(graph.outputs), len(graph.nodes), widening_of(graph, target)
    unwritten = target.unwritten(graph)
    for step, node in enumerate(graph.nodes):
        for name in node.reads:
            if (buffer := home.get(name)) and buffer.end <= step:
                buffer.end = step + 1
        is_view = node.op.kind in traits.VIEW or not unwritten.isdisjoint(node.outputs)
        if is_view and node.outputs[0] not in outputs:
            if node.inputs[0] in home:
                home[node.outputs[0]] = home[node.inputs[0]]
            continue
        for name in node.writes:
            if name not in absent:
                is_output, size = name in outputs, graph.type_of(name).nbytes
                size *= 2 if name in widening.wide else 1
                home[name] = Buffer(name, step, steps if is_output else step + 1, size, is_output)
                buffers.append(home[name])
        if node.op.graphs:
            inside[step] = _inside(node, graph, target)
        elif node.outputs and node.outputs[0] in absent:
            continue
        elif node in widening.nodes:
            inside[step] = widening.workspace(node, graph)
        elif size := target.workspace(node, graph):
            inside[step] = size
    return Liveness(graph, buffers, home, inside)


def as_run(graph: Graph, target: Target) -> Liveness:
    """For the graph that the runtime makes of this one."""
    return runs_of(graph, target)(None)


def runs_of(graph: Graph, target: Target) -> Callable[[SizePoint | None], Liveness]:
    """`as_run` at other sizes."""
    loaded, absent = target.loaded(graph), {weight.outputs[0] for weight, _ in target.packed(graph)}
    return lambda point: liveness_of(point.graph(loaded) if point else loaded, target, absent)


def stacked_results(loop: Node, graph: Graph) -> tuple[TensorType, ...]:
    """Those that have a row for each trip."""
    return graph.types_of(loop.outputs[max(len(loop.inputs) - 2, 0) :])


def branch_taken(node: Node, graph: Graph) -> Dim | None:
    """1 where an If runs `then_branch` and 0 where it runs the other, if that follows from sizes."""
    items = graph.type_of(node.inputs[0]).items if node.op.kind == "If" and len(node.op.graphs) == 2 else None
    return items[0] if items and not is_made_up(items[0]) else None


def running_bodies(node: Node, graph: Graph) -> tuple[Graph, ...]:
    """The subgraphs that may run at the sizes being costed."""
    if (taken := branch_taken(node, graph)) is None:
        return node.op.graphs
    return (node.op.get("then_branch" if estimate(taken) else "else_branch"),)


def _inside(node: Node, graph: Graph, target: Target) -> int:
    """What a node's subgraphs need on top of its own results."""
    peak = max(as_run(body, target).peak for body in running_bodies(node, graph))
    if node.op.kind == "If":
        return max(peak - sum(tensor.nbytes for tensor in graph.types_of(node.writes)), 0)
    if node.op.kind == "Loop":  # it keeps every trip's results, and only then joins them
        return max(peak, sum(t.nbytes for t in stacked_results(node, graph)))
    # A Scan holds each state as a trip takes it, as the trip gives it, and as its own result.
    states = len(node.inputs) - node.op.get("num_scan_inputs", len(node.inputs))
    return peak + sum(tensor.nbytes for tensor in graph.types_of(node.outputs[: max(states, 0)]))
