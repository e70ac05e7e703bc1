"""Tiling facts for a Scan or a Loop of the model's own, which follow from those of the nodes in its body."""

from __future__ import annotations

from eopt.extract.tiling.cuts import BodyAxis, Cut, Cutter, Slicing, data_slots, pieces_made, pieces_read
from eopt.ir.graph import Graph, Node
from eopt.ir.onnx.forms import is_pure
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.tiles import Resumed, TiledAxis, TileFacts, TileOracle, tile_graphs


def control_facts(node: Node, graph: Graph, oracle: TileOracle) -> TileFacts | None:
    """By each axis that passes through the body untouched, and for a Scan also by its steps."""
    if node.op.kind not in ("Loop", "Scan") or node.op.get("legacy") or tile_graphs(node) or not node.writes:
        return None
    body = node.op.graphs[0]
    if any(inner.op.graphs for inner in body.nodes) or len(node.inputs) != len(body.inputs):
        return None
    if not all(tensor.shape is not None for tensor in graph.types_of(node.writes)):
        return None
    cutter = Cutter(body, oracle(body, body.nodes))
    read = (name for name in node.writes if name in graph.consumers or name in graph.outputs)
    sizes = dict.fromkeys(size for tensor in graph.types_of(read) for size in tensor.shape or ())
    found = [_through(node, graph, cutter, size) for size in sizes if dims.estimate(size) > 1]
    return TileFacts(dict(enumerate(filter(None, [_by_steps(node, graph), *found]))))


def _states(node: Node) -> int:
    return len(node.inputs) - int(node.op.get("num_scan_inputs", 2))


def _step_axis(node: Node, side: str, index: int, rank: int) -> int:
    """Of the operand or the result with this `index` among those that have a row for each step."""
    axes = node.op.get(f"scan_{side}_axes") or ()
    return int(axes[index] % rank) if index < len(axes) and rank else 0


def _by_steps(node: Node, graph: Graph) -> TiledAxis | None:
    is_forward = not any(
        (*node.op.get("scan_input_directions", ()), *node.op.get("scan_output_directions", ()))
    )
    if node.op.kind != "Scan" or not is_forward:
        return None
    states = _states(node)
    operands, results = (
        tuple(
            _step_axis(node, side, at - states, len(graph.type_of(name).sizes))
            if at >= states and name
            else None
            for at, name in enumerate(names)
        )
        for side, names in (("input", node.inputs), ("output", node.outputs))
    )
    resumed = tuple(Resumed(index, index) for index in range(states))
    return TiledAxis((*operands, *[None] * len(node.captures)), results, resumed=resumed)


def _through(node: Node, graph: Graph, cutter: Cutter, size: Dim) -> BodyAxis | None:
    """Slices each of the body's results along its one axis of this size."""
    body, states, skipped = cutter.graph, _states(node), int(node.op.kind == "Loop")
    cuts: dict[str, Cut | None] = {}
    for name in body.outputs:
        axes = [axis for axis, own in enumerate(body.type_of(name).shape or ()) if own == size]
        cuts[name] = Cut(axes[0]) if len(axes) == 1 else None
    given = [cuts[name] for name in body.outputs[skipped:]]
    if (band := _band(cutter, cuts)) is None:
        return None
    taken = [cuts.get(name) for name in (*body.inputs, *node.captures)]
    for index in range(states):
        if taken[2 * skipped + index] != given[index]:
            return None
    touched = {name for inner in band for name in (*inner.reads, *inner.writes)}
    ports = zip((*body.inputs, *node.captures, *body.outputs[skipped:]), (*taken, *given), strict=True)
    if any(cut and name not in touched for name, cut in ports):
        return None
    if any(cut and cut.outer != 1 for cut in taken) or any(cuts.get(name) for name in body.constants):
        return None

    def outside(cut: Cut | None, side: str, index: int, name: str) -> int | None:
        if cut is None or not name:
            return None
        is_stacked = index >= 0 and (side == "output" or (node.op.kind == "Scan" and name in node.inputs))
        return cut.axis + (
            is_stacked and cut.axis >= _step_axis(node, side, index, len(graph.type_of(name).sizes))
        )

    names = (*node.inputs, *node.captures)
    places = [at - states if at < len(node.inputs) else -1 for at in range(len(names))]
    operands = tuple(
        outside(cut, "input", at, name) for cut, at, name in zip(taken, places, names, strict=True)
    )
    pairs = enumerate(zip(given, node.outputs, strict=False))
    results = tuple(outside(cut, "output", at - states, name) for at, (cut, name) in pairs)
    whole = [name for name, axis in zip(node.outputs, results, strict=False) if axis is None]
    if len(results) < len(node.outputs) or any(
        name in graph.consumers or name in graph.outputs for name in whole
    ):
        return None
    pieces = (
        piece for inner, own in band.items() for piece in (*pieces_read(inner, own), *pieces_made(inner, own))
    )
    if not any(taken) or any(dims.divide(cut.span(body.type_of(name)), size) is None for name, cut in pieces):
        return None
    return BodyAxis(operands, results, rounds=any(own.rounds for own in band.values()), band=band)


def _band(cutter: Cutter, cuts: dict[str, Cut | None]) -> dict[Node, Slicing] | None:
    """Works back from the results' `cuts`, and adds those that they need. None is for a whole tensor."""
    band: dict[Node, Slicing] = {}
    for node in reversed(cutter.graph.nodes):
        wanted = [(name, cuts[name]) for name in node.writes if name in cuts]
        if sliced := [(name, cut) for name, cut in wanted if cut]:
            slicing = cutter.from_result(node, *sliced[0])
            if (
                not slicing
                or slicing.window
                or slicing.has_state
                or not {*wanted} <= {*pieces_made(node, slicing)}
            ):
                return None
            band[node], operands = slicing, list(data_slots(node, slicing))
        elif wanted and not is_pure(node.op, node.inputs, node.outputs):
            return None
        else:
            operands = [(name, None) for name in node.reads if wanted]
        if any(cuts.setdefault(name, cut) != cut for name, cut in operands):
            return None
    return dict(reversed(band.items()))
