"""Keeps ONNX Runtime's arena from taking a second block.

From its second run on, the runtime takes one block for all of a graph's tensors, beside the fragments of the
first run. It does without in a subgraph whose node captures a tensor of unknown rank. So the whole graph
becomes a branch of an If, whose condition is such a tensor, and is always true.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from eopt.ir.builder import SIZE, Builder, declaration
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Names, Node, Op, TensorType
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.records import is_reviewed
from eopt.ir.packaging import WRAPPER_SHELL
from eopt.ir.targets.ort.pins import first_anchor, nothing_of
from eopt.ir.targets.ort.weights import read_in_place
from eopt.ir.targets.tools import GraphTools

# Before that, both branches must give the same shapes.
_WRAPS_SINCE = 11
_CONDITION = TensorType(TensorProto.BOOL)


def can_wrap(graph: Graph, tools: GraphTools) -> bool:
    """The branch that never runs must give every output too, and the graph's own notes name its tensors."""

    def has_stand_in(dtype: int) -> bool:
        cast = canonical(Op.of("Cast", to=dtype))
        return bool(dtype) and tools.evaluator.supports(cast, [TensorProto.BOOL], [dtype])

    return (
        tools.opset >= _WRAPS_SINCE
        and all(is_reviewed(kind, tools.opset) for kind in ("If", "Not"))
        and first_anchor(graph, tools) is not None
        and 0 < len(graph.producers.keys() & graph.outputs) == len(graph.outputs)
        and all(map(has_stand_in, {tensor.dtype for tensor in graph.types_of(graph.outputs)}))
        and not (graph.shell.quantization_annotation or graph.shell.sparse_initializer)
    )


def wrapped(graph: Graph, tools: GraphTools) -> Graph:
    """`graph` is as it goes into the file. The branch owns the weights that the runtime packs or fuses."""
    names, in_place = tools.names_beside(graph), read_in_place(graph)
    ends = {
        name: info for name, info in graph.declared.items() if name in graph.inputs or name in graph.outputs
    }
    outside = {name: value for name, value in graph.constants.items() if name in in_place}
    outer = Builder(replace(graph, constants=outside, declared=ends), names, tools.opset)
    always = _always(outer, first_anchor(graph, tools) or "")

    results = {name: names.fresh(f"{name}_inside") for name in graph.outputs}
    types = {inner: TensorType(graph.type_of(name).dtype) for name, inner in results.items()}
    declared = {name: info for name, info in graph.declared.items() if name not in ends}
    taken = Graph(
        (),
        tuple(results.values()),
        [_capturing(node.renamed(results), always, names) for node in graph.nodes],
        {name: value for name, value in graph.constants.items() if name not in outside},
        {**graph.types, **types},
        declared=declared | {name: declaration(name, tensor) for name, tensor in types.items()},
        shell=WRAPPER_SHELL,
    )
    never = Builder(Graph((), (), ()), names, tools.opset)
    stand_ins = (never.add("Cast", [always], tensor, to=tensor.dtype) for tensor in types.values())
    outputs = tuple(stand_ins)
    branches = {"then_branch": taken, "else_branch": replace(never.graph(), outputs=outputs)}
    outer.nodes.append(Node(Op.of("If", **branches), (always,), graph.outputs))
    return outer.graph()


def _always(builder: Builder, anchor: str) -> str:
    """True, reshaped to a shape whose length is known only at run time."""
    one = builder.add("Concat", [builder.ints(1), nothing_of(builder, anchor)], SIZE, axis=0)
    true = builder.constant(Constant.of(np.array(True)), "true")
    return builder.add(
        "Reshape", [true, builder.slice(one, 0, one, one, 0)], _CONDITION, builder.names.fresh("always")
    )


def _capturing(node: Node, condition: str, names: Names) -> Node:
    """Each subgraph would take a block of its own, so each gets a node that reads the condition."""

    def reading(body: Graph) -> Graph:
        nodes = [_capturing(inner, condition, names) for inner in body.nodes]
        reader = Node(Op("Not"), (condition,), (names.fresh("never"),))
        return replace(body, nodes=[reader, *nodes])

    return node.with_graphs(reading)
