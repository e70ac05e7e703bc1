"""What keeps tiles, copies and orders from lowering a peak that the planner could not lower at any price."""

from __future__ import annotations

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

_MOST_FOR_A_MOVE = 3
# The causes that are given where no other is found.
UNSPECIFIC = "no region", "no gain"


def obstacles(
    simplified: Graph, leanest: Candidate, context: PlanningContext, book: Rulebook
) -> list[Obstacle]:
    """They are sought in the graph without tiles, whose nodes and tensors the user knows."""
    peak, found = leanest.usage.peak_bytes, list[Obstacle]()
    untiled = {node.origin for node in _outside_tiles(leanest.graph)}
    whole = _large_at_peak(leanest.graph, context, peak)
    for graph in (top := context.under_premises(simplified)).walk():
        scheduled = ScheduledGraph(graph, context, True, False)
        large = [
            node
            for node in graph.nodes
            if node.origin in untiled and scheduled.own_bytes[node] >= BARRIER_SHARE * peak
        ]
        held = [name for name in whole if name in graph.producers]
        if large or held:
            blocks = TileBlocks(scheduled, book, is_main=graph is top)
            large.sort(key=lambda node: -scheduled.own_bytes[node])
            certain = [*filter(None, map(blocks.of_node, large)), *filter(None, map(blocks.of_tensor, held))]
            found += certain or map(blocks.of_region, held[:1])
            found += _of_copies(scheduled, held, peak)
    distinct = list({(own.move, own.cause, own.operator): own for own in reversed(found)}.values())[::-1]
    moves = dict.fromkeys(own.move for own in distinct)
    return [own for move in moves for own in [o for o in distinct if o.move == move][:_MOST_FOR_A_MOVE]]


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
    waiting = (name for name in held if name not in graph.outputs)
    for name in sorted(waiting, key=lambda name: scheduled.liveness.home.get(name) is None):
        source = graph.producers[name]
        if not scheduled.may_copy(source):
            detail = f"no rule lets {source.op.kind} {name} run twice"
            yield Obstacle("recompute", "no fact", detail, name, source.op.kind)
            return
    if held:
        detail = "what waits at the peak could only be made again from tensors that take as much"
        yield Obstacle("recompute", "no gain", detail, held[0])
