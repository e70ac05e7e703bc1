"""How a plan goes into its files, and how to take a graph back out of the If that eopt wrapped it in."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx

from eopt.ir.graph import Graph, Model, Node

WRAPPER_SHELL = onnx.GraphProto(name="eopt_main")


@dataclass(frozen=True)
class Packaging:
    """`external` weights lie in a data file. A `wrapped` graph is the one branch that an If ever takes."""

    external: bool = False
    wrapped: bool = False


def packaging_of(model: Model) -> Packaging:
    """Of a model as it was loaded."""
    return Packaging(len(model.files) > 1, _wrapper(model.graph) is not None)


def unwrapped(model: Model) -> Model:
    outer = model.graph
    if (wrapper := _wrapper(outer)) is None:
        return model
    inner = _without_readers(wrapper.op.get("then_branch"), wrapper.inputs[0])
    results = dict(zip(inner.outputs, wrapper.outputs, strict=True))
    nodes = [*outer.nodes[:-1], *(node.renamed(results) for node in inner.nodes)]
    constants, declared = {**outer.constants, **inner.constants}, {**inner.declared, **outer.declared}
    return replace(model, graph=replace(outer, nodes=nodes, constants=constants, declared=declared).pruned())


def _wrapper(graph: Graph) -> Node | None:
    """Other tools may have changed the file since, so it must still have the form that eopt gave it."""
    node = graph.nodes[-1] if graph.nodes else None
    if node is None or node.op.kind != "If" or not node.inputs or node.outputs != graph.outputs:
        return None
    inner = node.op.get("then_branch")
    if not isinstance(inner, Graph) or inner.shell.name != WRAPPER_SHELL.name:
        return None
    return node if len(inner.producers.keys() & inner.outputs) == len(node.outputs) else None


def _without_readers(graph: Graph, condition: str) -> Graph:
    """Without the nodes that only read the wrapper's condition, and whose result nothing needs."""

    def is_needed(node: Node) -> bool:
        is_read = any(name in graph.consumers or name in graph.outputs for name in node.writes)
        return is_read or node.inputs != (condition,)

    nodes = filter(is_needed, graph.nodes)
    return replace(
        graph, nodes=[n.with_graphs(lambda body: _without_readers(body, condition)) for n in nodes]
    )
