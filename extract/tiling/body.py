"""What the bodies of all loops over tiles share: their inputs, how they cut a tensor, and their finish."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import TensorProto

from eopt.extract.tiling.cuts import Piece
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.stacks import TileStack
from eopt.ir.builder import COUNTER, SIZE, Builder
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.shapes.dims import Dim


class TileBody(Builder):
    """It holds every weight that it reads. The region's inputs in `stacks` were never joined."""

    def __init__(self, outer: Builder, region: Region, stacks: Mapping[str, TileStack]) -> None:
        super().__init__(region.empty_subgraph(), outer.names, outer.opset, outer)
        self.trip = outer.names.fresh("trip")
        self.types[self.trip] = COUNTER
        self._stacks = stacks

    def cut(self, region: Region, source: str, piece: Piece, unit: str, units: Dim) -> str:
        """So many `units` from this `unit` on, of a `source` that is sliced like the piece."""
        tile, (axis, outer) = region.tile_type(piece, units), piece[1]
        extent = piece[1].span(tile)
        start = self.scaled(unit, region.steps[piece])
        end = self.add("Add", [start, self.size(extent)], SIZE)
        if source in self._stacks:
            name = self._stacks[source].rows(self, start, end, extent)
        elif outer == 1:
            name = self.slice(source, axis, start, end, extent)
        else:
            shape = self.types[source].shape or ()
            apart = (*shape[:axis], outer, piece[1].span(self.types[source]), *shape[axis + 1 :])
            name = self.reshape(
                self.slice(self.reshape(source, apart), axis + 1, start, end, extent), tile.shape or ()
            )
        self.declare(name)
        return name

    def state(self, tensor: TensorType) -> str:
        """A new input, which a trip takes from the one before."""
        self.types[name := self.names.fresh("state")] = TensorType(tensor.dtype, tensor.shape)
        return name

    def of_loop(
        self, states: Sequence[str], outputs: Sequence[str], originals: Mapping[Node, Node]
    ) -> tuple[Graph, dict[Node, Node]]:
        self.types[going := self.names.fresh("going")] = TensorType(TensorProto.BOOL, ())
        goes_on = self.add("Identity", [going], self.types[going])
        return self._finished((self.trip, going, *states), (goes_on, *outputs), originals)

    def of_scan(
        self, states: Sequence[str], outputs: Sequence[str], originals: Mapping[Node, Node]
    ) -> tuple[Graph, dict[Node, Node]]:
        return self._finished((*states, self.trip), tuple(outputs), originals)

    def _finished(
        self, inputs: tuple[str, ...], outputs: tuple[str, ...], originals: Mapping[Node, Node]
    ) -> tuple[Graph, dict[Node, Node]]:
        for name in (*inputs, *outputs):
            self.declare(name)
        # A slice depends on the trip, so the runtime can neither fold nor move what follows from it.
        moved = {node: replace(node, pinned=False) for node in originals if node.pinned}
        nodes = [moved.get(node, node) for node in self.nodes]
        finished = replace(self.graph(), nodes=nodes, inputs=inputs, outputs=outputs).pruned()
        return finished, {moved.get(node, node): original for node, original in originals.items()}
