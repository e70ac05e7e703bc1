"""Finds good orders for chains of MatMuls. There are too many for the e-graph to hold them all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from onnx import TensorProto

from eopt.ir.graph import Graph, Node
from eopt.rules.engine.surroundings import only_reader

# Limits that protect the optimizer. A chain of n factors has about n³ / 6 ways to split a part of it.
_MOST_FACTORS = 64  # a longer chain is ordered piece by piece
_MOST_FOR_ALL_ORDERS = 5

# Float16 is left alone, as other partial sums may overflow.
_WIDE_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE

Span: TypeAlias = tuple[int, int]  # the factors from the first number up to the second


class Product(NamedTuple):
    """A MatMul that the model lacks. A string names a tensor that it has."""

    left: Product | str
    right: Product | str


def regroupings(graph: Graph, nodes: Sequence[Node]) -> Iterator[tuple[Product | str, Product]]:
    """Pairs of equal products: parts of chains, each with another way to split it."""
    computed = graph.activations()
    unclaimed = {
        node.outputs[0]: node
        for node in nodes
        if node.op.kind == "MatMul" and graph.type_of(node.outputs[0]).dtype in _WIDE_FLOATS
        if node.outputs[0] in computed and all(tensor.shape for tensor in graph.types_of(node.inputs))
    }
    while unclaimed:
        _, last = unclaimed.popitem()
        factors, parts = _chain(last, graph, unclaimed, with_vectors=True)
        if not _is_associative([len(tensor.sizes) for tensor in graph.types_of(factors)]):
            factors, parts = _chain(last, graph, unclaimed, with_vectors=False)
        for name in parts.values():
            unclaimed.pop(name, None)
        if len(factors) > 2:
            sizes = tuple(tensor.sizes for tensor in graph.types_of(factors))
            splits = _splits(sizes, tuple(name in computed for name in factors))
            yield from _products(splits, {(i, i + 1): name for i, name in enumerate(factors)} | parts)


def _chain(
    last: Node, graph: Graph, products: dict[str, Node], with_vectors: bool
) -> tuple[list[str], dict[Span, str]]:
    """The factors of a product, once those that nothing else reads are opened, and the model's own parts."""
    factors: list[str] = []
    parts: dict[Span, str] = {}
    room = itertools.count(2)

    def fits(node: Node) -> bool:
        return with_vectors or all(len(tensor.sizes) > 1 for tensor in graph.types_of(node.inputs))

    def visit(node: Node) -> None:
        start = len(factors)
        for name in node.inputs:
            is_inner = name in products and only_reader(name, graph) and node.inputs.count(name) == 1
            if is_inner and fits(node) and fits(products[name]) and next(room) < _MOST_FACTORS:
                visit(products[name])
            else:
                factors.append(name)
        parts[start, len(factors)] = node.outputs[0]

    visit(last)
    return factors, parts


def _is_associative(ranks: Sequence[int]) -> bool:
    """A vector inside a chain would be a column on one side and a row on the other, and so would a
    product of a vector with a stack of matrices be taken for a matrix.
    """
    return min(ranks) > 1 or (max(ranks) == 2 and min(ranks[1:-1], default=2) == 2)


@lru_cache(16)  # the pieces of a long chain are mostly alike
def _splits(sizes: tuple[tuple[int, ...], ...], varies: tuple[bool, ...]) -> set[tuple[int, int, int]]:
    """Each is a start, the place of the split, and an end."""
    if len(sizes) <= _MOST_FOR_ALL_ORDERS:
        return set(itertools.combinations(range(len(sizes) + 1), 3))
    # A product of weights costs no work if it is stored, but may be too large for that.
    return {*_cheapest(sizes, varies), *_cheapest(sizes, [True] * len(sizes))}


def _cheapest(sizes: Sequence[tuple[int, ...]], varies: Sequence[bool]) -> Iterator[tuple[int, int, int]]:
    """The splits of the order with the fewest multiplications, by dynamic programming."""
    count = len(sizes)
    widths = [math.prod(shape[-2:-1]) for shape in sizes[:1]] + [shape[-1] for shape in sizes[:-1]]
    widths.append(sizes[-1][-1] if len(sizes[-1]) > 1 else 1)
    best = {(i, i + 1): (0, i) for i in range(count)}
    for length in range(2, count + 1):
        for start in range(count - length + 1):
            end = start + length
            stacks = itertools.zip_longest(*(shape[-3::-1] for shape in sizes[start:end]), fillvalue=1)
            elements = math.prod(map(max, stacks)) * widths[start] * widths[end] * any(varies[start:end])
            best[start, end] = min(
                (best[start, cut][0] + best[cut, end][0] + elements * widths[cut], cut)
                for cut in range(start + 1, end)
            )
    pending = [(0, count)]
    for start, end in pending:
        if end - start > 1:
            cut = best[start, end][1]
            yield start, cut, end
            pending += [(start, cut), (cut, end)]


def _products(
    splits: set[tuple[int, int, int]], known: dict[Span, str]
) -> Iterator[tuple[Product | str, Product]]:
    parts: dict[Span, Product | str] = dict(known)
    for start, cut, end in sorted(splits, key=lambda split: (split[2] - split[0], split)):
        product = Product(parts[start, cut], parts[cut, end])
        if (first := parts.setdefault((start, end), product)) is not product:
            yield first, product
