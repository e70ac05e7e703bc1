"""Reads an ONNX model into a `Model`. Weights in files stay there."""

from __future__ import annotations

import heapq
import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from eopt.ir.constants import Constant
from eopt.ir.errors import ModelError
from eopt.ir.graph import Function, Graph, Model, Names, Node, domain_of
from eopt.ir.onnx import forms, wire
from eopt.ir.onnx.attributes import check_text
from eopt.ir.onnx.formats import open_model
from eopt.ir.onnx.forms import form_at
from eopt.ir.onnx.inlining import Inliner, TooLargeError
from eopt.ir.onnx.messages import parts_of
from eopt.ir.onnx.schemas import NEWEST
from eopt.ir.onnx.tensors import TensorReader, is_external

MIN_OPSET = 7

# Before this IR version every initializer is listed as an input, and none can be overridden.
OVERRIDABLE_SINCE = 4

Source: TypeAlias = str | os.PathLike[str] | ModelProto
M = TypeVar("M", bound=Message)


def load(source: Source, *, base: Path | None = None, inline_all_but: Collection[str] | None = None) -> Model:
    """`base` is the folder of external data, by default the file's own. The source is not changed.

    Local functions stay as they are, unless `inline_all_but` names the operators that must.
    """
    if isinstance(source, ModelProto):
        return _model(source, TensorReader(None, base), inline_all_but)
    path = Path(source)
    try:
        proto, file = open_model(path)
        return _model(proto, TensorReader(file, base or path.parent), inline_all_but)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error


def data_files(path: Path) -> set[Path]:
    """The external data that a model's file names, even if the model is not one that eopt can load."""
    with suppress(ModelError, OSError):
        entries = (e for tensor in parts_of(open_model(path)[0], TensorProto) for e in tensor.external_data)
        named = {entry.value for entry in entries if entry.key == "location"}
        return {path.parent / name for name in named if isinstance(name, str) and "\0" not in name}
    return set()


def _model(proto: ModelProto, tensors: TensorReader, kept: Collection[str] | None) -> Model:
    if not proto.HasField("graph"):
        raise ModelError("the model is empty: it has no graph")
    if not proto.opset_import:
        raise ModelError("the model imports no opset: it is cut off, or older than opset 7")
    opsets = _opsets(proto.opset_import)
    inliner = Inliner(proto, opsets, kept)
    loader = _Loader(tensors, proto.ir_version)
    try:
        graph = loader.graph(proto.graph, _ReadScope(opsets, ChainMap(), -1, inliner))
    except TooLargeError:
        return _model(proto, tensors, None)
    functions = [loader.function(function) for function in inliner.remaining()]
    shell = loader.shell(proto, "graph", "functions")
    return Model(graph, opsets, functions, shell, tensors.files, bool(proto.functions))


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry.domain): entry.version for entry in imports}
    check_text(*opsets)
    return opsets


