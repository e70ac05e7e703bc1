"""Exact symbolic sizes: polynomials with integer coefficients over named and derived quantities.

A `Dim` is an `int` or an `Expr`. Equal expressions are equal at every input size; unequal ones may
still agree at some. Every `Symbol` carries a lower bound and the size to cost it at.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import TypeAlias

# Limits that protect the optimizer: case splits in one proof, and answers remembered.
PROOF_DEPTH = 5
REMEMBERED = 1 << 14


@dataclass(frozen=True)
class Symbol:
    """An input dimension, or a size that only running the model reveals. It is never below `least`."""

    name: str
    estimate: int
    least: int = 0

    @cached_property
    def text(self) -> str:
        """The name, quoted if it could be mistaken for an expression."""
        return self.name if re.fullmatch(r"(?!\d)[\w:./#]+", self.name) else repr(self.name)


@dataclass(frozen=True)
class Call:
    """`floordiv`, `min` or `broadcast` of two dims that do not simplify."""

    function: str
    left: Dim
    right: Dim
    name: str = field(compare=False)
    estimate: int = field(compare=False)

    @property
    def text(self) -> str:
        return self.name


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
    def symbols(self) -> frozenset[Symbol]:
        atoms = {atom for monomial, _ in self.terms for atom in monomial}
        inner = [symbols(atom.left) | symbols(atom.right) for atom in atoms if isinstance(atom, Call)]
        return frozenset(atom for atom in atoms if isinstance(atom, Symbol)).union(*inner)

    @cached_property
    def length(self) -> int:
        """How many terms and atoms it takes to write this down."""
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        inner = [side for atom in atoms if isinstance(atom, Call) for side in (atom.left, atom.right)]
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


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim` with the named symbols at `sizes` and the others at their estimates."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return sizes.get(atom.name, atom.estimate)
        return _FUNCTIONS[atom.function](evaluate(atom.left, sizes), evaluate(atom.right, sizes))

    return sum(factor * math.prod(map(value, atoms)) for atoms, factor in terms(dim).items())


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with the named symbols replaced, and simplified again."""
    functions: dict[str, Callable[[Dim, Dim], Dim]]
    functions = {"floordiv": floordiv, "min": minimum, "broadcast": broadcast}

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom.name, from_atom(atom))
        return functions[atom.function](substitute(atom.left, values), substitute(atom.right, values))

    return sum(factor * product(map(value, atoms)) for atoms, factor in terms(dim).items())


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def lower_bound(dim: Dim) -> float:
    """A number that `dim` is never below; minus infinity if none is known."""
    return _lower_bound(dim, PROOF_DEPTH)


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` is proven."""
    return small == large or lower_bound(large - small) >= 0


@lru_cache(REMEMBERED)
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


@lru_cache(REMEMBERED)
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


@lru_cache(REMEMBERED)
def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Division rounded down, wherever `divisor` is not zero."""
    if (exact := divide(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int) or divisor <= 0:
        return _call("floordiv", dividend, divisor)
    whole = _from_terms({atoms: factor // divisor for atoms, factor in terms(dividend).items()})
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    if (shared := math.gcd(divisor, *(factor for atoms, factor in rest.terms if atoms))) > 1:
        reduced = _from_terms({atoms: factor // shared for atoms, factor in rest.terms})
        return whole + floordiv(reduced, divisor // shared)
    for atoms, factor in rest.terms:
        match atoms:
            # (a // b + c) // d is (a + b*c) // (b*d), so a chain of strides stays one division.
            case (Call("floordiv", inner, int(step)) as atom,) if factor == 1 and step > 0:
                return whole + floordiv(inner + (rest - from_atom(atom)) * step, step * divisor)
    return whole + _call("floordiv", rest, divisor)


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    return floordiv(dividend + divisor - 1, divisor)


@lru_cache(REMEMBERED)
def minimum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return left
    if at_most(right, left):
        return right
    # What the sides share moves out, so that min(n - 8, 0) and min(n, 8) have one atom.
    gap = terms(left - right)
    scale = math.gcd(*gap.values())
    above = _from_terms({atoms: factor // scale for atoms, factor in gap.items() if factor > 0})
    below = _from_terms({atoms: -factor // scale for atoms, factor in gap.items() if factor < 0})
    return left + (_call("min", *sorted((above, below), key=str)) - above) * scale


def maximum(left: Dim, right: Dim) -> Dim:
    return left + right - minimum(left, right)


def broadcast(left: Dim, right: Dim) -> Dim:
    """The size that two axes broadcast to, wherever they do."""
    if left == right or right == 1:
        return left
    if left == 1 or isinstance(right, int):
        return right
    if isinstance(left, int):
        return left
    sizes = sorted({*_broadcast_operands(left), *_broadcast_operands(right)}, key=str)
    for size in sizes:
        if _never_one(size):
            return size
    for size in list(sizes):
        if any(_yields_to(size, other) for other in sizes if other != size):
            sizes.remove(size)
    return reduce(lambda first, second: _call("broadcast", first, second), sizes)


def _broadcast_operands(dim: Dim) -> list[Dim]:
    match as_atom(dim):
        case Call("broadcast", left, right):
            return [*_broadcast_operands(left), right]
    return [dim]


def _never_one(dim: Dim) -> bool:
    step = math.gcd(*(factor for atoms, factor in terms(dim).items() if atoms))
    return (terms(dim).get((), 0) - 1) % step != 0 or lower_bound(dim) > 1


def _yields_to(size: Dim, other: Dim) -> bool:
    """Whether `size` is 1 wherever `other` is, as min(n, 512) and max(n, 1) are where n is."""
    return (at_most(1, size) or at_most(minimum(other, 1), size)) and at_most(size, maximum(other, 1))


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda left, right: left // right if right else 0,
    "min": min,
    "broadcast": lambda left, right: max(left, right) if left and right else 0,
}


def _call(function: str, left: Dim, right: Dim) -> Dim:
    value = _FUNCTIONS[function](estimate(left), estimate(right))
    if isinstance(left, int) and isinstance(right, int):
        return value
    return from_atom(Call(function, left, right, f"{function}({left}, {right})", value))


@lru_cache(REMEMBERED)
def _lower_bound(dim: Dim, depth: int) -> float:
    if isinstance(dim, int):
        return dim
    plain = _termwise_bound(dim, depth)
    calls = {atom: None for atoms, _ in dim.terms for atom in atoms if isinstance(atom, Call)}
    if not depth or not calls:
        return plain
    # Outer calls go first, since their operands may cancel the others; then those that split into cases.
    slopes = {call: _slope(dim, call) for call in calls}
    call = max(calls, key=lambda call: (call.name.count("("), estimate(slopes[call]) > 0))
    slope = slopes[call]
    rest = dim - slope * from_atom(call)
    if call.function != "floordiv":
        cases = [_lower_bound(rest + slope * side, depth - 1) for side in (call.left, call.right)]
        falls = call.function == "min" and _lower_bound(-slope, depth - 1) >= 0
        return max(plain, max(cases) if falls else min(cases))
    if isinstance(call.right, int) and call.right > 0:
        for sign, slack in ((1, call.right - 1), (-1, 0)):
            if _lower_bound(slope * sign, depth - 1) >= 0:
                scaled = _lower_bound(rest * call.right + slope * (call.left - slack), depth - 1)
                return plain if scaled == -math.inf else max(plain, -(-scaled // call.right))
    return plain


def _slope(dim: Expr, atom: Atom) -> Dim:
    """What `atom` is multiplied by in `dim`."""
    having = [(atoms, atoms.index(atom), factor) for atoms, factor in dim.terms if atom in atoms]
    return _from_terms({atoms[:at] + atoms[at + 1 :]: factor for atoms, at, factor in having})


def _termwise_bound(dim: Expr, depth: int) -> float:
    """Writes each atom as its bound plus an excess, and needs every excess to add to the total."""
    shifted: dict[Monomial, float] = {}
    for atoms, factor in dim.terms:
        parts: dict[Monomial, float] = {(): factor}
        for atom in atoms:
            if (least := _atom_lower_bound(atom, depth)) == -math.inf:
                return least
            times_excess = {(*excess, atom): part for excess, part in parts.items()}
            parts = _added(times_excess, {excess: part * least for excess, part in parts.items() if least})
        _added(shifted, parts)
    return -math.inf if any(excess and part < 0 for excess, part in shifted.items()) else shifted.get((), 0)


def _added(total: dict[Monomial, float], more: Mapping[Monomial, float]) -> dict[Monomial, float]:
    total.update({atoms: total.get(atoms, 0) + part for atoms, part in more.items()})
    return total


def _atom_lower_bound(atom: Atom, depth: int) -> float:
    if isinstance(atom, Symbol):
        return atom.least
    left, right = _lower_bound(atom.left, depth), _lower_bound(atom.right, depth)
    if atom.function == "floordiv":
        return 0 if left >= 0 and right >= 0 else -math.inf
    return min(left, right) if atom.function == "min" else max(min(left, right), 0)


@lru_cache(REMEMBERED)
def _sum(left: Expr, right: Dim) -> Dim:
    total = dict(left.terms)
    for atoms, factor in terms(right).items():
        total[atoms] = total.get(atoms, 0) + factor
    return _from_terms(total)


@lru_cache(REMEMBERED)
def _product(left: Expr, right: Dim) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in left.terms:
        for other_atoms, other_factor in terms(right).items():
            joined = _monomial(atoms + other_atoms)
            total[joined] = total.get(joined, 0) + factor * other_factor
    return _from_terms(total)


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.text))


def _from_terms(entries: Terms) -> Dim:
    kept = [(atoms, factor) for atoms, factor in entries.items() if factor]
    if not any(atoms for atoms, _ in kept):
        return sum(factor for _, factor in kept)
    # Graded lexicographic order, which `divide` relies on.
    return Expr(tuple(sorted(kept, key=lambda entry: (-len(entry[0]), [atom.text for atom in entry[0]]))))
