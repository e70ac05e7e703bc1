"""Writes a region of static extent as a copy of its nodes for each tile."""

from __future__ import annotations

import itertools
from dataclasses import replace

from eopt.extract.tiling.cuts import Piece
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.splitting import piece_of
from eopt.extract.tiling.tile import write_tile
from eopt.ir.builder import Builder
from eopt.ir.graph import Node
from eopt.ir.shapes.dims import estimate


class Unroller:
    """A weight that several regions slice alike is stored in pieces once."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._pieces: dict[tuple[str, int, int, int], str] = {}

    def write(self, region: Region, trips: int) -> None:
        builder, units = self._builder, estimate(region.units)
        tiles: dict[Piece, list[str]] = {piece: [] for piece in region.outputs}
        for first, last in itertools.pairwise(units * tile // trips for tile in range(trips + 1)):
            low, high = max(first - region.halo, 0), min(last + region.halo, units)
            slices = {piece: self._slice(region, piece, low, high - low) for piece in region.inputs}
            written = len(builder.nodes)
            named, _ = write_tile(builder, region, slices, high - low)
            if first == 0 or last == units:
                builder.nodes[written:] = map(self._held_back, builder.nodes[written:])
            for piece, names in tiles.items():
                step = estimate(region.steps[piece])
                start, end = (first - low) * step, (last - low) * step
                is_whole = (low, high) == (first, last)
                names.append(named[piece] if is_whole else self.cut(named[piece], piece[1].axis, start, end))
        for (name, cut), names in tiles.items():
            builder.add("Concat", names, region.graph.type_of(name), name, axis=cut.axis)

    def _held_back(self, node: Node) -> Node:
        """A depth-first runtime enters at an outer tile, and would make its weight before all else."""
        on_weights = all(name in self._builder.constants for name in node.reads)
        return replace(node, pinned=True) if on_weights and node.op.name == "DequantizeLinear" else node

    def _slice(self, region: Region, piece: Piece, low: int, width: int) -> str:
        name, cut = piece
        start = low * estimate(region.steps[piece])
        end = start + region.tile_type(piece, width).sizes[cut.axis]
        return (self.stored_piece if name in region.graph.constants else self.cut)(name, cut.axis, start, end)

    def stored_piece(self, weight: str, axis: int, start: int, end: int) -> str:
        if (key := (weight, axis, start, end)) not in self._pieces:
            value = piece_of(self._builder.constants[weight], axis, start, end)
            self._pieces[key] = self._builder.constant(value, f"{weight}_{start}")
        return self._pieces[key]

    def cut(self, name: str, axis: int, start: int, end: int) -> str:
        builder = self._builder
        return builder.slice(name, axis, builder.ints(start), builder.ints(end), end - start)
