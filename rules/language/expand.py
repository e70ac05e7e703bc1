"""From a rule as written to plain terms, with an error at the place of each mistake."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from eopt.ir.onnx.attributes import single
from eopt.ir.ops.records import record_of
from eopt.rules.language.functions import FUNCTIONS
from eopt.rules.language.habits import ADVICE, DTYPES, misspelled_value
from eopt.rules.language.operators import NO_INT, Kind, Parameter, Signature, standard_names, string_code
from eopt.rules.language.parameters import default_term, require_kind, respelled
from eopt.rules.language.rulebook import BUILT_IN, Contract, Instance, Rule, Rulebook, in_library
from eopt.rules.language.sorts import PRIMITIVES, validate
from eopt.rules.language.syntax import (
    MAX_NESTING,
    Atom,
    Errors,
    Expression,
    Form,
    in_rule,
    split_options,
    suggestion,
    walk,
)
from eopt.rules.language.terms import (
    ABSENT,
    CONS,
    NIL,
    OUT,
    ROOT,
    STRUCTURES,
    VALUE,
    Call,
    EgglogRule,
    Term,
    Variable,
    substituted,
    table_name,
    variables,
)

# Limits that protect the optimizer from a rule that expands without end.
MAX_TERMS, MAX_LIST, MAX_BINDINGS = 2_000, 64, 10_000

_ACTIONS = {"union": 2, "set": 2, "subsume": 1}


def bindings(book: Rulebook, rule: Rule, present: Collection[str] | None = None) -> Iterator[dict[str, str]]:
    """Each choice for the rule's operator variables that can match, if only `present` have rows."""
    families = {name: list(dict.fromkeys(book.members(members))) for name, members in rule.families}
    if math.prod(map(len, families.values())) > MAX_BINDINGS:
        raise rule.place.error(f"its families make more than {MAX_BINDINGS:,} rules of this one")
    if (
        in_library(rule.place)
        and book.redeclared
        and not book.redeclared.isdisjoint(book.heads(rule.expressions))
    ):
        return
    if present is not None:
        for head in book.matched_heads(rule):
            if head in families:
                families[head] = [kind for kind in families[head] if kind in present]
            elif head not in present and (head in book.tables or book.signature(head)):
                return
    for kinds in itertools.product(*families.values()):
        yield dict(zip(families, kinds, strict=True))


def expand(
    book: Rulebook,
    rule: Rule,
    operators: Mapping[str, str],
    *,
    guard_bits: bool = False,
    checked: bool = False,
) -> Instance:
    """`guard_bits` keeps a rule that changes rounding away from tensors whose bits must be kept.

    `checked` also looks for what egglog would refuse.
    """
    guarded = guard_bits and rule.contract is Contract.ROUNDING
    key = rule, tuple(operators.values()), guarded
    if checked or key not in book.expansions:
        with in_rule(rule.name):
            expander = _Expander(book, operators)
            book.expansions[key] = expander.instance(rule, guarded)
            if checked:
                validate(book, book.expansions[key], expander.sources(rule))
    return book.expansions[key]


def require_valid(book: Rulebook) -> None:
    """Raises for any mistake in a user's file, whatever a model may hold."""
    errors, added = Errors(), set[str]()
    for members in book.families.values():
        with errors.gathered():
            added.update(book.members(name for name in members if name.place.path.parent != BUILT_IN))
    errors.report()
    has_copies = not set(book.files).issuperset(
        BUILT_IN.glob("*.egg")
    )  # other files may use what they define
    for rule in book.rules:
        with errors.gathered():
            is_trusted = rule.built_in and not has_copies
            with in_rule(rule.name):
                choices = list(bindings(book, rule)) if added or not is_trusted else []
            for operators in choices:
                if not is_trusted or not added.isdisjoint(operators.values()):
                    expand(book, rule, operators, checked=True)
    errors.report()


