"""How one index, the tile's, runs through tensors and nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from eopt.ir.graph import Graph, Node, Shape, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import Hiding, TileFacts, Window


class Cut(NamedTuple):
    """A tensor is sliced along `axis`.

    Where a Reshape merged that axis behind others, the slice repeats `outer` times along it. `ratio`
    is the axis's resolution relative to the rest of its band, which strides change.
    """

    axis: int
    outer: Dim = 1
    ratio: Fraction | int = 1

    def span(self, tensor: TensorType) -> Dim:
        return dims.divide((tensor.shape or ())[self.axis], self.outer) or 0


@dataclass(frozen=True)
class Slicing:
    """One node's cuts: its results', and each operand's, or None for one that is read whole."""

    cut: Cut
    operands: tuple[Cut | None, ...]
    window: Window | None = None
    shape_operand: int | None = None
    rounds: bool = False
    hiding: Hiding | None = None


class Cutter:
    def __init__(self, graph: Graph, facts: Mapping[Node, TileFacts]) -> None:
        self.graph, self.facts = graph, facts

    def from_result(self, node: Node, cut: Cut) -> Slicing | None:
        facts, inputs = self.facts.get(node), self.graph.types_of(node.inputs)
        results = self.graph.types_of(node.writes)
        if facts is None or any(tensor.shape is None or len(tensor.shape) <= cut.axis for tensor in results):
            return None
        if facts.regroups:
            source = inputs[0].shape and regrouped(results[0].shape or (), cut, inputs[0].shape)
            # Only Reshape's target, and a Squeeze of whatever is 1, depend on the tile's size.
            respelled = node.op.kind == "Reshape" or (node.op.kind == "Squeeze" and len(inputs) == 1)
            return (
                Slicing(cut, (source, *[None] * (len(inputs) - 1)), None, 1 if respelled else None)
                if source
                else None
            )
        tiled = facts.tiled_axes.get(cut.axis)
        if tiled is None or (tiled.window and cut.outer != 1):
            return None
        ratio = cut.ratio * tiled.window.stride if tiled.window else cut.ratio
        operands = tuple(None if axis is None else Cut(axis, cut.outer, ratio) for axis in tiled.axes)
        for tensor, operand in zip(inputs, operands, strict=True):
            if operand and not (0 <= operand.axis < len(tensor.shape or ()) and operand.span(tensor)):
                return None
        return Slicing(cut, operands, tiled.window, tiled.shape_operand, tiled.rounds, facts.hiding)

    def from_operand(self, node: Node, slot: int, cut: Cut) -> Slicing | None:
        facts = self.facts.get(node)
        if facts is None:
            return None
        if facts.regroups:
            source, result = (
                self.graph.type_of(node.inputs[0]).shape,
                self.graph.type_of(node.outputs[0]).shape,
            )
            found = regrouped(source, cut, result) if slot == 0 and source and result else None
            return found and self.from_result(node, found)
        for axis, tiled in facts.tiled_axes.items():
            if tiled.axes[slot] == cut.axis:
                ratio = cut.ratio / tiled.window.stride if tiled.window else cut.ratio
                return self.from_result(node, Cut(axis, cut.outer, ratio))
        return None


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
            return Cut(axis, outer, cut.ratio) if dims.estimate(shared) > 1 else None
        outer = dims.divide(outer, dim)
    return None
