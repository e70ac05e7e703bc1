"""Values for attributes: usual ones, and each other one, so that no `...` passes over one untried."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from onnx import TensorProto

from eopt.ir.graph import Attribute
from eopt.ir.onnx.attribute_values import FLAGS, words_of
from eopt.ir.onnx.attributes import single
from eopt.ir.onnx.schemas import NEWEST, runtime_schemas
from eopt.ir.ops.random_data import DTYPES, USUAL_DTYPES
from eopt.ir.ops.records import RECORDS, record_of
from eopt.rules.checking.cases import Case
from eopt.rules.checking.extents import sizes_around
from eopt.rules.checking.landmarks import Number
from eopt.rules.language.operators import Kind, Parameter, Signature
from eopt.rules.language.rulebook import Rulebook

# No rule matches a node in training, and the runtime aborts on a wrong count of results.
_LEFT_OUT = "training_mode", "num_outputs"
_NAME_A_TYPE = "dtype", "output_dtype", "precision", "softmax_precision", "stash_type", "to"
_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT8
_ACTIVATIONS = "Relu", "Sigmoid", "Tanh"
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


def random_equation(choices: random.Random, operands: int) -> str:
    """For an Einsum: with diagonals, sums, ellipses, and results that are left implicit."""
    letters, dots = choices.sample("ijkl", choices.randint(2, 4)), "..." * (choices.random() < 0.2)
    terms = []
    for _ in range(operands):
        pick = choices.choices if choices.random() < 0.15 else choices.sample
        terms.append("".join(pick(letters, k=min(choices.choice([1, 2, 2, 2, 3]), len(letters)))))
    used = sorted(set("".join(terms)))
    result = "->" + dots + "".join(choices.sample(used, choices.randint(0, len(used))))
    return ",".join(dots + term for term in terms) + result * (choices.random() < 0.85)


def with_other_attributes(case: Case, book: Rulebook, numbers: Sequence[Number] = ()) -> Iterator[Case]:
    for index, node in enumerate(case.nodes):
        if not (signature := book.signature(node.op.kind)):
            continue
        for parameter in signature.parameters:
            own = node.op.get(parameter.name, parameter.default)
            for value in other_values(signature, parameter, own, numbers, _strings_of_users(book)):
                changed = replace(node, op=node.op.with_attributes(**{parameter.name: value}))
                yield replace(case, nodes=[*case.nodes[:index], changed, *case.nodes[index + 1 :]])


def other_values(
    signature: Signature,
    parameter: Parameter,
    own: object,
    numbers: Sequence[Number],
    strings: Iterable[str] = (),
) -> list[Attribute]:
    """What an attribute could be in place of `own`. `numbers` and `strings` are those that rules name."""
    if parameter.is_operand or parameter.name in _LEFT_OUT:
        return []
    values = _others(signature, parameter, own, numbers, strings)
    return [value for value in dict.fromkeys(values) if value != own]


def _others(
    signature: Signature, parameter: Parameter, own: object, numbers: Sequence[Number], strings: Iterable[str]
) -> Iterable[Attribute]:
    name, is_standard = parameter.name, "." not in signature.kind
    match parameter.kind:
        case Kind.INT if name in FLAGS:
            return 0, 1
        case Kind.INT if name in _NAME_A_TYPE:
            return DTYPES if name == "to" else _TYPES
        case Kind.INT:
            number = own if isinstance(own, int) else 0
            # Nothing checks the nodes of other operators first, and a kernel may divide by a count.
            is_signed = is_standard or "axis" in name or number < 0
            lower = (0, -1) if is_signed else (0,) * (parameter.default in (0, 1))
            return (
                1,
                2,
                number + 1,
                2 * number or 2,
                *lower,
                *sizes_around(numbers)[: 8 * signature.is_declared],
            )
        case Kind.FLOAT:
            named = (
                single(v) for n in numbers if isinstance(n, float) for v in (n / 2, n * 2) if 0 < v < 100
            )
            return 0.5, 2.0, *(() if name == "epsilon" else (-0.5, *named))
        case Kind.STRING if is_standard:
            return words_of(signature.kind, name)
        case Kind.STRING:
            return *strings, *_known_words(signature.kind, name) * signature.is_declared
        case Kind.INTS if isinstance(own, tuple) and own:
            return own[::-1], (own[0] + 1, *own[1:]), (*own[:-1], own[-1] + 1)
        case Kind.INTS:
            return _SOME_LISTS
    return ()


def _strings_of_users(book: Rulebook) -> list[str]:
    """Without the names of rules, which are most of a file's strings."""
    return sorted(book.strings - {rule.name for rule in book.rules})


@cache
def _known_words(kind: str, name: str) -> tuple[str, ...]:
    """What other operators take for an attribute of this name, and what the runtime's schema quotes."""
    words = [word for other in RECORDS for word in words_of(other, name)]
    if (schema := runtime_schemas().get(kind)) and name in schema.attributes:
        words += re.findall(r"[`'\"](\w+)[`'\"]", schema.attributes[name].description)
    return (*dict.fromkeys(words), *_ACTIVATIONS * ("activation" in name))
