"""ONNX Runtime as a target. `Target` says what each method is for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from eopt.ir.amplifiers import ahead_of_amplifiers
from eopt.ir.graph import Graph, Model, Node, Op, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.records import workspace_of
from eopt.ir.order import depth_first
from eopt.ir.packaging import Packaging
from eopt.ir.targets.ort import weights, wrapping
from eopt.ir.targets.ort.fusions import (
    beside_packing,
    computed_scales,
    epilogues,
    fused_tensors,
    gates,
    half_precision,
    packed_products,
    replaced_targets,
    scaled_integer_products,
    taken_into_products,
)
from eopt.ir.targets.ort.half_weights import with_readers_widened, with_tables_kept_narrow
from eopt.ir.targets.ort.kernels import lacks_float16
from eopt.ir.targets.ort.loading import (
    folded_tensors,
    merged_and_folded,
    with_a_function_left,
    with_own_dequantizations,
)
from eopt.ir.targets.ort.pins import pinnable_slot, with_pins, without_new_fusions
from eopt.ir.targets.ort.reuse import without_reuse
from eopt.ir.targets.quantized import DEQUANTIZE
from eopt.ir.targets.target import Target, WeightMemory
from eopt.ir.targets.tools import GraphTools
from eopt.ir.tiles import has_tiles


@dataclass(frozen=True, eq=False)
class UnoptimizedRuntime(Target):
    """With its optimizations off, it still ignores the file's order."""

    def ordered(self, graph: Graph) -> Graph:
        return replace(graph, nodes=depth_first(graph, graph.nodes))

    def loaded(self, graph: Graph) -> Graph:
        return self.ordered(with_own_dequantizations(graph))

    def repeats(self, op: Op) -> bool:
        return op.name == DEQUANTIZE

    def workspace(self, node: Node, graph: Graph) -> int:
        """Only with its weight packed at load does MatMulNBits not widen all of it."""
        is_unpacked = not self.optimizes and node.op.kind == "com.microsoft.MatMulNBits"
        # MatMulBnb4 always does, and spells its weight's shape in the same way.
        op = replace(node.op, name="MatMulBnb4") if is_unpacked else node.op
        return workspace_of(op, graph.types_of(node.inputs), graph.types_of(node.outputs))

    def lacks_float16(self, op: Op) -> bool:
        return lacks_float16(op.domain, op.name)


