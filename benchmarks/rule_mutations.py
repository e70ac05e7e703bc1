"""Small mistakes in the built-in rules: a guard dropped, two operands swapped, a constant moved by one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from eopt.ir.errors import RuleError
from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.rulebook import VOCABULARY, Contract, Instance, Macro, Rule, Rulebook
from eopt.rules.language.syntax import Atom, Expression, Form, split_options, walk

# Their operands may stand in any order.
_SYMMETRIC = {"=", "!=", "+", "*", "&", "min", "max", "union", "same", "same-shape", "same-type"}
# They say where a rule pays, or keep it from feeding on itself. No value depends on them.
_ABOUT_PROFIT = {"read-once", "shallow", "varying", "constant", "stored", "age", "generation"}


@dataclass(frozen=True)
class Mutant:
    """`target` is one form of a rule, or the name of a definition. `text` is all of it after the `change`."""

    target: Rule | str
    changed: Rule | Macro
    change: str
    text: str

    @property
    def label(self) -> str:
        """It stays the same as long as that form does."""
        name = self.target if isinstance(self.target, str) else self.target.name
        return f"{name}#{hashlib.sha256(f'{self.text} {self.change}'.encode()).hexdigest()[:5]}"

    def applied(self, book: Rulebook) -> tuple[Rulebook, list[Instance]] | None:
        """The book with the mistake and the instances that have it, unless the language refuses it."""
        if isinstance(self.changed, Rule):
            affected = [self.changed]
            book = replace(book, rules=[self.changed if rule is self.target else rule for rule in book.rules])
        else:
            affected = [rule for rule in book.rules if self.target in book.heads(rule.expressions)]
            book = replace(book, macros=book.macros | {str(self.target): self.changed})
        book = replace(book, expansions={k: i for k, i in book.expansions.items() if i.rule not in affected})
        book = replace(book, _matched={})
        try:
            return book, [expand(book, r, one, checked=True) for r in affected for one in bindings(book, r)]
        except RuleError:
            return None


def mutants(book: Rulebook) -> list[Mutant]:
    """Opt-in rules are left out, as they promise no values."""
    opt_in = {rule.place.path for rule in book.rules if rule.contract is Contract.OPT_IN}
    found = [m for rule in book.rules if rule.contract is not Contract.OPT_IN for m in _of_rule(book, rule)]
    for name, macro in book.macros.items():
        if book.places[name].path not in (VOCABULARY, *opt_in):
            for change, body in (*_dropped(macro.body), *_changed(macro.body, _symmetric(book))):
                if body:
                    found.append(Mutant(name, replace(macro, body=body), change, _text(body)))
    return list({mutant.label: mutant for mutant in found}.values())


def _of_rule(book: Rulebook, rule: Rule) -> Iterator[Mutant]:
    symmetric = _symmetric(book)
    symmetric |= {name for name, members in rule.families if symmetric.issuperset(book.members(members))}
    guards = (*_dropped(rule.conditions), *_changed(rule.conditions, symmetric))
    changed = [(change, replace(rule, conditions=new)) for change, new in guards]
    changed += [(change, replace(rule, actions=new)) for change, new in _changed(rule.actions, symmetric)]
    for change, (left, right) in _changed(rule.sides or (), symmetric):
        changed.append((change, replace(rule, sides=(left, right))))
    names = [name for name, _ in rule.lets]
    for change, terms in _changed([term for _, term in rule.lets], symmetric):
        changed.append((change, replace(rule, lets=tuple(zip(names, terms, strict=True)))))
    for change, new in changed:
        families = [member for _, members in new.families for member in members]
        yield Mutant(rule, replace(new, is_edited=True), change, _text([*new.expressions, *families]))


def _symmetric(book: Rulebook) -> set[str]:
    return {*_SYMMETRIC, *book.members(book.families["commutative"])}


def _text(expressions: Sequence[Expression]) -> str:
    return " ".join(map(str, expressions))


def _dropped(guards: Sequence[Expression]) -> Iterator[tuple[str, tuple[Expression, ...]]]:
    for index, guard in enumerate(guards):
        if _ABOUT_PROFIT.isdisjoint(part.head for part in walk(guard) if isinstance(part, Form)):
            yield f"drop {guard}", (*guards[:index], *guards[index + 1 :])


def _changed(
    parts: Sequence[Expression], symmetric: set[str]
) -> Iterator[tuple[str, tuple[Expression, ...]]]:
    """Each swap and each moved constant, at any depth."""
    for index, part in enumerate(parts):
        if not isinstance(part, Form) or part.head in _ABOUT_PROFIT:
            continue
        own = [*_moved(part.items), *(() if part.head in symmetric else _swapped(part.items))]
        changes = [(f"{part} -> ({_text(items)})", items) for items in own]
        for change, items in (*changes, *_changed(part.items, symmetric)):
            yield change, (*parts[:index], replace(part, items=items), *parts[index + 1 :])


def _moved(items: Sequence[Expression]) -> Iterator[tuple[Expression, ...]]:
    for index, item in enumerate(items):
        if isinstance(item, Atom) and (number := item.number) is not None:
            for moved in (number - 1, number + 1):
                if moved != number:
                    yield *items[:index], replace(item, text=repr(moved)), *items[index + 1 :]


def _swapped(items: Sequence[Expression]) -> Iterator[tuple[Expression, ...]]:
    """Neighbours, among the arguments that have no keyword."""
    plain = {id(item) for item in split_options(items[1:])[0] if not str(item).startswith("...")}
    for index in range(1, len(items) - 1):
        first, second = items[index : index + 2]
        if plain.issuperset((id(first), id(second))) and str(first) != str(second):
            yield *items[:index], second, first, *items[index + 2 :]
