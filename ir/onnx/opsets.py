"""Moves a model to another opset, or refuses and names the operator that stands in the way.

Nodes are held in one form whatever the opset, so most only need to be written differently. onnx's
own converter is not used: it ignores several changes of meaning, and needs the weights in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TypeAlias

from onnx import NodeProto, defs, helper

from eopt.ir.builder import Builder
from eopt.ir.constants import ints
from eopt.ir.errors import OptionError
from eopt.ir.graph import UNKNOWN, Evaluator, Graph, Model, Node
from eopt.ir.onnx import forms
from eopt.ir.onnx.attribute_values import words_of
from eopt.ir.onnx.load import MIN_OPSET
from eopt.ir.onnx.operand_types import fits_schema
from eopt.ir.onnx.schemas import NEGATIVE_AXES_SINCE, ODD, schema_at
from eopt.ir.ops import traits
from eopt.ir.ops.conversion import Crossing, NoEqualError, changed
from eopt.ir.ops.records import NEWEST_REVIEWED_OPSET, record_of
from eopt.ir.shapes import dims

_EvaluatorFor: TypeAlias = Callable[[Mapping[str, int]], Evaluator]


def with_opset(model: Model, opset: int, runtime: _EvaluatorFor | None, exact: bool) -> Model:
    """`model` is typed. A node that the `runtime` could run must stay one that it can."""
    if not MIN_OPSET <= opset <= defs.onnx_opset_version():
        raise OptionError(f"the opset must be from {MIN_OPSET} to {defs.onnx_opset_version()}, not {opset}")
    if model.functions:
        raise OptionError(
            f"the opset cannot change, as the function {model.functions[0].shell.name} is not inlined"
        )
    converter = _Converter(model, opset, runtime, exact)
    shell = deepcopy(model.shell)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    shell.ir_version = max(shell.ir_version, needed)
    return replace(model, graph=converter.graph(model.graph), opsets=converter.opsets, shell=shell)


class _Converter:
    def __init__(self, model: Model, opset: int, runtime: _EvaluatorFor | None, exact: bool) -> None:
        self._source, self._target, self._names = model.opsets[""], opset, model.names()
        self.opsets = {**model.opsets, "": opset}
        self._runtimes, self._exact = runtime and (runtime(model.opsets), runtime(self.opsets)), exact
        declared = (info.type for graph in model.walk() for info in graph.declared.values())
        kinds = {node.op.kind for graph in model.walk() for node in graph.nodes}
        self._has_containers = any(
            t.WhichOneof("value") not in (None, "tensor_type") for t in declared
        ) or not kinds.isdisjoint(traits.ON_CONTAINERS)

    def graph(self, graph: Graph) -> Graph:
        builder = Builder(graph, self._names, self._target)
        for node in graph.nodes:
            node = node.with_graphs(self.graph)
            old, new = (schema_at("", node.op.name, opset) for opset in (self._source, self._target))
            is_same = node.op.domain or (old and old.since_version) == (new and new.since_version)
            first = len(builder.nodes)
            try:
                if is_same:
                    builder.nodes.append(node)
                else:
                    self._convert(node, builder)
                if not node.op.domain:
                    self._require_kernels(node, builder.nodes[first:], builder)
            except NoEqualError as reason:
                raise OptionError(
                    f"cannot convert the model from opset {self._source} to {self._target}: "
                    f"the {node.op.kind} that gives {next(iter(node.writes), '')!r} {reason}"
                ) from None
        return builder.graph()

    def _convert(self, node: Node, builder: Builder) -> None:
        if node.op.get(ODD):
            raise NoEqualError("has a form that the standard does not define")
        if max(self._source, self._target) > NEWEST_REVIEWED_OPSET:
            raise NoEqualError(f"changed after opset {NEWEST_REVIEWED_OPSET}, and eopt does not know how")
        first = len(builder.nodes)
        crossing = Crossing(self._source, self._target, builder, self._has_containers, self._exact)
        last = record_of(node.op.kind).convert(node, crossing)
        last = _with_axes_from_front(last, crossing) if crossing.falls_below(NEGATIVE_AXES_SINCE) else last
        notes, schema = NodeProto.FromString(last.notes), forms.schema_of(last.op, self.opsets)
        # Empty names at the end of the operands stay, as far as the operator still has such operands.
        del notes.input[max(schema.max_input - len(last.inputs), 0) if schema else 0 :]
        builder.nodes.append(replace(last, notes=notes.SerializeToString()))
        for index in range(first, len(builder.nodes)):
            builder.nodes[index] = self._with_stored_attributes(builder.nodes[index], builder)
            self._require_valid(builder.nodes[index], builder)

    def _require_kernels(self, old: Node, new: Sequence[Node], builder: Builder) -> None:
        if self._runtimes is None or all(self._runtimes[1].supports(n.op, *_dtypes(n, builder)) for n in new):
            return
        if self._runtimes[0].supports(old.op, *_dtypes(old, builder)):
            raise NoEqualError("would have no kernel in ONNX Runtime; --runtime plain allows that")

    def _with_stored_attributes(self, node: Node, builder: Builder) -> Node:
        """An operand that becomes an attribute must be a constant, not only be known."""
        inputs = list(node.inputs)
        for slot in forms.attribute_operands(node.op, self.opsets):
            if slot < len(inputs) and inputs[slot] and inputs[slot] not in builder.constants:
                if (value := builder.types[inputs[slot]].constant) is None:
                    raise NoEqualError(f"computes its operand {inputs[slot]!r}, which would be an attribute")
                inputs[slot] = builder.constant(value, inputs[slot])
        return replace(node, inputs=tuple(inputs))

    def _require_valid(self, node: Node, builder: Builder) -> None:
        op, schema = node.op, forms.schema_of(node.op, self.opsets)
        if schema is None or schema.deprecated:
            raise NoEqualError("does not exist there")
        for name, value in op.attributes:
            if isinstance(value, str) and self._target not in words_of(op.kind, name).get(
                value, [self._target]
            ):
                raise NoEqualError(f"has {name}={value!r}, which does not exist there")
        constants = [builder.constants.get(name) for name in node.inputs]
        present = [bool(name) for name in node.inputs]
        if len(node.outputs) > schema.max_output or not forms.can_lower(op, constants, present, self.opsets):
            raise NoEqualError("has an attribute, an operand or a result that it cannot have there")
        if not fits_schema(op, *_dtypes(node, builder), self.opsets):
            raise NoEqualError("has an element type that it cannot have there")


def _with_axes_from_front(node: Node, crossing: Crossing) -> Node:
    known, axis = record_of(node.op.kind), node.op.get("axis", 0)
    if axis < -int(known.always_took_last_axis):
        return changed(node, axis=axis + len(crossing.shape(node.inputs[0])))
    slot = known.axes_slot or len(node.inputs)
    axes = [dims.estimate(item) for item in crossing.operand(node, slot).items or ()]
    if crossing.operand(node, slot).constant is None or min(axes, default=0) >= 0:
        return node
    rank = len(crossing.shape(node.outputs[0] if node.op.kind == "Unsqueeze" else node.inputs[0]))
    return crossing.with_operand(node, slot, ints([item % rank for item in axes]))


def _dtypes(node: Node, builder: Builder) -> tuple[list[int], list[int]]:
    inputs, outputs = (
        [builder.types.get(n, UNKNOWN).dtype for n in side] for side in (node.inputs, node.outputs)
    )
    return inputs, outputs