@dataclass(frozen=True, eq=False)
class OnnxRuntime(UnoptimizedRuntime):
    is_packing: bool = True

    @property
    def session_options(self) -> dict[str, Target]:
        return {
            "enable_mem_pattern = False": replace(self, second_block=0),
            "session.disable_prepacking = 1": replace(self, is_packing=False),
        }

    @property
    def unoptimized(self) -> Target:
        return UNOPTIMIZED_ONNXRUNTIME

    def loaded(self, graph: Graph) -> Graph:
        return super().loaded(merged_and_folded(graph))

    def folds(self, op: Op) -> bool:
        return op.name != DEQUANTIZE

    def folded(self, graph: Graph) -> set[str]:
        return folded_tensors(graph)

    def packed(self, graph: Graph) -> list[tuple[Node, Node]]:
        return list(packed_products(graph))

    def read_through(self, graph: Graph) -> set[str]:
        packed = {weight.outputs[0] for weight, _ in packed_products(graph)}
        return packed | taken_into_products(graph)

    def unwritten(self, graph: Graph) -> set[str]:
        turned = {node.outputs[0] for node in graph.nodes if node.op.kind == "Transpose"}
        unscaled = (names[:-1] for names in scaled_integer_products(graph))
        return gates(graph).union(turned and turned & taken_into_products(graph), *unscaled)

    def idle(self, graph: Graph) -> set[str]:
        scaled = (names[1:] for names in scaled_integer_products(graph))
        return self.read_through(graph).union(replaced_targets(graph), epilogues(graph), *scaled)

    def with_transpose_taken(self, node: Node, graph: Graph) -> Op:
        source = graph.producers.get(node.inputs[1]) if node.op.kind == "MatMul" and node.inputs[1:] else None
        is_taken = source and source.op.kind == "Transpose" and len(graph.type_of(node.inputs[1]).sizes) == 2
        return node.op.with_attributes(transB=1) if is_taken else node.op

    def fused(self, graph: Graph) -> set[str]:
        return fused_tensors(graph)

    def prepacks(self, node: Node, slot: int, weight: TensorType) -> bool:
        return weights.packs(node, slot, weight) or weights.reorders(node, slot, weight)

    def weight_memory(self, graph: Graph, packaging: Packaging) -> WeightMemory:
        return weights.weight_memory(graph, packaging, self.is_packing)

    def copied_bytes(self, graph: Graph, packaging: Packaging) -> dict[str, int]:
        return weights.copied_bytes(graph, packaging)

    def left_by_loop(self, node: Node, graph: Graph, packaging: Packaging) -> int:
        return 0 if packaging.external else weights.left_by_loop(node, graph)

    def leaves_unpacked(self, op: Op, depth: int) -> bool:
        """It looks for the weight only in the node's own graph and the next one out."""
        return depth > 1 and (op.kind in traits.PACKS_WEIGHT or op.kind in weights.PACKED_ALWAYS)

    def unreleased_bytes(self, nodes: Iterable[Node], body: Graph) -> int:
        return sum(body.type_of(node.inputs[0]).nbytes for node in nodes if node.op.name == DEQUANTIZE)

    def frozen(self, graph: Graph, exact: bool) -> set[Node]:
        nodes = super().frozen(graph, exact)
        for weight, product in self.packed(graph):
            nodes.update((weight, product), beside_packing(product, graph))
        return nodes | computed_scales(graph, lambda: ahead_of_amplifiers(graph, self, exact))

    def untileable(self, graph: Graph, exact: bool) -> set[Node]:
        return super().untileable(graph, exact) | (half_precision(graph) if exact else set())

    def can_pin(self, node: Node, graph: Graph, tools: GraphTools) -> bool:
        return pinnable_slot(node, graph, tools) is not None

    def prepared(self, model: Model, exact: bool) -> Model:
        return with_a_function_left(model) if exact else model

    def marked(self, graph: Graph, original: Graph) -> Graph:
        return without_new_fusions(graph, original)

    def pinned(self, graph: Graph, original: Graph, tools: GraphTools) -> Graph:
        return with_pins(graph, original, tools)

    def listings(self, graph: Graph) -> list[Graph]:
        """Its search takes the latest-listed operand first, so it may follow the mirrored listing."""
        return [graph, self.ordered(graph)]

    def written(self, graph: Graph, tools: GraphTools) -> Graph:
        has_subgraphs = has_tiles(graph) or any(node.op.graphs for node in graph.nodes)
        keeps_bits = tools.exact or (has_subgraphs and bool(ahead_of_amplifiers(graph, self, False)))
        written = with_readers_widened(super().written(graph, tools), tools)
        if has_tiles(graph):
            written = with_tables_kept_narrow(written, tools)
        return weights.in_order_of_packing(without_reuse(written, keeps_bits))

    def can_wrap(self, graph: Graph, tools: GraphTools) -> bool:
        return wrapping.can_wrap(graph, tools)

    def wrapped(self, written: Graph, tools: GraphTools) -> Graph:
        return wrapping.wrapped(with_tables_kept_narrow(written, tools), tools)


UNOPTIMIZED_ONNXRUNTIME = UnoptimizedRuntime("onnxruntime without optimizations")
ONNXRUNTIME = OnnxRuntime(
    "onnxruntime",
    optimizes=True,
    bytes_per_node=4500,
    bytes_per_wrapped_node=2500,
    fragmentation=0.35,
    second_block=0.9,
    process_bytes=48 << 20,
    session_bytes=3 << 19,
    code_bytes=9 << 20,
)
