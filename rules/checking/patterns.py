"""What a rule's conditions say of its matches: the terms to build, and hints for their leaves.

Hints only make a match likely. Whether the rule applies is left to the engine.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from eopt.rules.language.terms import OUT, Call, Instance, Term, Variable, substituted, subterms, variables

# A limit that protects the checker: helper rules may be recursive.
_UNFOLDINGS = 12


@dataclass
class Hints:
    """`asked` has the properties that the rule looks up, and `equal` the literals that they must be."""

    asked: set[str] = field(default_factory=set)
    equal: dict[tuple[str | int, ...], int | float] = field(default_factory=dict)
    floats: list[float] = field(default_factory=list)

    def integer(self, *key: str | int) -> int | None:
        return int(self.equal[key]) if key in self.equal else None


@dataclass(frozen=True)
class Pattern:
    roots: tuple[Call, ...]
    hints: Mapping[Term, Hints]
    literals: Mapping[Variable, list[int | float]]  # what each variable is compared with

    def of(self, term: Term) -> Hints:
        return self.hints.get(term) or Hints()


class Patterns:
    """Replaces a helper relation by the conditions of one of the rules that state it."""

    def __init__(self, helpers: Iterable[Instance]) -> None:
        self._sources: dict[str, list[tuple[Sequence[Term], Sequence[Term]]]] = {}
        for helper in helpers:
            for action in helper.stages[-1].actions:
                if isinstance(action, Call) and isinstance(target := _stated(action), Call):
                    row = (*target.arguments, *(action.arguments[1:] if action.head == "set" else ()))
                    self._sources.setdefault(target.head, []).append((row, helper.stages[0].facts))

    def has_choices(self, instance: Instance) -> bool:
        return not instance.reads.isdisjoint(self._sources)

    def of(self, instance: Instance, choices: random.Random) -> Pattern:
        facts, count = list(instance.stages[0].facts), itertools.count()
        for index, fact in enumerate(facts):  # it grows as it is read
            for call, row in _lookups(fact):
                if call.head in self._sources and next(count) < _UNFOLDINGS:
                    fitting = [source for source in self._sources[call.head] if _fits(source[0], row)]
                    stated, conditions = choices.choice(fitting or self._sources[call.head])
                    own = {
                        v: Variable(f"{v.name}.{index}.{call.head}")
                        for v in variables([*stated, *conditions])
                    }
                    facts += [Call("=", (substituted(a, own), b)) for a, b in zip(stated, row, strict=False)]
                    facts += [substituted(condition, own) for condition in conditions]
        return _pattern(_solved(facts))


def _stated(action: Call) -> Term:
    return action.arguments[0] if action.head == "set" else action


def _lookups(fact: Term) -> list[tuple[Call, Sequence[Term]]]:
    """Each use of a table, with its result where the fact names it."""
    uses = {t: t.arguments for t in subterms([fact]) if isinstance(t, Call) and t.head.startswith("t.")}
    if isinstance(fact, Call) and fact.head == "=":
        for side, other in (fact.arguments, fact.arguments[::-1]):
            if isinstance(side, Call) and side in uses:
                uses[side] = (*side.arguments, other)
    return list(uses.items())


def _fits(stated: Sequence[Term], row: Sequence[Term]) -> bool:
    pairs = zip(stated, row, strict=False)
    return all(a == b for a, b in pairs if isinstance(a, int | float) and isinstance(b, int | float))


def _solved(facts: Sequence[Term]) -> list[Term]:
    """The facts with each variable replaced by what it equals."""
    values: dict[Variable, Term] = {}

    def resolved(term: Term) -> Term:
        if isinstance(term, Call):
            return Call(term.head, tuple([resolved(argument) for argument in term.arguments]))
        return resolved(values[term]) if isinstance(term, Variable) and term in values else term

    left = []
    for fact in facts:
        if isinstance(fact, Call) and fact.head == "=":
            pair = [resolved(side) for side in fact.arguments]
            for side, other in (pair, pair[::-1]):
                if isinstance(side, Variable) and side not in variables([other]):
                    values[side], fact = other, other
                    break
        left.append(fact)
    return list(dict.fromkeys(map(resolved, left)))


def _pattern(facts: Sequence[Term]) -> Pattern:
    hints: dict[Term, Hints] = {}
    literals: dict[Variable, list[int | float]] = {}
    for fact in facts:
        inside = list(subterms([fact]))
        for term in inside:
            if found := _property(term):
                noted = hints.setdefault(found[0], Hints())
                noted.asked.add(str(found[1][0]))
                noted.floats += [number for number in inside if isinstance(number, float)]
        if isinstance(fact, Call) and fact.head in ("=", "<", "<=", ">", ">="):
            for side, other in (fact.arguments, fact.arguments[::-1]):
                if isinstance(other, int | float) and isinstance(side, Variable):
                    literals.setdefault(side, []).append(other)
                elif isinstance(other, int | float) and fact.head == "=" and (found := _property(side)):
                    hints[found[0]].equal[found[1]] = other
    operators = [t for t in subterms(facts) if isinstance(t, Call) and (t.head[:3] == "op." or t.head == OUT)]
    inner = set(subterms(argument for operator in operators for argument in operator.arguments))
    return Pattern(tuple(dict.fromkeys(term for term in operators if term not in inner)), hints, literals)


def _property(term: Term) -> tuple[Term, tuple[str | int, ...]] | None:
    """The tensor that a look-up is about, and the look-up's name with any literal arguments."""
    if not isinstance(term, Call) or not term.head.startswith("t.") or not term.arguments:
        return None
    subject, *rest = term.arguments
    while isinstance(subject, Call) and subject.head.startswith("t.") and subject.arguments:
        subject = subject.arguments[0]
    return subject, (term.head[2:], *(index if isinstance(index, int) else "?" for index in rest))
