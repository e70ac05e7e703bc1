"""Counts how often each subgraph of a model runs, to show which loops and branches a check has reached."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

from eopt.executor.inputs.samples import Sample
from eopt.executor.sessions import Feeds, RuntimeFailure, Session
from eopt.executor.verify.trips import SEVERAL_TRIPS, Trips
from eopt.ir.builder import Builder
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Model, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.tiles import tile_graphs


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A branch to take, or a loop to run for several trips. `holder` is the graph around the node."""

    node: Node
    body: Graph
    holder: Graph

    def __str__(self) -> str:
        node = f"the {self.node.op.kind} {self.node.name or self.node.origin!r}"
        if self.node.op.kind == "If":
            return (
                f"the {'then' if self.body is self.node.op.get('then_branch') else 'else'} branch of {node}"
            )
        return f"several trips{' with a ragged last one' * bool(tile_graphs(self.node))} of {node}"


class Coverage:
    """`unmet` has the goals that no run reached, and `entrances` a way into each body."""

    def __init__(self, trips: Trips) -> None:
        self.trips, model = trips, trips.model
        self._model, self._graphs = model, {graph: index for index, graph in enumerate(model.graph.walk())}
        self.unmet = list(_goals(model.graph))
        self.entrances: dict[Graph, Sample] = {}

    def record(self, sample: Sample) -> bool:
        """Whether these inputs reach a goal that was still open."""
        if not self.unmet or (runs := self.runs(sample.feeds)) is None:
            return False
        self.entrances = {graph: sample for graph in list(runs)[1:] if runs[graph]} | self.entrances

        def is_met(goal: Subgraph) -> bool:
            inner, outer = runs[goal.body], runs[goal.holder]
            if goal.node.op.kind == "If":
                return inner > 0
            is_several = inner > (SEVERAL_TRIPS - 1) * outer
            return is_several and self.trips.has_rest(goal.node, goal.holder, sample.sizes) is not False

        before, self.unmet = len(self.unmet), [goal for goal in self.unmet if not is_met(goal)]
        return len(self.unmet) < before

    @cached_property
    def _tallying(self) -> tuple[Session, str]:
        graph, tally = _Tallier(self._model, self._graphs).graph(self._model.graph)
        graph = replace(graph, outputs=(*graph.outputs, tally))
        return Session(replace(self._model, graph=graph), "plain"), tally

    def runs(self, feeds: Feeds) -> dict[Graph, int] | None:
        """How often each graph runs, or None if the model fails."""
        try:
            session, tally = self._tallying
            counts = session.run(feeds, [tally])[tally]
        except RuntimeFailure:
            return None
        return {graph: int(counts[index]) for graph, index in self._graphs.items()}


def _goals(graph: Graph) -> Iterator[Subgraph]:
    """Without what no input can change: a known condition, or a fixed number of steps."""
    for node in graph.nodes:
        if not _is_counted(node):
            continue
        bodies = node.op.graphs
        if node.op.kind == "If":
            if known := graph.type_of(node.inputs[0]).constant:
                bodies = (node.op.get("then_branch" if known.array().all() else "else_branch"),)
            is_fixed = known is not None
        elif node.op.kind == "Loop":
            most = graph.type_of(node.inputs[0]).constant
            is_fixed = most is not None and bool((most.array() < SEVERAL_TRIPS).all())
        else:
            is_fixed = graph.type_of(node.inputs[-1]).static_shape is not None
        for body in bodies:
            # The branch around a Loop over tiles is reached on the way to that Loop's trips.
            is_passed = bool(tile_graphs(node)) and body is node.op.get("then_branch")
            yield from [Subgraph(node, body, graph)] * (not is_fixed and not is_passed)
            yield from _goals(body)


def _is_counted(node: Node) -> bool:
    return (
        node.op.kind in traits.CONTROL_FLOW
        and bool(node.inputs and node.op.graphs)
        and not node.op.get("legacy")
    )


class _Tallier:
    """Gives every graph one more result: a vector with the number of times that each graph has run."""

    def __init__(self, model: Model, graphs: Mapping[Graph, int]) -> None:
        self._graphs, self._names, self._opset = graphs, model.names(), model.opsets.get("", 0)
        self._type = TensorType(TensorProto.FLOAT, (len(graphs),))

    def graph(self, graph: Graph, carried: str = "") -> tuple[Graph, str]:
        builder = Builder(graph, self._names, self._opset)
        own = np.zeros(len(self._graphs), np.float32)
        zeros, own[self._graphs[graph]] = builder.constant(Constant.of(own.copy()), "tally"), 1
        tally = builder.add(
            "Add", [carried or zeros, builder.constant(Constant.of(own), "tally")], self._type
        )
        for node in graph.nodes:
            if not _is_counted(node):
                builder.nodes.append(node)
                continue
            inner = self._names.fresh("tally")
            builder.nodes.append(self._node(node, zeros, inner))
            tally = builder.add("Add", [tally, inner], self._type)
        for name in filter(None, (carried, tally)):
            builder.types[name] = self._type
            builder.declare(name)
        return builder.graph(), tally

    def _node(self, node: Node, zeros: str, result: str) -> Node:
        """The tally is the first result, and in a loop the first value that is carried."""
        operand, output = {"If": (None, 0), "Loop": (2, 1), "Scan": (0, 0)}[node.op.kind]

        def counting(body: Graph) -> Graph:
            carried = "" if operand is None else self._names.fresh("tally")
            body, tally = self.graph(body, carried)
            inputs = body.inputs if operand is None else _with(body.inputs, operand, carried)
            return replace(body, inputs=inputs, outputs=_with(body.outputs, output, tally))

        inputs = node.inputs if operand is None else _with(node.inputs, operand, zeros)
        return replace(node.with_graphs(counting), inputs=inputs, outputs=(result, *node.outputs), notes=b"")


def _with(names: tuple[str, ...], position: int, name: str) -> tuple[str, ...]:
    return (*(*names, *[""] * position)[:position], name, *names[position:])
