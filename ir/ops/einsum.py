"""Einsum, which the runtime runs as transposes and products, two operands at a time."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from eopt.ir.elements import byte_size
from eopt.ir.graph import Op, Shape, TensorType
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.products import EFFORT_PER_MATRIX
from eopt.ir.ops.records import Operator, Shapes, Types, record, record_of
from eopt.ir.ops.site import Site, broadcast, require
from eopt.ir.shapes.dims import Dim

_EQUATIONS = (
    "ij,jk->ik",
    "bij,bjk->bik",
    "bhqd,bhkd->bhqk",
    "ij->ji",
    "bij->bi",
    "ii->i",
    "...ij,...jk->...ik",
    "bqhd,bkhd->bhqk",
    "bhqk,bkhd->bqhd",
    "ijk,ik->ij",
    "ijk,jk->ki",
    "ij,jk,kl->il",
)


_EFFORT_PER_CALL = 450_000  # it works out its steps on every run


class _Steps(NamedTuple):
    """The most elements that the runtime holds beside the result, and what it multiplies."""

    held: int
    multiply_adds: int
    matrices: int


def _lettered(equation: str, inputs: Types) -> tuple[list[dict[str, int]], str]:
    """Each operand's sizes by letter, and the result's letters. Digits stand for the axes of an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = [
        len(tensor.sizes) - len(term.replace("...", "")) for term, tensor in zip(terms, inputs, strict=True)
    ]
    dots = string.digits[: max(spare)]
    operands = [
        dict(zip(term.replace("...", dots[len(dots) - count :]), tensor.sizes, strict=True))
        for term, tensor, count in zip(terms, inputs, spare, strict=True)
    ]
    once = "".join(
        sorted(letter for letter, count in Counter(given).items() if letter.isalpha() and count == 1)
    )
    return operands, result.replace("...", dots) if arrow else dots + once


def _steps(op: Op, inputs: Types) -> _Steps:
    operands, wanted = _lettered(op.get("equation"), inputs)
    # Every tensor gets all the letters, in this order. One that needs another order is copied.
    order = sorted(dict.fromkeys(letter for sizes in operands for letter in sizes), key=str.isalpha)

    def copied(sizes: Mapping[str, int], letters: Iterable[str], into: Iterable[str] = order) -> int:
        letters = list(letters)
        return 0 if letters == [letter for letter in into if letter in letters] else math.prod(sizes.values())

    kept = sum(copied(sizes, sizes) for sizes in operands)
    last_use = {letter: index for index, sizes in enumerate(operands, 1) for letter in sizes}
    left = {k: size for k, size in operands[0].items() if k in wanted or last_use[k] > 1}
    own = math.prod(left.values()) if left != operands[0] else 0
    held, multiply_adds, matrices, letters = own, 0, 0, order
    for index, given in enumerate(operands[1:], 2):
        summed = [k for k in order if k not in wanted and last_use[k] == index]
        # What only this operand has is summed first.
        right = {k: size for k, size in given.items() if k in left or k not in summed}
        both = [k for k in order if k not in summed and left.get(k, 1) > 1 and right.get(k, 1) > 1]
        rows = [k for k in order if k not in summed + both and left.get(k, 1) > 1]
        columns = [k for k in order if k not in summed + both + rows]
        sizes = {k: max(left.get(k, 1), right.get(k, 1)) for k in order}
        letters, made = both + rows + summed + columns, {k: sizes[k] for k in both + rows + columns}
        own += (
            copied(left, letters) + copied(right, both + summed + columns + rows) + math.prod(made.values())
        )
        multiply_adds += math.prod(sizes.values())
        matrices += math.prod(sizes[k] for k in both)
        last = copied(made, [k for k in letters if k in wanted], wanted) if index == len(operands) else 0
        held, left, own = max(held, own + last), made, math.prod(made.values())
    if len(operands) == 1:
        held += copied(left, [k for k in order if k in wanted], wanted)
    return _Steps(kept + held, multiply_adds, matrices)


@record("Einsum-28", attributes="equation")
class Einsum(Operator):
    def shape(self, site: Site) -> Shapes:
        operands, arrow, result = site.op.get("equation").replace(" ", "").replace("...", ".").partition("->")
        sizes: dict[str, Shape] = {}
        for labels, shape in zip(operands.split(","), site.shapes(), strict=True):
            spare = len(shape) - len(labels.replace(".", ""))
            require(spare == 0 or (spare > 0 and "." in labels))
            for label in labels:
                width = spare if label == "." else 1
                sizes[label], shape = broadcast(sizes.get(label, ()), shape[:width]), shape[width:]
        if not arrow:
            result = "".join(sorted(label for label in sizes if label == "." or operands.count(label) == 1))
        found: list[Dim] = [dim for label in result for dim in ({".": ()} | sizes)[label]]
        return tuple(found)

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return max(_steps(op, inputs).multiply_adds, elements)

    def overhead(self, op: Op, inputs: Types, result: TensorType, has_stored_weight: bool) -> float:
        steps = _steps(op, inputs)
        return (
            _EFFORT_PER_CALL + EFFORT_PER_MATRIX * steps.matrices + record_of("Transpose").effort * steps.held
        )

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        return byte_size(result.dtype, _steps(op, inputs).held)

    def draw(self, draft: Draft) -> None:
        members = draft.members()
        equation = draft.attribute("equation", *(e for e in _EQUATIONS if e.count(",") + 1 == len(members)))
        sizes: dict[str, int] = {}
        for member, letters in zip(
            members, equation.replace(" ", "").partition("->")[0].split(","), strict=True
        ):
            shape = [sizes.setdefault(letter, draft.shape([1])[0]) for letter in letters.replace("...", ".")]
            member(Request(draft.dtype, tuple(draft.choices.choice([s] * 9 + [1]) for s in shape)))
