"""Moves a Slice towards the inputs: the nodes ahead of it become one tile, without the others."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from eopt.extract.decisions import Decision, counted
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cutter, Piece, Slicing, pieces_made, pieces_read
from eopt.extract.tiling.forms import Forms
from eopt.extract.tiling.region import Region, region_of
from eopt.extract.tiling.splitting import piece_of
from eopt.extract.tiling.tile import write_tile
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.ops import traits

# Each try at a shorter region drops this share more of its nodes, so that a long band takes few tries.
_DROPPED_SHARE = 1 / 8


class AxisSlice(NamedTuple):
    axis: int
    start: int
    end: int
    step: int

    def write(self, builder: Builder, source: str, name: str, result: TensorType) -> None:
        values = self.start, self.end, self.axis, *[self.step] * (self.step != 1)
        builder.types[name] = result
        builder.nodes.append(Node(Op("Slice"), (source, *map(builder.known, values)), (name,)))


class _UpstreamGrower(Grower):
    """Takes the nodes in which each element of the axis stands for itself, and that give no output."""

    def _allowed(self, node: Node, slicing: Slicing | None) -> Slicing | None:
        graph = self._graph
        if slicing is None or slicing.window or slicing.has_state or node.op.graphs:
            return None
        if any(name in graph.outputs for name in node.writes):
            return None
        pieces = *pieces_read(node, slicing), *pieces_made(node, slicing)
        spans = {cut.span(graph.type_of(name)) for name, cut in pieces}
        rounds = slicing.rounds or node.op.kind in traits.ROW_KERNEL  # the slice may be a single row
        return super()._allowed(node, replace(slicing, rounds=rounds)) if len(spans) == 1 else None


def pushed_up(name: str, taken: AxisSlice, scheduled: ScheduledGraph) -> tuple[Graph, Decision] | None:
    """`name` is the result of a Slice node that takes this slice."""
    graph, pick = scheduled.graph, scheduled.graph.producers[name]
    source = graph.producers.get(pick.inputs[0])
    if not source or any(graph.consumers.get(result, [pick]) != [pick] for result in source.writes):
        return None
    cutter, position = Cutter(graph, scheduled.tile_facts), scheduled.liveness.position
    grower = _UpstreamGrower(cutter, position, scheduled.keep_bits, scheduled.absent)
    band = grower.grow(pick.inputs[0], taken.axis, forward=False)
    # A region cannot start everywhere, as on a merged axis or within a fusion.
    nodes, dropped = list(band), 0
    while dropped < len(nodes):
        region = region_of(nodes[dropped:], band, scheduled, scheduled.given)
        is_plain = region and all(cut.outer == 1 for _, cut in region.inputs)
        if region and is_plain and (sliced := _with_region_sliced(pick, taken, region, scheduled)):
            return sliced, _decision(pick, taken, region, scheduled)
        dropped += 1 + int(dropped * _DROPPED_SHARE)
    return None


def _with_region_sliced(
    pick: Node, taken: AxisSlice, region: Region, scheduled: ScheduledGraph
) -> Graph | None:
    graph, builder, position = scheduled.graph, scheduled.builder(), scheduled.liveness.position[pick]
    width = (graph.type_of(pick.outputs[0]).shape or ())[taken.axis]
    inner = {*region.members, *region.companions}
    builder.nodes += [node for node in graph.nodes[:position] if node not in inner]
    slices: dict[Piece, str] = {}
    for name, cut in region.inputs:
        if (weight := graph.constants.get(name)) and taken.step == 1:
            span = range(weight.shape[cut.axis])[taken.start : taken.end]
            part = builder.constant(
                piece_of(weight, cut.axis, span.start, span.start + len(span)), f"{name}_part"
            )
        elif Forms(region, scheduled).is_split(name):
            return None
        else:
            part = builder.names.fresh(f"{name}_part")
            taken._replace(axis=cut.axis).write(builder, name, part, region.tile_type((name, cut), width))
        slices[name, cut] = part
    builder.ask({**region.sources, **{part: builder.types[part] for part in slices.values()}})
    spells_width = any(slicing.shape_operand is not None for slicing in region.members.values())
    if spells_width and not builder.sources.can_compute_with(width):
        return None
    named, _ = write_tile(builder, replace(region, hiding={}), slices, width)
    builder.declared.pop(result := named[region.outputs[0]], None)
    nodes = [n.renamed({result: pick.outputs[0]}) if result in n.writes else n for n in builder.nodes]
    return replace(builder.graph(), nodes=[*nodes, *graph.nodes[position + 1 :]]).pruned()


def _decision(pick: Node, taken: AxisSlice, region: Region, scheduled: ScheduledGraph) -> Decision:
    whole, part = (tensor.nbytes for tensor in region.graph.types_of((pick.inputs[0], pick.outputs[0])))
    work = sum(scheduled.context.meter.node_work(node, region.graph) for node in region.members)
    detail = f"only the slice along axis {taken.axis} is computed, in {counted(len(region.members), 'node')}"
    return Decision("sliced", pick.inputs[:1], detail, whole - part, work * (part / max(whole, 1) - 1))
