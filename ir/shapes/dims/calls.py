"""Division, minimum and broadcasting of sizes, each simplified as far as can be proven."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import reduce

from eopt.ir.host.memo import memoized
from eopt.ir.shapes.dims.bounds import at_most, lower_bound
from eopt.ir.shapes.dims.polynomials import (
    Atom,
    Dim,
    Operation,
    Symbol,
    as_atom,
    divide,
    estimate,
    from_atom,
    from_terms,
    product,
    symbols,
    terms,
)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim` with the named symbols at `sizes` and the others at their estimates."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return atom.at(sizes)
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


@memoized
def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Division rounded down, wherever `divisor` is not zero."""
    if (exact := divide(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int) or divisor <= 0:
        return _call("floordiv", dividend, divisor)
    whole = from_terms({atoms: factor // divisor for atoms, factor in terms(dividend).items()})
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    if (shared := math.gcd(divisor, *(factor for atoms, factor in rest.terms if atoms))) > 1:
        reduced = from_terms({atoms: factor // shared for atoms, factor in rest.terms})
        return whole + floordiv(reduced, divisor // shared)
    for atoms, factor in rest.terms:
        match atoms:
            # (a // b + c) // d is (a + b*c) // (b*d), so a chain of strides stays one division.
            case (Operation("floordiv", inner, int(step)) as atom,) if factor == 1 and step > 0:
                return whole + floordiv(inner + (rest - from_atom(atom)) * step, step * divisor)
    return whole + _call("floordiv", rest, divisor)


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    return floordiv(dividend + divisor - 1, divisor)


@memoized
def minimum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return left
    if at_most(right, left):
        return right
    # What the sides share moves out, so that min(n - 8, 0) and min(n, 8) have one atom.
    gap = terms(left - right)
    scale = math.gcd(*gap.values())
    above = from_terms({atoms: factor // scale for atoms, factor in gap.items() if factor > 0})
    below = from_terms({atoms: -factor // scale for atoms, factor in gap.items() if factor < 0})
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


def count_broadcast(dim: Dim) -> int:
    """How many sizes were broadcast to make this one."""
    return len(_broadcast_operands(dim))


def _broadcast_operands(dim: Dim) -> list[Dim]:
    match as_atom(dim):
        case Operation("broadcast", left, right):
            return [*_broadcast_operands(left), right]
    return [dim]


def _never_one(dim: Dim) -> bool:
    step = math.gcd(*(factor for atoms, factor in terms(dim).items() if atoms))
    return (terms(dim).get((), 0) - 1) % step != 0 or lower_bound(dim) > 1


def _yields_to(size: Dim, other: Dim) -> bool:
    """Whether `size` is 1 wherever `other` is, as min(n, 512) and max(n, 1) are where n is."""
    if symbols(size).isdisjoint(symbols(other)):
        return False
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
    return from_atom(Operation(function, left, right, f"{function}({left}, {right})", value))
