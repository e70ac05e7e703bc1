"""Evaluates the formulas of a declared operator for one node."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from eopt.ir.declared import Applied, AttributeOf, Declaration, Formula, ResultFormula, TensorAt
from eopt.ir.elements import BITS
from eopt.ir.graph import MOST_COUNTED, UNKNOWN, Graph, Model, Node, Op, Shape, TensorType
from eopt.ir.ops.site import (
    IllTypedError,
    Site,
    UnprovenError,
    axis_of,
    broadcast,
    is_exact,
    product,
    require,
)
from eopt.ir.shapes import dims

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def declared_types(site: Site, results: Sequence[ResultFormula]) -> list[tuple[int, Shape | None]]:
    """The element type and the shape of each of the node's results, as far as they are known."""
    values = _FormulaScope(site)

    def typed(result: ResultFormula) -> tuple[int, Shape | None]:
        dtype = values.of(result.dtype)
        require(not dtype or dtype in BITS)
        try:
            runs = [run if isinstance(run, tuple) else (run,) for run in map(values.of, result.sizes)]
        except UnprovenError:
            return dtype, None
        return dtype, tuple(size for run in runs for size in run)

    count = len(site.outputs)
    return [*map(typed, results[:count]), *[(0, None)] * (count - len(results))]


def declared_amount(
    formula: Formula, op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
) -> float | None:
    """At the sizes being costed. None if the formula does not suit the node, as when an axis is missing."""
    site = Site(op, [None if tensor == UNKNOWN else tensor for tensor in inputs], ())
    try:
        amount = _FormulaScope(site, outputs).of(formula)
        return None if math.isnan(amount := min(amount, MOST_COUNTED)) else max(amount, 0)
    except (IllTypedError, UnprovenError, ArithmeticError, LookupError, TypeError):
        return None


@dataclass(frozen=True)
class _FormulaScope:
    """Shapes are symbolic, until there are `results` to price."""

    site: Site
    results: Sequence[TensorType] | None = None

    def of(self, formula: Formula) -> Any:
        match formula:
            case TensorAt(slot, True):
                return next(iter((self.results or ())[slot : slot + 1]), None)
            case TensorAt(slot):
                return self.site.inputs[slot] if self.site.has(slot) else None
            case AttributeOf(name, default):
                require((value := self.site.op.get(name, default)) is not None)
                return value
            case Applied("if", (test, then, otherwise)):
                return self.of(then if self.of(test) else otherwise)
            case Applied(function, arguments):
                return self._applied(function, [*map(self.of, arguments)])
        return formula

    def _shape(self, tensor: TensorType | None) -> Shape:
        if tensor is None:
            raise IllTypedError
        if tensor.shape is None:
            raise UnprovenError
        return tensor.shape if self.results is None else tensor.sizes

    def _items(self, tensor: TensorType | None) -> Shape:
        shape = self._shape(tensor)
        if tensor and tensor.items is not None and is_exact(*tensor.items):
            return tensor.items if self.results is None else tuple(map(dims.estimate, tensor.items))
        if self.results is not None:
            raise UnprovenError
        require(len(shape) <= 1)
        known = replace(self.site, inputs=[tensor]).items(0)
        return self.site.guess_like(known)

    def _applied(self, function: str, arguments: list[Any]) -> Any:
        match function, arguments:
            case "present", [tensor]:
                return tensor is not None and tensor != UNKNOWN
            case "size" | "bytes", [tensor] if tensor is None:
                return 0
            case "dtype", [tensor]:
                require(tensor)
                return tensor.dtype
            case "rank", [tensor]:
                return len(self._shape(tensor))
            case "size", [tensor]:
                return product(self._shape(tensor))
            case "bytes", [tensor]:
                return dims.ceildiv(product(self._shape(tensor)) * BITS[tensor.dtype], 8)
            case "shape", [tensor, *ends]:
                return self._shape(tensor)[slice(*[*ends, None, None][:2])]
            case "items", [tensor]:
                return self._items(tensor)
            case "dim", [tensor, axis]:
                return (shape := self._shape(tensor))[axis_of(axis, len(shape))]
            case "item", [run, index]:
                run = run if isinstance(run, tuple) else self._items(run)
                return run[axis_of(index, len(run))]
            case "broadcast", runs:
                return broadcast(*runs)
            case "unknown", [size]:
                return self.site.guess(size) if self.results is None else size
            case _, [left, right] if function in COMPARISONS:
                if isinstance(left, str):
                    return COMPARISONS[function](left, right)
                if isinstance(difference := left - right, dims.Expr):
                    raise UnprovenError
                return COMPARISONS[function](difference, 0)
        return reduce(lambda left, right: _arithmetic(function, left, right), arguments)


def _arithmetic(function: str, left: Any, right: Any) -> Any:
    """Whole numbers divide downwards."""
    is_real = isinstance(left, float) or isinstance(right, float)
    require(right != 0 or function not in ("/", "%"))
    match function:
        case "+":
            return left + right
        case "-":
            return left - right
        case "*":
            return left * right if is_real else product((left, right))
        case "/":
            return left / right if is_real else dims.floordiv(left, right)
        case "%":
            return left % right if is_real else left - right * dims.floordiv(left, right)
        case "min":
            return min(left, right) if is_real else dims.minimum(left, right)
    return max(left, right) if is_real else dims.maximum(left, right)


def with_declarations(model: Model, declarations: Mapping[str, Declaration]) -> Model:
    """Each node of a declared operator carries its declaration, so that whatever prices it finds that."""

    def node_with(node: Node) -> Node:
        if own := declarations.get(node.op.kind):
            node = replace(node, op=replace(node.op, declaration=own))
        return node.with_graphs(graph_with)

    def graph_with(graph: Graph) -> Graph:
        return replace(graph, nodes=list(map(node_with, graph.nodes)))

    if not declarations:
        return model
    functions = [replace(function, body=graph_with(function.body)) for function in model.functions]
    return replace(model, graph=graph_with(model.graph), functions=functions)
