"""Which rules one run needs, and handing each to egglog once a graph could match it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from onnx import defs

from eopt.ir.ops.records import is_reviewed
from eopt.rules.engine.database import Database
from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.operators import kinds_in
from eopt.rules.language.rulebook import Instance, Rule, Rulebook, in_library

REWRITING = frozenset({"union", "subsume", "foldable", "recomputable"})
TILING = frozenset({
    "carries", "shares", "slides", "spells-shape", "regroups", "rounds",
    "eopt/along", "eopt/sliced", "eopt/hides", "eopt/combines", "eopt/resumes", "eopt/reaches",
})  # fmt: skip


def needed_for(book: Rulebook, goals: Collection[str], rules: Sequence[Rule] | None = None) -> list[Rule]:
    """The rules, of all in the book by default, that can contribute to these actions and relations."""
    writes = {rule: rule.writes for rule in (book.rules if rules is None else rules)}
    wanted, chosen = set(goals), set[Rule]()
    while added := [rule for rule in writes if rule not in chosen and not wanted.isdisjoint(writes[rule])]:
        chosen.update(added)
        wanted |= book.tables.keys() & book.heads(part for rule in added for part in rule.queries)
    return [rule for rule in writes if rule in chosen]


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
        """`edit` can add actions that note where each rule applies."""
        self._edit = edit
        self._database, self.rules, self._opset, self._guard_bits = database, rules, opset, guard_bits
        self._present: set[str] | None = None
        self._seen: set[tuple[Rule, tuple[str, ...]]] = set()
        self.builds: dict[str, set[str]] = {}  # the tables that each loaded rule adds to

    def anticipate(self, operators: Iterable[str]) -> None:
        """Lets egglog compile most rules while the graph that has these operators is still being loaded."""
        stated = {name for rule in self.rules for name in rule.writes}
        self.extend({*operators, *(self._database.book.tables.keys() - stated)})

    def extend(self, present: set[str]) -> None:
        """`present` names the operators, relations and functions that have rows."""
        database = self._database
        if present == self._present:
            return
        self._present, instances = present, []
        for rule in self.rules:
            for operators in bindings(database.book, rule, present):
                if (key := (rule, tuple(operators.values()))) not in self._seen:
                    self._seen.add(key)
                    instance = expand(database.book, rule, operators, guard_bits=self._guard_bits)
                    if self._suits_the_opset(instance):
                        instances.append(self._edit(instance))
                        self.builds.setdefault(rule.name, set()).update(instance.builds)
        database.add_rules(instances)

    def _suits_the_opset(self, instance: Instance) -> bool:
        matched, built = kinds_in(instance.reads), kinds_in(instance.writes)
        if in_library(instance.rule.place) and not all(
            is_reviewed(kind, self._opset) for kind in (*matched, *built)
        ):
            return False
        return not missing_at(self._opset, built)


def missing_at(opset: int, kinds: Iterable[str]) -> list[str]:
    return sorted(kind for kind in kinds if "." not in kind and not defs.has(kind, opset))
