"""Statements about the inputs' sizes under which more sizes are equal, and so more can be tiled.

Some are proven: a U-Net's skip Concat runs only if the height is a multiple of its strides. Others merely
hold at the planned sizes, and a graph that relies on those must test them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from eopt.ir.graph import Graph, Node
from eopt.ir.onnx.schemas import ODD
from eopt.ir.ops import traits
from eopt.ir.ops.records import UNFIT_OPERANDS, record_of
from eopt.ir.ops.site import IllTypedError, Site, UnprovenError
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Operation, Symbol
from eopt.ir.shapes.facts import is_plain

# Networks use these to make up for a size that their strides do not divide.
_ADJUSTING = "Pad", "Resize", "Slice"


@dataclass(frozen=True)
class Premises:
    """By an input's symbol, the `sizes` that stand for it and the `least` that it is.

    `minima` has the side that a `min` of sizes takes.
    """

    sizes: Mapping[str, Dim] = field(default_factory=dict)
    least: Mapping[str, int] = field(default_factory=dict)
    minima: Mapping[Operation, Dim] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.sizes or self.minima)

    def applied(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.sizes)

    def beyond(self, known: Premises, inputs: Mapping[str, Dim]) -> list[tuple[Dim, Dim]]:
        """The pairs of sizes that must be equal for these premises to hold where the `known` ones do."""
        pairs = [(inputs[name], size) for name, size in self.sizes.items() if known.sizes.get(name) != size]
        pairs += [(dims.from_atom(atom), side) for atom, side in self.minima.items()]
        pairs += [(dims.minimum(inputs[name], least), least) for name, least in self.least.items()]
        return [(dims.substitute(left, inputs), dims.substitute(right, inputs)) for left, right in pairs]

    def _with(self, symbol: Symbol, size: Dim) -> Premises:
        sizes = {other: dims.substitute(own, {symbol.name: size}) for other, own in self.sizes.items()}
        return replace(self, sizes=sizes | {symbol.name: size})

    def _with_multiple(self, symbol: Symbol, grain: int) -> Premises:
        known = _content(self.applied(dims.from_atom(symbol)))
        if (grain := math.lcm(grain, known)) == known or symbol.estimate % grain:
            return self
        return self._with(symbol, grain * dims.floordiv(dims.from_atom(symbol), grain))

    def _following(self, left: Dim, right: Dim) -> Premises:
        """With what follows for one symbol from two sizes being equal."""
        left, right = self.applied(left), self.applied(right)
        if left == right or dims.estimate(left) != dims.estimate(right):
            return self
        for own, other in ((right, left), (left, right)):
            match dims.as_atom(own):
                case Symbol() as symbol if symbol not in dims.symbols(other) and dims.symbols(other):
                    return self._with(symbol, other)
            if (found := _quotient(own)) and (
                rest := _content(other) // math.gcd(_content(other), found[1])
            ) > 1:
                symbol, _, divisor = found
                if _content(self.applied(dims.from_atom(symbol))) == divisor:
                    return self._with_multiple(symbol, divisor * rest)
        return self


def proven(graph: Graph, inputs: Mapping[str, Dim]) -> Premises:
    """What holds whenever the main graph runs."""
    needed = (pair for node in graph.nodes for pair in _needed_equal(node, graph))
    pairs = [pair for pair in dict.fromkeys(needed) if all(is_plain(size, inputs) for size in pair)]
    premises, earlier = Premises(), None
    while premises != earlier:
        earlier = premises
        for pair in pairs:
            premises = premises._following(*pair)
    return premises


def plausible(graph: Graph, inputs: Mapping[str, Dim], known: Premises) -> Premises:
    """With what makes the sizes alike that are so at the planned ones. `graph` is typed under `known`."""
    premises = known
    for pair in dict.fromkeys(pair for node in graph.nodes for pair in _meeting(node, graph)):
        left, right = map(premises.applied, pair)
        if left != right and dims.symbols(left) == dims.symbols(right):
            premises = _divisible(premises, pair, inputs)
        elif is_plain(left, inputs) and is_plain(right, inputs):
            premises = premises._following(left, right)
    for node in graph.nodes:
        if node.op.kind in _ADJUSTING and any(name in graph.producers for name in node.inputs[1:]):
            shapes = (tensor.shape or () for tensor in graph.types_of((node.inputs[0], *node.writes)))
            premises = _divisible(premises, (size for shape in shapes for size in shape), inputs)
    minima = {
        atom: side
        for tensor in dict.fromkeys(graph.types.values())
        for atom in map(dims.as_atom, tensor.shape or ())
        if isinstance(atom, Operation) and atom.function == "min"
        for side, bound in ((atom.left, atom.right), (atom.right, atom.left))
        if isinstance(bound, int) and is_plain(side, inputs) and 1 < dims.estimate(side) < bound
    }
    return replace(premises, minima={**known.minima, **minima})


def _needed_equal(node: Node, graph: Graph) -> list[tuple[Dim, Dim]]:
    operands = [graph.type_of(name) if name else None for name in node.inputs]
    if len(
        {tensor.shape for tensor in operands if tensor and tensor.static_shape is None}
    ) < 2 or node.op.get(ODD):
        return []
    site = Site(node.op, operands, tuple(map(bool, node.outputs)))
    with suppress(IllTypedError, UnprovenError, *UNFIT_OPERANDS):
        record_of(node.op.kind).shape(site)
    return site.equal


def _meeting(node: Node, graph: Graph) -> Iterator[tuple[Dim, Dim]]:
    """Sizes that are needed to be equal, or that broadcast and are not 1 at the planned sizes."""
    yield from _needed_equal(node, graph)
    shapes = [(tensor.shape or ())[::-1] for tensor in graph.types_of(node.reads)]
    for shape in shapes[1:] if node.op.kind in traits.ELEMENTWISE else ():
        pairs = zip(shapes[0], shape, strict=False)
        yield from ((a, b) for a, b in pairs if a != b and dims.estimate(a) == dims.estimate(b) > 1)


def _divisible(premises: Premises, sizes: Iterable[Dim], inputs: Mapping[str, Dim]) -> Premises:
    """Each symbol is a multiple of what these sizes divide it by, and so not too small for their pools."""
    for atom in [atom for size in sizes for monomial in dims.terms(size) for atom in monomial]:
        if not (isinstance(atom, Operation) and atom.function == "floordiv" and isinstance(atom.right, int)):
            continue
        symbol, *others = dims.symbols(atom.left)
        is_input = not others and symbol.name in inputs and 0 < atom.right <= symbol.estimate
        if is_input and (found := premises._with_multiple(symbol, atom.right)) is not premises:
            premises = replace(found, least={**found.least, symbol.name: _content(found.sizes[symbol.name])})
    return premises


def _content(size: Dim) -> int:
    """A number that it is always a multiple of."""
    return math.gcd(*dims.terms(size).values()) or 1


def _quotient(size: Dim) -> tuple[Symbol, int, int] | None:
    """For `factor * (symbol // divisor)`, those three."""
    match list(dims.terms(size).items()):
        case [((Symbol() as symbol,), factor)]:
            return symbol, factor, 1
        case [((Operation("floordiv", dividend, int(divisor)),), factor)]:
            return (atom, factor, divisor) if isinstance(atom := dims.as_atom(dividend), Symbol) else None
    return None
