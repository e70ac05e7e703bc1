"""How a plan goes into its files, and how to take a graph back out of the If that eopt wrapped it in."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx

from eopt.ir.graph import Graph, Model

WRAPPER_SHELL = onnx.GraphProto(name="eopt_main")


@dataclass(frozen=True)
class Packaging:
    """`external` weights lie in a data file. A `wrapped` graph is the one branch that an If ever takes."""

    external: bool = False
    wrapped: bool = False


def packaging_of(model: Model) -> Packaging:
    """Of a model as it was loaded."""
    return Packaging(len(model.files) > 1, _wrappers_sequence(model.graph) is not None)


def unwrapped(model: Model) -> Model:
    outer = model.graph
    if (sequence := _wrappers_sequence(outer)) is None:
        return model
    inner = _without_readers(outer.nodes[-1].op.get("then_branch"), sequence)
    results = dict(zip(inner.outputs, outer.outputs, strict=True))
    nodes = [*outer.nodes[:-1], *(node.renamed(results) for node in inner.nodes)]
    constants, declared = {**outer.constants, **inner.constants}, {**inner.declared, **outer.declared}
    return replace(model, graph=replace(outer, nodes=nodes, constants=constants, declared=declared).pruned())


def _wrappers_sequence(graph: Graph) -> str | None:
    """Other tools may have changed the file since, so it must still have the form that eopt gave it."""
    last = graph.nodes[-4:]
    if [node.op.kind for node in last] != ["SequenceConstruct", "SequenceLength", "Cast", "If"]:
        return None
    sequence, length, cast, wrapper = last
    is_always = (length.inputs, cast.inputs, wrapper.inputs) == (
        sequence.outputs,
        length.outputs,
        cast.outputs,
    )
    inner = wrapper.op.get("then_branch")
    if not (is_always and isinstance(inner, Graph) and inner.shell.name == WRAPPER_SHELL.name):
        return None
    is_whole = len(inner.producers.keys() & inner.outputs) == len(graph.outputs) == len(inner.outputs)
    return sequence.outputs[0] if is_whole and wrapper.outputs == graph.outputs else None


def _without_readers(graph: Graph, sequence: str) -> Graph:
    """Without the nodes that only read the sequence, and whose result nothing needs."""
    needed = {*graph.consumers, *graph.outputs}
    nodes = (node for node in graph.nodes if node.inputs != (sequence,) or not needed.isdisjoint(node.writes))
    return replace(graph, nodes=[n.with_graphs(lambda body: _without_readers(body, sequence)) for n in nodes])
