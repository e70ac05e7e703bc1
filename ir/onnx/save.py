"""Writes a `Model` as ONNX, streaming its weights."""

from __future__ import annotations

import io
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from eopt.ir.constants import Constant
from eopt.ir.errors import OutputError
from eopt.ir.graph import Function, Graph, Model, Names, Node, Op, TensorType
from eopt.ir.host.outputs import Outputs
from eopt.ir.onnx import forms, wire
from eopt.ir.onnx.formats import as_text, text_form
from eopt.ir.onnx.load import OVERRIDABLE_SINCE
from eopt.ir.onnx.schemas import NEGATIVE_AXES_SINCE
from eopt.ir.onnx.wire import Stream

# Runtimes map external tensors into memory, which works in whole pages.
PAGE_BYTES = 4096

# Gives the file and the offset at which a weight is to be found, or None to write it into the model.
Placement: TypeAlias = Callable[[Constant], tuple[str, int] | None]


def to_proto(model: Model, place: Placement = lambda _: None) -> ModelProto:
    return _parsed(_Writer(model, place).model())


def _parsed(stream: Stream) -> ModelProto:
    if stream.size > wire.MAX_MESSAGE_BYTES:
        raise OutputError(
            f"the result takes {stream.size:,} bytes and a ModelProto holds at most 2 GB: "
            "write it to a path, which puts the weights in external data"
        )
    buffer = io.BytesIO()
    stream.write(buffer)
    return ModelProto.FromString(buffer.getvalue())


def save(model: Model, path: Path, *, external_data: bool = False) -> None:
    with Outputs() as outputs:
        draft(model, path, outputs, external_data=external_data)


def data_path(path: Path) -> Path:
    return path.parent / f"{path.name}.data"


def draft(model: Model, path: Path, outputs: Outputs, *, external_data: bool = False) -> None:
    """Adds the model to `outputs`, in the form of its suffix. Weights go apart if asked, or past 2 GB."""
    weights = Stream()

    def append(constant: Constant) -> tuple[str, int]:
        weights.append(bytes(-weights.size % PAGE_BYTES))
        weights.append(constant)
        return data_path(path).name, weights.size - constant.nbytes

    if external_data or (stream := _Writer(model, lambda _: None).model()).size > wire.MAX_MESSAGE_BYTES:
        if (stream := _Writer(model, append).model()).size > wire.MAX_MESSAGE_BYTES:
            raise OutputError(f"cannot write {path}: it is over 2 GB even without its weights")
        with outputs.file(data_path(path)) as file:
            weights.write(file)
    with outputs.file(path) as file:
        if text_form(path):
            file.write(as_text(_parsed(stream), path))
        else:
            stream.write(file)


@dataclass(frozen=True)
class _WriteScope:
    """What a graph shares with its subgraphs. The sets fill as nodes are written.

    Shape inference reads the values of the `inspected` operands, whatever their size.
    """

    opsets: Mapping[str, int]
    in_function: bool
    constants: ChainMap[str, Constant] = field(default_factory=ChainMap)
    operands: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    inspected: set[str] = field(default_factory=set)

    def inside(self, graph: Graph) -> _WriteScope:
        return replace(self, constants=self.constants.new_child(dict(graph.constants)))

    def needed_constants(self, graph: Graph) -> dict[str, Constant]:
        """All but those that were only written as attributes."""
        return {
            name: constant
            for name, constant in graph.constants.items()
            if name in self.operands or name not in self.attributes
        }


