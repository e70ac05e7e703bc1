"""Keeps the runtime from fusing given nodes. A fence reshapes a tensor to its own shape, which is free."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnx import TensorProto

from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, TensorType
from eopt.ir.targets.target import Target
from eopt.ir.targets.tools import GraphTools


def with_fences(
    graph: Graph, behind: Collection[str], ahead: Collection[str], target: Target, tools: GraphTools
) -> Graph:
    """Fences the results of the nodes whose origins are in `behind`, and the operands of those in `ahead`."""
    names = tools.names_beside(graph)

    def fenced(part: Graph) -> Graph:
        builder, absent = Builder(part, names, tools.opset), target.absent(part)
        for node in part.nodes:
            fences = {
                name: _fence(builder, name)
                for name in node.inputs
                if (source := part.producers.get(name)) and name not in absent
                if node.origin in ahead or source.origin in behind
                if tools.can_run("Reshape", part.type_of(name).dtype)
            }
            inputs = tuple(fences.get(name, name) for name in node.inputs)
            builder.nodes.append(replace(node, inputs=inputs).with_graphs(fenced))
        return builder.graph()

    return fenced(graph)


def _fence(builder: Builder, name: str) -> str:
    tensor = builder.types[name]
    if tensor.shape is None:
        shape = builder.add("Shape", [name], TensorType(TensorProto.INT64))
    else:
        shape = builder.ints(*[0] * len(tensor.shape))  # zeros copy the sizes, whatever they are
    return builder.add("Reshape", [name, shape], replace(tensor, items=None, constant=None))
