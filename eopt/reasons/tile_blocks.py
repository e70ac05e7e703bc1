"""Why tiles cannot pass through a node, or through a tensor."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Cut, Cutter, Slicing, operands_of
from eopt.extract.tiling.forms import LOOP_SINCE
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.opaque import UNTILED
from eopt.ir.ops.records import record_of
from eopt.ir.shapes.dims import Dim, estimate, symbols
from eopt.ir.tiles import TileFacts
from eopt.rules.engine.program import TILING, needed_for
from eopt.rules.language.rulebook import Rulebook
from eopt.stats import Obstacle

_FIX_SHAPES = "if the inputs' sizes never change, fix them with --input-shape"
_WHY_UNTILED = {kind: reason for kinds, reason in UNTILED.items() for kind in kinds.split()}


class TileBlocks:
    """A size is to blame if the same question has a better answer with every size fixed."""

    def __init__(self, scheduled: ScheduledGraph, book: Rulebook) -> None:
        self._scheduled, self._graph, self._context = scheduled, scheduled.graph, scheduled.context
        self._book = book
        self._cutter = Cutter(self._graph, scheduled.tile_facts)

    @cached_property
    def _fixed(self) -> Cutter:
        graph = replace(self._graph, types={name: _fixed(t) for name, t in self._graph.types.items()})
        return Cutter(graph, replace(self._scheduled, graph=graph).tile_facts)

    def of_node(self, node: Node) -> Obstacle | None:
        """None if some axis of it tiles."""
        if _tiles(self._cutter.facts.get(node)) or node.op.kind in traits.READS_SHAPE or node.op.kind == "If":
            return None
        kind, name = node.op.kind, node.writes[0]

        def blocked(cause: str, detail: str, advice: str = "") -> Obstacle:
            return Obstacle("tile", cause, detail, name, kind, advice)

        if not needed_for(self._book, TILING):
            return Obstacle("tile", "off", "the rules for tiles are turned off", advice="leave out --skip")
        if unknown := next(
            (n for n in (*node.reads, *node.writes) if self._graph.type_of(n).shape is None), None
        ):
            return self._of_unknown_shape(unknown)
        if node in self._context.target.untileable(self._graph, self._context.exact):
            cause = "would round otherwise" if self._context.exact else "could not extend its cache in place"
            return blocked("bits" if self._context.exact else "no fact", f"in tiles, {kind} {name} {cause}")
        if _tiles(self._fixed.facts.get(node)):
            return self._of_sizes(node, name)
        if self._is_undeclared(node):
            return blocked(
                "no fact", f"{kind} {name} is not declared, so it has no tiling facts", _declare(kind)
            )
        advice = f"state how {kind} tiles in a rule file, and give that with --rules"
        slots = facts.unaccounted if (facts := self._cutter.facts.get(node)) else ()
        if 0 < len(slots) < len(node.reads):
            return blocked(
                "no fact",
                f"no tiling fact of {kind} {name} covers its operand {node.inputs[slots[0]]}",
                advice,
            )
        if reason := _WHY_UNTILED.get(kind):
            return blocked("no fact", f"{kind} {name} has no tiling facts: {reason}", _rewrite(kind))
        return blocked("no fact", f"no tiling fact holds for {kind} {name}", advice)

    def of_tensor(self, name: str) -> Obstacle | None:
        """None if its writer and all its readers can cut it along one axis."""
        graph = self._graph
        nodes = [graph.producers[name], *_readers(name, graph)]
        if of_node := next(filter(None, map(self.of_node, nodes)), None):
            return of_node
        ways = [_cuts(node, name, self._cutter) for node in nodes]
        if common := _common(ways):
            keep_bits = self._scheduled.keep_bits
            rounding = (
                [
                    node
                    for node, own in zip(nodes, ways, strict=True)
                    if own[axis].rounds and keep_bits & {*node.writes}
                ]
                for axis in common
            )
            return self._of_bits(first[0]) if (first := min(rounding, key=len)) else None
        fixed = [_cuts(node, name, self._fixed) for node in nodes]
        if _common(fixed):
            return self._of_sizes(
                next(n for n, a, b in zip(nodes, ways, fixed, strict=True) if len(a) < len(b)), name
            )
        axes = [
            f"{node.op.kind} {node.writes[0]} along {_axes(own)}"
            for node, own in zip(nodes, ways, strict=True)
        ]
        detail = f"no axis of {name} suits both its writer and its readers: {'; '.join(axes[:4])}"
        return Obstacle("tile", "no axis", detail, name, nodes[-1].op.kind)

    def of_region(self, name: str) -> Obstacle:
        """For a tensor that the facts would let tiles pass through."""
        tensor, context = self._graph.type_of(name), self._context
        if open_size := next((d for d in tensor.shape or () if not symbols(d) <= self._input_symbols), None):
            detail = f"the size {open_size} of {name} does not follow from the inputs' shapes"
            return Obstacle("tile", "size", detail, name)
        if context.meter.unrolls:
            detail = f"without a Loop, the tiles of {name} need a fixed count, and must be few"
            return Obstacle(
                "tile", "no loop", detail, name, advice=_FIX_SHAPES * (tensor.static_shape is None)
            )
        if context.opset < LOOP_SINCE:
            detail = (
                f"a Loop over the tiles of {name} needs opset {LOOP_SINCE}, and the model has {context.opset}"
            )
            return Obstacle(
                "tile", "no loop", detail, name, advice=f"convert the model with --opset {LOOP_SINCE}"
            )
        detail = (
            f"the facts let tiles pass through {name}, but eopt found no region around it that needs less"
        )
        return Obstacle("tile", "no region", detail, name, advice="search further with --effort 3")

    @cached_property
    def _input_symbols(self) -> frozenset[object]:
        whole = self._context.under_premises(self._context.whole)
        sizes = [*self._context.input_sizes.values(), *_sizes(whole.types_of(whole.inputs))]
        return frozenset(symbol for size in sizes for symbol in symbols(size))

    def _is_undeclared(self, node: Node) -> bool:
        return bool(node.op.domain) and not self._book.signature(node.op.kind)

    def _of_unknown_shape(self, name: str) -> Obstacle:
        """Blames the node at which shapes were lost."""
        graph = self._graph
        while (node := graph.producers.get(name)) and (
            earlier := [operand for operand in node.reads if graph.type_of(operand).shape is None]
        ):
            name = earlier[0]
        if node is None:
            advice = f"give it one with --input-shape {shlex.quote(name)}:..."
            return Obstacle("tile", "shape", f"the input {name} has no shape", name, advice=advice)
        kind = node.op.kind
        if self._is_undeclared(node):
            detail = f"{kind} {name} is not declared, so it has no shape and no tiling facts"
            return Obstacle("tile", "no fact", detail, name, kind, _declare(kind))
        advice = (
            f"give the declaration of {kind} a :like or a :result" if node.op.declaration else _FIX_SHAPES
        )
        reason = record_of(kind).opaque * (not node.op.declaration)
        detail = f"the shape of {kind} {name} is not known" + f": {reason}" * bool(reason)
        return Obstacle("tile", "shape", detail, name, kind, advice)

    def _of_sizes(self, node: Node, name: str) -> Obstacle:
        """Sizes that are equal only as it happens, with shapes aligned at the end, are the likely cause."""
        shapes = {own: self._graph.type_of(own).shape or () for own in (*node.reads, *node.writes)}
        doubts = [
            f"that axis {-back} of {a} ({first}) equals that of {b} ({second})"
            for a, b in itertools.combinations(shapes, 2)
            for back, (first, second) in enumerate(zip(shapes[a][::-1], shapes[b][::-1], strict=False), 1)
            if first != second and estimate(first) == estimate(second)
        ]
        typed = ", ".join(f"{own}: {self._graph.type_of(own)}" for own in shapes)
        claim = next(iter(doubts), f"how the sizes relate in {typed}")
        detail = (
            f"{node.op.kind} {node.writes[0]} would tile at these sizes, but eopt could not prove {claim}"
        )
        return Obstacle("tile", "size", detail, name, node.op.kind, _FIX_SHAPES)

    def _of_bits(self, node: Node) -> Obstacle:
        exact = self._context.exact
        cause = "--exact forbids that" if exact else "a quantizer or an oscillator depends on its bits"
        detail = f"tiles would change how {node.op.kind} {node.writes[0]} rounds, and {cause}"
        return Obstacle("tile", "bits", detail, node.writes[0], node.op.kind, "leave out --exact" * exact)


def _declare(kind: str) -> str:
    return f"declare {kind} and its tiling facts in a rule file, and give that with --rules"


def _rewrite(kind: str) -> str:
    return f"give this {kind} a form that tiles, with a rewrite of your own and --rules"


def _tiles(facts: TileFacts | None) -> bool:
    return bool(facts and (facts.tiled_axes or facts.regroups))


def _fixed(tensor: TensorType) -> TensorType:
    items = None if tensor.items is None else tuple(map(estimate, tensor.items))
    return tensor if tensor.shape is None else replace(tensor, shape=tensor.sizes, items=items)


def _sizes(tensors: Iterable[TensorType]) -> list[Dim]:
    return list(dict.fromkeys(size for tensor in tensors for size in tensor.shape or ()))


def _readers(name: str, graph: Graph) -> list[Node]:
    return [node for node in graph.consumers.get(name, ()) if node.op.kind not in traits.READS_SHAPE]


def _cuts(node: Node, name: str, cutter: Cutter) -> dict[int, Slicing]:
    """By the tensor's axis, how a node that writes or reads it runs on a slice of it."""
    slots, found = [slot for slot, own in enumerate(operands_of(node)) if own == name], {}
    for axis, size in enumerate(cutter.graph.type_of(name).sizes):
        cut = Cut(axis)
        slicing = cutter.from_operand(node, slots[0], cut) if slots else cutter.from_result(node, name, cut)
        if size > 1 and slicing and all(slicing.operands[slot] == cut for slot in slots):
            found[axis] = slicing
    return found


def _common(ways: Sequence[Mapping[int, Slicing]]) -> list[int]:
    return [axis for axis in ways[0] if all(axis in own for own in ways)]


def _axes(axes: Iterable[int]) -> str:
    return " or ".join(map(str, axes)) or "none"
