"""What it takes to add nodes to the graphs of one model."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import TensorProto

from eopt.ir.graph import Evaluator, Graph, Names, Op
from eopt.ir.onnx.schemas import ODD, canonical
from eopt.ir.ops.records import is_reviewed

# Before that there are no sequences, and both branches of an If must give the same shapes.
_BRANCHES_SINCE = 11
# The operators that plans add, each with the number of its integer operands.
_PLUMBING = {
    op.name: (canonical(op), settings)
    for op, settings in (
        (Op("Reshape"), 1),
        (Op("Slice"), 3),
        (Op("Gather"), 1),
        (Op("Expand"), 1),
        (Op("Transpose"), 0),
        (Op.of("Concat", axis=0), 0),
    )
}


@dataclass(kw_only=True, eq=False)
class GraphTools:
    evaluator: Evaluator
    opset: int
    names: Names
    exact: bool = False

    def names_beside(self, graph: Graph) -> Names:
        """Names that are free in the model and in this plan for one of its graphs."""
        names = self.names.copy()
        names.reserve(graph)
        return names

    def can_branch(self, graph: Graph) -> bool:
        """Whether the whole graph can become a branch of an If. Its own notes would name hidden tensors."""
        return (
            self.opset >= _BRANCHES_SINCE
            and is_reviewed("If", self.opset)
            and 0 < len(graph.producers.keys() & graph.outputs) == len(graph.outputs)
            and all(tensor.dtype for tensor in graph.types_of(graph.outputs))
            and not (graph.shell.quantization_annotation or graph.shell.sparse_initializer)
            # A branch holds its results to their inferred shapes, which are wrong after some odd nodes.
            and not any(node.op.get(ODD) for node in graph.nodes)
        )

    def can_run(self, kind: str, dtype: int) -> bool:
        """Whether the runtime can move data of this type with one of the operators that plans add."""
        op, settings = _PLUMBING[kind]
        operands = [dtype, *[TensorProto.INT64] * settings]
        return (
            bool(dtype) and is_reviewed(kind, self.opset) and self.evaluator.supports(op, operands, [dtype])
        )
