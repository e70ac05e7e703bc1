"""Adds up what a graph uses in a runtime."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from eopt.cost_models.objectives import CostModel, Usage
from eopt.cost_models.operators import Load, load_of
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.liveness import Liveness, as_run, stacked_results
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of
from eopt.ir.shapes.dims import estimate
from eopt.ir.targets.target import Target
from eopt.ir.targets.widening import as_float32, widening_of


@dataclass(frozen=True)
class Meter:
    cost: CostModel
    target: Target

    def node_work(self, node: Node, graph: Graph) -> float:
        return self.cost.work(self.load(node, graph))

    def load(
        self, node: Node, graph: Graph, tile: Sequence[TensorType] = (), is_unpacked: bool = False
    ) -> Load:
        """`tile` has other types for the operands and then the results, to price a slice of the node.

        With `is_unpacked` the runtime cannot lay its weight out at load, although that is stored.
        """
        names, count = (*node.inputs, *node.outputs), len(node.inputs)
        types, slot = tuple(tile) or graph.types_of(names), record_of(node.op.kind).weight_slot
        is_stored = not is_unpacked and (slot >= count or names[slot] in graph.constants)
        if node not in (widening := widening_of(graph, self.target)).nodes:
            return load_of(node.op, types[:count], types[count:], is_stored)
        load = load_of(node.op, as_float32(types[:count]), as_float32(types[count:]), is_stored)
        converted = (t for name, t in zip(names, types, strict=True) if name in widening.converted)
        return load._replace(effort=load.effort + _CONVERSION_EFFORT * sum(t.elements for t in converted))

    def working_bytes(self, peak: float, scratch: float) -> int:
        return int(peak + self.target.arena_overhead * scratch)

    def usage(self, graph: Graph) -> Usage:
        return self.leanest([graph])[1]

    def leanest(self, listings: Iterable[Graph]) -> tuple[Graph, Usage]:
        """The first with the fewest working bytes."""

        def working(liveness: Liveness) -> int:
            return self.working_bytes(liveness.peak, liveness.scratch.max(initial=0))

        runs = ((graph, as_run(graph, self.target)) for graph in listings)
        graph, liveness = min(runs, key=lambda entry: working(entry[1]))
        flops, work, loaded_bytes, loaded_nodes = self._totals(liveness.graph, graph)
        parts = list(graph.walk())
        return graph, Usage(
            peak_bytes=liveness.peak,
            working_bytes=working(liveness),
            stored_bytes=sum(map(_weight_bytes, parts)),
            loaded_bytes=loaded_bytes,
            node_bytes=loaded_nodes * self.target.bytes_per_node,
            flops=int(flops),
            work=work,
            nodes=sum(len(part.nodes) for part in parts),
        )

    def _totals(self, loaded: Graph, written: Graph, depth: int = 0) -> tuple[float, float, int, int]:
        """FLOPs, work, bytes of weights and nodes, subgraphs included."""
        flops, work, weights, nodes = 0.0, 0.0, _weight_bytes(loaded), len(loaded.nodes)
        free = self.target.read_through(written)
        for node in loaded.nodes:
            if not free.isdisjoint(node.writes):
                continue
            # The runtime packs no weight from two or more graphs further out.
            load = self.load(node, loaded, (), depth > 1 and node.op.kind in traits.PACKS_WEIGHT)
            flops, work = flops + load.flops, work + self.cost.work(load)
            if bodies := [self._totals(self.target.loaded(body), body, depth + 1) for body in node.op.graphs]:
                trips = trip_count(node, loaded)
                flops += trips * max(body[0] for body in bodies)
                work += trips * (max(body[1] for body in bodies) + TRIP_NODES * self.cost.ns_per_node)
                weights, nodes = weights + sum(b[2] for b in bodies), nodes + sum(b[3] for b in bodies)
                for body in node.op.graphs:
                    weights += self.target.unreleased_bytes((n for n, _ in self.target.packed(body)), body)
        return flops, work, weights, nodes


# Entering a subgraph takes about as long as dispatching this many nodes.
TRIP_NODES = 2
# For each element that goes between float16 and float32.
_CONVERSION_EFFORT = 50


def trip_count(node: Node, graph: Graph) -> int:
    """How often a subgraph runs, or 1 where that is unknown."""
    if node.op.kind == "Loop":
        counts = [
            *(t.sizes[0] for t in stacked_results(node, graph) if t.sizes),
            *map(estimate, graph.type_of(node.inputs[0]).items or ()),
        ]
        return max(min(counts, default=1), 0)
    if node.op.kind == "Scan" and (sizes := graph.type_of(node.inputs[-1]).sizes):
        return sizes[(node.op.get("scan_input_axes") or (0,))[-1] % len(sizes)]
    return 1


def _weight_bytes(graph: Graph) -> int:
    dense = sum(constant.nbytes for constant in (*graph.constants.values(), *graph.defaults.values()))
    return dense + sum(tensor.ByteSize() for tensor in graph.shell.sparse_initializer)
