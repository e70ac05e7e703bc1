"""A graph in its planned order, with what every move needs to know about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from eopt.cost_models.meter import Works
from eopt.extract.context import PlanningContext
from eopt.extract.tiling.control import control_facts
from eopt.ir.amplifiers import ahead_of_amplifiers
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.liveness import Liveness, liveness_of
from eopt.ir.ops import traits
from eopt.ir.tiles import TileFacts


@dataclass(frozen=True, eq=False)
class ScheduledGraph:
    """Levels count the graph's outputs only `with_outputs`. `all_bits` says that they feed an amplifier."""

    graph: Graph
    context: PlanningContext
    with_outputs: bool
    all_bits: bool

    @cached_property
    def absent(self) -> set[str]:
        return self.context.target.absent(self.graph)

    @cached_property
    def liveness(self) -> Liveness:
        return liveness_of(self.graph, self.context.target, self.absent)

    @property
    def profile(self) -> NDArray[np.float64]:
        return self.liveness.live if self.with_outputs else self.liveness.scratch

    @cached_property
    def own_bytes(self) -> dict[Node, int]:
        return {node: self.liveness.own_bytes(node, self.with_outputs) for node in self.graph.nodes}

    @cached_property
    def floor(self) -> int:
        return self.liveness.floor(self.graph.nodes, self.with_outputs)

    @cached_property
    def tile_facts(self) -> dict[Node, TileFacts]:
        kept = self.context.target.untileable(self.graph, self.context.exact)
        kept |= set(filter(self._stays_single, self.graph.nodes))
        nodes, oracle = [node for node in self.graph.nodes if node not in kept], self.context.tile_facts
        derived = ((node, control_facts(node, self.graph, oracle)) for node in nodes if node.op.graphs)
        return oracle(self.graph, nodes) | {node: facts for node, facts in derived if facts}

    @cached_property
    def given(self) -> dict[str, TensorType]:
        """The tensors that are there throughout, to be asked for sizes."""
        graph = self.graph
        return {n: graph.type_of(n) for n in (*graph.inputs, *graph.captures) if n not in graph.defaults}

    def builder(self) -> Builder:
        return Builder(self.graph, self.context.names_beside(self.graph), self.context.opset)

    def may_copy(self, node: Node) -> bool:
        is_allowed = self.context.may_recompute(node) and not self._stays_single(node)
        return is_allowed and self.protected.isdisjoint((*node.reads, *node.writes))

    def _stays_single(self, node: Node) -> bool:
        """A copy of the model's own Loop, Scan or If would be one more."""
        return self.context.meter.unrolls and bool(node.op.graphs)

    @cached_property
    def copy_works(self) -> Callable[[Node], Works]:
        """What one more run of a node adds, at each size."""
        meter, graph = self.context.meter, self.graph
        return cache(
            lambda node: meter.works(meter.workpiece(node, graph)) * (not meter.target.repeats(node.op))
        )

    @cached_property
    def keep_bits(self) -> set[str]:
        return ahead_of_amplifiers(self.graph, self.context.target, self.all_bits or self.context.exact)

    def must_stay_packed(self, node: Node) -> bool:
        """Whether it would be far slower without its packed weight, or round bits that must be kept."""
        rounds = node.op.kind in traits.PACKS_WEIGHT and node.writes[0] in self.keep_bits
        return rounds or node.op.kind in traits.NEEDS_PACKING

    @cached_property
    def fused(self) -> set[str]:
        return self.context.target.fused(self.graph)

    @cached_property
    def read_through(self) -> set[str]:
        return self.context.target.read_through(self.graph)

    @cached_property
    def idle(self) -> set[str]:
        return self.context.target.idle(self.graph)

    @cached_property
    def protected(self) -> set[str]:
        """Tensors inside fusions that must survive, because losing them would change bits that matter."""
        graph, frozen = self.graph, self.context.target.frozen(self.graph, self.context.exact)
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
