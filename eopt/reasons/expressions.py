"""E-nodes and their prices as text."""

from __future__ import annotations

from collections.abc import Callable

from eopt.ir.egraph import OMITTED, Apply, EGraph, ENode, Given, Pick, Stored
from eopt.ir.graph import Op
from eopt.ir.host.units import format_bytes
from eopt.ir.onnx.schemas import canonical

_SHOWN_ELEMENTS = 8


def expression(node: ENode | None, egraph: EGraph, depth: int = 2) -> str:
    """Operands that the model has no name for are spelled out, to this depth."""

    def operand(number: int) -> str:
        eclass = egraph.classes[number]
        if eclass.names or not depth or not eclass.nodes or small_value(number, egraph):
            return small_value(number, egraph) or name_of(number, egraph)
        return expression(eclass.nodes[0], egraph, depth - 1)

    return written(node, operand)


def written(node: ENode | None, operand: Callable[[int], str]) -> str:
    match node:
        case Given(name):
            return f"the input {name}"
        case Stored(constant):
            return f"a stored constant of {format_bytes(constant.nbytes)}"
        case Pick(bundle, index):
            return f"result {index} of {operand(bundle)}"
        case Apply(op, operands):
            defaults = canonical(Op(op.name, domain=op.domain)).attributes
            plain = [
                a for a in op.attributes if a not in defaults and isinstance(a[1], int | float | str | tuple)
            ]
            given = ("none" if number == OMITTED else operand(number) for number in operands)
            return f"{op.kind}({', '.join([*given, *(f'{key}={value!r}' for key, value in plain)])})"
    return "fold it, and store the result"


def small_value(number: int, egraph: EGraph) -> str:
    known = next((tensor.constant for tensor in egraph.classes[number].types), None)
    return str(known.array().tolist()) if known and known.size <= _SHOWN_ELEMENTS else ""


def name_of(number: int, egraph: EGraph) -> str:
    eclass = egraph.classes[number]
    return eclass.names[0] if eclass.names else " and ".join(map(str, eclass.types))


def in_millionths(cost: float) -> str:
    """Of the score, in which a node's share is small."""
    return f"{cost * 1e6:,.3f}"
