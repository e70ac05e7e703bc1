"""The graph that every stage reads and hands on.

Tensor names are unique across a model, subgraphs included, and the empty name marks an omitted
operand or result. Operators are in one form whatever the opset: see `eopt.ir.onnx.forms`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import onnx

from eopt.ir.constants import Array, Constant
from eopt.ir.declared import Declaration
from eopt.ir.elements import byte_size
from eopt.ir.host.files import InputFile
from eopt.ir.shapes.dims import Dim, estimate, symbols

Shape: TypeAlias = tuple[Dim, ...]

_FEW_PORTS = 16
# Counts of elements and of work stop here, far beyond any machine, so that floats can hold them.
MOST_COUNTED = 1 << 200


@dataclass(frozen=True)
class TensorType:
    """What is proven about a value, at every input size at which the model runs.

    `dtype` is 0 and `shape` None where they are unknown, or the value is no tensor. `items` are the
    contents in row-major order of a small integer or bool tensor, if all are known, symbolically or
    not. `constant` is the pooled value of a small tensor that does not depend on the inputs.
    `guessed_bytes` stands in for the size where there is no shape, and `is_sized` if a sample run or
    the file gave it.
    """

    dtype: int = 0
    shape: Shape | None = None
    items: tuple[Dim, ...] | None = None
    constant: Constant | None = None
    guessed_bytes: int = 0
    is_sized: bool = False

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The shape at the sizes being costed."""
        return tuple(max(estimate(dim), 0) for dim in self.shape or ())

    @cached_property
    def elements(self) -> int:
        count = (
            self.guessed_bytes // byte_size(self.dtype, 1) if self.shape is None else math.prod(self.sizes)
        )
        return min(count, MOST_COUNTED)

    @cached_property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.elements)

    @cached_property
    def is_guessed(self) -> bool:
        """Whether `nbytes` may be far from the truth at the sizes being costed."""
        if self.shape is None:
            return not self.is_sized
        return any(symbol.is_made_up for dim in self.shape for symbol in symbols(dim))

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return self.sizes

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.shape, self.items, self.constant))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        name = onnx.TensorProto.DataType.Name(self.dtype).lower() if self.dtype else "?"
        return name if self.shape is None else f"{name}[{', '.join(map(str, self.shape))}]"


UNKNOWN = TensorType()


@dataclass(frozen=True)
class RawAttribute:
    """A serialized AttributeProto that eopt carries without looking inside."""

    data: bytes

    def proto(self) -> onnx.AttributeProto:
        return onnx.AttributeProto.FromString(self.data)


Attribute: TypeAlias = "int | float | str | tuple[int, ...] | Constant | Graph | RawAttribute"


@dataclass(frozen=True)
class Op:
    """An operator with its attributes, sorted by name and with defaults filled in."""

    name: str
    attributes: tuple[tuple[str, Attribute], ...] = ()
    domain: str = ""
    overload: str = ""
    declaration: Declaration | None = None

    @staticmethod
    def of(name: str, /, **attributes: Attribute) -> Op:
        return Op(name, tuple(sorted(attributes.items())))

    def get(self, attribute: str, default: Any = None) -> Any:
        return next((value for name, value in self.attributes if name == attribute), default)

    def with_attributes(self, **changed: Attribute) -> Op:
        return replace(self, attributes=tuple(sorted((dict(self.attributes) | changed).items())))

    @cached_property
    def kind(self) -> str:
        """`Relu` for a standard operator and `com.example.Relu` for any other."""
        return f"{self.domain}.{self.name}" if self.domain else self.name

    @cached_property
    def graphs(self) -> tuple[Graph, ...]:
        return tuple(value for _, value in self.attributes if isinstance(value, Graph))

    @cached_property
    def _hash(self) -> int:
        return hash((self.name, self.attributes, self.domain))

    def __hash__(self) -> int:
        return self._hash


def domain_of(written: str) -> str:
    return "" if written == "ai.onnx" else written


