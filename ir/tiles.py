"""What the rules say about computing one node a slice at a time, and how to know a Loop over tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import onnx

from eopt.ir.graph import Graph, Node, Op


@dataclass(frozen=True)
class Window:
    """A sliding window: operand elements per output element, and outputs that padding reaches.

    If its padding is zeros, it `reaches` so many elements before its stride and after it. Given those,
    it needs no padding.
    """

    stride: Fraction
    overlap: int
    reaches: tuple[int, int] | None = None


def without_padding(op: Op, axis: int) -> Op:
    """`pads` has the fronts of the axes from the third on, and then their backs."""
    pads = op.get("pads", ())
    return op.with_attributes(
        pads=tuple(pad * (at % (len(pads) // 2) != axis - 2) for at, pad in enumerate(pads))
    )


class Resumed(NamedTuple):
    """A tile takes this `result` of the tile before as its operand in this `slot`, at first zeros."""

    result: int
    slot: int


COMBINERS = "sum", "mean", "product", "max", "min", "norm", "log-sum-exp"


@dataclass(frozen=True)
class TiledAxis:
    """How a slice along one output axis is computed.

    Operand `k` is sliced along `axes[k]`, or read whole where that is None. `shape_operand` spells
    the output's shape, so each slice needs its own. Result `n` is sliced along `results[n]`. Where that is
    None the tiles give it together: a `combiner` joins theirs, or it is `resumed` and the last one's holds.
    """

    axes: tuple[int | None, ...]
    results: tuple[int | None, ...]
    window: Window | None = None
    shape_operand: int | None = None
    rounds: bool = False
    combiner: str = ""
    resumed: tuple[Resumed, ...] = ()

    @property
    def has_state(self) -> bool:
        return bool(self.combiner or self.resumed)


class Hiding(NamedTuple):
    """The last axis of the operand in slot `mask` says which elements count along `axes`, given by slot."""

    mask: int
    axes: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class TileFacts:
    """How each output axis can be tiled. A node that `regroups` keeps its first operand's elements in order.

    An axis that the node reduces has a negative number. No fact mentions the operands in the `unaccounted`
    slots, so they block every axis.
    """

    tiled_axes: Mapping[int, TiledAxis]
    regroups: bool = False
    unaccounted: tuple[int, ...] = ()
    hiding: Hiding | None = None


TileOracle: TypeAlias = Callable[[Graph, Sequence[Node]], dict[Node, TileFacts]]

TILE_SHELL = onnx.GraphProto(name="eopt_tile")


def has_tiles(graph: Graph) -> bool:
    return any(map(tile_graphs, graph.nodes))


def tile_graphs(node: Node) -> tuple[Graph, ...]:
    """The body of a Loop over tiles, or the branches of the If that lets a small input skip one."""
    graphs = node.op.graphs
    return graphs if graphs and graphs[0].shell.name == TILE_SHELL.name else ()
