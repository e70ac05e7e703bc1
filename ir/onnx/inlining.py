"""Replaces calls of local functions by their bodies, as ONNX Runtime does, so that plans see inside."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from eopt.ir.graph import Function, Names, Op, domain_of
from eopt.ir.onnx.forms import form_at
from eopt.ir.onnx.messages import parts_of

# Limits that protect the optimizer: a few nested functions can stand for billions of nodes.
MAX_INLINED_NODES = 200_000
MAX_INLINED_BYTES = 1 << 28
MAX_CALL_DEPTH = 32

# The runtime prefers a kernel of its own to a function of the same name.
_KERNEL_DOMAINS = "", "ai.onnx.ml", "com.microsoft"

_Key = tuple[str, str, str]


class TooLargeError(Exception):
    """The calls expand past a limit, or never end."""


class Inliner:
    """Inlines all but the functions in `kept`, and those that mean something else at the model's opsets.

    `opsets` gains the domains that only the inlined functions imported.
    """

    def __init__(self, model: ModelProto, opsets: dict[str, int], kept: Collection[str] | None) -> None:
        """With `kept` None, every function stays."""
        self._model, self._nodes, self._bytes = model, 0, 0
        self._inlined: dict[_Key, FunctionProto] = {}
        for function in model.functions if kept is not None else ():
            domain, imports = domain_of(function.domain), _imports(function)
            is_kept = domain in _KERNEL_DOMAINS or Op(function.name, domain=domain).kind in (kept or ())
            if not is_kept and _means_the_same(function, imports, opsets):
                self._inlined[_key(function)] = function
                opsets.update(imports | opsets)

    def remaining(self) -> list[FunctionProto]:
        """The functions that stay, with those that they call."""
        defined = {_key(function): function for function in self._model.functions}
        keys = [key for key in defined if key not in self._inlined]
        for key in keys:  # it grows as it is read
            called = set(map(_callee, parts_of(defined[key], NodeProto)))
            keys += called.intersection(defined).difference(keys)
        return [function for key, function in defined.items() if key in keys]

    def expanded(self, nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
        """The nodes without calls. Their subgraphs may still have some."""
        for node in nodes:
            if not self._inlined or (function := self._inlined.get(_callee(node))) is None:
                yield node
                continue
            self._nodes += len(function.node) + 1
            self._bytes += function.ByteSize() + node.ByteSize()
            if depth == MAX_CALL_DEPTH or self._nodes > MAX_INLINED_NODES or self._bytes > MAX_INLINED_BYTES:
                raise TooLargeError
            yield from self.expanded(self._body(function, node), depth + 1)

    def _body(self, function: FunctionProto, call: NodeProto) -> list[NodeProto]:
        stem = call.name or function.name
        names = (
            {"": ""} | dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
        )
        results = [(own, wanted) for own, wanted in zip(function.output, call.output, strict=False) if wanted]
        for own, wanted in results:
            names.setdefault(own, wanted)

        def renamed(name: str) -> str:
            if name not in names:
                names[name] = self._names.fresh(f"{stem}/{name}")
            return names[name]

        copy = FunctionProto(node=function.node, attribute_proto=function.attribute_proto)
        _rename(copy, renamed)
        given = {attribute.name: attribute for attribute in (*copy.attribute_proto, *call.attribute)}
        for node in [inner for outer in copy.node for inner in parts_of(outer, NodeProto)]:
            node.name = node.name and f"{stem}/{node.name}"
            _bind(node, given)
        # A function may give an operand back, or one tensor twice.
        repeats = [
            helper.make_node("Identity", [names[own]], [name]) for own, name in results if names[own] != name
        ]
        return [*copy.node, *repeats]

    @cached_property
    def _names(self) -> Names:
        taken: list[str] = []
        for graph in parts_of(self._model.graph, GraphProto):
            taken += [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
            taken += [tensor.values.name for tensor in graph.sparse_initializer]
            taken += [name for node in graph.node for name in node.output]
        return Names(taken)


def _key(function: FunctionProto) -> _Key:
    return domain_of(function.domain), function.name, function.overload


def _callee(node: NodeProto) -> _Key:
    return domain_of(node.domain), node.op_type, node.overload


def _imports(function: FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in function.opset_import}


def _means_the_same(function: FunctionProto, own: Mapping[str, int], outer: Mapping[str, int]) -> bool:
    def version(domain: str, name: str, opsets: Mapping[str, int]) -> int | None:
        form = form_at(domain, name, opsets.get(domain, own.get(domain, 0)))
        return form.schema.since_version if form else None

    operators = {_callee(node)[:2] for node in parts_of(function, NodeProto) if node.op_type != "Constant"}
    return all(version(*operator, own) == version(*operator, outer) for operator in operators)


def _rename(function: FunctionProto, renamed: Callable[[str], str]) -> None:
    for node in parts_of(function, NodeProto):
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
    for graph in parts_of(function, GraphProto):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = renamed(value.name)
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            tensor.name = renamed(tensor.name)


def _bind(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """An attribute that refers to one that the caller left out is left out too."""
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if (source := attribute.ref_attr_name) in given:
            name = attribute.name
            attribute.CopyFrom(given[source])
            attribute.name = name
        elif source:
            del node.attribute[index]


def kind_of(function: Function) -> str:
    """That of the nodes that call it."""
    return Op(function.shell.name, domain=domain_of(function.shell.domain)).kind
