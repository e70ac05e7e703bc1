"""Values for attributes: usual ones, and each other one, so that no `...` passes over one untried."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from onnx import TensorProto

from eopt.ir.graph import Attribute
from eopt.ir.onnx.attribute_values import FLAGS, words_of
from eopt.ir.onnx.schemas import NEWEST
from eopt.ir.ops.random_data import DTYPES, USUAL_DTYPES
from eopt.ir.ops.records import record_of
from eopt.rules.checking.cases import Case
from eopt.rules.language.operators import Kind, Parameter
from eopt.rules.language.rulebook import Rulebook

# No rule matches a node in training, and the runtime aborts on a wrong count of results.
_LEFT_OUT = "training_mode", "num_outputs"
_NAME_A_TYPE = "dtype", "output_dtype", "precision", "softmax_precision", "stash_type", "to"
_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT8
_SOME_LISTS = (0,), (1,), (2,), (1, 1), (2, 2), (0, 1), (1, 1, 1, 1)


def proposals(kind: str, parameter: Parameter) -> Sequence[Attribute | None]:
    """For an attribute that the operator's record leaves open."""
    name, default = parameter.name, parameter.default
    if name == "to":
        return (*USUAL_DTYPES, *DTYPES, *DTYPES)
    if parameter.kind is Kind.FLOAT:
        return (default or 1e-5, 0.01) if name == "epsilon" else (default or 1.0, default or 1.0, 0.5, 2.0)
    if parameter.kind is Kind.INT and name in FLAGS and name not in _LEFT_OUT:
        return default, 0, 1
    if parameter.kind is Kind.INT and parameter.required:
        return 1, 2
    current = (word for word, opsets in record_of(kind).words.get(name, {}).items() if NEWEST in opsets)
    return (*current, *[default] * (not parameter.required)) or (None,)


def with_other_attributes(case: Case, book: Rulebook) -> Iterator[Case]:
    for index, node in enumerate(case.nodes):
        signature = book.signature(node.op.kind)
        for parameter in signature.parameters if signature else ():
            if parameter.is_operand or parameter.name in _LEFT_OUT:
                continue
            own = node.op.get(parameter.name, parameter.default)
            for value in dict.fromkeys(_others(node.op.kind, parameter, own, sorted(book.strings))):
                changed = replace(node, op=node.op.with_attributes(**{parameter.name: value}))
                if value != own:
                    yield replace(case, nodes=[*case.nodes[:index], changed, *case.nodes[index + 1 :]])


def _others(kind: str, parameter: Parameter, own: object, strings: Sequence[str]) -> Iterable[Attribute]:
    is_standard = "." not in kind
    match parameter.kind:
        case Kind.INT if parameter.name in FLAGS:
            return 0, 1
        case Kind.INT if parameter.name in _NAME_A_TYPE:
            return _TYPES
        case Kind.INT:
            number = own if isinstance(own, int) else 0
            # Nothing checks the nodes of a user's operator first, and a kernel may divide by a count.
            lower = (0, -1) if is_standard else (0,) * (parameter.default == 1)
            return 1, number + 1, 2 * number or 2, *lower
        case Kind.FLOAT:
            return 0.5, 2.0
        case Kind.STRING:
            return words_of(kind, parameter.name) if is_standard else strings
        case Kind.INTS if isinstance(own, tuple) and own:
            return own[::-1], (own[0] + 1, *own[1:]), (*own[:-1], own[-1] + 1)
        case Kind.INTS:
            return _SOME_LISTS
    return ()
