"""Exact symbolic sizes: polynomials with integer coefficients over named and derived quantities.

A `Dim` is an `int` or an `Expr`. Equal expressions are equal at every input size; unequal ones may
still agree at some. Every `Symbol` is at least zero and carries the size to cost it at.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TypeAlias


@dataclass(frozen=True)
class Symbol:
    """An input dimension, or a size that only running the model reveals."""

    name: str
    estimate: int


@dataclass(frozen=True)
class Call:
    """`floordiv`, `min`, `max` or `broadcast` of two dims that do not simplify."""

    function: str
    left: Dim
    right: Dim
    name: str = field(compare=False)
    estimate: int = field(compare=False)


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


@dataclass(frozen=True)
class Expr:
    """A polynomial that is not a constant. Build one from `symbol` with the usual operators."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def estimate(self) -> int:
        return sum(factor * math.prod(atom.estimate for atom in atoms) for atoms, factor in self.terms)

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for atoms, factor in terms(other).items():
            total[atoms] = total.get(atoms, 0) + factor
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        total: dict[Monomial, int] = {}
        for atoms, factor in self.terms:
            for other_atoms, other_factor in terms(other).items():
                product = _monomial(atoms + other_atoms)
                total[product] = total.get(product, 0) + factor * other_factor
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __str__(self) -> str:
        def term(atoms: Monomial, factor: int) -> str:
            shown = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
            return ("- " if factor < 0 else "+ ") + "*".join(shown + [atom.name for atom in atoms])

        return " ".join(term(*entry) for entry in self.terms).removeprefix("+ ")

    __repr__ = __str__


Dim: TypeAlias = int | Expr


def symbol(name: str, estimate: int) -> Expr:
    return from_atom(Symbol(name, estimate))


def from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def as_atom(dim: Dim) -> Atom | None:
    """The one atom that `dim` consists of, if that is all it is."""
    match dim:
        case Expr(terms=(((atom,), 1),)):
            return atom
    return None


def terms(dim: Dim) -> Terms:
    if isinstance(dim, Expr):
        return dict(dim.terms)
    return {(): dim} if dim else {}


def estimate(dim: Dim) -> int:
    """The value of `dim` at the sizes being costed. It proves nothing."""
    return dim.estimate if isinstance(dim, Expr) else dim


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim` with the named symbols at `sizes` and the others at their estimates."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return sizes.get(atom.name, atom.estimate)
        return _FUNCTIONS[atom.function](evaluate(atom.left, sizes), evaluate(atom.right, sizes))

    return sum(factor * math.prod(map(value, atoms)) for atoms, factor in terms(dim).items())


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def lower_bound(dim: Dim) -> float:
    """A number that `dim` is never below; minus infinity if none is known."""
    total = 0.0
    for atoms, factor in terms(dim).items():
        bounds = [_atom_lower_bound(atom) for atom in atoms]
        if atoms and (factor < 0 or (len(atoms) > 1 and min(bounds) < 0)):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` is proven."""
    if lower_bound(large - small) >= 0:
        return True
    match as_atom(small), as_atom(large):
        case Call("min", left, right), _ if at_most(left, large) or at_most(right, large):
            return True
        case _, Call("max", left, right):
            return at_most(small, left) or at_most(small, right)
    return False


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The `q` with `q * divisor == dividend` as polynomials, if there is one."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    lead_atoms, lead_factor = next(iter(terms(divisor).items()))
    quotient: Dim = 0
    while dividend != 0:
        atoms, factor = next(iter(terms(dividend).items()))
        if factor % lead_factor or Counter(lead_atoms) - Counter(atoms):
            return None
        rest = _monomial((Counter(atoms) - Counter(lead_atoms)).elements())
        step = _from_terms({rest: factor // lead_factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def common_factor(left: Dim, right: Dim) -> Dim:
    """A dim that divides both: the greatest, unless they share only a factor that is a sum."""
    if isinstance(left, int) and isinstance(right, int):
        return math.gcd(left, right)
    if left == right or divide(right, left) is not None:
        return left
    if divide(left, right) is not None:
        return right
    entries = [*terms(left).items(), *terms(right).items()]
    shared = reduce(Counter.__and__, (Counter(atoms) for atoms, _ in entries))
    return _from_terms({_monomial(shared.elements()): math.gcd(*(factor for _, factor in entries))})


def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Division rounded down, wherever `divisor` is not zero."""
    if (exact := divide(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int) or divisor <= 0:
        return _call("floordiv", dividend, divisor)
    whole = _from_terms({atoms: factor // divisor for atoms, factor in terms(dividend).items()})
    if any(atoms and factor < 0 for atoms, factor in terms(dividend).items()):
        whole = 0
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole + rest // divisor
    return whole + _call("floordiv", rest, divisor)


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    return floordiv(dividend + divisor - 1, divisor)


def minimum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else _call("min", *sorted((left, right), key=str))


def maximum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else _call("max", *sorted((left, right), key=str))


def broadcast(left: Dim, right: Dim) -> Dim:
    """The size that two axes broadcast to, wherever they do."""
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    for kept, other in ((left, right), (right, left)):
        if isinstance(kept, int):
            return kept
        match as_atom(other):
            # min(n, 512) is 1 only where n is, so n decides.
            case Call("min", int(cap), size) | Call("min", size, int(cap)) if size == kept and cap > 1:
                return kept
            case Call("broadcast", first, second) if kept in (first, second):
                return other
    return _call("broadcast", *sorted((left, right), key=str))


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda left, right: left // right if right else 0,
    "min": min,
    "max": max,
    "broadcast": lambda left, right: max(left, right) if left and right else 0,
}


def _call(function: str, left: Dim, right: Dim) -> Dim:
    value = _FUNCTIONS[function](estimate(left), estimate(right))
    if isinstance(left, int) and isinstance(right, int):
        return value
    return from_atom(Call(function, left, right, f"{function}({left}, {right})", value))


def _atom_lower_bound(atom: Atom) -> float:
    if isinstance(atom, Symbol) or atom.function == "broadcast":
        return 0
    left, right = lower_bound(atom.left), lower_bound(atom.right)
    if atom.function == "floordiv":
        return 0 if left >= 0 and right >= 0 else -math.inf
    return min(left, right) if atom.function == "min" else max(left, right)


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.name))


def _from_terms(entries: Terms) -> Dim:
    kept = [(atoms, factor) for atoms, factor in entries.items() if factor]
    if not any(atoms for atoms, _ in kept):
        return sum(factor for _, factor in kept)
    # Graded lexicographic order, which `divide` relies on.
    return Expr(tuple(sorted(kept, key=lambda entry: (-len(entry[0]), [atom.name for atom in entry[0]]))))
