"""What a rule's conditions say of its matches: the terms to build, and hints for their leaves.

Hints only make a match likely. Whether the rule applies is left to the engine.
"""

from __future__ import annotations

import random
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeAlias

from eopt.rules.checking.landmarks import Guards, Number, are_contradictory, numbers_in
from eopt.rules.language.rulebook import Instance, Rule
from eopt.rules.language.terms import OUT, STRUCTURES, Call, Term, Variable, substituted, subterms, variables

# A limit that protects the checker: helper rules may be recursive.
_UNFOLDINGS = 12
_FAVOUR = 0.6
_ATTEMPTS = 4
_MEASURES = "shape-rank", "shape-dim", "shape-size", "value-length"
_CONTENTS = "value-item", "value-least", "value-greatest", "value-fill"
SYMBOLIC_SIZE = "shape-symbol"  # asked for by a guard that wants the negative code of one

# A look-up's name, with any literal arguments.
Key: TypeAlias = tuple[str | int, ...]
_Source: TypeAlias = tuple[Rule, list[Term]]


@dataclass
class Hints:
    """`asked` has the properties that the rule looks up, and `equal` the literals that they must be.

    `edges` has the values at which a property only just meets its guards, and the chance of taking one.
    """

    asked: set[str] = field(default_factory=set)
    equal: dict[Key, Number] = field(default_factory=dict)
    edges: dict[Key, tuple[list[Number], float]] = field(default_factory=dict)
    floats: list[float] = field(default_factory=list)

    def integer(self, *key: str | int) -> int | None:
        return int(self.equal[key]) if key in self.equal else None

    def at_edges(self, choices: random.Random) -> Hints:
        edges = self.edges.items()
        chosen = {key: choices.choice(values) for key, (values, chance) in edges if choices.random() < chance}
        return replace(self, equal=chosen | self.equal) if chosen else self


@dataclass(frozen=True)
class Pattern:
    roots: tuple[Call, ...]
    hints: Mapping[Term, Hints]
    guards: Guards
    numbers: Sequence[Number]  # on either side of the rule, and in the definitions and helpers that it uses

    def at_edges(self, choices: random.Random) -> Pattern:
        return replace(self, hints={term: hints.at_edges(choices) for term, hints in self.hints.items()})

    def of(self, term: Term) -> Hints:
        return self.hints.get(term) or Hints()


class Patterns:
    """Replaces a helper relation by the conditions of one of the rules that state it.

    It mostly takes one from the first of the `favoured` groups that has any.
    """

    def __init__(self, helpers: Iterable[Instance]) -> None:
        self.favoured: Sequence[Container[Rule]] = ()
        self._sources: dict[str, list[tuple[Call, Instance]]] = {}
        for helper in helpers:
            for action in helper.stages[-1].actions:
                if (
                    isinstance(action, Call)
                    and isinstance(row := _stated(action), Call)
                    and row.head[:2] == "t."
                    and row.head not in ("t.read-once", "t.eopt/unshared")  # rules only pass these on
                ):
                    self._sources.setdefault(row.head, []).append((_without_new_terms(row), helper))
        self._solved_sources = cache(self._solve_sources)

    def has_choices(self, instance: Instance) -> bool:
        return not instance.reads.isdisjoint(self._sources)

    def of(self, instance: Instance, choices: random.Random) -> Pattern:
        for _ in range(_ATTEMPTS):
            if not are_contradictory(facts := self._unfolded(instance, choices)):
                break
        later = [term for stage in instance.stages for term in (*stage.facts, *stage.actions)]
        return pattern_of(facts, later)

    def _unfolded(self, instance: Instance, choices: random.Random) -> list[Term]:
        facts = _solved(instance.stages[0].facts)
        unfolded: dict[Call, Rule] = {}
        for fact in facts:  # it grows as it is read
            for call in subterms([fact]):
                if not isinstance(call, Call) or call in unfolded or call.head not in self._sources:
                    continue
                fitting = [s for s in self._solved_sources(call.head) if _fits(s[1][0], call)]
                if fitting and len(unfolded) < _UNFOLDINGS:
                    unused = [s for s in fitting if s[0] not in unfolded.values()]
                    if (liked := self._liked(unused)) and choices.random() < _FAVOUR:
                        fitting = liked
                    elif unused and choices.random() < _FAVOUR:  # so that a recursion soon ends
                        fitting = unused
                    unfolded[call], source = choices.choice(fitting)
                    own = {v: Variable(f"{v.name}.{len(unfolded)}") for v in variables(source)}
                    row, *conditions = (substituted(term, own) for term in source)
                    facts += [*_equated(row, call), *conditions]
        return _solved(facts) if unfolded else facts

    def _liked(self, sources: Sequence[_Source]) -> list[_Source]:
        groups = ([source for source in sources if source[0] in rules] for rules in self.favoured)
        return next(filter(None, groups), [])

    def _solve_sources(self, table: str) -> list[_Source]:
        """Each rule that adds to the table, with the row and then the conditions."""
        return [(one.rule, _solved([row, *one.stages[0].facts])) for row, one in self._sources[table]]


