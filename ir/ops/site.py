"""What a record sees of one node when it works out the types of its results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from eopt.ir.constants import KNOWN_ELEMENTS, Array
from eopt.ir.graph import Op, Shape, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Expr, Symbol

LARGEST_SIZE = 2**63 - 1

# What a length is costed at when nothing hints at it.
UNKNOWN_LENGTH = 1024

# A limit that protects the optimizer: an expression with more terms and atoms becomes a fresh symbol.
LONGEST_EXPRESSION = 128
# So does a broadcast of more sizes than this, as simplifying it compares every pair.
MOST_BROADCAST_SIZES = 8


class IllTypedError(Exception):
    """The node fails at every input size."""


class UnprovenError(Exception):
    """Too little is known of the operands to answer."""


class Guess(Symbol):
    """Stands for a size or an item that a shape function cannot prove, until it is given a name."""


@dataclass(frozen=True)
class Datum(Symbol):
    """An element of an integer tensor that depends on data. Arithmetic on it may overflow.

    `size_name` names the larger of this value and zero.
    """

    least: int = -LARGEST_SIZE - 1
    size_name: str = ""


def as_size(item: Dim) -> Dim:
    """The length that an item asks for, where a negative one is an error or counts as zero."""
    datum = dims.as_atom(item)
    if not isinstance(datum, Datum):
        return item
    return dims.from_atom(Symbol(datum.size_name, max(datum.estimate, 0), is_made_up=datum.is_made_up))


def is_made_up(*sizes: Dim) -> bool:
    return any(symbol.is_made_up for size in sizes for symbol in dims.symbols(size))


def is_datum(dim: Dim) -> bool:
    return isinstance(dim, Expr) and any(isinstance(symbol, Datum) for symbol in dim.symbols)


def is_guess(dim: Dim) -> bool:
    return isinstance(dim, Expr) and any(isinstance(symbol, Guess) for symbol in dim.symbols)


def require(condition: object) -> None:
    if not condition:
        raise IllTypedError


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank)
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in axes]


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def complexity(dim: Dim) -> int:
    return dim.length if isinstance(dim, Expr) else 0


def product(sizes: Iterable[Dim]) -> Dim:
    """Gives up before a product of many sums is multiplied out."""
    total: Dim = 1
    for size in sizes:
        if complexity(total) > LONGEST_EXPRESSION**2:
            raise UnprovenError
        total = total * size
    return total


def same(*sizes: Dim) -> Dim:
    """The simplest of sizes that the operator needs to be equal."""
    require(len({size for size in sizes if isinstance(size, int)}) <= 1)
    return min(sizes, key=complexity)


def require_stretches(small: Shape, large: Shape) -> None:
    """Requires that `small` can broadcast to `large`."""
    require(len(small) <= len(large))
    for size, dim in zip(small[::-1], large[::-1], strict=False):
        if size != 1:
            same(size, dim)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        _broadcast_sizes([size for size in dict.fromkeys(column) if size != 1]) for column in columns
    )


def _broadcast_sizes(sizes: Sequence[Dim]) -> Dim:
    if static := [size for size in sizes if isinstance(size, int)]:
        return same(*static)
    if sum(map(dims.count_broadcast, sizes)) > MOST_BROADCAST_SIZES:
        name, largest = f"?{'|'.join(map(str, sizes))}", max(map(dims.estimate, sizes))
        return dims.from_atom(Guess(name, largest, is_made_up=is_made_up(*sizes)))
    return reduce(dims.broadcast, sizes) if sizes else 1


@dataclass
class Site:
    """One node, with what holds wherever it runs: `equal` pairs, and `at_least` a size and its bound."""

    op: Op
    inputs: Sequence[TensorType | None]
    outputs: Sequence[bool]
    equal: list[tuple[Dim, Dim]] = field(default_factory=list)
    at_least: list[tuple[Dim, int]] = field(default_factory=list)
    guesses: int = 0

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def operand(self, slot: int) -> TensorType:
        if slot >= len(self.inputs) or (operand := self.inputs[slot]) is None:
            raise IllTypedError
        return operand

    def shape(self, slot: int = 0) -> Shape:
        if (shape := self.operand(slot).shape) is None:
            raise UnprovenError
        return shape

    def dtype(self, slot: int, absent: int = 0) -> int:
        return self.operand(slot).dtype if self.has(slot) else absent

    def shapes(self) -> list[Shape]:
        return [self.shape(slot) for slot in range(len(self.inputs)) if self.has(slot)]

    def axis(self, default: int = 0) -> int:
        """The `axis` attribute, counted from the front of the first operand."""
        return axis_of(self.op.get("axis", default), len(self.shape()))

    def array(self, slot: int) -> Array | None:
        constant = self.operand(slot).constant
        return None if constant is None else constant.array()

    def items(self, slot: int, guess: int = 1) -> tuple[Dim, ...]:
        """The contents of an integer operand, with guesses if only its length is known."""
        operand = self.operand(slot)
        if operand.items is not None:
            return operand.items
        if operand.static_shape is None or operand.elements > KNOWN_ELEMENTS:
            raise UnprovenError
        return tuple(self.guess(guess) for _ in range(operand.elements))

    def vector(self, slot: int) -> tuple[Dim, ...]:
        require(len(self.operand(slot).sizes) <= 1)
        return self.items(slot)

    def ints(self, slot: int) -> list[int] | None:
        items = self.operand(slot).items
        if items is None or not all(isinstance(item, int) for item in items):
            return None
        return [dims.estimate(item) for item in items]

    def guess(self, estimate: Dim, *, follows: bool = False) -> Expr:
        """With `follows`, the estimate is right wherever those of its own symbols are."""
        self.guesses += 1
        is_open = not follows or is_made_up(estimate)
        return dims.from_atom(Guess(f"?{self.guesses}", dims.estimate(estimate), is_made_up=is_open))

    def guess_like(self, shape: Iterable[Dim]) -> Shape:
        return tuple(self.guess(dim) for dim in shape)


def is_exact(*items: Dim) -> bool:
    """Whether these items are built from sizes alone, so that reasoning about them is safe."""
    return not any(is_datum(item) or is_guess(item) for item in items)
