"""Points out what is legal in a rule file but probably not meant. No finding makes a check fail."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.rulebook import VOCABULARY, Rule, Rulebook
from eopt.rules.language.syntax import Atom, Expression, Form, Place, walk
from eopt.rules.language.terms import Variable, variables


@dataclass(frozen=True)
class Finding:
    place: Place
    problem: str

    def __str__(self) -> str:
        return f"{self.place.path}:{self.place.line}:{self.place.column}: {self.problem}"


def lint(book: Rulebook, files: Collection[Path]) -> list[Finding]:
    findings = list(_unused(book))
    described = {rule.name for rule in book.rules if rule.comment}
    for rule in book.rules:
        if rule.place.path in files:
            findings += _of_rule(book, rule, rule.name in described)
    own = dict.fromkeys(finding for finding in findings if finding.place.path in files)
    return sorted(own, key=lambda finding: (finding.place.path, finding.place.line, finding.place.column))


def _of_rule(book: Rulebook, rule: Rule, is_described: bool) -> Iterator[Finding]:
    if rule.name == f"{rule.place.path.stem}:{rule.place.line}":
        yield Finding(rule.place, "this rule has no :name, so traces and --skip know it only by its line")
    if (choice := next(bindings(book, rule), None)) is None:
        return
    instance = expand(book, rule, choice)
    if "union" in instance.writes and not is_described:
        yield Finding(rule.place, f'"{rule.name}" has no comment above it that gives its equation')
    if rule.sides and str(rule.sides[0]) == str(rule.sides[1]):
        yield Finding(rule.place, f'"{rule.name}" has a right side equal to its left, so it does nothing')
    elif rule.sides and not rule.conditions and _only_grows(*rule.sides):
        yield Finding(rule.place, f'"{rule.name}" holds its left side inside its right, so it can only grow')
    # A :let term is a guard by itself, as the rule applies only if it has a value.
    used = variables(instance.stages[-1].facts) - {Variable(name.text) for name, _ in rule.lets}
    atoms = [item for part in rule.expressions for item in _arguments(part)]
    counts = Counter(atom.text for atom in atoms)
    for atom in atoms:
        if counts[atom.text] == 1 and Variable(atom.text) in used and not atom.text.startswith("_"):
            yield Finding(atom.place, f"{atom} is used only once; write _ if it is not a typing mistake")


def _arguments(expression: Expression) -> list[Atom]:
    if isinstance(expression, Atom):
        return [expression]
    return [atom for item in expression.items[1:] for atom in _arguments(item)]


def _only_grows(left: Expression, right: Expression) -> bool:
    """Whether the right side has a new match of the left, in which a variable stands for a larger term."""
    for part in walk(right):
        values: dict[str, Expression] = {}
        if _matches(left, part, values) and any(
            isinstance(value, Form) and name in map(str, walk(value)) for name, value in values.items()
        ):
            return True
    return str(left) in map(str, walk(right))


def _matches(pattern: Expression, term: Expression, values: dict[str, Expression]) -> bool:
    if isinstance(pattern, Atom):
        return str(values.setdefault(pattern.text, term)) == str(term)
    if not isinstance(term, Form) or (pattern.head, len(pattern.items)) != (term.head, len(term.items)):
        return False
    return all(_matches(p, t, values) for p, t in zip(pattern.items[1:], term.items[1:], strict=True))


def _unused(book: Rulebook) -> Iterator[Finding]:
    """The vocabulary is there for users' rules too, so it may hold what no built-in rule uses."""
    bodies = [part for macro in book.macros.values() for part in macro.body]
    parts = [*bodies, *(part for rule in book.rules for part in rule.expressions)]
    used = {item.head for part in parts for item in walk(part) if isinstance(item, Form)}
    for name, place in book.places.items():
        if name not in used and name not in book.operators and place.path != VOCABULARY:
            yield Finding(place, f"{name} is never used")
