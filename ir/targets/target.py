"""The interface of a target, with the behaviour of `plain`: a runtime that runs the nodes as they are listed.

Even a plain file is checked in ONNX Runtime, so the workarounds that cost nothing go into every file.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from eopt.ir.graph import Graph, Model, Node, Op, TensorType
from eopt.ir.ops.records import record_of, workspace_of
from eopt.ir.packaging import Packaging
from eopt.ir.targets.declarations import with_axes_from_front, with_slices_declared
from eopt.ir.targets.ownership import with_weights_at_top
from eopt.ir.targets.quantized import quantized_groups
from eopt.ir.targets.tools import GraphTools


class WeightMemory(NamedTuple):
    """The bytes that a graph's weights take: `private` once they are loaded, and at most while `loading`.

    `mapped` ones stay in their file. The system pages some of a file in at load, and some in each run.
    """

    private: int
    loading: int
    mapped: int = 0
    paged_at_load: int = 0
    paged_in_runs: int = 0


def is_view_of_weight(node: Node, graph: Graph) -> bool:
    """How a plan says that a weight's readers must take it as it lies, without a packed copy."""
    return node.pinned and node.op.kind == "Identity" and node.inputs[0] in graph.constants


@dataclass(frozen=True, eq=False)
class Target:
    """One that `optimizes` folds, merges and fuses nodes at load.

    For each live byte of intermediates, its arena loses `fragmentation` bytes, and takes `second_block` more
    unless the graph is wrapped. `process_bytes` is what a process holds with the runtime and no model.
    Opening a model adds `session_bytes`, and pages in `code_bytes` of the runtime's own files.
    """

    name: str
    optimizes: bool = False
    bytes_per_node: int = 0
    bytes_per_wrapped_node: int = 0
    fragmentation: float = 0
    second_block: float = 0
    process_bytes: int = 0
    session_bytes: int = 0
    code_bytes: int = 0

    @property
    def session_options(self) -> dict[str, Target]:
        """The same runtime under each option that may lower its memory."""
        return {}

    @property
    def unoptimized(self) -> Target:
        """The same runtime with its optimizations turned off."""
        return self

    # What it does with a graph.

    def ordered(self, graph: Graph) -> Graph:
        """With its nodes in the order in which they run."""
        return graph

    def loaded(self, graph: Graph) -> Graph:
        """The graph that really runs, in its order. Fit for costing only."""
        return graph

    def folds(self, op: Op) -> bool:
        """Whether it computes such a node at load if the operands are constant."""
        return False

    def folded(self, graph: Graph) -> set[str]:
        """Tensors that are computed once at load, and then stay in memory."""
        return set()

    def repeats(self, op: Op) -> bool:
        """Whether it computes such a node anew for each reader."""
        return False

    def packed(self, graph: Graph) -> list[tuple[Node, Node]]:
        """Dequantizations, each with the product that takes its weight in and never widens it."""
        return []

    def absent(self, graph: Graph) -> set[str]:
        """Computed tensors that take no memory during a run."""
        return self.folded(graph) | {weight.outputs[0] for weight, _ in self.packed(graph)}

    def read_through(self, graph: Graph) -> set[str]:
        """Tensors whose nodes are no work, as a product reads their operands instead."""
        return set()

    def unwritten(self, graph: Graph) -> set[str]:
        """Tensors that take no buffer, as their one reader's kernel works from their operand."""
        return set()

    def idle(self, graph: Graph) -> set[str]:
        """Those, and all other tensors whose nodes it does without."""
        return set()

    def with_transpose_taken(self, node: Node, graph: Graph) -> Op:
        """The operator that runs, for a product that may read its second operand through a Transpose."""
        return node.op

    def fused(self, graph: Graph) -> set[str]:
        """Tensors that probably exist only inside a fused kernel."""
        return set()

    def workspace(self, node: Node, graph: Graph) -> int:
        """The bytes that the node's kernel takes beside its results."""
        return workspace_of(node.op, graph.types_of(node.inputs), graph.types_of(node.outputs))

    def lacks_float16(self, op: Op) -> bool:
        """Whether it computes such a node on float16 in float32."""
        return False

    def prepacks(self, node: Node, slot: int, weight: TensorType) -> bool:
        """Whether the node gets a copy of this operand, laid out for its kernel, if that is stored."""
        return False

    def weight_memory(self, graph: Graph, packaging: Packaging) -> WeightMemory:
        stored = sum(part.weight_bytes for part in graph.walk())
        mapped = stored * packaging.external
        return WeightMemory(stored - mapped, stored - mapped, mapped, 0, mapped)

    def copied_bytes(self, graph: Graph, packaging: Packaging) -> dict[str, int]:
        """By stored weight, the private memory that it would no longer take behind a view."""
        return {}

    def left_by_loop(self, node: Node, graph: Graph, packaging: Packaging) -> int:
        """What loading leaves in memory beyond the usual, if the node and its weight move into a Loop."""
        return 0

    def leaves_unpacked(self, op: Op, depth: int) -> bool:
        """Whether such a node, this many subgraphs below its stored weight, runs as on a computed one."""
        return False

    def unreleased_bytes(self, nodes: Iterable[Node], body: Graph) -> int:
        """The weights that stay beside their packed copies if these `absent` nodes stand in a subgraph."""
        return 0

    # What a plan must respect.

    def frozen(self, graph: Graph, exact: bool) -> set[Node]:
        """Nodes that must reach the runtime as they are."""
        # In training it writes its statistics over its operands, so nothing else may share them.
        nodes = {n for n in graph.nodes if n.op.kind == "BatchNormalization" and any(n.outputs[1:])}
        return nodes | quantized_groups(graph) | self.untileable(graph, exact)

    def untileable(self, graph: Graph, exact: bool) -> set[Node]:
        """Nodes whose bits would change inside a tile, or that could no longer extend a cache in place."""
        return {
            node
            for node in graph.nodes
            if len(node.outputs) > 1 and record_of(node.op.kind).extends_in_place(node)
        }

    def can_pin(self, node: Node, graph: Graph, tools: GraphTools) -> bool:
        """Whether the node can be made to run where it is listed, on every run."""
        return True

    # How a plan is written so that the runtime follows it.

    def prepared(self, model: Model, exact: bool) -> Model:
        """A model that was just loaded, changed so that the runtime treats it as it does the file."""
        return model

    def marked(self, graph: Graph, original: Graph) -> Graph:
        """With `pinned` set on the nodes that the runtime would fuse, and must not."""
        return graph

    def pinned(self, graph: Graph, original: Graph, tools: GraphTools) -> Graph:
        """With whatever holds the marked nodes in place, and without the marks."""
        if not any(node.pinned for part in graph.walk() for node in part.nodes):
            return graph
        nodes = (node.with_graphs(lambda body: self.pinned(body, original, tools)) for node in graph.nodes)
        return replace(graph, nodes=[replace(node, pinned=False) if node.pinned else node for node in nodes])

    def listings(self, graph: Graph) -> list[Graph]:
        """The ways to list the nodes that may make the runtime follow their order."""
        return [graph]

    def written(self, graph: Graph, tools: GraphTools) -> Graph:
        """The form that goes into the file."""
        names = tools.names_beside(graph)
        graph = with_axes_from_front(with_slices_declared(graph, tools.opset), tools.opset, names)
        return with_weights_at_top(graph, names)

    def can_wrap(self, graph: Graph, tools: GraphTools) -> bool:
        return False

    def wrapped(self, written: Graph, tools: GraphTools) -> Graph:
        """Inside an If, so that the arena takes no second block."""
        return written


PLAIN = Target("plain")
