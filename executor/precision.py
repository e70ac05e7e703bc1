"""Which tensors of a model were computed by way of 16-bit floats, whatever their own type."""

from __future__ import annotations

from onnx import TensorProto

from eopt.ir.graph import Graph, Model, Node
from eopt.ir.inference.symbols import declared_dtype

_HALVES = TensorProto.FLOAT16, TensorProto.BFLOAT16


def through_half_precision(model: Model) -> set[str]:
    """Those of the main graph. A weight that is only stored so narrow does not count."""

    def narrows(node: Node) -> bool:
        if node.op.kind == "Cast":
            return node.op.get("to") in _HALVES
        function = model.called_by(node.op)
        return any(map(has_narrowing, (*node.op.graphs, *([function.body] if function else []))))

    def has_narrowing(body: Graph) -> bool:
        if body not in known:
            known[body] = False  # a function may call itself
            known[body] = any(map(narrows, body.nodes))
        return known[body]

    graph, known = model.graph, dict[Graph, bool]()
    found = {name for name in graph.inputs if declared_dtype(graph.declared[name]) in _HALVES}
    for node in graph.nodes:
        if node.op.kind not in ("Shape", "Size") and (narrows(node) or not found.isdisjoint(node.reads)):
            found.update(node.writes)
    return found