class _Writer:
    def __init__(self, model: Model, place: Placement) -> None:
        self._model = model
        self._place = place
        self._lists_initializers = model.shell.ir_version < OVERRIDABLE_SINCE

    def model(self) -> Stream:
        model = self._model
        stream = Stream(_importing(model.shell, model.opsets))
        graph = self._graph(model.graph, _WriteScope(model.opsets, in_function=False), is_main=True)
        stream.add_field(ModelProto.GRAPH_FIELD_NUMBER, graph)
        for function in model.functions:
            stream.add_field(ModelProto.FUNCTIONS_FIELD_NUMBER, self._function(function))
        return stream

    def _function(self, function: Function) -> Stream:
        body = self._with_own_outputs(function.body)
        scope = _WriteScope(function.opsets, in_function=True).inside(body)
        stream = Stream(_importing(function.shell, function.opsets))
        stream.append(FunctionProto(input=body.inputs, output=body.outputs).SerializeToString())
        nodes = self._nodes(body, scope)
        constants = scope.needed_constants(body)
        for node in (*self._constant_nodes(constants, scope), *nodes):
            stream.add_field(FunctionProto.NODE_FIELD_NUMBER, node)
        for name in body.declared:
            if name in body.producers or name in constants or name in body.inputs:
                stream.add_field(FunctionProto.VALUE_INFO_FIELD_NUMBER, self._declaration(body, name))
        return stream

    def _graph(self, graph: Graph, outer: _WriteScope, *, is_main: bool = False) -> Stream:
        graph = graph if is_main else self._with_own_outputs(graph)
        scope = outer.inside(graph)
        nodes = self._nodes(graph, scope)
        constants = scope.needed_constants(graph)
        # A subgraph's inputs are positional, so it cannot list initializers among them.
        as_nodes = scope.in_function or (self._lists_initializers and not is_main)
        stream = Stream(graph.shell)
        for node in (*self._constant_nodes(constants if as_nodes else {}, scope), *nodes):
            stream.add_field(GraphProto.NODE_FIELD_NUMBER, node)
        initializers = {**graph.defaults, **({} if as_nodes else constants)}
        for name, constant in initializers.items():
            stream.add_field(GraphProto.INITIALIZER_FIELD_NUMBER, self._tensor(name, constant, scope))
        inputs = dict.fromkeys([*graph.inputs, *(initializers if self._lists_initializers else ())])
        ends = {*inputs, *graph.outputs}
        inner = [n for n in graph.declared if n not in ends and (n in graph.producers or n in constants)]
        for number, names in (
            (GraphProto.INPUT_FIELD_NUMBER, inputs),
            (GraphProto.OUTPUT_FIELD_NUMBER, graph.outputs),
            (GraphProto.VALUE_INFO_FIELD_NUMBER, inner),
        ):
            for name in names:
                stream.add_field(number, self._declaration(graph, name))
        return stream

    def _with_own_outputs(self, graph: Graph) -> Graph:
        """ONNX Runtime wants each result of a subgraph or function from a node of its own."""
        outputs: dict[str, None] = {}
        copies, declared = [], {}
        for name in graph.outputs:
            if name in outputs or not (name in graph.producers or _is_non_tensor_input(graph, name)):
                copy = self._names.fresh(f"{name}_out")
                copies.append(Node(Op("Identity"), (name,), (copy,)))
                if (declaration := self._declaration(graph, name)).HasField("type"):
                    declared[copy] = declaration
                name = copy
            outputs[name] = None
        if not copies:
            return graph
        nodes = [*graph.nodes, *copies]
        return replace(graph, nodes=nodes, outputs=tuple(outputs), declared={**graph.declared, **declared})

    def _nodes(self, graph: Graph, scope: _WriteScope) -> list[Stream]:
        scope.operands.update(graph.outputs)
        node_names, streams = Names(), []
        for node in graph.nodes:
            proto = forms.lower(node.op, node.inputs, node.outputs, scope.opsets, scope.constants.get)
            if node.name:
                proto.name = node_names.fresh(node.name)  # ONNX Runtime refuses two of one name
            proto.MergeFromString(node.notes)
            operands = proto.input[:]
            scope.operands.update(operands)
            if node.op.kind == "OneHot" and scope.opsets[""] < NEGATIVE_AXES_SINCE:
                scope.inspected.update(operands)  # it looks for negative indices
            if len(operands) < len(node.inputs):
                scope.attributes.update(node.inputs)
            stream = Stream(proto)
            for name, value in node.op.attributes:
                if isinstance(value, Graph):
                    attribute = Stream(AttributeProto(name=name, type=AttributeProto.GRAPH))
                    attribute.add_field(AttributeProto.G_FIELD_NUMBER, self._graph(value, scope))
                    stream.add_field(NodeProto.ATTRIBUTE_FIELD_NUMBER, attribute)
            streams.append(stream)
        return streams

    def _constant_nodes(self, constants: Mapping[str, Constant], scope: _WriteScope) -> list[Stream]:
        streams = []
        for name, constant in constants.items():
            value = Stream(AttributeProto(name="value", type=AttributeProto.TENSOR))
            value.add_field(AttributeProto.T_FIELD_NUMBER, self._tensor(name, constant, scope))
            node = Stream(NodeProto(op_type="Constant", output=[name]))
            streams.append(node.add_field(NodeProto.ATTRIBUTE_FIELD_NUMBER, value))
        return streams

    def _tensor(self, name: str, constant: Constant, scope: _WriteScope) -> Stream:
        if constant.dtype == TensorProto.STRING:
            return Stream(constant.proto(name))
        tensor = TensorProto(name=name, data_type=constant.dtype, dims=constant.shape)
        is_inline = scope.in_function or name in scope.inspected
        is_inline |= wire.stays_inline(constant.dtype, len(constant.shape), constant.nbytes)
        if is_inline or (place := self._place(constant)) is None:
            return Stream(tensor).add_field(TensorProto.RAW_DATA_FIELD_NUMBER, Stream(constant))
        wire.refer(tensor, "location", *place, constant.nbytes)
        return Stream(tensor)

    def _declaration(self, graph: Graph, name: str) -> ValueInfoProto:
        value = ValueInfoProto()
        if name in graph.declared:
            value.CopyFrom(graph.declared[name])
        value.name = name
        constant = graph.constants.get(name)
        known = TensorType(constant.dtype, constant.shape) if constant else graph.type_of(name)
        # An initializer that is listed as an input needs a shape, which a folded tensor may have lacked.
        if known.dtype and not (
            value.type.tensor_type.HasField("shape") if constant else value.HasField("type")
        ):
            dims = [d if isinstance(d, int) else self._dimension_names.get(str(d)) for d in known.shape or ()]
            shape = None if known.shape is None else dims
            value.type.CopyFrom(helper.make_tensor_type_proto(known.dtype, shape))
        return value

    @cached_property
    def _dimension_names(self) -> dict[str, str]:
        """The symbols that the model's inputs name. Any other size is written as unknown."""
        graph = self._model.graph
        inputs = (graph.declared[name] for name in graph.inputs if name in graph.declared)
        return {d.dim_param: d.dim_param for v in inputs for d in v.type.tensor_type.shape.dim if d.dim_param}

    @cached_property
    def _names(self) -> Names:
        return self._model.names()


def _is_non_tensor_input(graph: Graph, name: str) -> bool:
    """Old opsets have no Identity for these, and the runtime hands an input on without one."""
    kind = graph.declared[name].type.WhichOneof("value") if name in graph.declared else None
    return name in graph.inputs and kind not in (None, "tensor_type")


def _importing(shell: ModelProto | FunctionProto, opsets: Mapping[str, int]) -> ModelProto | FunctionProto:
    copy = type(shell).FromString(shell.SerializeToString())
    del copy.opset_import[:]
    copy.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
    return copy
