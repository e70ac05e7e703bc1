"""Where an output is a slice of a tensor, computes only that slice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate
from eopt.extract.moves.branch import Branch
from eopt.extract.tiling.pushdown import AxisSlice, pushed_up
from eopt.extract.tiling.sizes import with_sizes_from_inputs
from eopt.ir.builder import Builder, resized
from eopt.ir.graph import Graph, Node, Op
from eopt.ir.onnx.schemas import LEGACY, ODD
from eopt.ir.ops import traits
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes.dims import Dim, at_most, estimate, minimum


def push_slices(branch: Branch) -> Sequence[Candidate]:
    space, start = branch.space, branch.start
    if not (picks := set(_final_picks(start.planned, space.context))):
        return branch.go_on(start)
    scheduled, decisions = space.scheduled(start, branch.goal), []
    builder, slices = scheduled.builder(), dict[str, AxisSlice]()
    for node in start.planned.nodes:
        if node in picks:
            slices |= _write_by_single_axes(builder, node)
        else:
            builder.nodes.append(node)
    graph = with_sizes_from_inputs(builder.graph().pruned(), space.context)
    for name, taken in slices.items():
        if name in graph.producers and (pushed := pushed_up(name, taken, replace(scheduled, graph=graph))):
            graph, decision = pushed
            decisions.append(decision)
    others = [space.candidate(start, graph, decisions)] if decisions else []
    return branch.go_on(branch.goal.best_of(start, *others))


def _final_picks(graph: Graph, context: PlanningContext) -> Iterator[Node]:
    """The Slices and single Gathers with known bounds, from which only such nodes and views lead on."""
    final = set[Node]()
    for node in reversed(graph.nodes):
        is_single = node.op.kind == "Gather" and graph.type_of(node.inputs[1]).shape == ()
        is_pick = is_single or node.op.kind == "Slice"
        if not (is_pick or node.op.kind in traits.VIEW):
            continue
        if final.issuperset(graph.consumers.get(node.outputs[0], ())):
            final.add(node)
            data, *bounds = graph.types_of(node.reads)
            is_known = all(bound.constant and bound.items for bound in bounds)
            is_typed = data.shape and graph.type_of(node.outputs[0]).shape is not None
            is_plain = not (node.op.get(ODD) or node.op.get(LEGACY))
            if is_pick and is_known and is_typed and is_plain and context.can_run("Slice", data.dtype):
                yield node


def _slices_of(node: Node, graph: Graph) -> list[AxisSlice]:
    rank = len(graph.type_of(node.inputs[0]).sizes)
    bounds = [list(map(estimate, tensor.items or ())) for tensor in graph.types_of(node.inputs[1:])]
    if node.op.kind == "Gather":
        [[index]] = bounds
        return [AxisSlice(node.op.get("axis") % rank, index, index + 1 or LARGEST_SIZE, 1)]
    starts, ends, axes, steps = [*bounds, [], []][:4]
    rows = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    return [AxisSlice(axis % rank, *rest) for axis, *rest in rows]


def _write_by_single_axes(builder: Builder, node: Node) -> dict[str, AxisSlice]:
    """As Slices of one axis each, and a Squeeze for a Gather. Gives the results of those that may move."""
    name, movable, is_single = node.inputs[0], {}, node.op.kind == "Gather"
    extents, sizes = builder.types[name].shape or (), builder.types[node.outputs[0]].shape or ()
    steps: list[tuple[AxisSlice, Dim]] = []
    for taken in _slices_of(node, builder.base):
        extent, width = extents[taken.axis], 1 if is_single else sizes[taken.axis]
        steps += [*(_wider(taken, extent) if _may_take_nothing(width, extent) else ()), (taken, width)]
    for position, (taken, width) in enumerate(steps, 1):
        is_last = position == len(steps) and not is_single
        part = node.outputs[0] if is_last else builder.names.fresh(f"{name}_part")
        taken.write(builder, name, part, resized(builder.types[name], taken.axis, width))
        if not _may_take_nothing(width, extents[taken.axis]):
            movable[part] = taken
        name = part
    if is_single:
        builder.nodes.append(Node(Op("Squeeze"), (name, builder.known(steps[0][0].axis)), node.outputs))
    return movable


def _may_take_nothing(width: Dim, extent: Dim) -> bool:
    """Such a slice stays where it is: many kernels reject an empty operand, and some crash on one."""
    return not at_most(minimum(extent, 1), width)


def _wider(taken: AxisSlice, extent: Dim) -> Iterator[tuple[AxisSlice, Dim]]:
    """A slice from one end of the axis, with its width, within which `taken` takes the same elements."""
    if taken.step > 0 and 0 <= taken.start < taken.end < LARGEST_SIZE:
        yield taken._replace(start=0, step=1), minimum(extent, taken.end)
    elif taken.step > 0 and taken.start < taken.end < 0:
        yield taken._replace(end=LARGEST_SIZE, step=1), minimum(extent, -taken.start)
