"""Tells the e-graph what is known about each class: its type, its shape and its value."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from itertools import pairwise

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Constant, Pool
from eopt.ir.elements import BITS
from eopt.ir.graph import Op, Shape, TensorType
from eopt.ir.shapes.dims import Dim, product
from eopt.rules.engine.database import Database
from eopt.rules.language.equations import common_spelling, equations_among, letter_facts
from eopt.rules.language.operators import string_code

# Merged classes keep the lowest layout and value, so the less informative are numbered from here.
_VAGUE = 1 << 40
_UNORDERED = TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128


class FactLoader:
    def __init__(self, database: Database, pool: Pool) -> None:
        self._add, self._pool = database.add, pool
        self._symbols: dict[Dim, int] = {}
        self._shapes: dict[Shape, int] = {}
        self._layouts: dict[tuple[int, Shape | None], int] = {}
        self._values: dict[Hashable, int] = {}
        self._strings, self._equations = database.book.strings, set[str]()

    def describe_setting(self, opsets: Mapping[str, int]) -> None:
        """What holds whatever the graph: the opsets, and the letters of the equations that rules write."""
        for domain, version in opsets.items():
            self._add("t.eopt/opset-of", string_code(domain), version)
        for equation in equations_among(self._strings):
            self._describe_equation(equation)

    def respelled(self, op: Op) -> Op:
        """The operator as rules see it, which for an Einsum is with one spelling for each contraction."""
        if op.kind != "Einsum" or not isinstance(given := op.get("equation"), str):
            return op
        self._describe_equation(equation := common_spelling(given, self._strings))
        return op.with_attributes(equation=equation)

    def _describe_equation(self, equation: str) -> None:
        if equation not in self._equations:
            self._equations.add(equation)
            for table, row in letter_facts(equation):
                self._add(table, string_code(equation), *row)

    def code(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else self._symbols.setdefault(dim, -1 - len(self._symbols))

    def describe(self, number: int, tensor: TensorType, stored: Constant | None = None) -> None:
        self._add("t.layout", number, self._layout(tensor))
        if constant := tensor.constant or (stored and self._pool.intern(stored)):
            self._add("t.value-of", number, self._constant(constant, tensor))
        elif tensor.items is not None:
            self._add("t.value-of", number, self._symbolic(tensor, tensor.items))

    def _layout(self, tensor: TensorType) -> int:
        key = tensor.dtype, tensor.shape
        if key not in self._layouts:
            vague = (tensor.shape is None) + (not tensor.dtype)
            number = self._layouts[key] = len(self._layouts) + vague * _VAGUE
            if tensor.dtype:
                self._add("t.layout-dtype", number, tensor.dtype)
            if tensor.shape is not None:
                self._add("t.layout-shape", number, self._shape(tensor.shape))
        return self._layouts[key]

    def _shape(self, shape: Shape) -> int:
        if shape not in self._shapes:
            number = self._shapes[shape] = len(self._shapes)
            self._add("t.shape-rank", number, len(shape))
            if (size := self.code(product(shape))) < 1 << 63:
                self._add("t.shape-size", number, size)
            for axis, dim in enumerate(shape):
                self._add("t.shape-dim", number, axis, self.code(dim))
        return self._shapes[shape]

    def _constant(self, constant: Constant, tensor: TensorType) -> int:
        if constant not in self._values:
            number = self._values[constant] = len(self._values)
            items = [item for item in tensor.items or () if isinstance(item, int) and item < 1 << 63]
            if tensor.items is not None and len(items) == len(tensor.items):
                if len(constant.shape) == 1:
                    self._add("t.value-length", number, len(items))
                for index, item in enumerate(items):
                    self._add("t.value-item", number, index, int(item))
                if items:
                    self._add("t.value-least", number, min(items))
                    self._add("t.value-greatest", number, max(items))
                if items == list(range(len(items))):
                    self._add("t.value-counts-up", number)
            if (fill := _fill(constant)) is not None:
                self._add("t.value-fill", number, fill or 0.0)
                self._add("t.value-sign", number, int(math.copysign(1, fill)))
        return self._values[constant]

    def _symbolic(self, tensor: TensorType, items: Shape) -> int:
        key = tensor.dtype, tensor.shape, items
        if key not in self._values:
            number = self._values[key] = len(self._values) + _VAGUE
            if len(items) == 1:
                self._add("t.value-symbol", number, self.code(items[0]))
            elif tensor.shape == (len(items),):
                symbolic = [i for i, item in enumerate(items) if not isinstance(item, int)]
                cuts = {0, len(items), *symbolic, *(i + 1 for i in symbolic)}
                for start, end in pairwise(sorted(cuts)):
                    self._add("t.value-piece", number, start, end)
        return self._values[key]


def _fill(constant: Constant) -> float | None:
    """The value of every element, if they are all the same, bit for bit, and a float holds it."""
    if not constant.size or constant.dtype in _UNORDERED or BITS[constant.dtype] < 8:
        return None
    width = BITS[constant.dtype] // 8
    head = constant.head()
    first = head[:width]
    if not first or head != first * (len(head) // width):
        return None
    if any(chunk != first * (len(chunk) // width) for chunk in constant.chunks()):
        return None
    with np.errstate(all="ignore"):
        value = Constant(constant.dtype, (), first).array().item()
    return float(value) if float(value) == value else None