@dataclass(frozen=True)
class _ReadScope:
    """`names` maps the names that are visible in a graph, as written, to unique ones."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str]
    depth: int
    inliner: Inliner | None = None

    def resolve(self, name: str, reader: str) -> str:
        if name not in self.names:
            raise ModelError(f"tensor {name!r} is read by {reader} but is not defined")
        return self.names[name]


class _Loader:
    def __init__(self, tensors: TensorReader, ir_version: int) -> None:
        self._tensors = tensors
        self._ir_version = ir_version
        self._names = Names()
        self._nodes = 0

    def function(self, proto: FunctionProto) -> Function:
        opsets = _opsets(proto.opset_import)
        as_graph = GraphProto(
            name=proto.name,
            input=[ValueInfoProto(name=name) for name in proto.input],
            output=[ValueInfoProto(name=name) for name in proto.output],
            node=proto.node,
            value_info=proto.value_info,
        )
        body = self.graph(as_graph, _ReadScope(opsets, ChainMap(), -1))
        typed = {name: value for name, value in body.declared.items() if value.HasField("type")}
        shell = self.shell(proto, "input", "output", "node", "value_info")
        return Function(replace(body, declared=typed), opsets, shell)

    def shell(self, message: M, *left_out: str) -> M:
        """A copy that holds the data of its own tensors, as it is written back without a second look."""
        self._tensors.embed(copy := _without(message, *left_out))
        return copy

    def graph(self, proto: GraphProto, outer: _ReadScope) -> Graph:
        written = list(outer.inliner.expanded(proto.node) if outer.inliner else proto.node)
        self._nodes += len(written)
        wire.check_limits(self._nodes, outer.depth + 1)
        own = self._claim_names(proto, written)
        scope = replace(outer, names=outer.names.new_child(own), depth=outer.depth + 1)
        inputs = [own[value.name] for value in proto.input]
        constants = {own[t.name]: self._tensors.read(t, t.name) for t in proto.initializer}
        defaults = {}
        if self._ir_version < OVERRIDABLE_SINCE:
            inputs = [name for name in inputs if name not in constants]
        else:
            defaults = {name: constants.pop(name) for name in inputs if name in constants}
        nodes = _sorted(self._nodes_of(written, scope, constants))
        outputs = tuple(scope.resolve(value.name, f"graph {proto.name!r}") for value in proto.output)
        declared = {
            scope.names[value.name]: _renamed(value, scope.names[value.name])
            for value in (*(v for v in proto.value_info if v.name in own), *proto.output, *proto.input)
        }
        shell = self.shell(proto, "node", "initializer", "input", "output", "value_info")
        for sparse in shell.sparse_initializer:
            sparse.values.name = own[sparse.values.name]
        for annotation in shell.quantization_annotation:
            annotation.tensor_name = scope.names.get(annotation.tensor_name, annotation.tensor_name)
            for parameter in annotation.quant_parameter_tensor_names:
                parameter.value = scope.names.get(parameter.value, parameter.value)
        return Graph(tuple(inputs), outputs, nodes, constants, {}, defaults, declared, shell)

    def _claim_names(self, proto: GraphProto, nodes: Sequence[NodeProto]) -> dict[str, str]:
        """Outer graphs claim first, so the main graph keeps all its names."""
        inputs = [value.name for value in proto.input]
        stored = [t.name for t in proto.initializer] + [t.values.name for t in proto.sparse_initializer]
        written = [name for node in nodes for name in node.output[:] if name]
        given = [*_distinct(inputs), *_distinct(stored)]
        names = _distinct([*dict.fromkeys(given), *written])
        check_text(*names, *(node.name for node in nodes))
        return {"": ""} | {name: self._names.fresh(name) for name in names}

    def _nodes_of(
        self, written: Sequence[NodeProto], scope: _ReadScope, constants: dict[str, Constant]
    ) -> list[Node]:
        """Adds Constant nodes, and attributes that are operands now, to `constants`."""
        own, nodes = scope.names.maps[0], []
        lifted: dict[Constant, str] = {}
        if scope.opsets.get("", MIN_OPSET) < MIN_OPSET:
            _refuse_old_opset(written, scope.opsets[""])
        for proto in written:
            outputs = tuple([own[name] for name in proto.output[:]])
            if proto.op_type == "Constant" and (value := self._constant(proto)):
                constants[outputs[0]] = value
                continue
            graphs = None
            if proto.attribute:
                proto, graphs = self._attributes(proto, scope)
            op, operands = forms.lift(proto, scope.opsets, graphs)
            _check_counts(proto, scope.opsets.get("", 0))
            inputs = []
            for operand in operands:
                if not isinstance(operand, Constant):
                    inputs.append(own.get(operand) or scope.resolve(operand, f"a {op.kind} node"))
                    continue
                if operand not in lifted:
                    lifted[operand] = self._names.fresh(f"{op.name}_operand")
                    constants[lifted[operand]] = replace(operand)
                inputs.append(lifted[operand])
            nodes.append(Node(op, tuple(inputs), outputs, proto.name, _notes(proto, len(inputs))))
        return nodes

    def _constant(self, node: NodeProto) -> Constant | None:
        if domain_of(node.domain):
            return None
        if len(node.attribute) != 1 or len(node.output) != 1:
            raise ModelError(f"Constant node {node.name!r} must have one value and one output")
        return self._tensors.read_constant_node(node.attribute[0], node.output[0])

    def _attributes(self, node: NodeProto, scope: _ReadScope) -> tuple[NodeProto, dict[str, Graph]]:
        """The node with the data of its tensors inside it, and its subgraphs."""
        graphs, external = {}, False
        for attribute in node.attribute:
            match AttributeProto.UNDEFINED if attribute.ref_attr_name else attribute.type:
                case AttributeProto.GRAPH:
                    graphs[attribute.name] = self.graph(attribute.g, scope)
                case AttributeProto.GRAPHS:
                    raise ModelError(f"a {node.op_type} node has a list of subgraphs, which is not supported")
                case AttributeProto.INT | AttributeProto.INTS:
                    pass  # most are, and a search for tensors takes time
                case _:
                    for tensor in parts_of(attribute, TensorProto):
                        self._tensors.read(tensor, attribute.name)
                        external |= is_external(tensor)
        if external:
            node = _without(node)
            for attribute in node.attribute:
                if attribute.name not in graphs:
                    self._tensors.embed(attribute)
        return node, graphs


def _refuse_old_opset(nodes: Sequence[NodeProto], version: int) -> None:
    """Converters of classical models import opset 1 and use only `ai.onnx.ml`, which is fine."""
    if any(not domain_of(node.domain) for node in nodes):
        raise ModelError(
            f"the model has opset {version}, and the oldest supported is {MIN_OPSET}: "
            "convert it with onnx.version_converter"
        )


def _check_counts(node: NodeProto, version: int) -> None:
    """Later stages rely on a standard operator having its operands and results."""
    form = None if node.domain or node.overload or version > NEWEST else form_at("", node.op_type, version)
    if form is None:
        return
    schema, operands, results = form.schema, len(node.input), len(node.output)
    if not schema.min_input <= operands <= schema.max_input or results < schema.min_output:
        raise ModelError(
            f"a {node.op_type} node has {operands} operands and {results} results, "
            f"which opset {version} does not allow"
        )


def _distinct(names: list[str]) -> list[str]:
    seen = set()
    for name in names:
        if name in seen:
            raise ModelError(f"tensor {name!r} is defined twice")
        seen.add(name)
    return names


def _sorted(nodes: list[Node]) -> list[Node]:
    """In an order in which they can run, and otherwise as written."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.writes}
    if all(producer.get(name, -1) < index for index, node in enumerate(nodes) for name in node.reads):
        return nodes
    waiting = [{producer[name] for name in node.reads if name in producer} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(waiting):
        for source in needed:
            readers[source].append(index)
    ready, order = [index for index, needed in enumerate(waiting) if not needed], []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waiting[reader].remove(index)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        name = nodes[_on_a_cycle(waiting)].writes[0]
        raise ModelError(f"the graph has a cycle: tensor {name!r} depends on itself")
    return order


def _on_a_cycle(waiting: Sequence[set[int]]) -> int:
    index, seen = next(index for index, needed in enumerate(waiting) if needed), set()
    while index not in seen:
        seen.add(index)
        index = min(waiting[index])
    return index


def _notes(node: NodeProto, operands: int) -> bytes:
    """Also keeps empty names at the end of the operands. The runtime fuses some nodes only without them."""
    unnamed = [""] * (len(node.input) - operands)
    if not (node.doc_string or node.metadata_props or node.device_configurations or unnamed):
        return b""
    kept = _without(node, "input", "output", "name", "op_type", "domain", "overload", "attribute")
    kept.input.extend(unnamed)
    return kept.SerializeToString()


def _renamed(value: ValueInfoProto, name: str) -> ValueInfoProto:
    copy = ValueInfoProto()
    copy.CopyFrom(value)
    copy.name = name
    return copy


def _without(message: M, *left_out: str) -> M:
    """A copy, which does not keep the rest of the model alive as a part of it would."""
    fields = {field.name: value for field, value in message.ListFields() if field.name not in left_out}
    check_text(*(value for value in fields.values() if isinstance(value, bytes)))
    return type(message)(**fields)
