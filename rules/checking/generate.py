"""Builds random cases that have the form of a rule's left side."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from eopt.ir.constants import Array, Constant
from eopt.ir.graph import Attribute, Node, Op, TensorType
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.drafts import USUAL_RANKS, Draft, DrawnTensor, Misfit, Request
from eopt.ir.ops.random_data import DTYPES, USUAL_DTYPES, Data, converted, draw, dtype_of
from eopt.ir.ops.records import record_of
from eopt.ir.ops.results import kept_results
from eopt.rules.checking.attributes import proposals
from eopt.rules.checking.cases import Bench, Case, CaseInput
from eopt.rules.checking.patterns import Hints, Pattern
from eopt.rules.engine import codec
from eopt.rules.language.operators import NO_INT, Kind, Parameter, Signature, string_code
from eopt.rules.language.rulebook import Rulebook
from eopt.rules.language.terms import ABSENT, CONS, NIL, OUT, Call, Term, Variable

# A case takes its sizes from one of these. With few, sizes agree by chance, as guards often need.
PALETTES = (2,), (2,), (3,), (1, 2), (1, 2), (2, 3), (2, 3), (1, 2, 3), (2, 3, 4), (1, 2, 4, 6), (0, 1, 2)

_FILLS = 0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 2.0, 0.5, 3.0
_SYMBOLIC = frozenset({"value-symbol", "value-piece", "first-holder"})
_ABSENT = Call(ABSENT)


class CaseGenerator:
    """One attempt at a case. It raises `Misfit` if its choices do not fit together."""

    def __init__(
        self, book: Rulebook, bench: Bench, pattern: Pattern, choices: random.Random, exact: bool
    ) -> None:
        self.book, self.bench, self.pattern, self.choices = book, bench, pattern, choices
        self.palette = choices.choice(PALETTES)
        named = [h.integer("layout-dtype") for h in pattern.hints.values()]
        self.dtype = choices.choice([*USUAL_DTYPES, *[dtype for dtype in named if dtype in DTYPES] * 20])
        self.bound: dict[Term, Any] = {}
        self.needs_symbols = any(not _SYMBOLIC.isdisjoint(hints.asked) for hints in pattern.hints.values())
        self._data = (
            [Data.PLAIN] * 4 + [Data.POSITIVE] * 2 + [Data.TIES] + [Data.SPECIAL, Data.EXTREME] * exact
        )
        self._arrays = np.random.default_rng(choices.getrandbits(32))
        self._inputs: dict[str, CaseInput] = {}
        self._constants: dict[str, Array] = {}
        self._nodes: list[Node] = []

    def case(self) -> Case:
        for root in self.pattern.roots:
            self._bound_to(root, Request())
        if not self.pattern.roots:  # a rule about any tensor: sizes, computed in two ways
            shape = self._leaf(Hints(), Request(), "x", may_be_constant=False).shape
            sizes = [self.choices.choice([*shape, 1]) for _ in range(self.choices.randint(1, 3))]
            self._computed_sizes(sizes)
            self._computed_sizes(sizes)
        return Case(self._inputs, self._constants, self._nodes)

    def shape(self, ranks: Sequence[int] = USUAL_RANKS) -> tuple[int, ...]:
        return tuple(self.choices.choices(self.palette, k=self.choices.choice(ranks)))

    def tensor(self, term: Term, request: Request) -> DrawnTensor:
        found = self._bound_to(term, request)
        if isinstance(found, tuple) and all(isinstance(item, int) for item in found):  # first an attribute
            return self._constant(np.array(found, np.int64), "c")
        if not isinstance(found, DrawnTensor):
            raise Misfit
        return found

    def _bound_to(self, term: Term, request: Request) -> Any:
        if term not in self.bound:
            self.bound[term] = self._built(term, request)
        return self.bound[term]

    def _built(self, term: Term, request: Request) -> DrawnTensor | list[DrawnTensor]:
        if isinstance(term, Variable):
            stem = term.name.partition(".")[0].lstrip("?")
            return self._leaf(
                self.pattern.of(term), request, stem if stem.isalnum() and stem[0].isalpha() else "v"
            )
        if isinstance(term, Call) and term.head == OUT:
            bundle, index = term.arguments
            results = self._bound_to(bundle, request)
            if not isinstance(results, list):
                raise Misfit
            if not isinstance(index, int):
                index = self.bound.setdefault(index, self.choices.randrange(len(results)))
            if not isinstance(index, int) or not 0 <= index < len(results):
                raise Misfit
            return results[index]  # type: ignore[no-any-return]
        if not isinstance(term, Call) or not (signature := self.book.signature_of_table(term.head)):
            raise Misfit
        draft = _PatternDraft(self, signature, term.arguments, _hinted(self, self.pattern.of(term), request))
        results = self._node(*draft.completed(), signature)
        return results if signature.bundles else results[0]

    def _node(
        self, op: Op, operands: Sequence[DrawnTensor | None], signature: Signature | None = None
    ) -> list[DrawnTensor]:
        types = [operand.type if operand else None for operand in operands]
        count = codec.results_of_term(signature, op, types) if signature else 1
        count = count and len(kept_results(op, types, (True,) * count))
        results = self.bench.inference.node(op, types, (True,) * count) if count else None
        if not results or not codec.is_writable(op, types, self.bench.opsets):
            raise Misfit
        if not self.bench.evaluator.supports(
            op, [t.dtype if t else 0 for t in types], [t.dtype for t in results]
        ):
            raise Misfit
        stem = f"{op.name.lower()}{len(self._nodes) or ''}"
        made = [
            DrawnTensor(f"{stem}_{index}" if index else stem, result) for index, result in enumerate(results)
        ]
        self._nodes.append(
            Node(op, tuple(t.name if t else "" for t in operands), tuple(t.name for t in made))
        )
        return made

    def _name(self, stem: str) -> str:
        taken = stem in self._inputs or stem in self._constants or self.book.signature(stem.capitalize())
        return f"{stem}_{len(self._inputs) + len(self._constants)}" if taken else stem

    def _constant(self, value: Array, stem: str) -> DrawnTensor:
        self._constants[name := self._name(stem)] = value
        return DrawnTensor(name, self.bench.inference.constant(Constant.of(value)))

    def _leaf(self, hints: Hints, request: Request, stem: str, may_be_constant: bool = True) -> DrawnTensor:
        choices, request = self.choices, _hinted(self, hints, request)
        dtype = request.dtype or self.dtype
        shape = self.shape() if request.shape is None else request.shape
        needs_value = any(asked.startswith("value-") or asked == "constant" for asked in hints.asked)
        value = self.value(hints, replace(request, dtype=dtype, shape=shape))
        is_sizes = request.value is not None and request.is_sizes and value.ndim == 1 and value.size
        if is_sizes and choices.random() < (0.9 if hints.asked & _SYMBOLIC else 0.25 * (not needs_value)):
            return self._computed_sizes(value.tolist())
        if may_be_constant and choices.random() < (
            1 if needs_value else 0.25 if request.value is None else 0.9
        ):
            return self._constant(value, stem)
        name = self._name(stem)
        self._inputs[name] = CaseInput(dtype_of(value), value.shape, None if request.value is None else value)
        if request.value is not None:  # what is built on it needs its value
            return DrawnTensor(name, self.bench.inference.constant(Constant.of(value)))
        return DrawnTensor(name, TensorType(dtype_of(value), value.shape))

    def value(self, hints: Hints, request: Request) -> Array:
        """What the operator wants, changed to what the rule's conditions ask for."""
        choices, shape = self.choices, request.shape or ()
        if request.value is not None:
            value = np.array(request.value)
        elif choices.random() < 0.25:
            value = converted(np.full(shape, choices.choice(_FILLS)), request.dtype)
        else:
            value = draw(self._arrays, request.dtype, shape, choices.choice(self._data))
        if (length := hints.integer("value-length")) is not None and 0 <= length <= 8:
            value = np.resize(value, length)
        if "value-fill" in hints.asked and (("value-fill",) in hints.equal or choices.random() < 0.8):
            near = [*hints.floats, sum(hints.floats) / len(hints.floats)] * 8 if hints.floats else []
            fill = float(hints.equal.get(("value-fill",), choices.choice([*near, *_FILLS])))
            signed = fill or choices.choice([0.0, -0.0])
            value = converted(np.full(value.shape, signed), dtype_of(value))
        if "value-counts-up" in hints.asked and choices.random() < 0.8:
            value = np.arange(value.size).reshape(value.shape).astype(value.dtype)
        for key, item in hints.equal.items():
            if key[0] == "value-item" and isinstance(key[1], int) and 0 <= key[1] < value.size:
                value.flat[key[1]] = converted(item, dtype_of(value))
        return value

    def _computed_sizes(self, sizes: Sequence[int]) -> DrawnTensor:
        """The vector as exporters write it: sizes read from the inputs, and constants between them."""
        pieces = []
        for size in sizes:
            holders = [
                (n, axis) for n, i in self._inputs.items() for axis, d in enumerate(i.shape) if d == size
            ]
            if holders and self.choices.random() < 0.7:
                name, axis = self.choices.choice(holders)
                given = self._inputs[name]
                source = DrawnTensor(name, TensorType(given.dtype, tuple(map(int, given.shape))))
                shape = self._node(canonical(Op("Shape")), [source])[0]
                is_scalar = self.choices.random() < 0.5
                index = self._constant(np.array(axis if is_scalar else [axis]), "axis")
                piece = self._node(Op.of("Gather", axis=0), [shape, index])[0]
                if is_scalar:
                    piece = self._node(Op("Unsqueeze"), [piece, self._constant(np.array([0]), "axes")])[0]
                pieces.append(piece)
            else:
                pieces.append(self._constant(np.array([size]), "length"))
        self.needs_symbols = True
        return self._node(Op.of("Concat", axis=0), pieces)[0]


