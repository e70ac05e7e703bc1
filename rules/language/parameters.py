"""What may stand for one parameter of an operator, and what does where a rule leaves it out."""

from __future__ import annotations

from dataclasses import replace

from eopt.ir.onnx.attributes import single
from eopt.rules.language.equations import common_spelling
from eopt.rules.language.operators import NO_INT, Kind, Parameter, Signature, standard_names, string_code
from eopt.rules.language.rulebook import Rulebook
from eopt.rules.language.syntax import Atom, Expression, Form
from eopt.rules.language.terms import ABSENT, Call, Term


def require_kind(signature: Signature, parameter: Parameter, given: Expression) -> None:
    """Tells apart what shares a sort: a list from a tensor, and a string from an integer."""
    is_needed = (
        parameter.required and not signature.is_declared
    )  # a declaration does not say what is optional
    if is_needed and isinstance(given, Atom) and given.text == "none":
        raise given.place.error(f"{signature.kind} needs its {parameter.name}; write {signature}")
    if isinstance(given, Form):
        is_tensor = given.head in standard_names() or given.head == "ints"
        fits = not is_tensor if parameter.kind is Kind.OPERANDS else given.head != "list"
    else:
        fits = (given.number if parameter.kind is Kind.STRING else given.string) is None
    if not fits:
        wanted = (
            f"{parameter.name} is {'an' if parameter.kind.value[0] in 'io' else 'a'} {parameter.kind.value}"
        )
        raise given.place.error(
            f"{signature.kind}'s {wanted.replace('an ints', 'a vector')}; write {signature}"
        )


def respelled(signature: Signature, given: Expression, book: Rulebook) -> Expression:
    """An Einsum's equation as the e-graph spells it. Any other argument stays as it is."""
    if signature.kind != "Einsum" or not isinstance(given, Atom) or given.string is None:
        return given
    book.strings.add(equation := common_spelling(given.string, book.strings))
    return given if equation == given.string else replace(given, text=f'"{equation}"')


def default_term(parameter: Parameter) -> Term:
    match parameter.default:
        case str(text):
            return string_code(text)
        case float(number):
            return single(number)
        case int(number):
            return number
    return {Kind.INT: NO_INT, Kind.STRING: NO_INT, Kind.FLOAT: float(NO_INT)}.get(
        parameter.kind, Call(ABSENT)
    )
