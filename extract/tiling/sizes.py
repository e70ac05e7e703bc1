"""Frees computed tensors from being asked for their shapes, which would keep them out of tiles."""

from __future__ import annotations

from eopt.extract.context import PlanningContext
from eopt.extract.tiling.forms import LOOP_SINCE
from eopt.ir.builder import Builder, Sources
from eopt.ir.graph import Graph, Node


def with_sizes_from_inputs(graph: Graph, context: PlanningContext) -> Graph:
    """Selection keeps such a Shape, as it is the shortest way to a size such as half the height."""
    sources = Sources({name: graph.type_of(name) for name in graph.inputs if name not in graph.defaults})

    def can_respell(node: Node) -> bool:
        if (
            node.op.kind != "Shape"
            or node.inputs[0] not in graph.producers
            or node.outputs[0] in graph.outputs
        ):
            return False
        items = graph.type_of(node.outputs[0]).items
        return bool(items) and all(map(sources.can_spell, items or ()))

    asking = set(filter(can_respell, graph.nodes)) if context.opset >= LOOP_SINCE else set()
    if not asking or not (asking := asking - context.target.frozen(graph, context.exact)):
        return graph
    builder, spelled = Builder(graph, context.names_beside(graph), context.opset), dict[str, str]()
    builder.sources = sources
    for node in graph.nodes:
        if node in asking:
            sizes = graph.type_of(node.outputs[0])
            name = spelled[node.outputs[0]] = builder.vector(sizes.items or ())
            builder.types[name] = sizes
        else:
            builder.nodes.append(node if spelled.keys().isdisjoint(node.reads) else node.reading(spelled))
    return builder.graph().pruned()