def _stated(action: Call) -> Term:
    return action.arguments[0] if action.head == "set" else action


def _without_new_terms(row: Call) -> Call:
    """What a rule builds for a row is not in the model that it matches. The numbers that it computes stay."""

    def is_new(cell: Term) -> bool:
        return any(
            _is_built(part) or (isinstance(part, Call) and part.head[:2] == "f.") for part in subterms([cell])
        )

    cells = [Variable(f"new.{i}") if is_new(cell) else cell for i, cell in enumerate(row.arguments)]
    return Call(row.head, tuple(cells))


def _is_built(term: Term) -> bool:
    """Whether the term is a constructor's, which only a term of the same form can match."""
    return isinstance(term, Call) and (term.head.startswith("op.") or term.head in STRUCTURES)


def _fits(stated: Term, asked: Term) -> bool:
    if isinstance(stated, int | float) and isinstance(asked, int | float):
        return stated == asked
    if not isinstance(stated, Call) or not isinstance(asked, Call):
        return True
    if stated.head != asked.head:
        return not (_is_built(stated) and _is_built(asked))
    return all(map(_fits, stated.arguments, asked.arguments))


def _equated(first: Term, second: Term) -> list[Term]:
    """What makes two uses of one table or constructor the same."""
    if not isinstance(first, Call) or not isinstance(second, Call) or first.head != second.head:
        return []
    return [Call("=", pair) for pair in zip(first.arguments, second.arguments, strict=True)]


def _solved(facts: Sequence[Term]) -> list[Term]:
    """The facts with each variable replaced by what it equals."""
    values: dict[Variable, Term] = {}

    def resolved(term: Term) -> Term:
        if isinstance(term, Call):
            return Call(term.head, tuple([resolved(argument) for argument in term.arguments]))
        return resolved(values[term]) if isinstance(term, Variable) and term in values else term

    pending, left = list(facts), []
    for fact in pending:  # it grows as it is read
        if isinstance(fact, Call) and fact.head == "=":
            pair = [resolved(side) for side in fact.arguments]
            for side, other in (pair, pair[::-1]):
                if isinstance(side, Variable) and side not in variables([other]):
                    values[side], fact = other, other
                    break
            else:
                pending += _equated(*pair) if _is_built(pair[0]) and pair[0] != pair[1] else ()
        left.append(fact)
    return list(dict.fromkeys(map(resolved, left)))


def pattern_of(facts: Sequence[Term], others: Sequence[Term] = ()) -> Pattern:
    """`others` are the rule's other terms, of which only the numbers count."""
    hints: dict[Term, Hints] = {}
    for fact in facts:
        inside = list(subterms([fact]))
        for term in inside:
            if found := _property(term):
                noted = hints.setdefault(found[0], Hints())
                noted.asked.add(str(found[1][0]))
                noted.floats += [number for number in inside if isinstance(number, float)]
        if isinstance(fact, Call) and fact.head == "=":
            for side, other in (fact.arguments, fact.arguments[::-1]):
                if isinstance(other, int | float) and (found := _property(side)):
                    hints[found[0]].equal[found[1]] = other
    guards = Guards(facts)
    for unknown in guards.unknowns:
        if (found := _property(unknown)) and (name := found[1][0]) in (*_MEASURES, *_CONTENTS):
            edges = [v for v in guards.edges(unknown, name == "value-fill") if v >= 0 or name in _CONTENTS]
            is_easy = any(guards.allow(unknown, usual) for usual in (2, 3))
            if name == "shape-dim" and not is_easy and guards.allow(unknown, -2):
                hints[found[0]].asked.add(SYMBOLIC_SIZE)
            if edges:
                hints[found[0]].edges[found[1]] = edges, 0.25 if is_easy else 0.8
    operators = [t for t in subterms(facts) if isinstance(t, Call) and (t.head[:3] == "op." or t.head == OUT)]
    inner = set(subterms(argument for operator in operators for argument in operator.arguments))
    roots = tuple(dict.fromkeys(term for term in operators if term not in inner))
    return Pattern(roots, hints, guards, numbers_in([*facts, *others]))


def _property(term: Term) -> tuple[Term, Key] | None:
    """The tensor that a look-up is about, and the look-up's name with any literal arguments."""
    if not isinstance(term, Call) or not term.head.startswith("t.") or not term.arguments:
        return None
    subject, *rest = term.arguments
    while isinstance(subject, Call) and subject.head.startswith("t.") and subject.arguments:
        subject = subject.arguments[0]
    return subject, (term.head[2:], *(index if isinstance(index, int) else "?" for index in rest))