def _present(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, names)) if "" in names else names


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One application of an operator. `notes` holds its doc string and metadata, serialized.

    A plan sets `pinned` on a node that must run where it is listed, on every run. `origin` is the
    name of its first result when it was made, which its copies keep.
    """

    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    name: str = ""
    notes: bytes = b""
    pinned: bool = False
    origin: str = ""
    reads: tuple[str, ...] = field(init=False, repr=False)
    writes: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Every pass asks for these, so they are no properties.
        reads = _present(self.inputs)
        object.__setattr__(self, "reads", reads + self.captures if self.op.graphs else reads)
        object.__setattr__(self, "writes", _present(self.outputs))
        if not self.origin and self.writes:
            object.__setattr__(self, "origin", self.writes[0])

    @property
    def captures(self) -> tuple[str, ...]:
        """Outer tensors that the node's subgraphs read."""
        return tuple(dict.fromkeys(name for graph in self.op.graphs for name in graph.captures))

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Node:
        if not self.op.graphs:
            return self
        graphs = {key: change(value) for key, value in self.op.attributes if isinstance(value, Graph)}
        return replace(self, op=self.op.with_attributes(**graphs))

    def reading(self, names: Mapping[str, str]) -> Node:
        """This node with the tensors that it reads replaced, in its subgraphs too."""
        op = self.op
        if op.graphs and any(names.get(name, name) != name for name in self.captures):
            op = self.with_graphs(lambda graph: graph.reading(names)).op
        inputs = tuple([names.get(name, name) for name in self.inputs])
        return Node(op, inputs, self.outputs, self.name, self.notes, self.pinned, self.origin)

    def renamed(self, names: Mapping[str, str]) -> Node:
        """This node with the tensors that it reads and writes replaced."""
        return replace(self.reading(names), outputs=tuple(names.get(name, name) for name in self.outputs))


