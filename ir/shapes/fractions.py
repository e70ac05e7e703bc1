"""Sizes that a graph computes in floats, as exporters do for "twice as large" or "half as large".

As for Resize's scales, a size is taken to be short enough for such arithmetic to be exact.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from eopt.ir.constants import Constant, ints
from eopt.ir.graph import UNKNOWN, Graph, Node, Op, TensorType
from eopt.ir.onnx.schemas import LEGACY, ODD
from eopt.ir.ops import traits
from eopt.ir.ops.contents import SIZE_TYPES
from eopt.ir.ops.site import is_exact
from eopt.ir.shapes import dims
from eopt.ir.shapes.nodes import TRACKED_ITEMS, NodeTyper

_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE
# Each factor uses up bits of a float's 24, which leaves too few for the size if it is any finer.
_MOST_PARTS, _LARGEST_FACTOR = 64, 256
_MOST_STEPS = 64  # a limit that protects the optimizer


class _Fractions(NamedTuple):
    """A float tensor, as an int64 one over a power of two."""

    above: TensorType
    below: int


class FloatSizes:
    """Reads one Cast to integers back through the float nodes ahead of it, by their integer twins."""

    def __init__(self, graph: Graph, types: Mapping[str, TensorType], typer: NodeTyper) -> None:
        self._graph, self._types, self._typer, self._steps = graph, types, typer, 0

    def truncated(self, cast: Node) -> TensorType | None:
        """The Cast's operand as int64, if its items follow from sizes."""
        source = self._types.get(cast.inputs[0], UNKNOWN)
        if cast.op.get("to") not in SIZE_TYPES or source.dtype not in _FLOATS or source.constant:
            return None
        found = self._value(cast.inputs[0])
        return self._on_integers(Op("Div"), found.above, self._number(found.below)) if found else None

    def _value(self, name: str) -> _Fractions | None:
        tensor, node = self._types.get(name, UNKNOWN), self._graph.producers.get(name)
        self._steps += 1
        if tensor.static_shape is None or tensor.elements > TRACKED_ITEMS or self._steps > _MOST_STEPS:
            return None
        if tensor.dtype in SIZE_TYPES:
            is_known = tensor.items is not None and is_exact(*tensor.items)
            whole = self._on_integers(Op.of("Cast", to=TensorProto.INT64), tensor) if is_known else None
            return _Fractions(whole, 1) if whole else None
        if tensor.dtype not in _FLOATS:
            return None
        if tensor.constant:
            return self._constant(tensor.constant.array().ravel().tolist(), tensor.sizes)
        if node is None or len(node.outputs) > 1 or node.op.get(ODD) or node.op.get(LEGACY):
            return None
        found = self._computed(node)
        return found if found and _is_short(found) else None

    def _computed(self, node: Node) -> _Fractions | None:
        kind = node.op.kind
        if not node.inputs or (first := self._value(node.inputs[0])) is None:
            return None
        if kind == "Cast":
            return first
        if kind in ("Floor", "Ceil"):
            spare = (first.below - 1) * (kind == "Ceil")
            items = tuple(dims.floordiv(item + spare, first.below) for item in first.above.items or ())
            return _Fractions(self._typer.with_items(replace(first.above, constant=None), items), 1)
        if kind in traits.VIEW or kind in ("Gather", "Slice"):
            settings = [self._types.get(name, UNKNOWN) if name else None for name in node.inputs[1:]]
            return self._over(first.below, node.op, first.above, *settings)
        if kind == "Div":
            divisor = self._types.get(node.inputs[1], UNKNOWN).constant
            values = divisor.array().ravel().tolist() if divisor and divisor.size <= TRACKED_ITEMS else [0]
            is_binary = divisor and all(math.frexp(value)[0] == 0.5 for value in values)
            others = [
                self._constant([1 / v for v in values], divisor.shape) if divisor and is_binary else None
            ]
        elif kind in ("Mul", "Add", "Sub", "Concat"):
            others = list(map(self._value, node.inputs[1:]))
        else:
            return None
        operands = [first, *filter(None, others)]
        if len(operands) < len(node.inputs):
            return None
        if kind in traits.SCALING:
            if not any(operand.above.constant for operand in operands):  # an area may be too long
                return None
            return self._over(math.prod(o.below for o in operands), Op("Mul"), *(o.above for o in operands))
        below = max(operand.below for operand in operands)
        widened = [self._on_integers(Op("Mul"), o.above, self._number(below // o.below)) for o in operands]
        return self._over(below, node.op, *widened) if all(widened) else None

    def _constant(self, values: list[float], shape: tuple[int, ...]) -> _Fractions | None:
        if not all(abs(value) < 2**24 for value in values):
            return None
        below = max((value.as_integer_ratio()[1] for value in values), default=1)
        if below > _MOST_PARTS:
            return None
        above = ints([int(value * below) for value in values]).array().reshape(shape)
        return _Fractions(self._typer.constant(Constant.of(above)), below)

    def _number(self, value: int) -> TensorType:
        return self._typer.constant(ints(value))

    def _over(self, below: int, op: Op, *operands: TensorType | None) -> _Fractions | None:
        above = self._on_integers(op, *operands)
        return _Fractions(above, below) if above else None

    def _on_integers(self, op: Op, *operands: TensorType | None) -> TensorType | None:
        outcome = self._typer.infer(op, operands, (True,))
        if outcome is None or outcome.has_guesses or outcome.types[0].items is None:
            return None
        return outcome.types[0]


def _is_short(value: _Fractions) -> bool:
    """Whether each item is a number that a float holds, or is linear in sizes with small factors."""
    return value.below <= _MOST_PARTS and all(
        len(atoms) <= 1 and abs(factor) <= (_LARGEST_FACTOR if atoms else 2**20)
        for item in value.above.items or ()
        for atoms, factor in dims.terms(item).items()
    )
