"""Decides how each node is typed, and types calls of local functions through their bodies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnx import helper

from eopt.ir.constants import Constant
from eopt.ir.graph import UNKNOWN, Attribute, Function, Graph, Model, Names, Node, Op, RawAttribute
from eopt.ir.onnx import forms
from eopt.ir.onnx.attributes import has_reference, read_attribute, write_attribute
from eopt.ir.onnx.schemas import LEGACY
from eopt.ir.shapes.control import Body, through_subgraphs
from eopt.ir.shapes.nodes import Operands, Outcome
from eopt.ir.shapes.scope import Scope

# A limit that protects the optimizer: calls nested deeper than this have unknown results.
CALL_DEPTH = 32


@dataclass
class Calls:
    model: Model
    _outcomes: dict[tuple[Op, Operands, tuple[bool, ...]], Outcome] = field(default_factory=dict)
    _is_plain: dict[Op, bool] = field(default_factory=dict)
    _depth: int = 0

    def __call__(
        self, scope: Scope, op: Op, inputs: Operands, outputs: tuple[bool, ...]
    ) -> tuple[Op, Outcome | None] | None:
        if op in self._is_plain:
            return None
        if function := self.model.called_by(op):
            return op, self._call(function, Body(scope, op, inputs, outputs))
        if op.graphs:
            return through_subgraphs(Body(scope, op, inputs, outputs))
        if op.get(LEGACY) is None:
            self._is_plain[op] = True
            return None
        op = forms.modernized(op, [operand or UNKNOWN for operand in inputs])
        return op, scope.context.typer.infer(op, inputs, outputs)

    def _call(self, function: Function, body: Body) -> Outcome | None:
        op = body.site.op
        key = op, tuple(body.site.inputs), tuple(body.site.outputs)
        if key not in self._outcomes:
            if self._depth == CALL_DEPTH or op.graphs or has_reference(op):
                return None
            defaults = {proto.name: read_attribute(proto) for proto in function.shell.attribute_proto}
            omitted = {name: "" for slot, name in enumerate(function.body.inputs) if not body.site.has(slot)}
            graph = _bound(function.body.reading(omitted), defaults | dict(op.attributes), function.opsets)
            self._depth += 1
            annotated = Scope(body.scope.context, graph, self).annotate(body.operands)
            self._depth -= 1
            self._outcomes[key] = body.outcome(annotated.types_of(annotated.outputs))
        return self._outcomes[key]


def _bound(graph: Graph, values: Mapping[str, Attribute], opsets: Mapping[str, int]) -> Graph:
    """A function's body with the caller's attributes in place of the references to them."""
    constants, nodes = dict(graph.constants), []
    names = Names([*graph.inputs, *constants, *graph.producers, *graph.captures])
    for node in graph.nodes:
        graphs = {k: _bound(v, values, opsets) for k, v in node.op.attributes if isinstance(v, Graph)}
        if not has_reference(node.op):
            nodes.append(replace(node, op=node.op.with_attributes(**graphs)) if graphs else node)
            continue
        proto = helper.make_node(node.op.name, node.inputs, node.outputs, domain=node.op.domain)
        proto.overload = node.op.overload
        for key, value in node.op.attributes:
            source = value.proto().ref_attr_name if isinstance(value, RawAttribute) else ""
            given = values.get(source) if source else value
            if given is not None and key not in graphs and (key, value) != (LEGACY, 1):
                proto.attribute.append(write_attribute(key, given))
        op, operands = forms.lift(proto, opsets, graphs)
        inputs = []
        for operand in operands:
            inputs.append(names.fresh("attribute") if isinstance(operand, Constant) else operand)
            if isinstance(operand, Constant):
                constants[inputs[-1]] = operand
        nodes.append(Node(op, tuple(inputs), node.outputs))
    return replace(graph, nodes=nodes, constants=constants)
