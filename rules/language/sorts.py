"""Finds what egglog would refuse in a rule, before any model is read and in the rule's own words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

from eopt.ir.errors import RuleError
from eopt.rules.language.rulebook import VOCABULARY, Instance, Rulebook
from eopt.rules.language.syntax import Expression, suggestion
from eopt.rules.language.terms import Call, EgglogRule, Term, Variable, subterms, variables

_FACT, _NUMBER, _ANY = "fact", "number", "any"

# The only primitives of egglog that a rule can reach: the sorts of their arguments, then of their result.
# Within one use, every "number" or "any" is the same sort.
PRIMITIVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["+", "-", "*", "/", "%", "min", "max"], (_NUMBER, _NUMBER, _NUMBER)),
    **dict.fromkeys(["<", "<=", ">", ">="], (_NUMBER, _NUMBER, _FACT)),
    **dict.fromkeys(["=", "!="], (_ANY, _ANY, _FACT)),
    **dict.fromkeys(["&", "<<"], ("i64", "i64", "i64")),
    "abs": (_NUMBER, _NUMBER),
    "neg": ("f64", "f64"),
    "to-f64": ("i64", "f64"),
    "to-i64": ("f64", "i64"),
}
_PROPERTIES = "t.layout", "t.value-of", "t.age", "t.constant", "t.deterministic"
_WORDS = {"Tensor": "a tensor", "i64": "an integer", "f64": "a float", _FACT: "a fact", _NUMBER: "a number"}


def validate(book: Rulebook, instance: Instance, sources: Mapping[Term, Expression]) -> None:
    """`sources` has the text that each term came from."""
    for stage in instance.stages:
        _Validator(book, instance, sources).stage(stage, is_last=stage is instance.stages[-1])


def can_be_matched(book: Rulebook, instance: Instance) -> bool:
    """Whether egglog takes its facts, which may be only the first few of a rule's."""
    try:
        _Validator(book, instance, {}).stage(EgglogRule(instance.stages[-1].facts, ()), is_last=False)
    except RuleError:
        return False
    return True