def _hinted(builder: CaseGenerator, hints: Hints, request: Request) -> Request:
    if not hints.equal or request.value is not None:
        return request
    shape, rank = request.shape, hints.integer("shape-rank")
    if rank is not None and 0 <= rank <= 6 and (shape is None or len(shape) != rank):
        shape = (*builder.shape([rank]), *(shape or ()))[-rank:] if rank else ()
    shape = builder.shape() if shape is None else shape
    if hints.integer("shape-size") == 1:
        shape = (1,) * len(shape)
    sizes = [hints.integer("shape-dim", axis) for axis in range(len(shape))]
    shape = tuple(
        old if new is None or not 0 <= new <= 64 else new for old, new in zip(shape, sizes, strict=True)
    )
    dtype = hints.integer("layout-dtype")
    return replace(request, dtype=dtype if dtype and dtype in DTYPES else request.dtype, shape=shape)


class _PatternDraft(Draft):
    """One operator of the pattern while its record fills it in."""

    def __init__(
        self, builder: CaseGenerator, signature: Signature, terms: Sequence[Term], request: Request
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
        self._operands: dict[int, list[DrawnTensor | None]] = {}
        self._attributes: dict[str, Attribute | None] = {}

    def completed(self) -> tuple[Op, list[DrawnTensor | None]]:
        """Lets the record draw the node, and fills in what that leaves open."""
        known = record_of(self.op.kind)
        self.fill_in(known.draw, known.valid_with)
        for slot, parameter in enumerate(self.signature.parameters):
            if not parameter.is_operand:
                self.attribute(parameter.name, *proposals(self.op.kind, parameter))
            elif slot not in self._operands:
                self.operand(slot, Request(self.allowed_dtype(slot, self.dtype), ()), chance=0)
        given = {name: value for name, value in self._attributes.items() if value is not None}
        operands = [operand for _, slot in sorted(self._operands.items()) for operand in slot]
        while operands and operands[-1] is None:
            operands.pop()
        return canonical(self.op.with_attributes(**given)), operands

    def shape(self, ranks: Sequence[int] = USUAL_RANKS) -> tuple[int, ...]:
        return self._builder.shape(ranks)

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
        return [partial(self._member, member) for member in members]

    def _member(self, term: Term, request: Request) -> DrawnTensor:
        self._operands.setdefault(0, []).append(tensor := self._builder.tensor(term, request))
        return tensor

    def attribute(self, name: str, *proposals: Attribute | None) -> Any:
        if name not in self._attributes and name in self._terms:
            parameter = next(p for p in self.signature.parameters if p.name == name)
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
        if (near := builder.pattern.literals.get(term)) and self.choices.random() < 0.5:
            return self.choices.choice(near) + self.choices.choice([-1, 0, 1]) * (parameter.kind is Kind.INT)
        return proposal


_LAYOUT = frozenset({"layout", "layout-dtype", "layout-shape", "shape-rank", "shape-dim", "shape-size"})
