"""Runtime profiles: what happens to a graph between the file and its execution."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from eopt.ir.amplifiers import computed_scales
from eopt.ir.constants import Constant
from eopt.ir.errors import OptionError
from eopt.ir.fusions import (
    beside_packing,
    half_precision,
    packed_products,
    quantized_groups,
)
from eopt.ir.graph import Graph, Node
from eopt.ir.onnx.forms import is_pure


@dataclass(frozen=True)
class Runtime:
    """`reorders`: it ignores the file's order. `optimizes`: it folds, merges and fuses at load.

    `arena_overhead` is what it holds beyond each live byte of intermediates. ONNX Runtime keeps the
    fragments of its first run beside one block for the later runs.
    """

    name: str
    reorders: bool
    optimizes: bool
    bytes_per_node: int = 0
    arena_overhead: float = 0

    def packed(self, graph: Graph) -> list[tuple[Node, Node]]:
        return list(packed_products(graph)) if self.optimizes else []

    def frozen(self, graph: Graph, exact: bool) -> set[Node]:
        """Nodes that must reach the runtime as they are."""
        # In training it writes its statistics over its operands, so nothing else may share them.
        nodes = {n for n in graph.nodes if n.op.kind == "BatchNormalization" and any(n.outputs[1:])}
        nodes.update(quantized_groups(graph))
        for weight, product in self.packed(graph):
            nodes.update((weight, product), beside_packing(product, graph))
        if self.optimizes:
            nodes.update(computed_scales(graph, exact), half_precision(graph) if exact else ())
        return nodes

    def folded(self, graph: Graph) -> set[str]:
        """Tensors that are computed once at load, and then stay in memory."""
        if not self.optimizes:
            return set()
        known = set(graph.constants)
        for node in graph.nodes:
            if node.op.name == "Shape":
                folds = graph.type_of(node.inputs[0]).static_shape is not None
            else:
                folds = known.issuperset(node.reads) and is_pure(node.op, node.inputs, node.outputs)
            if folds and not node.pinned and node.op.name != "DequantizeLinear":
                known.update(node.writes)
        return known.difference(graph.constants)

    def absent(self, graph: Graph) -> set[str]:
        """Computed tensors that take no memory during a run."""
        return self.folded(graph) | {weight.outputs[0] for weight, _ in self.packed(graph)}

    def ordered(self, graph: Graph) -> Graph:
        return replace(graph, nodes=depth_first(graph, graph.nodes)) if self.reorders else graph

    def loaded(self, graph: Graph) -> Graph:
        """The graph that really runs, in its order. Fit for costing only."""
        if not self.optimizes:
            return self.ordered(_with_own_dequantizations(graph) if self.reorders else graph)
        folded = self.folded(graph)
        constants = dict(graph.constants)
        same: dict[str, str] = {}
        first: dict[Hashable, Node] = {}
        nodes = []
        for written in graph.nodes:
            node = written if same.keys().isdisjoint(written.reads) else written.reading(same)
            twin = first.setdefault((node.op, node.inputs, len(node.outputs)), node)
            if twin is not node and "" not in twin.outputs and _merges(node, graph):
                same.update(zip(node.outputs, twin.outputs, strict=True))
                same.pop("", None)
            elif folded.issuperset(node.writes):
                for name, tensor in zip(node.writes, graph.types_of(node.writes), strict=True):
                    constants[name] = Constant(tensor.dtype or 1, (tensor.elements,), _never_read)
            else:
                nodes.append(node)
        merged = replace(graph, nodes=nodes, constants=constants).pruned()
        listed = _with_own_dequantizations(merged)
        return replace(listed, nodes=depth_first(listed, listed.nodes))


ONNXRUNTIME = Runtime("onnxruntime", reorders=True, optimizes=True, bytes_per_node=4500, arena_overhead=2)
PLAIN = Runtime("plain", reorders=False, optimizes=False)
UNOPTIMIZED_ONNXRUNTIME = Runtime("onnxruntime without optimizations", reorders=True, optimizes=False)


def runtime_named(name: str) -> Runtime:
    for runtime in (ONNXRUNTIME, PLAIN):
        if runtime.name == name:
            return runtime
    raise OptionError(f"unknown runtime {name!r}; choose onnxruntime or plain")


def _never_read() -> NoReturn:
    raise AssertionError("a tensor that the runtime folds has only a size here")


def _merges(node: Node, graph: Graph) -> bool:
    return is_pure(node.op, node.inputs, node.outputs) and not any(
        name in graph.outputs for name in node.writes
    )


def _with_own_dequantizations(graph: Graph) -> Graph:
    """ONNX Runtime always gives each reader of a DequantizeLinear a copy, listed after every other node."""
    copies: list[Node] = []
    renamed: dict[Node, dict[str, str]] = {}
    types = dict(graph.types)
    for node in graph.nodes:
        if node.op.name == "DequantizeLinear":
            for reader in graph.consumers.get(node.outputs[0], [])[1:]:
                copy = renamed.setdefault(reader, {})[node.outputs[0]] = (
                    f"{node.outputs[0]} (copy {len(copies)})"
                )
                types[copy] = graph.type_of(node.outputs[0])
                copies.append(replace(node, outputs=(copy,)))
    if not copies:
        return graph
    nodes = [node.reading(renamed[node]) if node in renamed else node for node in graph.nodes + copies]  # type: ignore[operator]
    return replace(graph, nodes=nodes, types=types)


def depth_first(graph: Graph, listing: Sequence[Node]) -> list[Node]:
    """ONNX Runtime's order: a search back from the last nodes, the latest-listed operand first."""
    rank = {node: index for index, node in enumerate(listing)}
    return post_order(graph, lambda nodes: sorted(nodes, key=rank.__getitem__))


def post_order(graph: Graph, arrange: Callable[[Iterable[Node]], Iterable[Node]]) -> list[Node]:
    """Each node after its operands' producers, which run in the reverse of `arrange`'s order."""
    producers, read = graph.producers, {name for node in graph.nodes for name in node.reads}
    ends = [node for node in graph.nodes if read.isdisjoint(node.writes)]
    stack = [(node, False) for node in arrange(ends)]
    seen: set[Node] = set()
    order = []
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            sources = [producers[name] for name in node.reads if name in producers]
            stack += [(source, False) for source in (arrange(sources) if len(sources) > 1 else sources)]
    return order
