"""Where an output is a slice of a tensor, computes only that slice. It is one tile, without the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from eopt.extract.decisions import Candidate, Decision, counted
from eopt.extract.moves.branch import Branch
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cutter, Slicing
from eopt.extract.tiling.forms import Forms
from eopt.extract.tiling.region import Piece, Region, region_of
from eopt.extract.tiling.sizes import with_sizes_from_inputs
from eopt.extract.tiling.splitting import piece_of
from eopt.extract.tiling.tile import write_tile
from eopt.ir.builder import Builder, resized
from eopt.ir.constants import ints
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def push_slices(branch: Branch) -> Sequence[Candidate]:
    space, start = branch.space, branch.start
    if not (picks := list(_final_picks(start.planned))):
        return branch.go_on(start)
    scheduled, decisions = space.scheduled(start, branch.goal), []
    builder = scheduled.builder()
    for node in start.planned.nodes:
        builder.nodes += _by_single_axes(builder, node) if node in picks else [node]
    graph = with_sizes_from_inputs(builder.graph().pruned(), space.context)
    for name in reversed([node.outputs[0] for node in _final_picks(graph)]):
        if pushed := _pushed(graph.producers[name], replace(scheduled, graph=graph)):
            graph, decision = pushed
            decisions.append(decision)
    others = [space.candidate(start, graph, decisions)] if decisions else []
    return branch.go_on(branch.goal.best_of(start, *others))


def _final_picks(graph: Graph) -> Iterator[Node]:
    """The Slices and single Gathers with known bounds, from which only such nodes and views lead on."""
    final = set[Node]()
    for node in reversed(graph.nodes):
        is_pick = node.op.kind == "Slice" or (
            node.op.kind == "Gather" and graph.type_of(node.inputs[1]).shape == ()
        )
        if (is_pick or node.op.kind in traits.VIEW) and final.issuperset(
            graph.consumers.get(node.outputs[0], ())
        ):
            final.add(node)
            data, *bounds = (graph.type_of(name) for name in node.reads)
            is_plain = not (node.op.get("odd") or node.op.get("legacy")) and all(t.constant for t in bounds)
            if is_pick and is_plain and data.shape and graph.type_of(node.outputs[0]).shape is not None:
                yield node


def _vector(builder: Builder, value: Dim) -> str:
    """With its value in its type, where tiling facts can see it."""
    name = builder.constant(constant := ints([dims.estimate(value)]), "index")
    builder.types[name] = TensorType(constant.dtype, (1,), (value,), constant)
    return name


def _by_single_axes(builder: Builder, node: Node) -> list[Node]:
    """Slices of one axis each that have all their operands, and a Squeeze for a Gather."""
    name, result = node.inputs[0], builder.types[node.outputs[0]].shape or ()
    rank, items = len(builder.types[name].shape or ()), [n and builder.types[n].items for n in node.inputs]
    if node.op.kind == "Gather":
        [index], axis = items[1] or (0,), node.op.get("axis") % rank
        cuts, result = [(index, index + 1 or LARGEST_SIZE, axis, 1)], (*result[:axis], 1, *result[axis:])
    else:
        _, starts, ends, axes, steps = [*items, None, None][:5]
        count = len(starts or ())
        cuts = list(zip(starts or (), ends or (), axes or range(count), steps or [1] * count, strict=True))
    nodes = []
    for start, end, axis, step in cuts:
        axis = dims.estimate(axis) % rank
        builder.types[part := builder.names.fresh(f"{name}_part")] = resized(
            builder.types[name], axis, result[axis]
        )
        bounds = [_vector(builder, value) for value in (start, end, axis, *[step] * (step != 1))]
        nodes.append(Node(Op("Slice"), (name, *bounds), (name := part,)))
    if node.op.kind == "Gather":
        return [*nodes, Node(Op("Squeeze"), (name, nodes[0].inputs[3]), node.outputs)]
    return [*nodes[:-1], replace(nodes[-1], outputs=node.outputs)] if nodes else [node]


class _UpstreamGrower(Grower):
    """Takes the nodes in which each element of the axis stands for itself, and that feed nothing else."""

    def _allowed(self, node: Node, slicing: Slicing | None) -> Slicing | None:
        graph = self._graph
        if slicing is None or slicing.window or any(name in graph.outputs for name in node.writes):
            return None
        cuts = zip(
            (*node.inputs, *node.outputs),
            (*slicing.operands, *[slicing.cut] * len(node.outputs)),
            strict=True,
        )
        spans = {cut.span(graph.type_of(name)) for name, cut in cuts if name and cut}
        # The slice may be a single row.
        rounds = slicing.rounds or node.op.kind in traits.ROW_KERNEL
        return super()._allowed(node, replace(slicing, rounds=rounds)) if len(spans) == 1 else None


def _pushed(pick: Node, scheduled: ScheduledGraph) -> tuple[Graph, Decision] | None:
    graph, context = scheduled.graph, scheduled.context
    source, axis = (
        graph.producers.get(pick.inputs[0]),
        dims.estimate((graph.type_of(pick.inputs[3]).items or (0,))[0]),
    )
    if source is None or {reader for name in source.writes for reader in graph.consumers.get(name, ())} != {
        pick
    }:
        return None
    kept = context.target.untileable(graph, context.exact)
    facts = context.tile_facts(graph, [node for node in graph.nodes if node not in kept])
    grower = _UpstreamGrower(
        Cutter(graph, facts), scheduled.liveness.position, scheduled.keep_bits, scheduled.absent
    )
    band = grower.grow(source, axis, forward=False)
    ambient = {
        name: graph.type_of(name) for name in (*graph.inputs, *graph.captures) if name not in graph.defaults
    }
    # A region cannot start everywhere, as on a merged axis or within a fusion.
    nodes, dropped = list(band), 0
    while dropped < len(nodes):
        region = region_of(nodes[dropped:], band, scheduled, ambient)
        if region and (found := _with_region_sliced(pick, axis, region, scheduled)):
            before, after = (graph.type_of(name).nbytes for name in (pick.inputs[0], pick.outputs[0]))
            work = sum(context.meter.node_work(node, graph) for node in region.members) * (
                after / max(before, 1) - 1
            )
            detail = f"{counted(len(region.members), 'node')} compute only the slice along axis {axis}"
            return found, Decision("sliced", (pick.inputs[0],), detail, before - after, work)
        dropped += 1 + dropped // 8
    return None


def _with_region_sliced(pick: Node, axis: int, region: Region, scheduled: ScheduledGraph) -> Graph | None:
    graph, builder, forms = scheduled.graph, scheduled.builder(), Forms(region, scheduled)
    width = (graph.type_of(pick.outputs[0]).shape or ())[axis]
    inner = {*region.members, *region.companions, pick}
    position = scheduled.liveness.position[pick]
    builder.nodes += [node for node in graph.nodes[:position] if node not in inner]
    slices: dict[Piece, str] = {}
    for piece in region.inputs:
        (name, cut), bounds = piece, graph.types_of(pick.inputs[1:3])
        if name in graph.constants and len(pick.inputs) == 4:
            taken = range(graph.constants[name].shape[cut.axis])[slice(*((t.items or ())[0] for t in bounds))]
            value = piece_of(graph.constants[name], cut.axis, taken.start, taken.start + len(taken))
            slices[piece] = builder.constant(value, f"{name}_part")
        elif forms.is_split(name):
            return None
        else:
            slices[piece] = builder.names.fresh(f"{name}_part")
            builder.types[slices[piece]] = region.tile_type(piece, width)
            operands = name, *pick.inputs[1:3], _vector(builder, cut.axis), *pick.inputs[4:]
            builder.nodes.append(Node(pick.op, operands, (slices[piece],)))
    builder.ask({**region.sources, **{name: builder.types[name] for name in slices.values()}})
    if any(
        slicing.shape_operand for slicing in region.members.values()
    ) and not builder.sources.can_compute_with(width):
        return None
    named, _ = write_tile(builder, replace(region, hiding={}), slices, width)
    [result] = (named[piece] for piece in region.outputs)
    builder.declared.pop(result, None)
    nodes = [
        node.renamed({result: pick.outputs[0]}) if result in node.writes else node for node in builder.nodes
    ]
    return replace(builder.graph(), nodes=[*nodes, *graph.nodes[position + 1 :]]).pruned()
