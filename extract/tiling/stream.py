"""Writes a region as a stream: a loop whose tiles hand something on, or whose results may stay in stacks.

Each unit belongs to exactly one trip, so the last tile may be shorter. Even an empty extent takes one trip,
in which the nodes do what they do with an empty tensor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from eopt.extract.tiling.body import TileBody
from eopt.extract.tiling.cuts import Piece
from eopt.extract.tiling.stacks import Stack, keeps_layout, moved_axis, stacked_tile
from eopt.extract.tiling.stages import Stage, Stages
from eopt.extract.tiling.tile import write_tile
from eopt.extract.tiling.totals import State, Totals
from eopt.ir.builder import Builder, resized
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tile_sizes import Reach, TripCount


class _Place(NamedTuple):
    """A tensor that holds a count of units, of which there is a `grain` to each of the loop's."""

    name: str
    grain: int = 1


class _Bounds(NamedTuple):
    """A stage makes the units from `begin` to `end`. It runs on `width` of its own, from `low` to `high`."""

    begin: _Place
    end: _Place
    low: _Place
    high: _Place
    width: Dim


class Stream:
    """The body is written on creation. `stacks` has the inputs that were never joined."""

    def __init__(self, outer: Builder, stages: Stages, size: Dim, stacks: Mapping[str, Stack]) -> None:
        self._outer, self._stages, self._size, self._region = outer, stages, size, stages.region
        self._body = body = TileBody(outer, stages.region, stacks)
        self._kept = dims.minimum(size, self._region.units) if isinstance(size, int) else size
        self._bounds: dict[tuple[int, int, int], _Bounds] = {}
        self._own = Stage(replace(stages.region, halo=0), 0, 1)  # what a trip finishes
        self._made: dict[Piece, str] = {}
        self._rows: dict[Piece, State] = {}
        own = self._bounds_of(self._own)
        self._totals, originals = (
            Totals(outer, body, self._region, own.width, own.end.name),
            dict[Node, Node](),
        )
        for stage in stages.in_order:
            originals |= self._write_stage(stage)
        self._states = [*self._totals.states, *self._rows.values()]
        outputs = [*(state.given for state in self._states), *map(self._stacked, self._region.outputs)]
        finish = body.of_scan if self._region.outputs else body.of_loop
        self.body, self.originals = finish([state.taken for state in self._states], outputs, originals)

    def write(self, body: Graph, results: Sequence[str]) -> dict[str, Stack]:
        """Appends the loop around this form of its body. The joins that nothing reads are pruned later."""
        outer, region = self._outer, self._region
        trips = TripCount.of(region.units, self._size, least=1)
        lasts = {state: outer.names.fresh("last") for state in self._states}
        outer.types |= {name: body.type_of(state.taken) for state, name in lasts.items()}
        tiles = [outer.names.fresh(f"{name}_tiles") for name, _ in region.outputs]
        for name, tile in zip(
            tiles, body.types_of(body.outputs[len(body.outputs) - len(tiles) :]), strict=True
        ):
            outer.types[name] = TensorType(tile.dtype, (trips, *(tile.shape or ())))
        initial = [state.initial for state in self._states]
        if tiles:
            counts = outer.range(outer.ints(0), outer.size(trips), trips)
            op, inputs = Op.of("Scan", body=body, num_scan_inputs=1), (*initial, counts)
        else:  # a Loop holds each state twice, and a Scan three times
            op, inputs = Op.of("Loop", body=body), (outer.count(outer.size(trips)), "", *initial)
            outer.types[inputs[0]] = TensorType(outer.types[inputs[0]].dtype, (), (trips,))
        outer.nodes.append(Node(op, inputs, (*lasts.values(), *tiles)))
        stacks = {
            name: Stack.of(outer, own, region.graph.type_of(name), cut.axis, self._length((name, cut)))
            for own, (name, cut) in zip(tiles, region.outputs, strict=True)
        }
        for name, result in zip(region.results, results, strict=True):
            if name in stacks:
                stacks[name].join(outer, result)
            else:
                self._totals.finish(name, lasts.__getitem__, result)
            if result not in outer.declared:
                outer.declare(result)
        return stacks

    def _bounds_of(self, stage: Stage) -> _Bounds:
        key = lead, halo, grain = stage.lead, stage.region.halo, stage.grain
        if key not in self._bounds:
            body, size, units = self._body, self._size, self._region.units
            plus, ints = partial(body.arithmetic, "Add"), body.ints
            begin = first = body.arithmetic("Mul", body.trip, body.size(size))
            if lead:  # the first trip makes the units that it leads by, too
                ahead = body.arithmetic("Mul", body.minimum(first, ints(1)), ints(lead))
                begin = body.minimum(plus(first, ahead), body.size(units))
            end = body.minimum(plus(first, body.size(size + lead)), body.size(units))
            low, high = body.scaled(begin, grain), body.scaled(end, grain)
            if halo:
                low = body.maximum(plus(low, ints(-halo)), ints(0))
                high = body.minimum(plus(high, ints(halo)), body.size(units * grain))
            widths = size * grain + max(lead * grain, halo) + halo, size * grain + 2 * halo
            reach = self._reach(*(dims.minimum(width, units * grain) for width in widths))
            width = body.own_size(reach, body.arithmetic("Sub", high, low))
            self._bounds[key] = _Bounds(
                _Place(begin), _Place(end), _Place(low, grain), _Place(high, grain), width
            )
        return self._bounds[key]

    def _reach(self, most: Dim, mean: Dim) -> Reach:
        return Reach(self._body.names.fresh("units"), dims.estimate(most), most=most, mean=mean)

    def _some(self, *limits: Dim) -> Dim:
        """A length that changes from trip to trip, and that only the cost model asks about."""
        return dims.from_atom(self._reach(most := reduce(dims.minimum, limits), most))

    def _write_stage(self, stage: Stage) -> dict[Node, Node]:
        region, body, bounds = stage.region, self._body, self._bounds_of(stage)
        slices = {
            piece: self._handed(piece, stage)
            if piece in self._made
            else body.cut(region, piece[0], piece, bounds.low.name, bounds.width)
            for piece in region.inputs
        }
        named, originals = write_tile(body, region, slices, bounds.width, self._totals)
        for piece in region.outputs:
            self._made[piece] = named[piece]
            if piece in self._stages.carried:
                self._rows[piece] = self._carry(piece)
        return originals

    def _row(self, piece: Piece, place: _Place) -> str:
        return self._body.scaled(place.name, dims.divide(self._region.steps[piece], place.grain) or 0)

    def _between(self, source: str, piece: Piece, origin: str, start: str, end: str, extent: Dim) -> str:
        """From row `start` to `end` of the whole, out of a part that begins at row `origin`."""
        first, last = (self._body.arithmetic("Sub", row, origin) for row in (start, end))
        return self._body.slice(source, piece[1].axis, first, last, extent)

    def _carry(self, piece: Piece) -> State:
        """The last rows that were made so far. Those ahead of the first are zeros, which nothing reads."""
        body, axis, step = self._body, piece[1].axis, self._region.steps[piece]
        begin, end, low = (
            self._row(piece, place) for place in self._bounds_of(self._stages.maker[piece])[:3]
        )
        count = self._stages.carried[piece] * step
        tensor = resized(self._region.graph.type_of(piece[0]), axis, count)
        start = body.maximum(body.arithmetic("Sub", end, body.size(count)), begin)
        taken, fresh = body.state(tensor), self._some(count, self._size * step)
        new = self._between(self._made[piece], piece, low, start, end, fresh)
        both = body.add("Concat", [taken, new], resized(tensor, axis, count + fresh), axis=axis)
        given = body.slice(both, axis, body.size(-count), body.ints(LARGEST_SIZE), count)
        return State(self._outer.filled(0, tensor), taken, given)

    def _handed(self, piece: Piece, reader: Stage) -> str:
        """A tile of what an earlier stage makes."""
        body, maker, step = self._body, self._stages.maker[piece], self._region.steps[piece]
        made, wanted = self._bounds_of(maker), self._bounds_of(reader)
        begin, origin, low, high = (
            self._row(piece, p) for p in (made.begin, made.low, wanted.low, wanted.high)
        )
        extent = piece[1].span(tile := reader.region.tile_type(piece, wanted.width))
        if not (behind := maker.lead - reader.lead + reader.halo):
            name = self._between(self._made[piece], piece, origin, low, high, extent)
        else:
            carried_from = body.arithmetic("Sub", begin, body.size(self._stages.carried[piece] * step))
            some_old = self._some(behind * step, (self._size + 2 * reader.halo) * step)
            old = self._between(self._rows[piece].taken, piece, carried_from, low, high, some_old)
            some_new = self._some(self._size * step, self._region.units * step)
            new = self._between(self._made[piece], piece, origin, begin, body.maximum(high, begin), some_new)
            name = body.add("Concat", [old, new], tile, axis=piece[1].axis)
        body.declare(name)
        return name

    def _length(self, piece: Piece) -> Dim:
        return self._kept * self._region.steps[piece]

    def _stacked(self, piece: Piece) -> str:
        body, own, axis, maker = (
            self._body,
            self._bounds_of(self._own),
            piece[1].axis,
            self._stages.maker[piece],
        )
        tile, origin = self._made[piece], self._bounds_of(maker).low
        if maker.lead:
            tile, origin = self._handed(piece, self._own), own.low
        if axis and not keeps_layout(self._region.graph.type_of(piece[0]), axis, body.opset):
            tile, axis = moved_axis(body, tile, axis, 0), 0
        rows = (self._row(piece, place) for place in (own.begin, own.end))
        start, end = (body.arithmetic("Sub", row, self._row(piece, origin)) for row in rows)
        return stacked_tile(body, tile, axis, start, end, self._length(piece))
