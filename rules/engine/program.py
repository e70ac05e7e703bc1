"""Which rules one run needs, and handing each to egglog once a graph could match it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from onnx import defs

from eopt.rules.engine.database import Database
from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.rulebook import BUILT_IN, Rule, Rulebook
from eopt.rules.language.syntax import Errors, in_rule
from eopt.rules.language.terms import Instance

REWRITING = frozenset({"union", "subsume", "t.foldable", "t.recomputable"})
TILING = frozenset({"t.carries", "t.shares", "t.slides", "t.spells-shape", "t.regroups", "t.rounds"})


def samples(book: Rulebook) -> list[Instance]:
    """One instance of each rule. Raises for any mistake in a user's file, whatever the model may hold."""
    errors, added = Errors(), set[str]()
    for members in book.families.values():
        with errors.gathered():
            added.update(book.members(name for name in members if name.place.path.parent != BUILT_IN))
    errors.report()
    for rule in (*book.rules, *book.switched_off):
        with errors.gathered():
            with in_rule(rule.name):
                choices = list(bindings(book, rule)) if added or not rule.built_in else []
            for operators in choices:
                if not rule.built_in or not added.isdisjoint(operators.values()):
                    expand(book, rule, operators, checked=True)
    errors.report()
    return [
        expand(book, rule, first)
        for rule in book.rules
        if (first := next(bindings(book, rule), None)) is not None
    ]


def needed_for(instances: Sequence[Instance], goals: Collection[str]) -> list[Rule]:
    """The rules that can contribute to these actions and relations."""
    wanted, chosen = set(goals), set[Rule]()
    while added := [i for i in instances if i.rule not in chosen and not wanted.isdisjoint(i.writes)]:
        chosen.update(instance.rule for instance in added)
        wanted.update(head for instance in added for head in instance.reads if head.startswith("t."))
    return [instance.rule for instance in instances if instance.rule in chosen]


class Program:
    """The rules in one database. Most never load, as a model has few of the operators they name."""

    def __init__(
        self,
        database: Database,
        rules: Sequence[Rule],
        opset: int,
        *,
        guard_bits: bool = False,
        edit: Callable[[Instance], Instance] = lambda instance: instance,
    ) -> None:
        """The rule checker passes `edit`, to learn where each rule applies."""
        self._edit = edit
        self._database, self.rules, self._opset, self._guard_bits = database, rules, opset, guard_bits
        self._present: set[str] | None = None
        self._seen: set[tuple[Rule, tuple[str, ...]]] = set()
        self.builds: dict[str, set[str]] = {}  # the tables that each loaded rule adds to

    def extend(self, sizes: Mapping[str, int]) -> None:
        """`sizes` has the rows in each table."""
        database = self._database
        present = {t.partition(".")[2] for t, size in sizes.items() if size and t.startswith(("op.", "t."))}
        if present == self._present:
            return
        self._present, instances = present, []
        for rule in self.rules:
            for operators in bindings(database.book, rule, present):
                if (key := (rule, tuple(operators.values()))) not in self._seen:
                    self._seen.add(key)
                    instance = expand(database.book, rule, operators, guard_bits=self._guard_bits)
                    if all(self._exists(head[3:]) for head in instance.writes if head.startswith("op.")):
                        instances.append(self._edit(instance))
                        self.builds.setdefault(rule.name, set()).update(instance.builds)
        database.add_rules(instances)

    def _exists(self, kind: str) -> bool:
        return kind in self._database.book.operators or defs.has(kind, self._opset)
