"""What keeps tiles, copies and orders from lowering a peak that the planner could not lower at any price."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tuning import BARRIER_SHARE, WHOLE_SHARE
from eopt.ir.graph import Graph, Node
from eopt.ir.host.units import format_bytes
from eopt.ir.liveness import as_run
from eopt.ir.tiles import tile_graphs
from eopt.reasons.tile_blocks import TileBlocks
from eopt.rules.language.rulebook import Rulebook
from eopt.stats import Obstacle
from eopt.suggestions import slice_example

_MOST_FOR_A_MOVE = 3
# The causes that are given where no other is found.
UNSPECIFIC = "no region", "no gain"


def obstacles(
    simplified: Graph, leanest: Candidate, context: PlanningContext, book: Rulebook
) -> list[Obstacle]:
    """They are sought in the graph without tiles, whose nodes and tensors the user knows."""
    peak, found = leanest.usage.peak_bytes, list[Obstacle]()
    untiled = {node.origin for node in _outside_tiles(leanest.graph)}
    top = context.under_premises(simplified)
    returned = set(_returned(top, top.outputs))
    whole = [name for name in _large_at_peak(leanest.graph, context, peak) if name not in returned]
    found += _of_outputs(top, peak)
    for graph in top.walk():
        scheduled = ScheduledGraph(graph, context, True, False)
        large = [
            node
            for node in graph.nodes
            if node.origin in untiled and scheduled.own_bytes[node] >= BARRIER_SHARE * peak
        ]
        held = [name for name in whole if name in graph.producers]
        if large or held:
            blocks = TileBlocks(scheduled, top, book)
            certain = [*filter(None, map(blocks.of_node, large)), *filter(None, map(blocks.of_tensor, held))]
            found += certain or map(blocks.of_region, held[:1])
            found += _of_copies(scheduled, held, peak)
    by_move: dict[str, dict[object, Obstacle]] = {}
    for own in sorted(found, key=lambda own: own.cause in UNSPECIFIC):
        if not (own.cause in UNSPECIFIC and own.move in by_move):
            by_move.setdefault(own.move, {}).setdefault((own.cause, own.operator), own)
    return [own for some in by_move.values() for own in [*some.values()][:_MOST_FOR_A_MOVE]]


def _returned(graph: Graph, names: Sequence[str]) -> Iterator[str]:
    """These tensors, and those that the branches of an If give in their place."""
    for name in names:
        yield name
        if (node := graph.producers.get(name)) and node.op.kind == "If":
            for branch in node.op.graphs:
                yield from _returned(branch, [branch.outputs[node.outputs.index(name)]])


def _of_outputs(graph: Graph, peak: int) -> Iterator[Obstacle]:
    made = {name: graph.type_of(name) for name in graph.outputs if name in graph.producers}
    sizes = {name: tensor.nbytes for name, tensor in made.items() if tensor.shape is not None}
    if not sizes or (total := sum(sizes.values())) < 2 * WHOLE_SHARE * peak:
        return
    name = max(sizes, key=sizes.__getitem__)
    if sizes[name] > BARRIER_SHARE * total:
        example = shlex.quote(slice_example(name, graph.type_of(name).sizes))
        detail = f"{name} is an output, which is returned whole"
        advice = f"if you need only a part of {name}, say which, as in --slice {example}"
    else:
        detail = f"{len(sizes)} outputs take {format_bytes(total)}, and are returned whole"
        advice = "if you need only some of the outputs, name them with --outputs"
    yield Obstacle("tile", "output", detail, name, advice=advice)


def _outside_tiles(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if not tile_graphs(node):
            yield from (inner for body in node.op.graphs for inner in _outside_tiles(body))


def _large_at_peak(graph: Graph, context: PlanningContext, peak: int) -> list[str]:
    run = as_run(graph, context.target)
    bodies = run.graph.nodes[int(run.live.argmax())].op.graphs if run.graph.nodes else ()
    own = [buffer.name for buffer in run.at_peak() if buffer.size >= WHOLE_SHARE * peak]
    own = own or [buffer.name for buffer in run.at_peak()[:1]]
    return own + [name for body in bodies for name in _large_at_peak(body, context, peak)]


def _of_copies(scheduled: ScheduledGraph, held: Sequence[str], peak: int) -> Iterator[Obstacle]:
    graph = scheduled.graph
    node = max(graph.nodes, key=scheduled.own_bytes.__getitem__)
    own = scheduled.own_bytes[node]
    if (1 - WHOLE_SHARE) * peak <= own <= (1 + WHOLE_SHARE) * peak and not node.op.graphs:
        detail = f"{node.op.kind} {node.writes[0]} needs {format_bytes(own)} by itself, in any order"
        yield Obstacle("recompute", "one step", detail, node.writes[0], node.op.kind)
        return
    for name in held:
        source = graph.producers[name]
        if not scheduled.may_copy(source):
            detail = f"no rule lets {source.op.kind} {name} run twice"
            yield Obstacle("recompute", "no fact", detail, name, source.op.kind)
            return
    if held:
        detail = "what waits at the peak could only be made again from tensors that take as much"
        yield Obstacle("recompute", "no gain", detail, held[0])
