"""How many trips a Loop takes at other sizes, and the sizes at which it takes several."""

from __future__ import annotations

import bisect
import itertools
import math
import time
from collections.abc import Iterator, Mapping

from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir.constants import Pool
from eopt.ir.graph import Graph, Model, Node
from eopt.ir.limits import Limits
from eopt.ir.ops.site import is_made_up
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import Sizes
from eopt.ir.tiles import tile_graphs

# A first trip, one in the middle, and a last.
SEVERAL_TRIPS = 3
# Limits that keep a check affordable: the largest size to try, the sizes tried for a ragged tile,
# and how much larger than the smallest inputs that would do any others may be.
LARGEST_TRIED = 1 << 24
_NEARBY, DEARER = 4, 8
# Strided and windowed models accept only multiples of some power of two.
_GRAINS = 1, 8, 32, 64


class Trips:
    """`model` is typed. A tile's size is no formula that inference can follow, so that runs at each size."""

    def __init__(self, untyped: Model) -> None:
        self._untyped, self._evaluator, self._pool = untyped, RuntimeEvaluator(untyped.opsets), Pool()
        self._known: dict[tuple[tuple[str, int], ...], dict[str, int]] = {}
        self.model, self._axes = self._typed({})

    def _typed(self, sizes: Mapping[str, int]) -> tuple[Model, Mapping[str, int]]:
        seconds = Limits().for_model(len(self._untyped.graph.nodes)).seconds
        inference = Inference(self._untyped, self._evaluator, self._pool, Sizes(sizes))
        return inference.annotate(time.monotonic() + seconds), inference.input_dims

    def _value(self, dim: Dim, sizes: Mapping[str, int]) -> int:
        if all(symbol.name in self._axes for symbol in dims.symbols(dim)):
            return dims.evaluate(dim, sizes)
        if (
            key := tuple(sorted(entry for entry in sizes.items() if entry[0] in self._axes))
        ) not in self._known:
            tensors = {
                tensor for graph in self._typed(dict(key))[0].walk() for tensor in graph.types.values()
            }
            found = (dim for tensor in tensors for dim in (*(tensor.shape or ()), *(tensor.items or ())))
            self._known[key] = {s.name: s.estimate for dim in found for s in dims.symbols(dim)}
        return dims.evaluate(dim, self._known[key])

    @staticmethod
    def count(loop: Node, holder: Graph) -> Dim | None:
        """If it follows from the inputs' sizes."""
        items = holder.type_of(loop.inputs[0]).items if loop.op.kind == "Loop" else None
        if loop.op.kind == "Scan" and tile_graphs(loop):
            items = holder.type_of(loop.inputs[-1]).shape
        return items[0] if items and not is_made_up(items[0]) else None

    def has_rest(self, loop: Node, holder: Graph, sizes: Mapping[str, int]) -> bool | None:
        """Whether the last tile is ragged. None for a loop that has no tiles, or none that sizes make so."""
        if loop.op.kind != "Loop" or not tile_graphs(loop) or self.count(loop, holder) is None:
            return None
        body = loop.op.graphs[0]
        # A tile starts at the trip times the size, or at the last full tile if that is earlier.
        start, size = _reader(body, {body.inputs[0]}, "Mul", "Unsqueeze")
        if start and not size:
            start, size = _reader(body, {start}, "Mul")
        _, last = _reader(body, {start}, "Min", "Less")
        sides = [body.type_of(name).items for name in (size, last)]
        if not (sides[0] and sides[1]) or isinstance(units := sides[0][0] + sides[1][0], int):
            return None
        extent, size_there = (self._value(dim, sizes) for dim in (units, sides[0][0]))
        if extent % max(size_there, 1):
            return True
        # No input may change the extent, as with attention's heads. Tiles of those are mostly even.
        return (
            None if extent == self._value(units, {axis: 2 * n + 64 for axis, n in sizes.items()}) else False
        )

    def several(self, loop: Node, holder: Graph, base: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """For each grain, the smallest inputs first. It raises one axis that the trips depend on, or all."""
        names = {symbol.name for symbol in dims.symbols(self.count(loop, holder) or 0)}
        axes = sorted(names.intersection(base) if names <= self._axes.keys() else base)
        for grain in _GRAINS:
            ways = dict.fromkeys([*((axis,) for axis in axes), tuple(axes)])
            found = filter(None, (self._raised(loop, holder, base, way, grain) for way in ways))
            volumes = sorted((math.prod({**base, **sizes}.values()), [*sizes.items()]) for sizes in found)
            yield from (dict(sizes) for volume, sizes in volumes if volume <= DEARER * volumes[0][0])

    def _raised(
        self, loop: Node, holder: Graph, base: Mapping[str, int], axes: tuple[str, ...], grain: int
    ) -> dict[str, int] | None:
        """About the least multiple of `grain` for these axes at which the loop takes several trips."""

        def at(multiple: int) -> dict[str, int]:
            return {**base, **dict.fromkeys(axes, grain * multiple)}

        def is_several(multiple: int) -> bool:
            return self._value(self.count(loop, holder) or 0, at(multiple)) >= SEVERAL_TRIPS

        ladder = sorted({round(2 ** (step / 8)) for step in range(8 * (LARGEST_TRIED // grain).bit_length())})
        if not is_several(ladder[-1]):
            return None
        least = ladder[bisect.bisect_left(ladder, True, key=is_several)]
        nearby = itertools.islice(filter(_is_prime, itertools.count(least)), _NEARBY)
        ragged = (m for m in nearby if is_several(m) and self.has_rest(loop, holder, at(m)) is not False)
        return dict.fromkeys(axes, grain * next(ragged, least))


def _reader(graph: Graph, names: set[str], *kinds: str) -> tuple[str, str]:
    """The result of the first such node that reads one of the tensors, and its other operand if computed."""
    for node in graph.nodes:
        if node.op.kind in kinds and not names.isdisjoint(node.inputs):
            others = [name for name in node.inputs if name not in names and node.op.kind != "Unsqueeze"]
            return node.outputs[0], "".join(others[:1])
    return "", ""


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
