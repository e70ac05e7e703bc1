"""One operator of a rule's left side, while its record fills it in."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from eopt.ir.constants import Array, Constant
from eopt.ir.graph import Attribute, Op
from eopt.ir.onnx.attribute_values import FLAGS
from eopt.ir.onnx.attributes import single
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.drafts import USUAL_RANKS, Draft, DrawnTensor, Misfit, Request
from eopt.ir.ops.records import record_of
from eopt.rules.checking.attributes import other_values, proposals, random_equation
from eopt.rules.checking.extents import ShapeSupply
from eopt.rules.checking.patterns import Hints, Pattern
from eopt.rules.engine import codec
from eopt.rules.language.operators import NO_INT, Kind, Parameter, Signature, string_code
from eopt.rules.language.rulebook import Rulebook
from eopt.rules.language.terms import ABSENT, CONS, NIL, Call, Term, Variable

_ABSENT = Call(ABSENT)
_LAYOUT = frozenset({"layout", "layout-dtype", "layout-shape", "shape-rank", "shape-dim", "shape-size"})
# The chance that an attribute which the record leaves open takes any value at all.
_UNUSUAL = 0.08


class CaseUnderway(Protocol):
    """The case that the node is part of. `bound` has what stands for each term so far."""

    book: Rulebook
    pattern: Pattern
    choices: random.Random
    extents: ShapeSupply
    dtype: int
    bound: dict[Term, Any]

    def tensor(self, term: Term, request: Request) -> DrawnTensor: ...

    def value(self, hints: Hints, request: Request) -> Array: ...


class PatternDraft(Draft):
    def __init__(
        self, builder: CaseUnderway, signature: Signature, terms: Sequence[Term], request: Request
    ) -> None:
        self._builder, self.signature, self.request = builder, signature, request
        self.choices, self.dtype, self.op = (
            builder.choices,
            builder.dtype,
            Op(signature.name, domain=signature.domain),
        )
        self.arity = sum(parameter.is_operand for parameter in signature.parameters)
        self.is_variadic = bool(self.arity) and signature.parameters[0].kind is Kind.OPERANDS
        self._terms = {
            parameter.name: term for parameter, term in zip(signature.parameters, terms, strict=True)
        }
        self._member_count = 0
        self._operands: dict[int, list[DrawnTensor | None]] = {}
        self._attributes: dict[str, Attribute | None] = {}

    def completed(self) -> tuple[Op, list[DrawnTensor | None]]:
        """Lets the record draw the node, and fills in what that leaves open."""
        known = record_of(self.op.kind)
        self.fill_in(known.draw, known.valid_with)
        for slot, parameter in enumerate(self.signature.parameters):
            if not parameter.is_operand:
                self.attribute(parameter.name, *self._proposals(parameter))
            elif slot not in self._operands:
                self.operand(slot, Request(self.allowed_dtype(slot, self.dtype), ()), chance=0)
        given = {name: value for name, value in self._attributes.items() if value is not None}
        operands = [operand for _, slot in sorted(self._operands.items()) for operand in slot]
        while operands and operands[-1] is None:
            operands.pop()
        return canonical(self.op.with_attributes(**given)), operands

    def _proposals(self, parameter: Parameter) -> Sequence[Attribute | None]:
        builder, usual = self._builder, proposals(self.op.kind, parameter)
        if self.choices.random() >= _UNUSUAL:
            return usual
        return other_values(self.signature, parameter, parameter.default, builder.pattern.numbers) or usual

    def shape(self, ranks: Sequence[int] = USUAL_RANKS) -> tuple[int, ...]:
        return self._builder.extents.shape(ranks)

    def first(self, ranks: Sequence[int] = (), shape: Sequence[int] | None = None) -> DrawnTensor:
        wanted = self.request.shape if shape is None else shape
        is_higher = len(set(ranks)) > 1 and len(wanted or ()) > max(ranks)
        return super().first(() if is_higher else ranks, shape)

    def image_shape(self) -> tuple[int, ...]:
        extents, shape = self._builder.extents, super().image_shape()
        if extents.takes_more_axes():
            shape = (*shape[:2], *self.choices.choices([2, 3, 4, 5], k=self.choices.choice([3, 3, 4])))
        return extents.stretched(shape)

    def has_attribute(self, name: str) -> bool:
        return name in self._terms

    def operand(self, slot: int, request: Request, chance: float = 0.6) -> DrawnTensor | None:
        if slot >= self.arity:  # a user's declaration may leave out the last operands
            return None
        builder, parameter = self._builder, self.signature.parameters[slot]
        if slot not in self._operands:
            term = self._terms[parameter.name]
            is_free = isinstance(term, Variable) and term not in builder.bound
            if is_free and not parameter.required and not builder.pattern.of(term).asked - _LAYOUT:
                chance = max(chance, 0.8 * bool(builder.pattern.of(term).asked))
                if self.choices.random() >= chance:
                    builder.bound[term] = None
            absent = term == _ABSENT or builder.bound.get(term, 0) is None
            self._operands[slot] = [None if absent else builder.tensor(term, request)]
        return self._operands[slot][0]

    def members(self) -> list[Callable[[Request], DrawnTensor]]:
        term, members = self._terms[self.signature.parameters[0].name], []
        while isinstance(term, Call) and term.head == CONS:
            members.append(term.arguments[0])
            term = term.arguments[1]
        if term != Call(NIL):
            count = self.choices.choice([0, 1, 1, 2] if members else [1, 2, 2, 3])
            rest = [Variable(f"x{index}.{term}") for index in range(count)]
            if not isinstance(known := self._builder.bound.setdefault(term, rest), list):
                raise Misfit
            members += known
        self._member_count = len(members)
        return [partial(self._member, member) for member in members]

    def _member(self, term: Term, request: Request) -> DrawnTensor:
        self._operands.setdefault(0, []).append(tensor := self._builder.tensor(term, request))
        return tensor

    def attribute(self, name: str, *proposals: Attribute | None) -> Any:
        if name not in self._attributes and name in self._terms:
            parameter = next(p for p in self.signature.parameters if p.name == name)
            if self.op.kind == "Einsum" and self.choices.random() < 0.7:  # rules may ask for any letters
                proposals = (random_equation(self.choices, self._member_count),)
            self._attributes[name] = self._attribute(parameter, self.choices.choice(proposals))
        return self._attributes.get(name)

    def _attribute(self, parameter: Parameter, proposal: Attribute | None) -> Attribute | None:
        builder, term = self._builder, self._terms[parameter.name]
        if isinstance(term, Variable):
            if term not in builder.bound:
                builder.bound[term] = self._chosen(parameter, term, proposal)
            value = builder.bound[term]
        else:
            value = term if isinstance(term, int | float) else None
        if isinstance(value, DrawnTensor):
            value = value.type.constant if parameter.kind is Kind.TENSOR else codec.as_int_list(value.type)
        if isinstance(value, int | float) and value == type(value)(NO_INT):
            return None
        if parameter.kind is Kind.STRING and isinstance(value, int):
            texts = [*builder.book.strings, str(parameter.default)]
            return next((text for text in texts if string_code(text) == value), None)
        if isinstance(value, list):
            raise Misfit
        return value  # type: ignore[no-any-return]

    def _chosen(self, parameter: Parameter, term: Variable, proposal: Attribute | None) -> Attribute | None:
        builder = self._builder
        hints = builder.pattern.of(term)
        if parameter.kind is Kind.INTS and hints.asked:
            request = Request.of(proposal if isinstance(proposal, tuple) else (1,))
            return tuple(builder.value(hints, request).tolist()) if proposal or hints.equal else None
        if isinstance(proposal, Constant) and hints.asked:
            return Constant.of(builder.value(hints, Request(proposal.dtype, proposal.shape)))
        if parameter.kind in (Kind.INT, Kind.FLOAT) and parameter.name not in FLAGS:
            guards = builder.pattern.guards
            edges = guards.edges(term, parameter.kind is Kind.FLOAT)
            is_fine = bool(edges) and isinstance(proposal, int | float) and guards.allow(term, proposal)
            if edges and self.choices.random() < (0.25 if is_fine else 0.7):
                edge = self.choices.choice(edges)
                return single(edge) if parameter.kind is Kind.FLOAT else edge
        return proposal
