"""Reads rule files into a rulebook."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from eopt.ir.ops import traits
from eopt.rules.language.declarations import read_operator
from eopt.rules.language.expand import require_valid
from eopt.rules.language.functions import FUNCTIONS
from eopt.rules.language.habits import ADVICE
from eopt.rules.language.newer import NEWER_FILES, NEWER_RULES
from eopt.rules.language.operators import standard_names
from eopt.rules.language.rulebook import (
    BUILT_IN,
    VOCABULARY,
    Contract,
    Macro,
    Rule,
    Rulebook,
    Table,
    in_library,
)
from eopt.rules.language.sources import REPLACES, built_in_forms, forms_by_file
from eopt.rules.language.syntax import (
    Atom,
    Errors,
    Expression,
    Form,
    Place,
    as_atom,
    as_form,
    given_name,
    in_rule,
    split_options,
    suggestion,
    walk,
)

_SORTS = {"Tensor": "Tensor", "i64": "i64", "f64": "f64", "String": "i64"}
_FORMS = {
    "rewrite": "(rewrite LEFT RIGHT :when (FACT...) :name NAME)",
    "birewrite": "(birewrite LEFT RIGHT :when (FACT...) :name NAME)",
    "rule": "(rule (FACT...) (ACTION...) :name NAME)",
    "relation": "(relation NAME (SORT...))",
    "function": "(function NAME (SORT...) SORT :merge old)",
    "define": "(define (NAME PARAMETER...) BODY...)",
    REPLACES: '(replaces "FILE.egg")',
    "family": "(family NAME OPERATOR...)",
    "operator": "(operator DOMAIN.NAME (OPERAND...) (ATTRIBUTE KIND DEFAULT)... :result (NAME TYPE SIZE...))",
}
_OPTIONS = {
    ":name": ':name "some-name"',
    ":contract": ":contract exact",
    ":for": ":for (VARIABLE OPERATOR...)",
    ":when": ":when (FACT...)",
    ":let": ":let ((NAME TERM)...)",
    ":subsume": ":subsume only in a rewrite",
}
_RESERVED = "list ints none union set subsume let min max abs neg to-f64 to-i64 Cons Out Value"
_MERGES = "old", "new", "(min old new)", "(max old new)"


def read_rulebook(paths: Sequence[Path] = ()) -> Rulebook:
    """The built-in rules, and those in the given files and folders."""
    return _read(paths) if paths else _read_built_in()


@cache
def _read_built_in() -> Rulebook:
    return _read(())


def _read(paths: Sequence[Path]) -> Rulebook:
    book, errors = Rulebook(families=_families_of_traits()), Errors()
    for path, forms in forms_by_file(paths).items():
        book.files.append(path)
        replaced = forms[0].place.replaced if forms else None
        unchanged = set(map(str, built_in_forms(replaced))) if replaced else set()
        for form in forms:
            with errors.gathered(), in_rule(given_name(form.items)):
                count = len(book.rules)
                _add(book, form)
                if replaced and str(form) not in unchanged:
                    book.rules[count:] = [replace(rule, is_edited=True) for rule in book.rules[count:]]
    errors.report()
    library = [rule for rule in book.rules if in_library(rule.place)]
    newer = NEWER_RULES.union(rule.name for rule in library if not rule.labels.isdisjoint(NEWER_FILES))
    taken = newer.intersection(rule.name for rule in book.rules if not in_library(rule.place))
    book.rules = [
        replace(rule, name=f"eopt/{rule.name}") if in_library(rule.place) and rule.name in taken else rule
        for rule in book.rules
    ]
    first: dict[str, Place] = {}
    for rule in book.rules:
        if (other := first.setdefault(rule.name, rule.place)).path != rule.place.path:
            raise rule.place.error(f'the name "{rule.name}" is taken at {_elsewhere(other, rule.place)}')
    require_valid(book)
    return book


def _elsewhere(first: Place, second: Place) -> str:
    is_copy = first.path.parent == BUILT_IN and first.path != VOCABULARY and not second.replaced
    hint = f'; to use your copy instead, add ({REPLACES} "{first.path.name}") to it'
    return f"{first.path}:{first.line}{hint * is_copy}"


def _families_of_traits() -> dict[str, list[Atom]]:
    """A family names those within it, so that what a user adds to one of them reaches it too."""
    families = {}
    for trait in traits.FAMILIES:
        inner = [other for other in traits.FAMILIES if other.within is trait]
        names = [*(other.family for other in inner), *sorted(trait.difference(*inner))]
        families[trait.family] = [Atom(name, Place(VOCABULARY, 1, 1, name)) for name in names]
    return families


def _add(book: Rulebook, form: Form) -> None:
    book.strings.update(a.string for a in walk(form) if isinstance(a, Atom) and a.string is not None)
    plain, options = split_options(form.items[1:])
    match form.head, plain:
        case "rewrite", [left, right]:
            book.rules.append(replace(_rule(form, options), sides=(left, right)))
        case "birewrite", [left, right]:
            rule = _rule(form, options)
            book.rules += [replace(rule, sides=(left, right)), replace(rule, sides=(right, left))]
        case "rule", [Form(facts), Form(actions)]:
            rule = _rule(form, options)
            book.rules.append(replace(rule, conditions=facts + rule.conditions, actions=actions))
        case "relation", [Atom() as name, Form(sorts)] if not options:
            book.tables[_new_name(book, name)] = Table(name.text, tuple(map(_sort, sorts)))
        case "function", [Atom() as name, Form(sorts), result]:
            table = Table(name.text, tuple(map(_sort, sorts)), _sort(result), _merge(form, result, options))
            book.tables[_new_name(book, name)] = table
        case "define", [Form((Atom() as name, *parameters)), *body] if body and not options:
            names = tuple(as_atom(parameter, "a parameter").text for parameter in parameters)
            book.macros[_new_name(book, name)] = Macro(names, tuple(body))
        case "family", [Atom(name), *members] if not options:
            book.families.setdefault(name, []).extend(as_atom(member, "an operator") for member in members)
        case "operator", [Atom() as name, Form(operands), *attributes]:
            book.operators[_new_name(book, name)] = read_operator(name, operands, attributes, options)
        case "ruleset", [Atom()]:
            pass  # every rule runs, and --skip takes rule names and file stems
        case head, _ if head in ADVICE:
            raise form.place.error(f"{head} is not allowed: {ADVICE[head]}")
        case head, _ if head in _FORMS:
            raise form.place.error(f"malformed {head}; write {_FORMS[head]}")
        case head, _:
            close = suggestion(head, _FORMS) or f"; a rule file holds only {', '.join(_FORMS)}"
            raise form.place.error(f"unknown form {head!r}{close}")


def _rule(form: Form, options: Sequence[tuple[Atom, Expression]]) -> Rule:
    # A rewrite that promises nothing is kept away from where bits matter.
    contract = Contract.EXACT if _only_states_facts(form) else Contract.ROUNDING
    rule = Rule(f"{form.place.path.stem}:{form.place.line}", contract, form.place, form.comment)
    for index, (key, value) in enumerate(options):
        if key.text in (":name", ":contract") and any(key.text == other.text for other, _ in options[:index]):
            raise key.place.error(f"{key} is given twice")
        match key.text, value:
            case ":name", Atom() if value.string != "":
                rule = replace(rule, name=value.string or value.text)
            case ":contract", Atom(text) if text in [contract.value for contract in Contract]:
                rule = replace(rule, contract=Contract(text))
            case ":contract", _:
                raise value.place.error("the contract is exact, rounding or opt-in")
            case ":for", Form((Atom(variable), *members)) if members:
                family = variable, tuple(as_atom(member, "an operator") for member in members)
                rule = replace(rule, families=(*rule.families, family))
            case ":when", Form(facts):
                rule = replace(rule, conditions=rule.conditions + facts)
            case ":let", Form(bindings):
                rule = replace(rule, lets=rule.lets + tuple(map(_binding, bindings)))
            case ":subsume", _ if form.head == "rewrite":
                rule = replace(rule, subsumes=True)
            case ":ruleset", Atom():
                pass
            case text, _ if text in _OPTIONS:
                raise value.place.error(f"this is no value for {text}; write {_OPTIONS[text]}")
            case text, _:
                close = suggestion(text, _OPTIONS) or f"; the options are {', '.join(_OPTIONS)}"
                raise key.place.error(f"unknown option {text}{close}")
    return rule


def _only_states_facts(form: Form) -> bool:
    actions = [a for item in form.items[2:3] if isinstance(item, Form) for a in item.items]
    return form.head == "rule" and not any(isinstance(a, Form) and a.head == "union" for a in actions)


def _binding(expression: Expression) -> tuple[Atom, Expression]:
    match as_form(expression, "a name and a term").items:
        case (Atom() as name, Form() as term):
            return name, term
    raise expression.place.error("write :let ((NAME TERM)...)")


def _new_name(book: Rulebook, name: Atom) -> str:
    if other := book.places.get(name.text):
        raise name.place.error(f"{name} is already declared at {_elsewhere(other, name.place)}")
    own = name.text.removeprefix("eopt/") if in_library(name.place) else name.text
    if not re.fullmatch(r"[A-Za-z][\w.?!-]*", own, re.ASCII):
        raise name.place.error("a name is made of letters, digits and . _ - ? !")
    if name.text in _RESERVED.split() or name.text in FUNCTIONS or name.text in standard_names():
        raise name.place.error(f"the name {name} is reserved; choose another")
    book.places[name.text] = name.place
    return name.text


def _sort(expression: Expression) -> str:
    if str(expression) not in _SORTS:
        raise expression.place.error(f"unknown sort {expression}; the sorts are {', '.join(_SORTS)}")
    return _SORTS[str(expression)]


def _merge(form: Form, result: Expression, options: Sequence[tuple[Atom, Expression]]) -> str:
    match options:
        case [(Atom(":merge"), merge)] if str(merge) in _MERGES and str(result) != "Tensor":
            return str(merge)
        case [(Atom(":no-merge"), _)] if str(result) != "Tensor":
            return "old"
    raise form.place.error(f"a function gives a number or a string, and has :merge {' | '.join(_MERGES)}")
