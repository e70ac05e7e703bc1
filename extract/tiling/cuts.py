"""How one index, the tile's, runs through tensors and nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from eopt.ir.graph import Graph, Node, Shape, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import Hiding, Resumed, TiledAxis, TileFacts, Window


class Cut(NamedTuple):
    """A tensor is sliced along `axis`.

    Where a Reshape merged that axis behind others, the slice repeats `outer` times along it.
    """

    axis: int
    outer: Dim = 1

    def span(self, tensor: TensorType) -> Dim:
        return dims.divide((tensor.shape or ())[self.axis], self.outer) or 0


Piece: TypeAlias = tuple[str, Cut]


@dataclass(frozen=True)
class Slicing:
    """One node's cuts: along which axis of its facts, and then each operand's and each result's.

    An operand without a cut is read whole. A result without one is a total, which all tiles give together.
    The operands of a Loop or a Scan go on with what it captures, and its body may be sliced `inside`.
    """

    cut: Cut
    operands: tuple[Cut | None, ...]
    results: tuple[Cut | None, ...]
    window: Window | None = None
    shape_operand: int | None = None
    rounds: bool = False
    hiding: Hiding | None = None
    combiner: str = ""
    resumed: tuple[Resumed, ...] = ()
    inside: Mapping[Node, Slicing] | None = None

    @property
    def has_state(self) -> bool:
        return bool(self.combiner or self.resumed)


@dataclass(frozen=True, kw_only=True)
class BodyAxis(TiledAxis):
    """An axis that passes through this `band` of a body's nodes."""

    band: Mapping[Node, Slicing]


def operands_of(node: Node) -> tuple[str, ...]:
    return (*node.inputs, *node.captures) if node.op.graphs else node.inputs


def data_slots(node: Node, slicing: Slicing) -> Iterator[tuple[str, Cut | None]]:
    """A node's operands with their cuts, apart from a shape that each tile spells anew."""
    for slot, (name, cut) in enumerate(zip(operands_of(node), slicing.operands, strict=True)):
        if name and slot != slicing.shape_operand:
            yield name, cut


def pieces_read(node: Node, slicing: Slicing) -> list[Piece]:
    return [(name, cut) for name, cut in data_slots(node, slicing) if cut]


def pieces_made(node: Node, slicing: Slicing) -> list[Piece]:
    return [(name, cut) for name, cut in zip(node.outputs, slicing.results, strict=True) if name and cut]


class Cutter:
    def __init__(self, graph: Graph, facts: Mapping[Node, TileFacts]) -> None:
        self.graph, self.facts = graph, facts

    def from_result(self, node: Node, name: str, cut: Cut) -> Slicing | None:
        if (facts := self.facts.get(node)) is None or facts.regroups:
            return self._regrouping(node, cut) if facts else None
        index = node.outputs.index(name)
        axis = next(
            (axis for axis, tiled in facts.tiled_axes.items() if tiled.results[index] == cut.axis), None
        )
        return None if axis is None else self._along(node, Cut(axis, cut.outer))

    def from_operand(self, node: Node, slot: int, cut: Cut) -> Slicing | None:
        if (facts := self.facts.get(node)) is None:
            return None
        if facts.regroups:
            source, result = (self.graph.type_of(names[0]).shape for names in (node.inputs, node.outputs))
            found = regrouped(source, cut, result) if slot == 0 and source and result else None
            return found and self._regrouping(node, found)
        axis = next((axis for axis, tiled in facts.tiled_axes.items() if tiled.axes[slot] == cut.axis), None)
        return None if axis is None else self._along(node, Cut(axis, cut.outer))

    def _regrouping(self, node: Node, cut: Cut) -> Slicing | None:
        operand, result = (self.graph.type_of(names[0]).shape for names in (node.inputs, node.outputs))
        if not (
            operand and result and cut.axis < len(result) and (source := regrouped(result, cut, operand))
        ):
            return None
        # Only Reshape's target, and a Squeeze of whatever is 1, depend on the tile's size.
        respelled = node.op.kind == "Reshape" or (node.op.kind == "Squeeze" and len(node.inputs) == 1)
        operands = source, *[None] * (len(node.inputs) - 1)
        return Slicing(cut, operands, (cut,), shape_operand=1 if respelled else None)

    def _along(self, node: Node, cut: Cut) -> Slicing | None:
        facts = self.facts[node]
        tiled = facts.tiled_axes[cut.axis]
        # Tiles of a merged axis do not come in the order of its elements.
        if (tiled.window or tiled.resumed) and cut.outer != 1:
            return None
        operands, results = (
            tuple(None if axis is None else Cut(axis, cut.outer) for axis in axes)
            for axes in (tiled.axes, tiled.results)
        )
        for tensor, own in zip(
            self.graph.types_of((*operands_of(node), *node.outputs)), operands + results, strict=True
        ):
            if own and not (0 <= own.axis < len(tensor.shape or ()) and own.span(tensor)):
                return None
        if any(tensor.shape is None for tensor in self.graph.types_of(node.writes)):
            return None
        copied = tiled.window, tiled.shape_operand, tiled.rounds, facts.hiding, tiled.combiner, tiled.resumed
        return Slicing(cut, operands, results, *copied, tiled.band if isinstance(tiled, BodyAxis) else None)


@memoized
def regrouped(source: Shape, cut: Cut, target: Shape) -> Cut | None:
    """The cut that picks the same elements, in row-major order, from another shape."""
    ahead = dims.product(source[: cut.axis]) * cut.outer
    span = dims.divide(source[cut.axis], cut.outer)
    outer: Dim | None = ahead
    for axis, dim in enumerate(target):
        if outer is None or span is None:
            break
        if (other := dims.divide(dim, outer)) not in (None, 1):
            shared = dims.common_factor(span, other or 0)
            return Cut(axis, outer) if dims.estimate(shared) > 1 else None
        outer = dims.divide(outer, dim)
    return None
