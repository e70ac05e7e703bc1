"""Rule files as data: their rules, and the names that they declare."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from pathlib import Path

from eopt.ir.declared import Declaration
from eopt.ir.errors import OptionError
from eopt.ir.ops import traits
from eopt.ir.ops.records import RECORDS
from eopt.rules.language.functions import FUNCTIONS
from eopt.rules.language.operators import (
    ALL_RESULTS,
    Signature,
    contributed_signature,
    kinds_in,
    standard_names,
    standard_signature,
)
from eopt.rules.language.syntax import (
    Atom,
    Expression,
    Form,
    Place,
    suggestion,
    walk,
)
from eopt.rules.language.terms import STRUCTURES, EgglogRule, heads

BUILT_IN = Path(__file__).parent.parent
VOCABULARY = BUILT_IN / "vocabulary.egg"


def in_library(place: Place) -> bool:
    """Whether it is read as the built-in files are, which a user's copy of one is too."""
    return (place.replaced or place.path).parent == BUILT_IN


class Contract(Enum):
    EXACT = "exact"
    ROUNDING = "rounding"
    OPT_IN = "opt-in"


@dataclass(frozen=True, eq=False)
class Rule:
    """One form of a named rule. A rewrite has `sides`; any other rule has `actions`.

    `families` pairs each operator variable with the operators and families that it stands for.
    """

    name: str
    contract: Contract
    place: Place
    comment: tuple[str, ...]
    sides: tuple[Expression, Expression] | None = None
    conditions: tuple[Expression, ...] = ()
    actions: tuple[Expression, ...] = ()
    lets: tuple[tuple[Atom, Expression], ...] = ()
    families: tuple[tuple[str, tuple[Atom, ...]], ...] = ()
    subsumes: bool = False
    is_edited: bool = False  # in a user's copy of a built-in file

    @property
    def built_in(self) -> bool:
        return in_library(self.place) and not self.is_edited

    @property
    def labels(self) -> set[str]:
        """What turns it on or off. A built-in file such as tile.attention.egg is also part of `tile`."""
        stem = (self.place.replaced or self.place.path).stem
        return {
            self.name,
            self.place.path.stem,
            stem,
            stem.partition(".")[0] if in_library(self.place) else stem,
        }

    @property
    def expressions(self) -> tuple[Expression, ...]:
        lets = (part for binding in self.lets for part in binding)
        return (*(self.sides or ()), *self.conditions, *lets, *self.actions)

    @property
    def queries(self) -> tuple[Expression, ...]:
        """The parts in which it may ask for a fact."""
        arguments = [item for action in self.actions if isinstance(action, Form) for item in action.items]
        return (*(self.sides or ()), *self.conditions, *(term for _, term in self.lets), *arguments)

    @property
    def writes(self) -> set[str]:
        """The relations and functions that it states, and `union` and `subsume` if it does those."""
        forms = [action for action in self.actions if isinstance(action, Form)]
        targets = [form.items[1] for form in forms if form.head == "set" and len(form.items) > 1]
        heads = {form.head for form in (*forms, *targets) if isinstance(form, Form)} - {"set", "let"}
        return heads | {"union"} if self.sides else heads

    def waits(self, condition: Expression) -> bool:
        """Whether the condition is about a :let term."""
        late = {name.text for name, _ in self.lets}
        return bool(late) and any(isinstance(item, Atom) and item.text in late for item in walk(condition))

    @property
    def equation(self) -> str:
        return self.comment[0] if self.comment else " = ".join(map(str, self.sides or ()))


@dataclass(frozen=True)
class Table:
    """A relation, or a function if it has a `result`."""

    name: str
    sorts: tuple[str, ...]
    result: str | None = None
    merge: str = "old"


@dataclass(frozen=True)
class Macro:
    parameters: tuple[str, ...]
    body: tuple[Expression, ...]


