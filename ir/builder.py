"""Appends the plumbing that plans need to a graph: small constants, sizes, slices and reshapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from eopt.ir.constants import Constant, ints
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import UNKNOWN, Attribute, Graph, Names, Node, Op, Shape, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops import traits
from eopt.ir.renaming import with_fresh_names
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Atom, Dim, Operation, Symbol

SIZE, COUNTER = TensorType(TensorProto.INT64, (1,)), TensorType(TensorProto.INT64, ())
_INTEGER_MIN_SINCE, ALLOWZERO_SINCE = 12, 14
_canonical = memoized(canonical)


def resized(tensor: TensorType, axis: int, extent: Dim) -> TensorType:
    shape = tensor.shape or ()
    return TensorType(tensor.dtype, (*shape[:axis], extent, *shape[axis + 1 :]))


@dataclass(frozen=True)
class Computed(Symbol):
    """A size that the graph computes from its `operands` by more than arithmetic. Proofs cannot use it."""

    @property
    def operands(self) -> tuple[Dim, ...]:
        raise NotImplementedError

    def write(self, builder: Builder) -> str:
        raise NotImplementedError


class Sources:
    """Tensors whose shapes can be asked for sizes."""

    def __init__(self, types: Mapping[str, TensorType]) -> None:
        self.axes: dict[Dim, tuple[str, int]] = {}
        for name, tensor in types.items():
            for axis, dim in enumerate(tensor.shape or ()):
                if not isinstance(dim, int):
                    self.axes.setdefault(dim, (name, axis))

    def linear_in(self, atom: Atom) -> tuple[Dim, int, int] | None:
        """A size at hand that is `ratio * atom + offset`, with the two numbers."""
        for dim in self.axes:
            offset = dims.terms(dim).get((), 0)
            if isinstance(ratio := dims.divide(dim - offset, dims.from_atom(atom)), int):
                return dim, ratio, offset
        return None

    def can_spell(self, dim: Dim) -> bool:
        return dim in self.axes or self.can_compute_with(dim)

    def can_compute_with(self, dim: Dim) -> bool:
        """Arithmetic multiplies a size out, so it takes every part of it, not only the whole."""
        return all(self._can_spell_atom(atom) for atoms in dims.terms(dim) for atom in atoms)

    def _can_spell_atom(self, atom: Atom) -> bool:
        if self.linear_in(atom):
            return True
        if isinstance(atom, Computed):
            return all(map(self.can_compute_with, atom.operands))
        if isinstance(atom, Symbol) or not (self.can_spell(atom.left) and self.can_spell(atom.right)):
            return False
        # Div truncates, and traps on zero.
        return atom.function != "floordiv" or (dims.at_most(0, atom.left) and dims.at_most(1, atom.right))


class Builder:
    """Starts from a graph's tensors and none of its nodes.

    A Loop's body leaves sizes to the builder of the `outer` graph, so that no trip computes them again.
    """

    def __init__(self, base: Graph, names: Names, opset: int, outer: Builder | None = None) -> None:
        self.base, self.names, self.opset, self._outer = base, names, opset, outer
        self.nodes: list[Node] = []
        self.constants, self.types, self.declared = (
            dict(base.constants),
            dict(base.types),
            dict(base.declared),
        )
        self.sources = Sources({})
        self._made: dict[object, str] = {}
        self._own_sizes: set[Symbol] = set()

    def ask(self, sources: Mapping[str, TensorType]) -> None:
        """From now on, takes sizes from the shapes of these tensors."""
        self.sources = Sources(sources)
        self.types.update(sources)

    def graph(self) -> Graph:
        parts = {"constants": self.constants, "types": self.types, "declared": self.declared}
        return replace(self.base, nodes=self.nodes, **parts)  # type: ignore[arg-type]

    def constant(self, value: Constant, stem: str) -> str:
        name = self.names.fresh(stem)
        self.constants[name], self.types[name] = value, TensorType(value.dtype, value.shape)
        return name

    def ints(self, *values: int) -> str:
        if values not in self._made:
            self._made[values] = self.constant(ints(values), "ints")
        return self._made[values]

    def known(self, value: int) -> str:
        """A vector of one item, with that in its type for rules to see."""
        name = self.constant(constant := ints([value]), "index")
        self.types[name] = TensorType(constant.dtype, (1,), (value,), constant)
        return name

    def scalar(self, value: int) -> str:
        if (key := ("scalar", value)) not in self._made:
            self._made[key] = self.constant(Constant.of(np.array(value, np.int64)), "int")
        return self._made[key]

    def add(
        self, kind: str, inputs: Sequence[str], result: TensorType, name: str = "", **attributes: Attribute
    ) -> str:
        """Appends a node, unless it is a nameless one that was appended before."""
        op = _canonical(Op.of(kind, **attributes))
        key = op, tuple(inputs), name
        if key not in self._made:
            output = self._made[key] = name or self.names.fresh(kind.lower())
            self.types[output] = result
            self.nodes.append(Node(op, tuple(inputs), (output,)))
        return self._made[key]

    def copy_of(self, node: Node, names: MutableMapping[str, str], suffix: str) -> Node:
        """The node with results of its own. It reads what `names` says, which then has those results too."""
        copy = node.reading(names).with_graphs(lambda body: with_fresh_names(body, self.names))
        for name in node.writes:
            names[name] = self.names.fresh(f"{name}_{suffix}")
            self.types[names[name]] = self.types.get(name, UNKNOWN)
        return replace(copy, outputs=tuple(name and names[name] for name in node.outputs))

    def declare(self, name: str) -> None:
        """Writes a tensor's shape into the file, for a runtime that cannot infer it but needs it to fuse."""
        self.declared[name] = declaration(name, self.types[name])

    def size(self, dim: Dim) -> str:
        """A one-element tensor that holds `dim`, which the sources must be able to spell."""
        if isinstance(dim, int):
            return self.ints(dim)
        if dim not in self._made:
            self._made[dim] = self._spelled(dim)
        return self._made[dim]

    def own_size(self, symbol: Symbol, name: str) -> Dim:
        """A size that a body has computed for this trip, in the tensor `name`."""
        self._own_sizes.add(symbol)
        self._made[dim := dims.from_atom(symbol)] = name
        return dim

    def _spelled(self, dim: Dim) -> str:
        if self._outer and self._own_sizes.isdisjoint(dims.symbols(dim)):
            self.types[name := self._outer.size(dim)] = SIZE
            return name
        if dim in self.sources.axes:
            name, axis = self.sources.axes[dim]
            shape = self.add("Shape", [name], TensorType(SIZE.dtype, (len(self.types[name].shape or ()),)))
            return self.add("Gather", [shape, self.ints(axis)], SIZE)
        if atom := dims.as_atom(dim):
            return self._atom(atom)
        products = [
            [
                *(self.size(dims.from_atom(a)) for a in atoms),
                *([self.ints(factor)] if factor != 1 or not atoms else []),
            ]
            for atoms, factor in dims.terms(dim).items()
        ]
        return self._folded("Add", [self._folded("Mul", factors) for factors in products])

    def _folded(self, kind: str, operands: Iterable[str]) -> str:
        return reduce(lambda left, right: self.add(kind, [left, right], SIZE), operands)

    def _atom(self, atom: Atom) -> str:
        if found := self.sources.linear_in(atom):
            dim, ratio, offset = found
            multiple = (
                self.add("Sub", [self.size(dim), self.ints(offset)], SIZE) if offset else self.size(dim)
            )
            return multiple if ratio == 1 else self.add("Div", [multiple, self.ints(ratio)], SIZE)
        if isinstance(atom, Computed):
            return atom.write(self)
        assert isinstance(atom, Operation)
        left, right = self.size(atom.left), self.size(atom.right)
        if atom.function == "broadcast":
            return self.arithmetic("Where", self.arithmetic("Equal", left, self.ints(1)), right, left)
        return self.minimum(left, right) if atom.function == "min" else self.arithmetic("Div", left, right)

    def arithmetic(self, kind: str, *operands: str) -> str:
        """An elementwise node on vectors of sizes, of which all but the longest have one element."""
        shapes = [self.types[name].shape for name in operands]
        dtype = TensorProto.BOOL if kind in traits.COMPARISON else SIZE.dtype
        result = TensorType(dtype, next((shape for shape in shapes if shape not in ((), (1,))), (1,)))
        return self.add(kind, operands, SIZE if result == SIZE else result)

    def minimum(self, left: str, right: str) -> str:
        if self.opset >= _INTEGER_MIN_SINCE:
            return self.arithmetic("Min", left, right)
        return self.arithmetic("Where", self.arithmetic("Less", left, right), left, right)

    def maximum(self, left: str, right: str) -> str:
        if self.opset >= _INTEGER_MIN_SINCE:
            return self.arithmetic("Max", left, right)
        return self.arithmetic("Where", self.arithmetic("Less", left, right), right, left)

    def count(self, size: str) -> str:
        """As a scalar."""
        if size == self._made.get((0,)):
            return self.scalar(0)
        return self.add("Squeeze", [size, self.ints(0)], COUNTER)

    def range(self, start: str, end: str, extent: Dim) -> str:
        bounds = [self.count(start), self.count(end), self.scalar(1)]
        return self.add("Range", bounds, TensorType(SIZE.dtype, (extent,)))

    def filled(self, value: float, tensor: TensorType) -> str:
        if (key := ("fill", value, tensor.dtype)) not in self._made:
            self._made[key] = self.constant(Constant.of(np.array(value, numpy_dtype(tensor.dtype))), "fill")
        result = TensorType(tensor.dtype, tensor.shape)
        return (
            self.add("Expand", [self._made[key], self.vector(tensor.shape)], result)
            if tensor.shape
            else self._made[key]
        )

    def scaled(self, size: str, factor: Dim) -> str:
        return size if factor == 1 else self.add("Mul", [size, self.size(factor)], SIZE)

    def vector(self, items: Shape) -> str:
        numbers = [item for item in items if isinstance(item, int)]
        if len(numbers) == len(items):
            return self.ints(*numbers)
        return self.add(
            "Concat", [self.size(item) for item in items], TensorType(SIZE.dtype, (len(items),)), axis=0
        )

    def slice(self, source: str, axis: int, start: str, end: str, extent: Dim, name: str = "") -> str:
        return self.add(
            "Slice", [source, start, end, self.ints(axis)], resized(self.types[source], axis, extent), name
        )

    def reshape(self, source: str, shape: Shape, name: str = "", inferred: int | None = None) -> str:
        """Before `allowzero`, a size that is 0 at run time copies the source's size at its position.

        So there an axis that the model's own node left to be `inferred` stays so.
        """
        tensor = self.types[source]
        result = TensorType(tensor.dtype, shape)
        target = [
            0 if (tensor.shape or ())[i : i + 1] == (d,) and not isinstance(d, int) else d
            for i, d in enumerate(shape)
        ]
        unknown = [dim for dim in target if not isinstance(dim, int)]
        if 0 not in shape and (not unknown or (len(unknown) == 1 and 0 not in target)):
            return self.add(
                "Reshape",
                [source, self.vector(tuple(-1 if d in unknown else d for d in target))],
                result,
                name,
            )
        exact = int(self.opset >= ALLOWZERO_SINCE)
        if not exact and inferred is not None:
            shape = (*shape[:inferred], -1, *shape[inferred + 1 :])
        return self.add("Reshape", [source, self.vector(shape)], result, name, allowzero=exact)


def declaration(name: str, tensor: TensorType) -> ValueInfoProto:
    """Equal sizes get equal names, which is all that a runtime reads into them."""

    def written(dim: Dim) -> int | str:
        atom = dims.as_atom(dim)
        return dim if isinstance(dim, int) else atom.name if atom else str(dim)

    shape = None if tensor.shape is None else [written(dim) for dim in tensor.shape]
    return helper.make_tensor_value_info(name, tensor.dtype, shape)