class _Ports(tuple[str, ...]):
    """Every pass asks whether a tensor is an input or an output, of which there may be thousands."""

    @cached_property
    def _members(self) -> frozenset[str]:
        return frozenset(self)

    def __contains__(self, name: object) -> bool:
        return name in self._members


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Stages build new graphs and change none.

    `defaults` are initializers that a caller may override, so their names are in `inputs` too.
    `declared` is what the file says of inputs, outputs and other tensors; `types` is what inference
    proved, for captured tensors too. `shell` carries the fields that eopt does not touch.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: Sequence[Node]
    constants: Mapping[str, Constant] = field(default_factory=dict)
    types: Mapping[str, TensorType] = field(default_factory=dict)
    defaults: Mapping[str, Constant] = field(default_factory=dict)
    declared: Mapping[str, onnx.ValueInfoProto] = field(default_factory=dict)
    shell: onnx.GraphProto = field(default_factory=lambda: onnx.GraphProto(name="graph"))

    def __post_init__(self) -> None:
        for side in ("inputs", "outputs"):
            if len(names := getattr(self, side)) > _FEW_PORTS and not isinstance(names, _Ports):
                object.__setattr__(self, side, _Ports(names))

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The readers of each tensor that has any, in order and once each."""
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers.setdefault(name, []).append(node)
        return readers

    @property
    def defined(self) -> set[str]:
        """The tensors that are this graph's own."""
        sparse = (tensor.values.name for tensor in self.shell.sparse_initializer)
        return {*self.inputs, *self.constants, *self.producers, *sparse}

    @cached_property
    def captures(self) -> tuple[str, ...]:
        own = self.defined
        return tuple(name for name in dict.fromkeys([*self.consumers, *self.outputs]) if name not in own)

    @cached_property
    def weight_bytes(self) -> int:
        """Without those of its subgraphs."""
        dense = sum(constant.nbytes for constant in (*self.constants.values(), *self.defaults.values()))
        return dense + sum(tensor.ByteSize() for tensor in self.shell.sparse_initializer)

    def activations(self) -> set[str]:
        """The tensors that depend on an input, or on a tensor of an outer graph."""
        computed = {*self.inputs, *self.captures}
        for node in self.nodes:
            if not computed.isdisjoint(node.reads):
                computed.update(node.writes)
        return computed

    def type_of(self, name: str) -> TensorType:
        return self.types.get(name, UNKNOWN)

    def types_of(self, names: Iterable[str]) -> tuple[TensorType, ...]:
        return tuple([self.types.get(name, UNKNOWN) for name in names])

    def reading(self, names: Mapping[str, str]) -> Graph:
        """This subgraph with captured tensors replaced."""
        return replace(
            self,
            nodes=[node.reading(names) for node in self.nodes],
            outputs=tuple(names.get(name, name) for name in self.outputs),
            types={
                **{names[name]: self.type_of(name) for name in self.captures if name in names},
                **self.types,
            },
        )

    def pruned(self) -> Graph:
        """This graph without the nodes and constants that no output needs."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.writes):
                needed.update(node.reads)
                nodes.append(node)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        if any(tensor.values.name not in needed for tensor in self.shell.sparse_initializer):
            shell = deepcopy(self.shell)
            del shell.sparse_initializer[:]
            shell.sparse_initializer.extend(
                t for t in self.shell.sparse_initializer if t.values.name in needed
            )
            return replace(self, nodes=nodes[::-1], constants=constants, shell=shell)
        is_whole = len(nodes) == len(self.nodes) and len(constants) == len(self.constants)
        return self if is_whole else replace(self, nodes=nodes[::-1], constants=constants)

    def walk(self) -> Iterator[Graph]:
        """This graph and all its subgraphs."""
        yield self
        for node in self.nodes:
            for graph in node.op.graphs:
                yield from graph.walk()


@dataclass(frozen=True)
class Function:
    """A local function. `shell` carries everything but its inputs, outputs and nodes."""

    body: Graph
    opsets: Mapping[str, int]
    shell: onnx.FunctionProto


@dataclass(frozen=True)
class Model:
    """`opsets` maps domains to versions, the standard domain as "". `shell` carries the metadata.

    `files` are those that it was read from, and `had_functions` says whether they defined any.
    """

    graph: Graph
    opsets: Mapping[str, int]
    functions: Sequence[Function]
    shell: onnx.ModelProto
    files: tuple[InputFile, ...] = ()
    had_functions: bool = False

    @property
    def roots(self) -> list[Graph]:
        """The main graph and the bodies of the functions."""
        return [self.graph, *(function.body for function in self.functions)]

    def walk(self) -> Iterator[Graph]:
        """Every graph of the model, wherever it stands."""
        return (graph for root in self.roots for graph in root.walk())

    @cached_property
    def _callable(self) -> dict[tuple[str, str, str], Function]:
        return {(domain_of(f.shell.domain), f.shell.name, f.shell.overload): f for f in self.functions}

    def called_by(self, op: Op) -> Function | None:
        return self._callable.get((op.domain, op.name, op.overload))

    def names(self) -> Names:
        names = Names()
        for graph in self.roots:
            names.reserve(graph)
        return names


class Names:
    """Hands out tensor names that are not in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def reserve(self, graph: Graph) -> None:
        for part in graph.walk():
            self._taken.update(part.defined, part.captures)

    def copy(self) -> Names:
        return Names(self._taken)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Evaluator(Protocol):
    """Computes constants as the runtime would, at one model's opsets."""

    def on_threads(self, threads: int) -> Evaluator: ...

    def supports(self, op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        """Whether there is a kernel for these element types; 0 marks an omitted operand."""

    def widens(self, op: Op, inputs: Sequence[int]) -> bool:
        """Whether float16 is computed as float32, which is not rounded on its way to the next such node."""

    def run(
        self, op: Op, inputs: Sequence[Array | None], outputs: Sequence[bool]
    ) -> list[Array | None] | None:
        """One result for each entry of `outputs` that is true, or None if the runtime cannot."""
