"""Writes a finished loop over tiles as a copy of its body for each trip.

The trip's number is then a constant, and so is every bound that the body computes from it. What is left are
the model's own nodes, on slices of static sizes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from eopt.extract.tiling.unroll import Unroller
from eopt.ir.builder import Builder, resized
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.engine import Inference
from eopt.ir.tile_sizes import Reach


class TripResults(NamedTuple):
    """The states after the last trip, and for each other result of the body its tile of every trip."""

    lasts: list[str]
    tiles: list[tuple[str, ...]]


class TripUnroller:
    """A reader of an `unjoined` result takes its rows from the tiles, which die as they are used up."""

    def __init__(
        self, builder: Builder, inference: Inference, unroller: Unroller, unjoined: Collection[str]
    ) -> None:
        self._builder, self._inference, self._unroller = builder, inference, unroller
        self._unjoined, self._tiles_of = unjoined, dict[str, Sequence[str]]()
        self._stored: dict[Constant, str] = {}
        # Of the current trip: its names for the body's tensors, and the sizes that differ between trips.
        self._named: dict[str, str] = {}
        self._sizes: dict[str, Dim] = {}

    def write(self, body: Graph, trips: int, initial: Sequence[str] = ()) -> TripResults:
        """`body` is that of a Loop, and `initial` has the first value of each of its states."""
        builder, states, tiles = self._builder, list(initial), list[list[str]]()
        builder.constants |= body.constants
        builder.types |= {name: body.type_of(name) for name in body.constants}
        body = replace(body, outputs=body.outputs[1:]).pruned()
        counter, _, *taken = body.inputs
        varying = _varying(body)
        for trip in range(trips):
            self._named = {counter: builder.scalar(trip), **dict(zip(taken, states, strict=True))}
            self._sizes = {}
            for name, state in zip(taken, states, strict=True):
                self._shape(body.type_of(name), builder.types[state])
            for node in body.nodes:
                self._copy(node, body, node.writes[0] in varying)
            results = [self._named.get(name, name) for name in body.outputs]
            states = results[: len(states)]
            tiles.append(results[len(states) :])
        return TripResults(states, list(zip(*tiles, strict=True)))

    def join(self, tiles: Sequence[str], axis: int, whole: TensorType, name: str) -> None:
        self._builder.add("Concat", tiles, whole, name, axis=axis)
        if name in self._unjoined:
            self._tiles_of[name] = tiles

    def _copy(self, original: Node, body: Graph, varies: bool) -> None:
        builder, node = self._builder, original.reading(self._named)
        operands = [self._operand(name) if name else None for name in node.inputs]
        inferred = self._inference.node(node.op, operands, [bool(name) for name in node.outputs])
        found = dict(zip(node.outputs, inferred or body.types_of(node.outputs), strict=True))
        types = {
            name: TensorType(body.type_of(name).dtype, self._shape(body.type_of(name), found[name]))
            for name in node.writes
        }
        values = {name: value for name in node.writes if (value := found[name].constant)}
        if inferred and len(values) == len(types):
            self._named |= {name: self._store(value) for name, value in values.items()}
            return
        node = self._without_empty_operands(node)
        if same := self._at_hand(node, types[node.writes[0]]):
            self._named[node.writes[0]] = same
            return
        for name, tensor in types.items():
            builder.types[copy := builder.names.fresh(name)] = tensor
            self._named[name] = copy
            if name in body.declared:
                builder.declare(copy)
        # What followed from the trip alone would now be folded at load, for all tiles at once.
        is_foldable = varies and all(name in builder.constants for name in node.reads)
        outputs = tuple(name and self._named[name] for name in node.outputs)
        builder.nodes.append(replace(node, outputs=outputs, pinned=node.pinned or is_foldable))

    def _operand(self, name: str) -> TensorType:
        """The contents that a type claims may be those of the whole, and not of this tile."""
        if (value := self._builder.constants.get(name)) is not None:
            return self._inference.constant(value)
        return TensorType((tensor := self._builder.types[name]).dtype, tensor.shape)

    def _store(self, value: Constant) -> str:
        if value not in self._stored:
            self._stored[value] = self._builder.constant(value, "bound")
            self._builder.types[self._stored[value]] = self._inference.constant(value)
        return self._stored[value]

    def _shape(self, in_body: TensorType, found: TensorType) -> tuple[Dim, ...] | None:
        """The body's shape on this trip. A size that varies is solved for where it first appears."""
        if in_body.shape is None:
            return None
        for dim, size in zip(in_body.shape, found.shape or (), strict=False):
            dim = dims.substitute(dim, self._sizes)
            for name in (symbol.name for symbol in dims.symbols(dim) if isinstance(symbol, Reach)):
                empty, one = (dims.substitute(dim, {name: value}) for value in (0, 1))
                if isinstance(solved := dims.divide(size - empty, one - empty), int):
                    self._sizes[name] = solved
        return tuple(dims.substitute(dim, self._sizes) for dim in in_body.shape)

    def _without_empty_operands(self, node: Node) -> Node:
        """Most trips reach past neither end of the whole, and so need no padding."""
        if node.op.kind != "Concat":
            return node
        shapes = ((name, self._builder.types[name].shape) for name in node.inputs)
        filled = tuple(name for name, shape in shapes if not shape or shape[node.op.get("axis")] != 0)
        return replace(node, inputs=filled or node.inputs[:1])

    def _at_hand(self, node: Node, result: TensorType) -> str | None:
        """What the node gives, if that needs no copy of it."""
        builder, kind = self._builder, node.op.kind
        if kind == "Concat" and len(node.inputs) == 1:
            return node.inputs[0]
        if kind != "Slice" or len(node.inputs) != 4:
            return None
        source, shape = node.inputs[0], builder.types[node.inputs[0]].shape
        if shape and shape == result.shape:
            return source
        match [self._operand(name).items for name in node.inputs[1:]]:
            case [(int(start),), (int(end),), (int(axis),)] if shape and isinstance(shape[axis], int):
                axis, rows = axis % len(shape), range(dims.estimate(shape[axis]))[start:end]
                if source in self._tiles_of:
                    return self._gathered(self._tiles_of[source], axis, rows, result)
                if source in builder.constants and rows:
                    return self._unroller.stored_piece(source, axis, rows.start, rows.stop)
        return None

    def _gathered(self, tiles: Sequence[str], axis: int, rows: range, result: TensorType) -> str:
        builder, parts, first = self._builder, list[str](), 0
        for tile in tiles:
            length = builder.types[tile].sizes[axis]
            start, end = max(rows.start - first, 0), min(rows.stop - first, length)
            if start < end:
                parts.append(tile if end - start == length else self._unroller.cut(tile, axis, start, end))
            first += length
        if len(parts) > 1:
            return builder.add("Concat", parts, resized(result, axis, len(rows)), axis=axis)
        return parts[0] if parts else self._unroller.cut(tiles[-1], axis, 0, 0)


def _varying(body: Graph) -> set[str]:
    """The tensors that depend on the trip."""
    varying = set(body.inputs)
    for node in body.nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(node.writes)
    return varying
