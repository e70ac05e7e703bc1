"""Writes a region as a stream: a loop whose tiles hand something on, or whose results may stay in stacks.

Each unit belongs to exactly one trip, so the last tile may be shorter. Even an empty extent takes one trip,
in which the nodes do what they do with an empty tensor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from eopt.extract.tiling.body import TileBody
from eopt.extract.tiling.cuts import Piece
from eopt.extract.tiling.stacks import TileStack, keeps_layout, moved_axis, stacked_tile
from eopt.extract.tiling.stages import Reading, Stages, StreamStage
from eopt.extract.tiling.tile import write_tile
from eopt.extract.tiling.totals import State, Totals
from eopt.extract.tiling.trips import TripUnroller
from eopt.ir.builder import Builder, resized
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tile_sizes import Reach, TripCount


class _Bounds(NamedTuple):
    """A stage makes its units from `begin` to `end`, and runs on `width` of them, from `low` to `high`."""

    begin: str
    end: str
    low: str
    high: str
    width: Dim


class StreamWriter:
    """The body is written on creation. `stacks` has the inputs that were never joined."""

    def __init__(self, outer: Builder, stages: Stages, size: Dim, stacks: Mapping[str, TileStack]) -> None:
        self._outer, self._stages, self._size, self._region = outer, stages, size, stages.region
        self._body = body = TileBody(outer, stages.region, stacks)
        self._kept = dims.minimum(size, self._region.units)
        self._trips = TripCount.of(self._region.units, size, least=1)
        self._bounds: dict[tuple[int, int, int], _Bounds] = {}
        self._made: dict[Piece, str] = {}
        self._rows: dict[Piece, State] = {}
        own = self._bounds_of(stages.finish)
        self._totals, originals = (
            Totals(outer, body, self._region, own.width, own.end),
            dict[Node, Node](),
        )
        for stage in stages.in_order:
            originals |= self._write_stage(stage)
        self._states = [*self._totals.states, *self._rows.values()]
        outputs = [*(state.given for state in self._states), *map(self._stacked, self._region.outputs)]
        finish = body.of_scan if stages.is_scan else body.of_loop
        self.body, self.originals = finish([state.taken for state in self._states], outputs, originals)

    def write(self, body: Graph, results: Sequence[str]) -> dict[str, TileStack]:
        """Appends the loop around this form of its body. The joins that nothing reads are pruned later."""
        outer, region = self._outer, self._region
        trips = self._trips
        lasts = {state: outer.names.fresh("last") for state in self._states}
        outer.types |= {name: body.type_of(state.taken) for state, name in lasts.items()}
        tiles = [outer.names.fresh(f"{name}_tiles") for name, _ in region.outputs]
        for name, tile in zip(
            tiles, body.types_of(body.outputs[len(body.outputs) - len(tiles) :]), strict=True
        ):
            outer.types[name] = TensorType(tile.dtype, (trips, *(tile.shape or ())))
        initial = [state.initial for state in self._states]
        if self._stages.is_scan:
            counts = outer.range(outer.ints(0), outer.size(trips), trips)
            op, inputs = Op.of("Scan", body=body, num_scan_inputs=1), (*initial, counts)
        else:
            op, inputs = Op.of("Loop", body=body), (outer.count(outer.size(trips)), "", *initial)
            outer.types[inputs[0]] = TensorType(outer.types[inputs[0]].dtype, (), (trips,))
        outer.nodes.append(Node(op, inputs, (*lasts.values(), *tiles)))
        stacks = {
            name: TileStack.of(outer, own, region.graph.type_of(name), cut.axis, self._length((name, cut)))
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

    def write_trips(self, unroller: TripUnroller, body: Graph, results: Sequence[str]) -> None:
        """Like `write`, with no loop."""
        region, named = self._region, dict(zip(self._region.results, results, strict=True))
        lasts, tiles = unroller.write(body, dims.estimate(self._trips), [s.initial for s in self._states])
        for (name, cut), own in zip(region.outputs, tiles, strict=True):
            unroller.join(own, cut.axis, region.graph.type_of(name), named[name])
        for name in region.totals:
            self._totals.finish(name, dict(zip(self._states, lasts, strict=True)).__getitem__, named[name])

    def _bounds_of(self, stage: StreamStage) -> _Bounds:
        key = lead, halo, grain = stage.lead, stage.region.halo, stage.grain
        if key not in self._bounds:
            body, size, units = self._body, self._size * grain, stage.region.units
            plus, ints = partial(body.arithmetic, "Add"), body.ints
            low = begin = first = body.arithmetic("Mul", body.trip, body.size(size))
            if lead:  # the first trip makes the units that it leads by, too
                ahead = body.arithmetic("Mul", body.minimum(first, ints(1)), ints(lead))
                begin = body.minimum(plus(first, ahead), body.size(units))
                low = body.minimum(begin, body.size(dims.maximum(units - 1, 0)))
            high = end = body.minimum(plus(first, body.size(size + lead)), body.size(units))
            if halo:
                low = body.maximum(plus(begin, ints(-halo)), ints(0))
                high = body.minimum(plus(end, ints(halo)), body.size(units))
            mean = dims.floordiv(2 * units + self._trips, 2 * self._trips)
            reach = self._reach(
                *(dims.minimum(own + halo, units) for own in (size + max(lead, halo), mean + halo))
            )
            self._bounds[key] = _Bounds(
                begin, end, low, high, body.own_size(reach, body.arithmetic("Sub", high, low))
            )
        return self._bounds[key]

    def _rows_of(self, stage: StreamStage, piece: Piece) -> _Bounds:
        """The stage's bounds in rows of the piece. Those that nothing reads are pruned."""
        bounds, step = self._bounds_of(stage), stage.region.steps[piece]
        begin, end, low, high = (self._body.scaled(place, step) for place in bounds[:4])
        return _Bounds(begin, end, low, high, bounds.width * step)

    def _reach(self, most: Dim, mean: Dim) -> Reach:
        return Reach(
            self._body.names.fresh(f"units_of_{self._body.trip}"), dims.estimate(most), most=most, mean=mean
        )

    def _some(self, *limits: Dim) -> Dim:
        """A length that changes from trip to trip, and that only the cost model asks about."""
        return dims.from_atom(self._reach(most := reduce(dims.minimum, limits), most))

    def _write_stage(self, stage: StreamStage) -> dict[Node, Node]:
        region, body, bounds = stage.region, self._body, self._bounds_of(stage)
        slices = {
            piece: self._handed(stage, Reading(piece))
            if piece in self._made
            else body.cut(region, piece[0], piece, bounds.low, bounds.width)
            for piece in region.inputs
            if Reading(piece) in stage.readings
        }
        unpadded = {node: self._handed(stage, reading) for node, reading in stage.unpadded.items()}
        named, originals = write_tile(body, region, slices, bounds.width, self._totals, unpadded)
        for piece in region.outputs:
            self._made[piece] = named[piece]
            if piece in self._stages.carried:
                self._rows[piece] = self._carry(piece)
        return originals

    def _between(self, source: str, piece: Piece, origin: str, start: str, end: str, extent: Dim) -> str:
        """From row `start` to `end` of the whole, out of a part that begins at row `origin`."""
        first, last = (self._body.arithmetic("Sub", row, origin) for row in (start, end))
        return self._body.slice(source, piece[1].axis, first, last, extent)

    def _carry(self, piece: Piece) -> State:
        """The last rows that were made so far. A Scan's states keep their size, so it starts with zeros."""
        body, axis, count = self._body, piece[1].axis, self._stages.carried[piece]
        made, tensor = self._rows_of(self._stages.maker[piece], piece), self._region.graph.type_of(piece[0])
        held, left = (count, count) if self._stages.is_scan else (self._some(count), self._some(count))
        start = body.maximum(body.arithmetic("Sub", made.end, body.ints(count)), made.begin)
        taken, fresh = body.state(resized(tensor, axis, held)), self._some(count, self._length(piece))
        new = self._between(self._made[piece], piece, made.low, start, made.end, fresh)
        both = body.add("Concat", [taken, new], resized(tensor, axis, held + fresh), axis=axis)
        given = body.slice(both, axis, body.ints(-count), body.ints(LARGEST_SIZE), left)
        return State(self._outer.filled(0, resized(tensor, axis, count * self._stages.is_scan)), taken, given)

    def _handed(self, reader: StreamStage, reading: Reading) -> str:
        """A tile of what an earlier stage makes. What it reaches beyond the whole is zeros."""
        body, (piece, before, after), compute = self._body, reading, self._body.arithmetic
        maker, tensor, axis = self._stages.maker[piece], self._region.graph.type_of(piece[0]), piece[1].axis
        made, wanted, zero = self._rows_of(maker, piece), self._rows_of(reader, piece), body.ints(0)
        low, high, front, back = wanted.low, wanted.high, list[str](), list[str]()
        takes_all = reader.takes_all(reading, maker)
        if before:
            low = body.maximum(start := compute("Sub", low, body.ints(before)), zero)
            front = [self._zeros(piece, compute("Sub", low, start), before)]
        if after:
            high = body.minimum(
                end := compute("Add", high, body.ints(after)), body.size(piece[1].span(tensor))
            )
            back = [self._zeros(piece, compute("Sub", end, high), after)]
        if behind := reader.behind(reading, maker):
            origin = compute("Sub", made.begin, body.ints(self._stages.carried[piece]))
            origin = origin if self._stages.is_scan else body.maximum(origin, zero)
            some = self._some(behind, wanted.width + before + after)
            last = made.low if takes_all else high
            front.append(self._between(self._rows[piece].taken, piece, origin, low, last, some))
            low, high = made.begin, body.maximum(high, made.begin)
        extent = self._some(self._length(piece)) if front or back else wanted.width
        name = self._made[piece]
        name = name if takes_all else self._between(name, piece, made.low, low, high, extent)
        if front or back:
            name = body.add(
                "Concat",
                [*front, name, *back],
                resized(tensor, axis, wanted.width + before + after),
                axis=axis,
            )
        body.declare(name)
        return name

    def _zeros(self, piece: Piece, count: str, most: int) -> str:
        body, tensor = self._body, resized(self._region.graph.type_of(piece[0]), piece[1].axis, most)
        body.types[zeros := self._outer.filled(0, tensor)] = tensor
        return body.slice(zeros, piece[1].axis, body.ints(0), count, self._some(most))

    def _length(self, piece: Piece) -> Dim:
        return self._kept * self._region.steps[piece]

    def _stacked(self, piece: Piece) -> str:
        body, finish, maker, axis = self._body, self._stages.finish, self._stages.maker[piece], piece[1].axis
        tile, origin, own = self._made[piece], self._rows_of(maker, piece).low, self._rows_of(finish, piece)
        if maker.lead:
            tile, origin = self._handed(finish, Reading(piece)), own.low
        if self._stages.is_unrolled:  # only in a stack must all tiles be alike
            return self._between(tile, piece, origin, own.begin, own.end, self._some(self._length(piece)))
        if axis and not keeps_layout(self._region.graph.type_of(piece[0]), axis, body.opset):
            tile, axis = moved_axis(body, tile, axis, 0), 0
        start, end = (body.arithmetic("Sub", row, origin) for row in (own.begin, own.end))
        return stacked_tile(body, tile, axis, start, end, self._length(piece))
