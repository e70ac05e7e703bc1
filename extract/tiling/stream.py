"""Writes a region as a stream: a loop whose tiles hand something on, or whose results may stay in stacks.

Each unit belongs to exactly one trip, so the last tile may be shorter. Even an empty extent takes one trip,
in which the nodes do what they do with an empty tensor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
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


class _Bounds(NamedTuple):
    """In units: a stage makes those from `begin` to `end`, and runs on `width` from `low` to `high`."""

    begin: str
    end: str
    low: str
    high: str
    width: Dim


class Stream:
    """The body is written on creation. `stacks` has the inputs that were never joined."""

    def __init__(self, outer: Builder, stages: Stages, size: Dim, stacks: Mapping[str, Stack]) -> None:
        self._outer, self._stages, self._size, self._region = outer, stages, size, stages.region
        self._body = body = TileBody(outer, stages.region, stacks)
        self._kept = dims.minimum(size, self._region.units) if isinstance(size, int) else size
        self._bounds: dict[tuple[int, int], _Bounds] = {}
        self._made: dict[Piece, str] = {}
        self._rows: dict[Piece, State] = {}
        own = self._bounds_of(0, 0)
        self._totals, originals = Totals(outer, body, self._region, own.width, own.end), dict[Node, Node]()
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

    def _bounds_of(self, lead: int, halo: int) -> _Bounds:
        if (lead, halo) not in self._bounds:
            body, size, units = self._body, self._size, self._region.units
            plus, ints = partial(body.arithmetic, "Add"), body.ints
            begin = first = body.arithmetic("Mul", body.trip, body.size(size))
            if lead:  # the first trip makes the units that it leads by, too
                ahead = body.arithmetic("Mul", body.minimum(first, ints(1)), ints(lead))
                begin = body.minimum(plus(first, ahead), body.size(units))
            low, end = begin, body.minimum(plus(first, body.size(size + lead)), body.size(units))
            high = end
            if halo:
                low = body.maximum(plus(begin, ints(-halo)), ints(0))
                high = body.minimum(plus(end, ints(halo)), body.size(units))
            reach = self._reach(size + max(lead, halo) + halo, size + 2 * halo)
            width = body.own_size(reach, body.arithmetic("Sub", high, low))
            self._bounds[lead, halo] = _Bounds(begin, end, low, high, width)
        return self._bounds[lead, halo]

    def _reach(self, most: Dim, mean: Dim) -> Reach:
        most, mean = (dims.minimum(dim, self._region.units) for dim in (most, mean))
        return Reach(self._body.names.fresh("units"), dims.estimate(most), most=most, mean=mean)

    def _write_stage(self, stage: Stage) -> dict[Node, Node]:
        region, body = stage.region, self._body
        bounds = self._bounds_of(stage.lead, region.halo)
        slices = {
            piece: self._handed(piece, stage.lead, region.halo)
            if piece in self._made
            else body.cut(piece[0], piece, bounds.low, bounds.width)
            for piece in region.inputs
        }
        named, originals = write_tile(body, region, slices, bounds.width, self._totals)
        for piece in region.outputs:
            self._made[piece] = named[piece]
            if piece in self._stages.carried:
                self._rows[piece] = self._carry(piece)
        return originals

    def _maker_bounds(self, piece: Piece) -> _Bounds:
        stage = self._stages.maker[piece]
        return self._bounds_of(stage.lead, stage.region.halo)

    def _between(self, source: str, piece: Piece, origin: str, start: str, end: str, units: Dim) -> str:
        """From unit `start` to `end` of a tensor that begins at `origin`."""
        body, step = self._body, self._region.steps[piece]
        bounds = [body.scaled(body.arithmetic("Sub", unit, origin), step) for unit in (start, end)]
        return body.slice(source, piece[1].axis, bounds[0], bounds[1], units * step)

    def _some(self, most: Dim) -> Dim:
        return dims.from_atom(self._reach(most, most))

    def _carry(self, piece: Piece) -> State:
        """The last units that were made so far. Those ahead of the first are zeros, which nothing reads."""
        body, made, count = self._body, self._maker_bounds(piece), self._stages.carried[piece]
        axis, step = piece[1].axis, self._region.steps[piece]
        tensor = resized(self._region.graph.type_of(piece[0]), axis, count * step)
        start = body.maximum(body.arithmetic("Sub", made.end, body.ints(count)), made.begin)
        taken, fresh = body.state(tensor), self._some(dims.minimum(count, self._size))
        new = self._between(self._made[piece], piece, made.low, start, made.end, fresh)
        both = body.add("Concat", [taken, new], resized(tensor, axis, (count + fresh) * step), axis=axis)
        given = body.slice(both, axis, body.size(-count * step), body.ints(LARGEST_SIZE), count * step)
        return State(self._outer.filled(0, tensor), taken, given)

    def _handed(self, piece: Piece, lead: int, halo: int) -> str:
        """A tile of what an earlier stage makes, for one with this lead and halo."""
        body, made, wanted = self._body, self._maker_bounds(piece), self._bounds_of(lead, halo)
        if not (behind := self._stages.maker[piece].lead - lead + halo):
            name = self._between(self._made[piece], piece, made.low, wanted.low, wanted.high, wanted.width)
        else:
            origin = body.arithmetic("Sub", made.begin, body.ints(self._stages.carried[piece]))
            some_old = self._some(dims.minimum(behind, self._size + 2 * halo))
            old = self._between(self._rows[piece].taken, piece, origin, wanted.low, wanted.high, some_old)
            end, some_new = body.maximum(wanted.high, made.begin), self._some(self._size + lead + halo)
            new = self._between(self._made[piece], piece, made.low, made.begin, end, some_new)
            name = body.add(
                "Concat", [old, new], self._region.tile_type(piece, wanted.width), axis=piece[1].axis
            )
        body.declare(name)
        return name

    def _length(self, piece: Piece) -> Dim:
        return self._kept * self._region.steps[piece]

    def _stacked(self, piece: Piece) -> str:
        body, own, axis = self._body, self._bounds_of(0, 0), piece[1].axis
        tile, origin = self._made[piece], self._maker_bounds(piece).low
        if self._stages.maker[piece].lead:
            tile, origin = self._handed(piece, 0, 0), own.low
        if axis and not keeps_layout(self._region.graph.type_of(piece[0]), axis, body.opset):
            tile, axis = moved_axis(body, tile, axis, 0), 0
        start, end = (
            body.scaled(body.arithmetic("Sub", unit, origin), self._region.steps[piece])
            for unit in (own.begin, own.end)
        )
        return stacked_tile(body, tile, axis, start, end, self._length(piece))
