"""Builds random cases that have the form of a rule's left side."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from eopt.ir.constants import KNOWN_ELEMENTS, Array, Constant
from eopt.ir.graph import Node, Op, TensorType
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.drafts import DrawnTensor, Misfit, Request
from eopt.ir.ops.random_data import DTYPES, USUAL_DTYPES, Data, converted, draw, dtype_of
from eopt.ir.ops.results import kept_results
from eopt.rules.checking.cases import Bench, Case, CaseInput
from eopt.rules.checking.extents import MAX_RANK, ShapeSupply
from eopt.rules.checking.pattern_draft import PatternDraft
from eopt.rules.checking.patterns import SYMBOLIC_SIZE, Hints, Pattern
from eopt.rules.engine import codec
from eopt.rules.language.operators import Signature
from eopt.rules.language.rulebook import Rulebook
from eopt.rules.language.terms import OUT, Call, Term, Variable

_FILLS = 0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 2.0, 0.5, 3.0, -0.5
_BOUNDS = {"value-least": np.maximum, "value-greatest": np.minimum}
_SYMBOLIC = frozenset({"value-symbol", "value-piece", "first-holder", SYMBOLIC_SIZE})


class CaseGenerator:
    """One attempt at a case. It raises `Misfit` if its choices do not fit together."""

    def __init__(
        self, book: Rulebook, bench: Bench, pattern: Pattern, choices: random.Random, exact: bool
    ) -> None:
        self.book, self.bench, self.pattern, self.choices = book, bench, pattern.at_edges(choices), choices
        self.extents = ShapeSupply(choices, pattern.numbers)
        named = [h.integer("layout-dtype") for h in pattern.hints.values()]
        rare = DTYPES * any("layout-dtype" in hints.asked for hints in pattern.hints.values())
        self.dtype = choices.choice([*USUAL_DTYPES, *rare, *[d for d in named if d in DTYPES] * 30])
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
        draft = PatternDraft(self, signature, term.arguments, self._hinted(self.pattern.of(term), request))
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
        if any(math.prod(result.static_shape or ()) > 4 * self.extents.most_elements for result in results):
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
        choices, request = self.choices, self._hinted(hints, request)
        dtype = request.dtype or self.dtype
        shape = self.extents.shape() if request.shape is None else request.shape
        if len(shape) > MAX_RANK or math.prod(shape) > self.extents.most_elements:
            raise Misfit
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
        if (length := hints.integer("value-length")) is not None and 0 <= length <= KNOWN_ELEMENTS:
            value = np.resize(value, length)
        if "value-fill" in hints.asked and (("value-fill",) in hints.equal or choices.random() < 0.8):
            near = [*hints.floats, sum(hints.floats) / len(hints.floats)] * 8 if hints.floats else []
            fill = float(hints.equal.get(("value-fill",), choices.choice([*near, *_FILLS])))
            signed = fill or choices.choice([0.0, -0.0])
            value = converted(np.full(value.shape, signed), dtype_of(value))
        if "value-counts-up" in hints.asked and choices.random() < 0.8:
            value = np.arange(value.size).reshape(value.shape).astype(value.dtype)
        for (name, *place), item in hints.equal.items() if value.size else ():
            if name in _BOUNDS:
                value = np.array(_BOUNDS[str(name)](value, converted(item, dtype_of(value))))
            if name in _BOUNDS or name == "value-item":
                at = place[0] if place and isinstance(place[0], int) else choices.randrange(value.size)
                if 0 <= at < value.size:
                    value.flat[at] = converted(item, dtype_of(value))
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

    def _hinted(self, hints: Hints, request: Request) -> Request:
        if not hints.equal or request.value is not None:
            return request
        shape, rank = request.shape, hints.integer("shape-rank")
        if rank is not None and 0 <= rank <= MAX_RANK and (shape is None or len(shape) != rank):
            shape = (*self.extents.shape([rank]), *(shape or ()))[-rank:] if rank else ()
        sizes = list(self.extents.shape() if shape is None else shape)
        if (count := hints.integer("shape-size")) is not None and count >= 0:
            sizes = self._with_elements(sizes, count)
        some_axis = self.choices.choice([len(sizes) - 1, *range(len(sizes))])
        for axis in range(len(sizes)):
            size = hints.integer("shape-dim", axis)
            size = hints.integer("shape-dim", "?") if size is None and axis == some_axis else size
            if size is not None and 0 <= size <= self.extents.most_elements:
                sizes[axis] = size
        dtype = hints.integer("layout-dtype")
        return replace(
            request, dtype=dtype if dtype and dtype in DTYPES else request.dtype, shape=tuple(sizes)
        )

    def _with_elements(self, shape: Sequence[int], count: int) -> list[int]:
        """Keeps what it can of the shape, and puts the rest of the count on one axis."""
        if count > self.extents.most_elements:
            raise Misfit
        sizes = []
        for size in shape:
            sizes.append(math.gcd(size or 1, count))
            count //= sizes[-1]
        if sizes:
            sizes[self.choices.randrange(len(sizes))] *= count
        return sizes