class _Expander:
    def __init__(self, book: Rulebook, operators: Mapping[str, str]) -> None:
        self.book, self.operators = book, operators
        self.facts: list[Term] = []
        self.bound: set[Variable] | None = None  # None while matching, when a variable binds itself
        self.count = itertools.count()
        self.depth = 0
        self.named: dict[str, Term] = {}  # by `let` among the actions
        self.written: list[tuple[Term, Expression]] = []

    def sources(self, rule: Rule) -> dict[Term, Expression]:
        """Where the rule itself, and not a definition that it uses, first has each term."""
        own = {id(item) for expression in rule.expressions for item in walk(expression)}
        return {term: source for term, source in reversed(self.written) if id(source) in own}

    def instance(self, rule: Rule, guard_bits: bool) -> Instance:
        if rule.sides:
            for side in rule.sides:
                if isinstance(side, Form) and side.head == "list":
                    raise side.place.error("a list is no tensor; it is an operand of Concat and its kin")
                if isinstance(side, Atom) and side.text == "none":
                    raise side.place.error("none is no tensor; it stands for an operand that is left out")
            if isinstance(rule.sides[0], Atom):
                raise rule.sides[0].place.error("the left side must be an operator, not a lone name")
            self.facts.append(Call("=", (ROOT, self.term(rule.sides[0], "Tensor"))))
        waiting = list(filter(rule.waits, rule.conditions))
        self.require([condition for condition in rule.conditions if condition not in waiting])
        stages = []
        if rule.lets:
            built = self.lets(rule)
            stages.append(EgglogRule(tuple(self.facts), tuple(built.values())))
            for name, term in built.items():
                self.facts += [Call("=", (name, term)), Call("=", (self.fresh(), _lookup("layout", name)))]
            self.require(waiting)
        self.bound = variables(self.facts)
        actions = [action for expression in rule.actions if (action := self.action(expression))]
        self.written += zip(actions, [a for a in rule.actions if not _is_let(a)], strict=True)
        if rule.sides:
            actions.append(Call("union", (ROOT, self.term(rule.sides[1], "Tensor"))))
        if rule.subsumes:
            matched = next(f for f in self.facts if isinstance(f, Call) and f.arguments[:1] == (ROOT,))
            actions.append(Call("subsume", matched.arguments[1:]))
        for action in actions:
            if guard_bits and action.head == "union":
                self.facts.append(Call("=", (0, _lookup("keeps-bits", action.arguments[0]))))
        stages.append(EgglogRule(tuple(self.facts), tuple(actions)))
        return Instance(rule, tuple(self.operators.values()), tuple(stages))

    def lets(self, rule: Rule) -> dict[Variable, Term]:
        built: dict[Variable, Term] = {}
        self.bound = variables(self.facts)
        for name, expression in rule.lets:
            known = len(self.facts)
            term = self.term(expression, "Tensor")
            if variables(self.facts[known:]) & built.keys():
                raise expression.place.error("a :let term cannot look up a property of an earlier one")
            built[Variable(name.text)] = substituted(term, built)
            self.bound.add(Variable(name.text))
        self.bound = None
        return built

    def require(self, conditions: Sequence[Expression]) -> None:
        for condition in conditions:
            if isinstance(condition, Atom):
                raise condition.place.error(f"expected a fact, found {condition}; a list of facts is ((...))")
            if condition.head in self.book.macros:
                known = len(self.facts)
                self.require(self.macro(condition))
                self.depth -= 1
                self.written += [(fact, condition) for fact in self.facts[known:]]
            else:
                self.facts.append(self.term(condition))

    def action(self, expression: Expression) -> Call | None:
        if isinstance(expression, Atom):
            raise expression.place.error(
                f"expected an action, found {expression}; a list of actions is ((...))"
            )
        if _is_let(expression):
            name, value = self.arguments(expression, 2)
            if isinstance(name, Form) or name.text in self.named or Variable(name.text) in (self.bound or ()):
                raise name.place.error("write (let NAME TERM), with a name that is not in use")
            self.named[name.text] = self.term(value)
            return None
        if expression.head in self.book.macros:
            raise expression.place.error(f"{expression.head} is a definition, which is no action")
        if expression.head not in _ACTIONS:
            return self.call(expression)
        first, *rest = self.arguments(expression, _ACTIONS[expression.head])
        is_entry = expression.head == "set" and isinstance(first, Form) and first.head in self.book.tables
        target = self.call(first) if is_entry and isinstance(first, Form) else self.term(first)
        return Call(expression.head, (target, *map(self.term, rest)))

    def fresh(self) -> Variable:
        return Variable(f"{next(self.count)}.")

    def term(self, expression: Expression, sort: str | None = None) -> Term:
        self.written.append((term := self.expanded(expression, sort), expression))
        if len(self.written) > MAX_TERMS:
            raise expression.place.error(f"the rule expands to more than {MAX_TERMS:,} terms")
        return term

    def expanded(self, expression: Expression, sort: str | None) -> Term:
        if isinstance(expression, Atom):
            return self.atom(expression, sort)
        if expression.head in self.book.macros:
            *conditions, value = self.macro(expression)
            bound, self.bound, known = self.bound, None, len(self.facts)
            self.require(conditions)
            self.bound = None if bound is None else bound | variables(self.facts[known:])
            term = self.term(value, sort)
            self.depth -= 1
            return term
        if expression.head in ("list", "ints") and len(expression.items) > MAX_LIST + 1:
            raise expression.place.error(f"a list has at most {MAX_LIST} items")
        if expression.head == "list":
            return _chain(CONS, NIL, [self.term(item, "Tensor") for item in expression.items[1:]])
        if expression.head == "ints":
            return self.ints([self.term(item, "i64") for item in expression.items[1:]])
        call = self.call(expression)
        table = self.book.tables.get(expression.head)
        if self.bound is None or not (call.head in PRIMITIVES or (table and table.result)):
            return call
        # egglog looks functions up only while matching, and arithmetic that fails in an action stops it.
        self.written.append((call, expression))
        self.facts.append(Call("=", (result := self.fresh(), call)))
        return result

    def ints(self, items: Sequence[Term]) -> Term:
        if self.bound is not None:
            return _chain("f.prepend", "f.no-ints", items)
        value = _lookup("value-of", vector := self.fresh())
        self.facts.append(Call("=", (len(items), _lookup("value-length", value))))
        self.facts += [Call("=", (item, _lookup("value-item", value, i))) for i, item in enumerate(items)]
        return vector

    def atom(self, atom: Atom, sort: str | None) -> Term:
        value = string_code(atom.string) if atom.string is not None else DTYPES.get(atom.text, atom.number)
        if value is not None:
            if sort == "Tensor":
                raise atom.place.error(
                    f"expected a tensor, found {atom}; see (ints ...), (like ...) and (fill ...)"
                )
            if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
                raise atom.place.error("this integer does not fit in 64 bits")
            return float(value) if sort == "f64" else value
        if atom.text == "none":
            return {"i64": NO_INT, "f64": float(NO_INT)}.get(sort or "", Call(ABSENT))
        if atom.text in self.named:
            return self.named[atom.text]
        if mistake := misspelled_value(atom.text):
            raise atom.place.error(mistake)
        variable = self.fresh() if atom.text == "_" else Variable(atom.text)
        if self.bound is not None and variable not in self.bound:
            close = suggestion(atom.text, [v.name for v in self.bound if "." not in v.name])
            raise atom.place.error(f"{atom} is not bound by the left side or a condition{close}")
        return variable

    def call(self, form: Form) -> Call:
        head = self.operators.get(form.head, form.head)
        sorts: Sequence[str | None]
        if table := self.book.tables.get(head):
            head, sorts = table_name(head), table.sorts
        elif head in PRIMITIVES:
            sorts = [None] * (len(PRIMITIVES[head]) - 1)
        elif head == OUT:
            return self.result(*map(self.term, self.arguments(form, 2), STRUCTURES[OUT]))
        elif head in (CONS, VALUE):
            sorts = STRUCTURES[head]
        elif head in FUNCTIONS:
            if self.bound is None:
                raise form.place.error(f"{head} builds a tensor: use it on the right side or in :let")
            head, sorts = f"f.{head}", FUNCTIONS[head].sorts
        elif head not in ADVICE and (signature := self.book.signature(head)):
            node = self.operator(form, signature)
            return self.result(node, 0) if signature.needs_all_results else node
        else:
            raise (form.items[0] if form.items else form).place.error(self.unknown(head))
        return Call(head, tuple(map(self.term, self.arguments(form, len(sorts)), sorts)))

    def result(self, node: Term, index: Term) -> Call:
        if isinstance(node, Call) and node.head == OUT and self._needs_all_results(node.arguments[0]):
            node = node.arguments[0]
        signature = self.book.signature_of_table(node.head) if isinstance(node, Call) else None
        if isinstance(node, Call) and signature and signature.with_all_results:
            if index == 0 and self.bound is None and not signature.needs_all_results:
                return node
            node = Call(signature.with_all_results.table, node.arguments)
        return Call(OUT, (node, index))

    def _needs_all_results(self, node: Term) -> bool:
        signature = self.book.signature_of_table(node.head) if isinstance(node, Call) else None
        return bool(signature and signature.needs_all_results)

    def unknown(self, head: str) -> str:
        book = self.book
        if head in ADVICE:
            return f"{head} is not allowed: {ADVICE[head]}"
        if head in _ACTIONS:
            return f"{head} is an action: it goes in the second list of a rule"
        if head.lstrip("-").isdigit():
            return "write a list of integers as (ints 1 2)"
        if "." in head and not any(kind.lower() == head.lower() for kind in book.operators):
            close = suggestion(head, book.operators)
            return f"unknown operator {head}{close or f'; declare it with (operator {head} (OPERAND...))'}"
        known = [*standard_names(), *book.operators, *book.tables, *book.macros, *FUNCTIONS, "list", "ints"]
        return f"unknown operator or function {head}{suggestion(head, known)}" if head else "expected a name"

    def arguments(self, form: Form, count: int) -> Sequence[Expression]:
        if len(form.items) - 1 != count:
            raise form.place.error(
                f"{form.head} takes {count} argument{'s' * (count != 1)}, not {len(form.items) - 1}"
            )
        return form.items[1:]

    def macro(self, form: Form) -> list[Expression]:
        macro, use = self.book.macros[form.head], next(self.count)
        given = dict(zip(macro.parameters, self.arguments(form, len(macro.parameters)), strict=True))
        self.depth += 1
        if self.depth > MAX_NESTING // 4:
            raise form.place.error(f"{form.head} is defined in terms of itself")

        def filled(item: Expression) -> Expression:
            if isinstance(item, Form):
                return Form((*item.items[:1], *map(filled, item.items[1:])), item.place)
            local = item.text.lstrip(".?")[:1].islower() and item.text != "none" and item.number is None
            return given.get(item.text) or (Atom(f"{item.text}.{use}", item.place) if local else item)

        return [filled(item) for item in macro.body]

    def operator(self, form: Form, signature: Signature) -> Call:
        plain, options = split_options(form.items[1:])
        rest = next((item for item in plain if isinstance(item, Atom) and item.text.startswith("...")), None)
        plain = [item for item in plain if item is not rest]
        if len(plain) > 1 and [parameter.kind for parameter in signature.parameters] == [Kind.OPERANDS]:
            plain = [Form((Atom("list", form.place), *plain), form.place)]  # (Max a b)
        if len(plain) > len(signature.positional):
            for item in plain:  # a misspelled list may be why
                self.term(item)
            raise form.place.error(f"too many arguments; write {signature}")
        given = dict(zip(signature.positional, plain, strict=False))
        names = [parameter.name for parameter in signature.parameters]
        for key, value in options:
            if (name := key.text[1:]) in names:
                given[name] = value
            elif not isinstance(default := record_of(signature.kind).named_only.get(name), int):
                raise key.place.error(f"{signature.kind} has no {key}{suggestion(name, names)}")
            elif self.bound is None and str(value) != "_":  # an older onnx lacks it
                self.facts.append(Call("=", (self.term(value, "i64"), default)))

        def argument(parameter: Parameter) -> Term:
            if parameter.name in given:
                require_kind(signature, parameter, given[parameter.name])
                term = self.term(respelled(signature, given[parameter.name], self.book), parameter.kind.sort)
                return single(term) if isinstance(term, float) else term
            is_open = parameter.is_operand or record_of(signature.kind).passes_over(parameter.name)
            if not (is_open or signature.is_declared) and in_library(form.place):
                return default_term(parameter)
            if rest is not None:
                carried = "_" if rest.text == "..." else f"{rest.text[3:]}.{parameter.name}"
                if self.bound is None or Variable(carried) in self.bound:
                    return self.atom(replace(rest, text=carried), None)
                if not any(variable.name.startswith(f"{rest.text[3:]}.") for variable in self.bound):
                    raise rest.place.error(f"{rest} is not bound by the left side or a condition")
            if parameter.required:
                raise form.place.error(f"{signature.kind} needs its {parameter.name}; write {signature}")
            return default_term(parameter)

        return Call(signature.table, tuple(map(argument, signature.parameters)))


def _is_let(expression: Expression) -> bool:
    return isinstance(expression, Form) and expression.head == "let"


def _lookup(function: str, *arguments: Term) -> Call:
    return Call(table_name(function), arguments)


def _chain(link: str, end: str, items: Sequence[Term]) -> Term:
    chain = Call(end)
    for item in reversed(items):
        chain = Call(link, (item, chain))
    return chain
