"""Reads an `(operator ...)` form: its signature, and the formulas for its results, work and workspace."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto

from eopt.ir.declared import Applied, AttributeOf, Declaration, Formula, ResultFormula, TensorAt
from eopt.ir.graph import Attribute
from eopt.ir.ops.formulas import COMPARISONS
from eopt.rules.language.habits import DTYPES, misspelled_value
from eopt.rules.language.operators import Kind, Parameter, Signature
from eopt.rules.language.syntax import Atom, Expression, Form, as_atom, as_form, suggestion

_OPTIONS = {
    ":like": ":like OPERAND, the operand whose type the result has",
    ":result": ":result (NAME TYPE SIZE...)",
    ":work": ":work FORMULA",
    ":workspace": ":workspace FORMULA",
    ":opset": ":opset VERSION",
}


class _Gives(Flag):
    WHOLE, REAL, TEXT, TENSOR, RUN, TEST = auto(), auto(), auto(), auto(), auto(), auto()


_WHOLE, _TENSOR, _RUN = _Gives.WHOLE, _Gives.TENSOR, _Gives.RUN
_NUMBER = _WHOLE | _Gives.REAL
_WORDS = {
    _WHOLE: "a whole number",
    _Gives.REAL: "a float",
    _Gives.TEXT: "a string",
    _TENSOR: "a tensor",
    _RUN: "a run of sizes",
    _Gives.TEST: "a comparison",
}
_ATTRIBUTES = {Kind.INT: _WHOLE, Kind.FLOAT: _Gives.REAL, Kind.STRING: _Gives.TEXT, Kind.INTS: _RUN}
_ARITHMETIC = "+", "-", "*", "/", "%", "min", "max"
# How each of the others is written, the arguments that it needs, those that it may have, and its result.
_FUNCTIONS: dict[str, tuple[str, tuple[_Gives, ...], tuple[_Gives, ...], _Gives]] = {
    **dict.fromkeys(("dtype", "rank", "size", "bytes"), ("TENSOR", (_TENSOR,), (), _WHOLE)),
    "dim": ("TENSOR AXIS", (_TENSOR, _WHOLE), (), _WHOLE),
    "item": ("VECTOR INDEX", (_TENSOR | _RUN, _WHOLE), (), _WHOLE),
    "shape": ("TENSOR [START [END]]", (_TENSOR,), (_WHOLE, _WHOLE), _RUN),
    "items": ("TENSOR", (_TENSOR,), (), _RUN),
    "broadcast": ("SHAPE SHAPE...", (_RUN, _RUN), (_RUN,) * 6, _RUN),
    "unknown": ("USUAL-SIZE", (_WHOLE,), (), _WHOLE),
    "present": ("TENSOR", (_TENSOR,), (), _Gives.TEST),
}


def read_operator(
    name: Atom,
    operands: Sequence[Expression],
    attributes: Sequence[Expression],
    options: Sequence[tuple[Atom, Expression]],
) -> Signature:
    domain, _, short = name.text.rpartition(".")
    if domain in ("", "ai.onnx") or not short:
        raise name.place.error(f"name the domain too, as in com.example.{short}")
    names = [as_atom(operand, "an operand's name").text for operand in operands]
    parameters = (
        *(Parameter(operand, Kind.OPERAND, True) for operand in names),
        *map(_attribute, attributes),
    )
    if len({parameter.name for parameter in parameters}) < len(parameters):
        raise name.place.error(f"{name} has two operands or attributes of one name")
    given: dict[str, list[Expression]] = {key: [] for key in _OPTIONS}
    for key, value in options:
        if key.text not in _OPTIONS:
            raise key.place.error(f"unknown option {key}; the options are {', '.join(_OPTIONS)}")
        if key.text in (":work", ":workspace") and given[key.text]:
            raise key.place.error(f"{key} is given twice")
        is_wrong = key.text == ":like" and str(value) not in names
        if is_wrong or (key.text == ":opset" and not re.fullmatch("[1-9][0-9]{0,8}", str(value))):
            raise key.place.error(f"write {_OPTIONS[key.text]}")
        given[key.text].append(value)
    declaration = _declaration(parameters, given)
    return Signature(
        short,
        domain,
        parameters,
        tuple(parameter.name for parameter in parameters),
        version=int(str([1, *given[":opset"]][-1])),
        results=len(declaration.results) or 1,
        declaration=declaration,
    )


def _declaration(parameters: Sequence[Parameter], given: Mapping[str, Sequence[Expression]]) -> Declaration:
    if given[":like"] and given[":result"]:
        raise given[":like"][0].place.error(
            "give :like or :result; :result (y (dtype x) (shape x)) is :like x"
        )
    scope: dict[str, tuple[Formula, _Gives]] = {}
    for slot, parameter in enumerate(parameters):
        if parameter.is_operand:
            scope[parameter.name] = TensorAt(slot), _TENSOR
        elif parameter.kind in _ATTRIBUTES:
            assert isinstance(parameter.default, int | float | str | None)
            scope[parameter.name] = (
                AttributeOf(parameter.name, parameter.default),
                _ATTRIBUTES[parameter.kind],
            )
    of_operands, results = _FormulaReader(dict(scope)), list[ResultFormula]()
    for result in given[":result"]:
        match as_form(result, "a result's name, type and sizes").items:
            case (Atom() as name, dtype, *sizes) if name.text not in DTYPES:
                if name.text in scope:
                    raise name.place.error(f"the name {name} is taken in this declaration")
                scope[name.text] = TensorAt(len(results), is_result=True), _TENSOR
                axes = tuple(of_operands.read(size, _WHOLE | _RUN)[0] for size in sizes)
                results.append(ResultFormula(of_operands.dtype(dtype), axes))
            case _:
                raise result.place.error(
                    f"write {_OPTIONS[':result']}, as in (y (dtype x) (shape x 0 -1) 64)"
                )
    work, workspace = (
        next((_FormulaReader(scope).read(formula, _NUMBER)[0] for formula in given[key]), None)
        for key in (":work", ":workspace")
    )
    names = [parameter.name for parameter in parameters]
    like = names.index(str(given[":like"][-1])) if given[":like"] else None
    return Declaration(like, tuple(results), work, workspace)


@dataclass(frozen=True)
class _FormulaReader:
    scope: Mapping[str, tuple[Formula, _Gives]]

    def dtype(self, expression: Expression) -> Formula:
        if isinstance(expression, Form) or not (expression.number is not None or self._is_tensor(expression)):
            return self.read(expression, _WHOLE)[0]
        raise expression.place.error(
            f"expected an element type, such as FLOAT or (dtype x), found {expression}"
        )

    def _is_tensor(self, atom: Atom) -> bool:
        return atom.text in self.scope and self.scope[atom.text][1] is _TENSOR

    def read(self, expression: Expression, wanted: _Gives) -> tuple[Formula, _Gives]:
        formula, gives = self._atom(expression) if isinstance(expression, Atom) else self._call(expression)
        if gives not in wanted:
            found, needed = (" or ".join(_WORDS[one] for one in some) for some in (gives, wanted))
            hint = f"; see (size {expression}) and (shape {expression})" * (gives is _TENSOR)
            raise expression.place.error(f"{expression} is {found}, but {needed} is needed{hint}")
        return formula, gives

    def _atom(self, atom: Atom) -> tuple[Formula, _Gives]:
        if atom.string is not None:
            return atom.string, _Gives.TEXT
        if atom.text in self.scope:
            return self.scope[atom.text]
        if (number := DTYPES.get(atom.text, atom.number)) is not None:
            return number, _WHOLE if isinstance(number, int) else _Gives.REAL
        close = suggestion(atom.text, self.scope) or f"; here they are {', '.join(self.scope) or 'none'}"
        raise atom.place.error(misspelled_value(atom.text) or f"{atom} is no operand or attribute{close}")

    def _call(self, form: Form) -> tuple[Formula, _Gives]:
        head, given = form.head, form.items[1:]
        spelling, needed, optional, gives = self._signature(form)
        if not len(needed) <= len(given) <= len(needed) + len(optional):
            raise form.place.error(f"write ({head} {spelling})")
        read = [self.read(item, sort) for item, sort in zip(given, (*needed, *optional), strict=False)]
        sorts = {sort for _, sort in read[head == "if" :]}
        if head in _ARITHMETIC or head == "if":
            gives = _Gives.REAL if sorts == set(_NUMBER) else next(iter(sorts))
        if (head == "if" or head in COMPARISONS) and len(sorts) > 1 and sorts != set(_NUMBER):
            raise form.place.error(f"{given[-2]} and {given[-1]} are not of one kind")
        return Applied(head, tuple(formula for formula, _ in read)), gives

    def _signature(self, form: Form) -> tuple[str, tuple[_Gives, ...], tuple[_Gives, ...], _Gives]:
        head, value = form.head, _NUMBER | _Gives.TEXT
        if head in _ARITHMETIC:
            return "A B...", (_NUMBER, _NUMBER), (_NUMBER,) * len(form.items), _NUMBER
        if head in COMPARISONS:
            return "A B", (value, value), (), _Gives.TEST
        if head == "if":
            return "COMPARISON A B", (_Gives.TEST, _NUMBER | _RUN, _NUMBER | _RUN), (), _NUMBER
        if head not in _FUNCTIONS:
            known = [*_FUNCTIONS, *_ARITHMETIC, *COMPARISONS, "if"]
            close = suggestion(head, known) or f"; a formula has {' '.join(known)}"
            raise form.place.error(f"unknown function {head or form}{close}")
        return _FUNCTIONS[head]


def _attribute(expression: Expression) -> Parameter:
    match as_form(expression, "an attribute").items:
        case (Atom(name), Atom("int" | "float" | "string" | "ints" | "tensor" as kind)):
            return Parameter(name, Kind(kind), True)
        case (Atom(name), Atom("int" | "float" | "string" as kind), Atom() as given):
            default: Attribute | None = given.string if kind == "string" else given.number
            if kind == "float" and isinstance(default, int):
                default = float(default)
            if isinstance(default, {"int": int, "float": float, "string": str}[kind]):
                return Parameter(name, Kind(kind), default=default)
    raise expression.place.error(
        "write (NAME int|float|string|ints|tensor), or add a default to the first three"
    )
