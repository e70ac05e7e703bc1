"""Polynomials with integer coefficients over symbols and over calls that do not simplify."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TypeAlias

from eopt.ir.host.memo import memoized


@dataclass(frozen=True)
class Symbol:
    """An input dimension, or a size that only running the model reveals. It is never below `least`.

    Its estimate `is_made_up` if nothing that the user gave determines it.
    """

    name: str
    estimate: int
    least: int = 0
    is_made_up: bool = False

    def at(self, sizes: Mapping[str, int]) -> int:
        """The value where the named symbols have these sizes."""
        return sizes.get(self.name, self.estimate)

    @cached_property
    def text(self) -> str:
        """The name, quoted if it could be mistaken for an expression."""
        return self.name if re.fullmatch(r"(?!\d)[\w:./#]+", self.name) else repr(self.name)


@dataclass(frozen=True)
class Operation:
    """`floordiv`, `min` or `broadcast` of two dims that do not simplify."""

    function: str
    left: Dim
    right: Dim
    name: str = field(compare=False)
    estimate: int = field(compare=False)

    @property
    def text(self) -> str:
        return self.name


Atom: TypeAlias = Symbol | Operation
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
    def symbols(self) -> frozenset[Symbol]:
        atoms = {atom for monomial, _ in self.terms for atom in monomial}
        inner = [symbols(atom.left) | symbols(atom.right) for atom in atoms if isinstance(atom, Operation)]
        return frozenset(atom for atom in atoms if isinstance(atom, Symbol)).union(*inner)

    @cached_property
    def length(self) -> int:
        """How many terms and atoms it takes to write this down."""
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        inner = [side for atom in atoms if isinstance(atom, Operation) for side in (atom.left, atom.right)]
        return len(self.terms) + len(atoms) + sum(side.length for side in inner if isinstance(side, Expr))

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _product(self, other)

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
            return ("- " if factor < 0 else "+ ") + "*".join(shown + [atom.text for atom in atoms])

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


def symbols(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def estimate(dim: Dim) -> int:
    """The value of `dim` at the sizes being costed. It proves nothing."""
    return dim.estimate if isinstance(dim, Expr) else dim


def total(dims: Iterable[Dim]) -> Dim:
    """Unlike `sum`, in linear time."""
    added: Counter[Monomial] = Counter()
    for dim in dims:
        added.update(terms(dim))
    return from_terms(added)


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


@memoized
def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The `q` with `q * divisor == dividend` as polynomials, if there is one."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    (lead_atoms, lead_factor), *_ = terms(divisor).items()
    quotient: Dim = 0
    while dividend != 0:
        atoms, factor = next(iter(terms(dividend).items()))
        if factor % lead_factor or Counter(lead_atoms) - Counter(atoms):
            return None
        rest = _monomial((Counter(atoms) - Counter(lead_atoms)).elements())
        step = from_terms({rest: factor // lead_factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


@memoized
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
    return from_terms({_monomial(shared.elements()): math.gcd(*(factor for _, factor in entries))})


@memoized
def _sum(left: Expr, right: Dim) -> Dim:
    return total((left, right))


@memoized
def _product(left: Expr, right: Dim) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in left.terms:
        for other_atoms, other_factor in terms(right).items():
            joined = _monomial(atoms + other_atoms)
            total[joined] = total.get(joined, 0) + factor * other_factor
    return from_terms(total)


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.text))


def from_terms(entries: Terms) -> Dim:
    kept = [(atoms, factor) for atoms, factor in entries.items() if factor]
    if not any(atoms for atoms, _ in kept):
        return sum(factor for _, factor in kept)
    # Graded lexicographic order, which `divide` relies on.
    return Expr(tuple(sorted(kept, key=lambda entry: (-len(entry[0]), [atom.text for atom in entry[0]]))))
