"""One egglog e-graph, seen as tables that are declared when first used and loaded in bulk."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from eopt.ir.errors import OutputError
from eopt.ir.host.files import scratch_folder
from eopt.rules.engine.process import EgglogProcess, borrowed
from eopt.rules.language.rulebook import Instance, Rule, Rulebook
from eopt.rules.language.terms import STRUCTURES, Call, Term, Variable, heads

Cell: TypeAlias = int | float


class Database:
    """A constructor's row is its class and then its arguments; a function's ends in its result."""

    def __init__(self, process: EgglogProcess, book: Rulebook, folder: Path) -> None:
        self.process, self.book, self.folder = process, book, folder
        self.constructors: list[str] = []
        self.rulesets: dict[str, str] = {}
        self._declared: set[str] = set()
        self._loadable: set[str] = set()
        self._pending: dict[str, list[Sequence[Cell]]] = {}
        self._rule_count = 0
        self._file_names = (f"{index}.tsv" for index in itertools.count())  # writing over a file is slow
        process.post(lambda _: None, "reset", str(folder))
        self._execute(["(sort Tensor)", "(constructor V (i64) Tensor)", "(ruleset load)"])

    def _execute(self, forms: Sequence[str], rules: Sequence[Rule] = ()) -> None:
        """`rules` has the source of each form, if it has one. A refusal is raised by a later call."""

        def require_success(failure: tuple[int, str] | None) -> None:
            if failure is None:
                return
            index, message = failure
            assert rules, f"egglog refused {forms[index]}: {message}"
            cause = re.sub(r"\b(op|t|f)\.|\?\d+_", "", message.strip().splitlines()[-1].strip())
            raise rules[index].place.error(f'{cause} (in rule "{rules[index].name}")')

        self.process.post(require_success, "execute", forms)

    def _declarations(self, tables: Iterable[str]) -> list[str]:
        forms = []
        for table in sorted(set(tables) - self._declared):
            if "." not in table and table not in STRUCTURES:  # a primitive or an action
                continue
            self._declared.add(table)
            sorts = " ".join(self.book.sorts(table))
            if not table.startswith("t."):
                self.constructors.append(table)
                forms.append(f"(constructor {table} ({sorts}) Tensor)")
            elif (declared := self.book.tables[table[2:]]).result:
                forms.append(f"(function {table} ({sorts}) {declared.result} :merge {declared.merge})")
            else:
                forms.append(f"(relation {table} ({sorts}))")
        return forms

    def add(self, table: str, *row: Cell) -> None:
        self.process.require_time()  # typing what one round built can take longer than the round
        self._pending.setdefault(table, []).append(row)

    def flush(self) -> None:
        """Loads the rows added since the last call."""
        pending, self._pending = self._pending, {}
        forms = self._declarations(pending)
        for table, rows in pending.items():
            if table not in self._loadable:
                self._loadable.add(table)
                forms += self._loader(table)
            path = self.folder / next(self._file_names)
            try:
                path.write_text("".join(["\t".join(map(str, r)) + "\n" for r in rows]))
            except OSError as problem:
                raise OutputError(
                    f"cannot write to the temporary folder {self.folder}: {problem.strerror}"
                ) from None
            forms.append(f'(input in.{table} "{path.name}")')
        if pending:
            self._execute([*forms, "(run load 1)"])

    def _loader(self, table: str) -> list[str]:
        """Rows arrive as numbers, and one rule turns them into terms: 20 times faster than commands."""
        columns = self.book.sorts(table)
        if not table.startswith("t."):
            columns = ("Tensor", *columns)
        elif result := self.book.tables[table[2:]].result:
            columns = (*columns, result)
        cells = [f"(V c{i})" if sort == "Tensor" else f"c{i}" for i, sort in enumerate(columns)]
        if not table.startswith("t."):
            action = f"(union {cells[0]} ({table} {' '.join(cells[1:])}))"
        elif self.book.tables[table[2:]].result:
            action = f"(set ({table} {' '.join(cells[:-1])}) {cells[-1]})"
        else:
            action = f"({table} {' '.join(cells)})"
        row = f"(in.{table} {' '.join(f'c{i}' for i in range(len(columns)))})"
        return [
            f"(relation in.{table} ({' '.join(columns).replace('Tensor', 'i64')}))",
            f'(rule ({row}) ({action} (delete {row})) :ruleset load :name "in.{table}")',
        ]

    def add_rules(self, instances: Sequence[Instance]) -> None:
        """Each named rule is a ruleset of its own, so that it can be timed, blamed and stopped."""
        stages = [(instance.rule, stage) for instance in instances for stage in instance.stages]
        forms = self._declarations(
            heads(term for _, stage in stages for term in (*stage.facts, *stage.actions))
        )
        for name in dict.fromkeys(rule.name for rule, _ in stages if rule.name not in self.rulesets):
            self.rulesets[name] = f"r{len(self.rulesets)}"
            forms.append(f"(ruleset {self.rulesets[name]})")
        self._execute(forms)
        forms = []
        for rule, stage in stages:
            self._rule_count += 1
            names: dict[Variable, str] = {}
            facts, actions = (
                " ".join(_text(term, names) for term in ts) for ts in (stage.facts, stage.actions)
            )
            forms.append(
                f'(rule ({facts}) ({actions}) :ruleset {self.rulesets[rule.name]} :name "{self._rule_count}")'
            )
        self._execute(forms, [rule for rule, _ in stages])

    def dump(self, tables: Iterable[str]) -> tuple[dict[int, int], dict[str, list[tuple[Any, ...]]]]:
        """The classes that merged into lower ones, and the rows of the tables that are in use."""
        merged, rows = self.process.call("dump", [table for table in tables if table in self._declared])
        return merged, rows


@contextmanager
def open_database(book: Rulebook) -> Iterator[Database]:
    with scratch_folder() as folder, borrowed() as process:
        yield Database(process, book, Path(folder))


def _text(term: Term, names: dict[Variable, str]) -> str:
    match term:
        case Call(head, arguments):
            return f"({' '.join([head, *(_text(argument, names) for argument in arguments)])})"
        case Variable(name):
            return names.setdefault(term, f"?{len(names)}_{re.sub(r'[^A-Za-z0-9]', '-', name)}")
        case float() if math.isfinite(term):
            mantissa, _, exponent = repr(term).partition("e")
            return f"{float(mantissa)}e{int(exponent or 0)}"
    return str(term)
