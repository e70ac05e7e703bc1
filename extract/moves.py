"""What the passes that lower a peak have in common: each aims at a level and proposes how to reach it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Decision
from eopt.ir.amplifiers import ahead_of_amplifiers
from eopt.ir.fusions import fused_tensors
from eopt.ir.graph import Graph, Node
from eopt.ir.liveness import Liveness, liveness_of


@dataclass(frozen=True)
class Proposal:
    """Estimates, and the way to the graph. Only the most promising proposals are built."""

    reached: float
    work_added: float
    nodes_added: int
    build: Callable[[], tuple[Graph, list[Decision]]]
    loaded_added: int = 0


class Mover(Protocol):
    levels: Sequence[float]
    """Levels that the pass knows to be worth trying."""

    def at(self, level: float) -> Proposal | None:
        """The cheapest moves found that keep every step at or under `level`, if there are any."""


@dataclass(frozen=True, eq=False)
class Scene:
    """A graph in its planned order, as the passes see it.

    Levels count the graph's outputs only `with_outputs`. `all_bits` says that they feed an amplifier.
    """

    graph: Graph
    context: PlanningContext
    with_outputs: bool
    all_bits: bool

    @cached_property
    def absent(self) -> set[str]:
        return self.context.runtime.absent(self.graph)

    @cached_property
    def plan(self) -> Liveness:
        return liveness_of(self.graph, self.context.runtime, self.absent)

    @property
    def profile(self) -> NDArray[np.float64]:
        return self.plan.live if self.with_outputs else self.plan.scratch

    @cached_property
    def own_bytes(self) -> dict[Node, int]:
        return {node: self.plan.own_bytes(node, self.with_outputs) for node in self.graph.nodes}

    @cached_property
    def floor(self) -> int:
        """No order and no recomputation gets below the largest single step."""
        inside = self.plan.inside
        return max((own + inside.get(step, 0) for step, own in enumerate(self.own_bytes.values())), default=0)

    def may_copy(self, node: Node) -> bool:
        return self.context.may_recompute(node) and self.protected.isdisjoint((*node.reads, *node.writes))

    @cached_property
    def keep_bits(self) -> set[str]:
        packed = self.context.runtime.packed(self.graph)
        return ahead_of_amplifiers(self.graph, packed, self.all_bits or self.context.exact)

    @cached_property
    def fused(self) -> set[str]:
        return fused_tensors(self.graph) if self.context.runtime.optimizes else set()

    @cached_property
    def protected(self) -> set[str]:
        """Tensors inside fusions that must survive, because losing them would change bits that matter."""
        graph, frozen = self.graph, self.context.runtime.frozen(self.graph, self.context.exact)
        inner = {
            name
            for node in frozen
            # The runtime fuses signed activations only where it sees them dequantized at once.
            if node.op.name != "QuantizeLinear" or graph.type_of(node.outputs[0]).dtype == TensorProto.INT8
            for name in node.writes
            if frozen.issuperset(graph.consumers.get(name, [node])) and name not in graph.outputs
        }
        fragile = (
            name for node in graph.nodes if node.origin in self.context.fragile for name in node.inputs
        )
        inner.update(name for name in fragile if name in graph.producers and len(graph.consumers[name]) == 1)
        return inner | (self.fused & self.keep_bits)