@dataclass
class Rulebook:
    rules: list[Rule] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)
    macros: dict[str, Macro] = field(default_factory=dict)
    families: dict[str, list[Atom]] = field(default_factory=dict)
    operators: dict[str, Signature] = field(default_factory=dict)
    strings: set[str] = field(default_factory=set)
    files: list[Path] = field(default_factory=list)
    switched_off: list[Rule] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict)  # where each name is declared
    expansions: dict[Hashable, Instance] = field(default_factory=dict)  # kept for the next model
    _matched: dict[Rule, set[str]] = field(default_factory=dict)

    def signature(self, kind: str) -> Signature | None:
        if kind in self.places:
            return self.operators.get(kind)
        may_be_standard = kind.isascii() and kind.isalnum()
        return contributed_signature(kind) or (standard_signature(kind) if may_be_standard else None)

    def signature_of_table(self, table: str) -> Signature | None:
        signature = next(map(self.signature, kinds_in([table])), None)
        return signature.with_all_results if signature and table.endswith(ALL_RESULTS) else signature

    @property
    def redeclared(self) -> set[str]:
        """The runtime's operators whose names a user's file has taken. Built-in rules cannot mean those."""
        return traits.CONTRIBUTED.intersection(self.places)

    def as_built_in(self) -> Rulebook:
        """The book in which the built-in rules about `redeclared` operators apply."""
        replaced = self.redeclared.intersection(self.operators)
        places = {name: place for name, place in self.places.items() if name not in replaced}
        operators = {kind: own for kind, own in self.operators.items() if kind in places}
        return replace(self, places=places, operators=operators, expansions={})

    def sorts(self, table: str) -> tuple[str, ...]:
        """The sorts of a table's arguments, by its name in egglog."""
        prefix, _, name = table.partition(".")
        if prefix == "t":
            return self.tables[name].sorts
        if signature := self.signature_of_table(table):
            return tuple(parameter.kind.sort for parameter in signature.parameters)
        return FUNCTIONS[name].sorts if prefix == "f" else STRUCTURES[table]

    @property
    def opsets(self) -> dict[str, int]:
        """The version at which to import each declared operator's domain, if a model does not."""
        ordered = sorted(self.operators.values(), key=lambda signature: signature.version)
        return {"com.microsoft": 1} | {signature.domain: signature.version for signature in ordered}

    @property
    def records(self) -> dict[str, Declaration]:
        """What the files state of each declared operator."""
        return {kind: own.declaration for kind, own in self.operators.items() if own.declaration}

    def matched_heads(self, rule: Rule) -> set[str]:
        """What a match of the rule needs before any :let term is built."""
        if rule not in self._matched:
            early = [condition for condition in rule.conditions if not rule.waits(condition)]
            self._matched[rule] = self.heads([*(rule.sides or ())[:1], *early])
        return self._matched[rule]

    def heads(self, expressions: Iterable[Expression]) -> set[str]:
        """The names that these call, also through definitions."""
        heads, pending = set[str](), list(expressions)
        while pending:
            if isinstance(form := pending.pop(), Form):
                if (head := form.head) not in heads and head in self.macros:
                    pending += self.macros[head].body
                heads.add(head)
                pending += form.items
        return heads

    def operators_named(self, rule: Rule) -> set[str]:
        """All that it may match or build."""
        members = (kind for _, names in rule.families for kind in self.members(names))
        return {*members, *filter(self.signature, self.heads(rule.expressions))}

    def members(self, names: Iterable[Atom], within: tuple[str, ...] = ()) -> Iterator[str]:
        """The operators that a list of operators and families stands for."""
        for name in names:
            if name.text in within:
                raise name.place.error(f"the family {name} contains itself")
            if name.text in self.families:
                yield from self.members(self.families[name.text], (*within, name.text))
            elif name.text in self.places and in_library(name.place):
                continue  # see `redeclared`
            elif self.signature(name.text):
                yield name.text
            elif not (
                in_library(name.place) and name.text in RECORDS
            ):  # those may name operators newer than onnx
                close = suggestion(name.text, [*standard_names(), *self.operators, *self.families])
                raise name.place.error(f"unknown operator or family {name}{close}")

    def chosen(self, skip: Collection[str], enable: Collection[str], exact: bool) -> Rulebook:
        """Only the rules that are switched on. Both lists take rule names and file stems."""
        known = {label for rule in self.rules for label in rule.labels}
        for label in (*skip, *enable):
            if label not in known:
                raise OptionError(f"no rule or rule file is called {label!r}{suggestion(label, known)}")

        def is_on(rule: Rule) -> bool:
            labels = rule.labels
            if rule.contract is Contract.OPT_IN and labels.isdisjoint(enable):
                return False
            if exact and rule.contract is Contract.OPT_IN:
                raise OptionError(f"{rule.name} changes results, so it cannot be enabled with --exact")
            return labels.isdisjoint(skip) and not (exact and rule.contract is Contract.ROUNDING)

        off = [rule for rule in self.rules if not is_on(rule)]
        return replace(self, rules=list(filter(is_on, self.rules)), switched_off=off)


@dataclass(frozen=True)
class Instance:
    """A rule for one choice of its operator variables. Stages before the last build its `:let` terms."""

    rule: Rule
    operators: tuple[str, ...]
    stages: tuple[EgglogRule, ...]

    @cached_property
    def reads(self) -> set[str]:
        return heads(self.stages[-1].facts)

    @cached_property
    def writes(self) -> set[str]:
        return heads(self.stages[-1].actions)

    @cached_property
    def builds(self) -> set[str]:
        """The constructors that any stage may add rows to."""
        written = heads(action for stage in self.stages for action in stage.actions)
        return {head for head in written if head in STRUCTURES or head.startswith(("op.", "f."))}
