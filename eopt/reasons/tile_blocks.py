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
from eopt.rules.engine.codec import misfit
from eopt.rules.engine.program import TILING, needed_for
from eopt.rules.language.rulebook import Rulebook
from eopt.stats import Obstacle

_WHY_UNTILED = {kind: reason for kinds, reason in UNTILED.items() for kind in kinds.split()}


class TileBlocks:
    """A size is to blame if the same question has a better answer with every size fixed."""

    def __init__(self, scheduled: ScheduledGraph, top: Graph, book: Rulebook) -> None:
        """The scheduled graph is `top`, or one of its subgraphs."""
        self._scheduled, self._graph, self._context = scheduled, scheduled.graph, scheduled.context
        self._top, self._book = top, book
        is_fixed = has_fixed_inputs(top)
        self._fix_shapes = (
            "" if is_fixed else "if the inputs' sizes never change, fix them with --input-shape"
        )
        self._cutter = Cutter(self._graph, scheduled.tile_facts)

    @cached_property
    def _fixed(self) -> Cutter:
        graph = replace(self._graph, types={name: _fixed(t) for name, t in self._graph.types.items()})
        return Cutter(graph, replace(self._scheduled, graph=graph).tile_facts)

    def of_node(self, node: Node) -> Obstacle | None:
        """None if some axis of it tiles."""
        facts, kind, name = self._cutter.facts.get(node), node.op.kind, node.writes[0]
        if _tiles(facts) or kind in traits.READS_SHAPE or kind == "If":
            return None
        book, context, shapes = self._book, self._context, self._graph.type_of
        if unknown := next((own for own in (*node.reads, *node.writes) if shapes(own).shape is None), None):
            return self._of_unknown_shape(unknown)
        if node in context.target.untileable(self._graph, context.exact):
            cause = "would round otherwise" if context.exact else "could not extend its cache in place"
            detail = f"in tiles, {kind} {name} {cause}"
            return Obstacle("tile", "bits" if context.exact else "no fact", detail, name, kind)
        if _tiles(self._fixed.facts.get(node)):
            return self._of_sizes(node, name)
        off = [
            r for r in needed_for(book, TILING, [*book.rules, *book.switched_off]) if r in book.switched_off
        ]
        if rule := next((rule for rule in off if kind in book.operators_named(rule)), None):
            detail = f"the rule {rule.name}, for tiles of {kind}, is turned off"
            return Obstacle("tile", "off", detail, name, advice="turn it on again: see --skip and --exact")
        detail, advice = self._missing_fact(node, facts.unaccounted if facts else ())
        return Obstacle("tile", "no fact", detail, name, kind, advice)

    def _missing_fact(self, node: Node, unaccounted: Sequence[int]) -> tuple[str, str]:
        """What is wrong, and the advice."""
        kind, named = node.op.kind, f"{node.op.kind} {node.writes[0]}"
        advice = f"state how {kind} tiles in a rule file, and give that with --rules"
        if self._is_undeclared(node):
            return f"{named} is not declared, so it has no tiling facts", _declare(kind)
        if (signature := self._book.operators.get(kind)) and (problem := misfit(node, signature)):
            return f"no rule matches {named}: it {problem}", f"mend the declaration of {kind}"
        if reason := _WHY_UNTILED.get(kind):
            return f"{named} has no tiling facts: {reason}", _rewrite(kind)
        if len(unaccounted) == len(node.reads):
            return f"no tiling fact holds for {named} along any axis from 0 to its last", advice
        if unaccounted:
            return f"no tiling fact of {named} covers its operand {node.inputs[unaccounted[0]]}", advice
        if len(node.writes) > 1:
            advice = f"state (eopt/along e i n) for each later result n of {kind}"
            return f"the tiling facts of {named} cover no axis for all its operands and results", advice
        return f"the tiling facts of {named} cover no axis for all its operands", advice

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
            return Obstacle("tile", "no loop", detail, name, advice=self._fix_shapes)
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
        return Obstacle(
            "tile", "no region", detail, name, advice="search further with --effort 3" * (context.effort < 3)
        )

    @cached_property
    def _input_symbols(self) -> frozenset[object]:
        whole = self._context.under_premises(self._context.whole)
        sizes = [*self._context.input_sizes.values(), *_sizes(whole.types_of(whole.inputs))]
        return frozenset(symbol for size in sizes for symbol in symbols(size))

    def _is_undeclared(self, node: Node) -> bool:
        return bool(node.op.domain) and not self._book.signature(node.op.kind)

    def _of_unknown_shape(self, name: str) -> Obstacle:
        """Blames the node at which shapes were lost."""
        made = {own: (node, graph) for graph in self._top.walk() for own, node in graph.producers.items()}
        node = None
        while name in made:
            node, graph = made[name]
            if not (earlier := [operand for operand in node.reads if graph.type_of(operand).shape is None]):
                break
            name, node = earlier[0], None
        if node is None:
            advice = f"give it one with --input-shape {shlex.quote(name)}:SIZES" * (name in self._top.inputs)
            return Obstacle("tile", "shape", f"the input {name} has no shape", name, advice=advice)
        kind = node.op.kind
        if self._is_undeclared(node):
            detail = f"{kind} {name} is not declared, so it has no shape and no tiling facts"
            return Obstacle("tile", "no fact", detail, name, kind, _declare(kind))
        advice = f"give the declaration of {kind} a :result for each result, or a :like for its only one"
        advice = advice if node.op.declaration else self._fix_shapes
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
        return Obstacle("tile", "size", detail, name, node.op.kind, self._fix_shapes)

    def _of_bits(self, node: Node) -> Obstacle:
        exact = self._context.exact
        cause = "--exact forbids that" if exact else "a quantizer or an oscillator depends on its bits"
        detail = f"tiles would change how {node.op.kind} {node.writes[0]} rounds, and {cause}"
        return Obstacle("tile", "bits", detail, node.writes[0], node.op.kind, "leave out --exact" * exact)


def has_fixed_inputs(graph: Graph) -> bool:
    return all(tensor.static_shape is not None for tensor in graph.types_of(graph.inputs))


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
