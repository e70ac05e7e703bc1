"""The numbers in a rule, and the values on both sides of each, where a wrong rule starts to differ."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from eopt.rules.language.terms import Call, Term, Variable, heads

Number: TypeAlias = int | float

# Past this, an integer stands for a string or for `none`.
_LARGEST_INTEGER = 1 << 40
# The numbers beside these look-ups are codes.
_CODED = frozenset({"t.layout-dtype", "t.age"})
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "=": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "neg": operator.neg,
    "min": min, "max": max, "abs": abs, "to-f64": float, "to-i64": int,
    "/": lambda a, b: int(a / b) if isinstance(a, int) else a / b,
    "%": lambda a, b: type(a)(math.fmod(a, b)),
}  # fmt: skip


def numbers_in(terms: Iterable[Term]) -> list[Number]:
    """Without the codes of types and strings."""

    def found(term: Term) -> Iterator[Number]:
        if isinstance(term, Call):
            is_coded = term.head in _COMPARISONS and not _CODED.isdisjoint(heads([term]))
            for argument in () if is_coded else term.arguments:
                yield from found(argument)
        elif isinstance(term, float) or (isinstance(term, int) and abs(term) < _LARGEST_INTEGER):
            yield term

    return list(dict.fromkeys(n for term in terms for n in found(term) if n != -float(1 << 62)))


def around(number: Number, as_float: bool) -> list[Number]:
    if as_float:
        return [number * factor for factor in (1.0, 1.0, 0.999, 1.001, 0.5, 2.0, -1.0)] + [
            number + step for step in (-1.0, -0.25, 0.25, 1.0)
        ]
    whole = int(number) if abs(number) < _LARGEST_INTEGER else 0
    return [whole - 1, whole, whole, whole + 1, 2 * whole, 2 * whole + 1, -whole]


class Guards:
    """The comparisons among a rule's facts, by the unknowns in them: look-ups and variables."""

    def __init__(self, facts: Iterable[Term]) -> None:
        self._about: dict[Term, list[tuple[Term, bool]]] = {}
        for fact in facts:
            if isinstance(fact, Call) and fact.head in _COMPARISONS:
                unknowns = dict.fromkeys(leaf for leaf in _leaves(fact) if isinstance(leaf, Call | Variable))
                for unknown in unknowns:
                    self._about.setdefault(unknown, []).append((fact, len(unknowns) == 1))

    @property
    def unknowns(self) -> Sequence[Term]:
        return list(self._about)

    def edges(self, unknown: Term, as_float: bool) -> list[Number]:
        """The values near the numbers that it is compared with, as far as the guards allow them."""
        numbers = numbers_in(
            leaf
            for fact, _ in self._about.get(unknown, ())
            for leaf in _leaves(fact)
            if isinstance(leaf, int | float)
        )
        # The sum and the product are the bounds in (< (- n 8) 4) and (< (/ n 8) 4).
        numbers += [sum(numbers), math.prod(numbers)] * (len(numbers) == 2)
        return [value for n in numbers for value in around(n, as_float) if self.allow(unknown, value)]

    def allow(self, unknown: Term, value: Number) -> bool:
        """Whether the guards that are about nothing else hold."""
        return all(_holds(fact, {unknown: value}) for fact, is_alone in self._about[unknown] if is_alone)


def are_contradictory(facts: Iterable[Term]) -> bool:
    """Whether a comparison of plain numbers fails."""
    comparisons = (fact for fact in facts if isinstance(fact, Call) and fact.head in _COMPARISONS)
    plain = (fact for fact in comparisons if all(isinstance(leaf, int | float) for leaf in _leaves(fact)))
    return not all(_holds(fact, {}) for fact in plain)


def _holds(fact: Term, values: Mapping[Term, Number]) -> bool:
    def computed(term: Term) -> Any:
        if isinstance(term, Call) and term.head in _PRIMITIVES:
            return _PRIMITIVES[term.head](*map(computed, term.arguments))
        return values.get(term, term)

    try:
        return bool(computed(fact))
    except (ArithmeticError, TypeError, ValueError):
        return False


def _leaves(term: Term) -> Iterator[Term]:
    if isinstance(term, Call) and term.head in _PRIMITIVES:
        for argument in term.arguments:
            yield from _leaves(argument)
    else:
        yield term
