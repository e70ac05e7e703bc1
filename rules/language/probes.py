"""Cuts a rule short at each of its conditions. The first cut that matches nothing is where the rule stops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.operators import Kind, Signature
from eopt.rules.language.rulebook import Contract, Rule, Rulebook, Table
from eopt.rules.language.sorts import can_be_matched
from eopt.rules.language.syntax import Atom, Expression, Form, split_options
from eopt.rules.language.terms import CONS, OUT, ROOT

_REACHED = Table("_reached", ("Tensor",))  # no rule file can declare this name


@dataclass(frozen=True)
class RuleProbe:
    """`rule` notes the tensors that get past `step`, which is a condition or a stage of the match."""

    rule: Rule
    step: str


OPERATORS, PATTERN, LETS = "operators", "pattern", ":let"


def probing(book: Rulebook) -> Rulebook:
    """A copy in which probes can run, and leave nothing behind."""
    tables, expansions = book.tables | {_REACHED.name: _REACHED}, dict(book.expansions)
    return replace(book, rules=list(book.rules), tables=tables, expansions=expansions, _matched={})


def pattern_of(book: Rulebook, rule: Rule) -> Form | None:
    """A rewrite's left side, or the first condition of any other rule that is an operator's pattern."""
    found = [*(rule.sides or ())[:1], *(_matched(c) for c in rule.conditions if not rule.waits(c))]
    forms = [form for form in found if isinstance(form, Form)]
    heads = {OUT, *dict(rule.families)}
    return next((f for f in forms if rule.sides or f.head in heads or book.signature(f.head)), None)


def operators_in(book: Rulebook, rule: Rule, pattern: Form) -> list[list[str]]:
    """For each operator that the pattern names, the kinds that it may stand for."""
    families = dict(rule.families)
    named = (head for head in sorted(book.heads([pattern])) if head in families or book.signature(head))
    return [list(book.members(families[head])) if head in families else [head] for head in named]


def probes_of(book: Rulebook, rule: Rule) -> list[RuleProbe]:
    """In the order in which a match passes them. They are added to the book, which is one for `probing`."""
    probes: list[RuleProbe] = []
    operators, waiting = next(bindings(book, rule), {}), list[str]()
    for step, cut in _cuts(book, rule, operators):
        waiting.append(step)
        probe = replace(cut, name=f"{rule.name}#{len(book.rules)}", contract=Contract.EXACT, is_edited=True)
        # A condition may use a variable that only a later one binds.
        if can_be_matched(book, expand(book, probe, operators)):
            probes.append(RuleProbe(probe, " and ".join(waiting)))
            book.rules.append(probe)
            waiting.clear()
    return probes


def _cuts(book: Rulebook, rule: Rule, operators: Mapping[str, str]) -> Iterator[tuple[str, Rule]]:
    def form(*items: Expression | str) -> Form:
        return Form(tuple(Atom(i, rule.place) if isinstance(i, str) else i for i in items), rule.place)

    pattern = pattern_of(book, rule)
    note = form(_REACHED.name, ROOT.name if pattern else "none")
    cut = replace(rule, sides=None, conditions=(), actions=(note,), lets=(), subsumes=False)
    own = [condition for condition in rule.conditions if _matched(condition) is pattern]
    if pattern:
        if isinstance(outline := _outline(book, pattern, operators), Form) and not _varies(book, rule):
            yield OPERATORS, replace(cut, conditions=(form("=", ROOT.name, outline),))
        names = [side for condition in own if condition is not pattern for side in _sides(condition)]
        tied = [form("=", ROOT.name, name) for name in names if name is not pattern]
        yield PATTERN, (cut := replace(cut, conditions=(form("=", ROOT.name, pattern), *tied)))
    for condition in rule.conditions:
        if condition not in own and not rule.waits(condition):
            yield str(condition), (cut := replace(cut, conditions=(*cut.conditions, condition)))
    if rule.lets:
        yield LETS, (cut := replace(cut, lets=rule.lets))
    for condition in filter(rule.waits, rule.conditions):
        yield str(condition), (cut := replace(cut, conditions=(*cut.conditions, condition)))


def _sides(condition: Expression) -> Sequence[Expression]:
    return condition.items[1:] if isinstance(condition, Form) and condition.head == "=" else (condition,)


def _matched(condition: Expression) -> Expression:
    """The pattern in `(= e PATTERN)`, `(= PATTERN e)` or `PATTERN`."""
    return next((side for side in _sides(condition) if isinstance(side, Form)), condition)


def _operands(signature: Signature | None) -> int | None:
    """How many arguments by position are operands, or None if all are."""
    kinds = [parameter.kind for parameter in signature.parameters] if signature else []
    return None if kinds == [Kind.OPERANDS] else kinds.count(Kind.OPERAND) + kinds.count(Kind.OPERANDS)


def _varies(book: Rulebook, rule: Rule) -> bool:
    """Whether a family's members have their attributes at other places, which one outline cannot follow."""
    return any(
        len({_operands(book.signature(kind)) for kind in book.members(m)}) > 1 for _, m in rule.families
    )


def _outline(book: Rulebook, pattern: Expression, operators: Mapping[str, str]) -> Expression:
    """The pattern's operators alone, whatever their attributes and their other operands are."""
    anything = Atom("_", pattern.place)
    if isinstance(pattern, Atom):
        return anything
    head, *rest = pattern.items
    plain = [item for item in split_options(rest)[0] if not str(item).startswith("...")]
    inner = [_outline(book, item, operators) for item in plain]
    if pattern.head == OUT:
        return replace(pattern, items=(head, inner[0], plain[1]))
    if pattern.head in ("list", CONS):
        return replace(pattern, items=(head, *inner))
    if signature := book.signature(operators.get(pattern.head, pattern.head)):
        return replace(pattern, items=(head, *inner[: _operands(signature)], Atom("...", pattern.place)))
    return anything
