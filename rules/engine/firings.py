"""Has a user's rules write down where they apply and what they build there, as a union forgets its rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from eopt.ir.egraph import ENode, Firing
from eopt.rules.engine.database import Cell, Database
from eopt.rules.language.operators import string_code
from eopt.rules.language.rulebook import Instance, Rulebook, Table
from eopt.rules.language.terms import ABSENT, OUT, Call, EgglogRule, Term, Variable, table_name

# No rule file can declare a name that starts so. What the action was follows it: the table that
# it added an e-node to, a union of classes that were there, or nothing for a fact.
_LOG = "_fired."
_UNION = "union"

# What became of a constructor's row: its e-node, or else why it has none.
RowFate: TypeAlias = Callable[[str, tuple[Cell, ...]], ENode | str]


def with_log(book: Rulebook) -> Rulebook:
    """A copy to which `logged` may add tables, and the names of rules."""
    return replace(book, tables=dict(book.tables), strings=set(book.strings))


def logged(book: Rulebook, instance: Instance) -> Instance:
    if instance.rule.built_in:
        return instance
    *early, last = instance.stages
    lets = {Variable(name.text) for name, _ in instance.rule.lets}
    terms = {f.arguments[0]: f.arguments[1] for f in last.facts if isinstance(f, Call) and f.head == "="}
    notes = []
    book.strings.add(instance.rule.name)
    for action in (action for action in last.actions if isinstance(action, Call)):
        sides = (terms[side] if side in lets else side for side in action.arguments)
        built = list(filter(None, map(_construction, sides))) if action.head == _UNION else []
        for term in built or [Call(_UNION if action.head == _UNION else "")]:
            name, sorts = _LOG + term.head, book.sorts(term.head) if built else ()
            book.tables[name] = Table(name, ("Tensor", "i64", *sorts))
            arguments = _target(book, action), string_code(instance.rule.name), *term.arguments
            notes.append(Call(table_name(name), arguments))
    return replace(instance, stages=(*early, EgglogRule(last.facts, (*last.actions, *notes))))


def _target(book: Rulebook, action: Call) -> Term:
    is_of_tensor = action.head.startswith("t.") and book.sorts(action.head)[:1] == ("Tensor",)
    return action.arguments[0] if is_of_tensor or action.head == _UNION else Call(ABSENT)


def _construction(term: Term) -> Call | None:
    is_built = isinstance(term, Call) and (term.head == OUT or term.head.startswith(("op.", "f.")))
    return term if isinstance(term, Call) and is_built else None


def log_tables(database: Database) -> list[str]:
    return [table_name(name) for name in database.book.tables if name.startswith(_LOG)]


def firings_in(
    book: Rulebook, table: str, rows: Sequence[tuple[int, ...]], fate: RowFate
) -> Iterator[Firing]:
    names = {string_code(text): text for text in book.strings}
    built = table.removeprefix(table_name(_LOG))
    for _, number, code, *cells in rows:
        yield Firing(
            names[code], number, bool(built), None if built in ("", _UNION) else fate(built, tuple(cells))
        )
