"""Rules with every convenience spelled out: the terms that egglog and the rule checker read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Call:
    """A table or a primitive, by its name in egglog, on arguments."""

    head: str
    arguments: tuple[Term, ...] = ()


Term: TypeAlias = Variable | Call | int | float

# Constructors that give structure rather than compute.
ABSENT, NIL, CONS, OUT, OPAQUE, VALUE = "Absent", "Nil", "Cons", "Out", "Opaque", "Value"
STRUCTURES: dict[str, tuple[str, ...]] = {
    ABSENT: (),
    NIL: (),
    CONS: ("Tensor", "Tensor"),
    OUT: ("Tensor", "i64"),
    OPAQUE: ("i64", "Tensor"),
    VALUE: ("i64",),
}
ROOT = Variable("root.")


def table_name(declared: str) -> str:
    """A rule file's relation or function, kept apart from egglog's own names."""
    return f"t.{declared}"


def subterms(terms: Iterable[Term]) -> Iterator[Term]:
    pending = list(terms)[::-1]
    while pending:
        yield (term := pending.pop())
        if isinstance(term, Call):
            pending += term.arguments[::-1]


def heads(terms: Iterable[Term]) -> set[str]:
    return {term.head for term in subterms(terms) if isinstance(term, Call)}


def variables(terms: Iterable[Term]) -> set[Variable]:
    return {term for term in subterms(terms) if isinstance(term, Variable)}


def substituted(term: Term, values: Mapping[Variable, Term]) -> Term:
    if isinstance(term, Call):
        return Call(term.head, tuple(substituted(argument, values) for argument in term.arguments))
    return values.get(term, term) if isinstance(term, Variable) else term


@dataclass(frozen=True)
class EgglogRule:
    """One egglog rule."""

    facts: tuple[Term, ...]
    actions: tuple[Term, ...]