class _Validator:
    def __init__(self, book: Rulebook, instance: Instance, sources: Mapping[Term, Expression]) -> None:
        self._book, self._rule, self._sources = book, instance.rule, sources
        self._sorts: dict[Variable, str] = {}

    def stage(self, stage: EgglogRule, is_last: bool) -> None:
        self._require_grounded(stage.facts)
        known = -1
        while known < len(self._sorts):  # a later fact may settle the sort of an earlier variable
            known = len(self._sorts)
            for fact in stage.facts:
                if self._sort(fact, None, fact) in ("i64", "f64") and _is_primitive(fact):
                    self._fail(fact, f"{self._text(fact)} is a number, not a fact; compare it with something")
        for action in stage.actions:
            if is_last and isinstance(action, Call):
                self._action(action)
            else:
                self._sort(action, "Tensor", action)
        if is_last and not self._rule.built_in:
            self._require_meaning(stage)

    def _require_meaning(self, stage: EgglogRule) -> None:
        """Refuses the conditions that a mistyped variable makes true of anything."""
        uses: dict[Variable, list[Call]] = {}
        for call in (term for term in subterms(stage.facts) if isinstance(term, Call)):
            for argument in call.arguments:
                if isinstance(argument, Variable) and "." not in argument.name:
                    uses.setdefault(argument, []).append(call)
        used = variables(stage.actions)
        for variable, calls in uses.items():
            if variable in used or variable.name.startswith("_"):
                continue
            name, others = variable.name, [other.name for other in uses if other != variable]
            if all(call.head in _PROPERTIES for call in calls):
                self._fail(variable, f"{name} is not bound by the left side{suggestion(name, others)}")
            if self._sorts.get(variable) != "Tensor" and [call.head for call in calls] == ["="]:
                close = suggestion(name, others) or "; write _ if that is meant"
                self._fail(variable, f"{name} is used only here, so it equals anything{close}")

    def _action(self, action: Call) -> None:
        target = action.arguments[0] if action.arguments else action
        head = target.head if isinstance(target, Call) else ""
        if action.head == "union":
            for side in action.arguments:
                self._sort(side, "Tensor", action)
        elif action.head == "set":
            table = self._book.tables.get(head[2:]) if head.startswith("t.") else None
            if table is None or table.result is None:
                self._fail(
                    action, "set takes a declared function; write (NAME ARGUMENT...) to state a relation"
                )
            if self._book.places[table.name].path == VOCABULARY and not self._rule.built_in:
                self._fail(action, f"eopt sets {table.name} itself; a rule can only read it")
            self._sort(action.arguments[1], self._sort(target, None, action), action)
        elif action.head == "subsume":
            if not head.startswith("op."):
                self._fail(action, "subsume takes an operator with its arguments")
            self._sort(target, "Tensor", action)
        elif _is_primitive(action) or self._sort(action, None, action) in ("i64", "f64"):
            hint = "write (union A B)" if action.head == "=" else "conditions go in the first list"
            self._fail(action, f"{self._text(action)} is no action; {hint}")

    def _signature(self, head: str) -> Sequence[str]:
        result = (self._book.tables[head[2:]].result or _FACT) if head.startswith("t.") else "Tensor"
        return PRIMITIVES.get(head) or (*self._book.sorts(head), result)

    def _sort(self, term: Term, wanted: str | None, within: Term) -> str | None:
        """The term's sort, if it is known yet."""
        within = term if isinstance(term, Call) and term in self._sources else within
        if isinstance(term, Variable):
            found = self._sorts.setdefault(term, wanted) if wanted else self._sorts.get(term)
        elif isinstance(term, Call):
            found = self._result(term, within)
        else:
            found = "i64" if isinstance(term, int) else "f64"
        if wanted and found and found != wanted:
            hint = f"; write {term}.0" if isinstance(term, int) and wanted == "f64" else ""
            self._fail(within, f"{self._text(term)} is {_WORDS[found]}, but {_WORDS[wanted]} is needed{hint}")
        return found

    def _result(self, call: Call, within: Term) -> str | None:
        *sorts, result = self._signature(call.head)
        if sorts[:1] not in ([_NUMBER], [_ANY]):
            for argument, sort in zip(call.arguments, sorts, strict=True):
                self._sort(argument, sort, within)
            return result
        # A literal is likelier to be the mistake than what it is compared with.
        ordered = sorted(call.arguments, key=lambda argument: isinstance(argument, int | float))
        common = None
        for argument in (*ordered, *filter(lambda argument: isinstance(argument, Variable), ordered)):
            common = self._sort(argument, common, within) or common
            if common == _FACT or (common == "Tensor" and sorts[0] == _NUMBER):
                needed = "a value" if sorts[0] == _ANY else "a number"
                self._fail(within, f"{self._text(argument)} is {_WORDS[common]}, but {needed} is needed")
        return common if result == _NUMBER else result

    def _require_grounded(self, facts: Sequence[Term]) -> None:
        """Every variable must get its value from a table, or equal something that does."""
        calls = [term for term in subterms(facts) if isinstance(term, Call)]
        grounded = {
            a for call in calls if not _is_primitive(call) for a in call.arguments if isinstance(a, Variable)
        }

        def is_known(term: Term) -> bool:
            if isinstance(term, Call) and _is_primitive(term):
                return all(map(is_known, term.arguments))
            return not isinstance(term, Variable) or term in grounded

        equal = [
            pair for call in calls if call.head == "=" for pair in (call.arguments, call.arguments[::-1])
        ]
        while found := {a for a, b in equal if isinstance(a, Variable) and a not in grounded and is_known(b)}:
            grounded |= found
        for call in calls:
            for argument in call.arguments:
                if isinstance(argument, Variable) and argument not in grounded:
                    problem = (
                        f"nothing gives {self._text(argument)} a value; match it, or write (= NAME VALUE)"
                    )
                    self._fail(argument if argument in self._sources else call, problem)

    def _text(self, term: Term) -> str:
        if isinstance(term, int | float):
            return str(term)
        return str(self._sources.get(term, "this"))

    def _fail(self, term: Term, problem: str) -> NoReturn:
        raise (self._sources[term].place if term in self._sources else self._rule.place).error(problem)


def _is_primitive(term: Term) -> bool:
    return isinstance(term, Call) and term.head in PRIMITIVES
