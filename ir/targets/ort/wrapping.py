"""Keeps ONNX Runtime's arena from taking a second block.

From its second run on, the runtime takes one block for all of a graph's tensors, beside the fragments of the
first run. It does without in a subgraph that captures a sequence. So the whole graph becomes a branch of an
If, whose condition is that a sequence of one tensor is not empty.
"""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from eopt.ir.builder import Builder, declaration
from eopt.ir.graph import UNKNOWN, Graph, Names, Node, Op, TensorType
from eopt.ir.onnx.schemas import canonical
from eopt.ir.packaging import WRAPPER_SHELL
from eopt.ir.targets.ort.half_weights import converted_weights
from eopt.ir.targets.ort.pins import first_anchor, nothing_of
from eopt.ir.targets.ort.weights import read_in_place
from eopt.ir.targets.tools import GraphTools

_BOOL = TensorProto.BOOL


def can_wrap(graph: Graph, tools: GraphTools) -> bool:
    """The branch that never runs must give every output too."""

    def has_stand_in(dtype: int) -> bool:
        return tools.evaluator.supports(canonical(Op.of("Cast", to=dtype)), [_BOOL], [dtype])

    return (
        tools.can_branch(graph)
        and first_anchor(graph, tools) is not None
        and all(map(has_stand_in, {tensor.dtype for tensor in graph.types_of(graph.outputs)}))
        # In a branch the runtime would convert these on every run.
        and not any(converted_weights(node, graph.constants) for node in graph.nodes)
    )


def wrapped(graph: Graph, tools: GraphTools) -> Graph:
    """`graph` is as it goes into the file. The branch owns the weights that the runtime packs or fuses."""
    names, in_place = tools.names_beside(graph), read_in_place(graph)
    ends = {name: info for name, info in graph.declared.items() if name in (*graph.inputs, *graph.outputs)}
    outside = {name: value for name, value in graph.constants.items() if name in in_place}
    outer = Builder(replace(graph, constants=outside, declared=ends), names, tools.opset)
    sequence = outer.add("SequenceConstruct", [nothing_of(outer, first_anchor(graph, tools) or "")], UNKNOWN)
    length = outer.add("SequenceLength", [sequence], TensorType(TensorProto.INT64, ()))
    always = outer.add("Cast", [length], TensorType(_BOOL, ()), names.fresh("always"), to=_BOOL)

    results = {name: names.fresh(f"{name}_inside") for name in graph.outputs}
    types = {inner: TensorType(graph.type_of(name).dtype) for name, inner in results.items()}
    declared = {name: info for name, info in graph.declared.items() if name not in ends}
    taken = Graph(
        (),
        tuple(results.values()),
        [node.renamed(results) for node in graph.nodes],
        {name: value for name, value in graph.constants.items() if name not in outside},
        {**graph.types, **types},
        declared=declared | {name: declaration(name, tensor) for name, tensor in types.items()},
        shell=WRAPPER_SHELL,
    )
    never = Builder(Graph((), (), ()), names, tools.opset)
    stand_ins = tuple([never.add("Cast", [always], tensor, to=tensor.dtype) for tensor in types.values()])
    branches = {
        "then_branch": _capturing(taken, sequence, names),
        "else_branch": replace(never.graph(), outputs=stand_ins),
    }
    outer.nodes.append(Node(Op.of("If", **branches), (always,), graph.outputs))
    return outer.graph()


def _capturing(graph: Graph, sequence: str, names: Names) -> Graph:
    """Each subgraph within would take a block of its own, so each gets a node that reads the sequence."""
    nodes = [node.with_graphs(lambda body: _capturing(body, sequence, names)) for node in graph.nodes]
    return replace(graph, nodes=[Node(Op("SequenceLength"), (sequence,), (names.fresh("unused"),)), *nodes])
