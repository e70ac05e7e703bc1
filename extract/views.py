"""Puts a plan's weights behind pinned nodes, so that the runtime makes no copy of them at load."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from eopt.extract.context import PlanningContext
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.onnx.forms import attribute_operands
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops import traits
from eopt.ir.targets.ownership import with_weights_in_tiles
from eopt.ir.targets.target import is_view_of_weight
from eopt.ir.tiles import has_tiles, tile_graphs


def is_holdable(node: Node, slot: int, graph: Graph, context: PlanningContext) -> bool:
    """Whether the node can read this weight from another node, at a cost that is known."""
    if context.target.prepacks(node, slot, graph.type_of(node.inputs[slot])):
        return node.op.kind in traits.PACKS_WEIGHT or node.op.kind in traits.CONVOLUTION
    if (
        node.op.kind in traits.CONVOLUTION
    ):  # a computed bias would cost it its kernel, and save next to nothing
        return False
    # What the runtime folds at load would then run every time.
    is_folded = all(name in graph.constants for name in node.reads) and not node.pinned
    return not is_folded and slot not in attribute_operands(node.op, {"": context.opset})


def views_of(graph: Graph) -> dict[str, str]:
    """Each view's weight, unless the view keeps a Transpose from being folded."""
    views = {node.outputs[0]: node.inputs[0] for node in graph.nodes if is_view_of_weight(node, graph)}
    nodes = (node for part in graph.walk() for node in part.nodes) if views else ()
    transposed = {node.inputs[0] for node in nodes if node.op.kind == "Transpose"}
    return {view: weight for view, weight in views.items() if view not in transposed}


def without_views(graph: Graph, context: PlanningContext) -> Graph:
    if views := {view: weight for view, weight in views_of(graph).items() if view not in graph.outputs}:
        nodes = [node.reading(views) for node in graph.nodes if views.keys().isdisjoint(node.writes)]
        graph = replace(graph, nodes=nodes)
    return with_weights_in_tiles(graph, context.names_beside(graph)) if has_tiles(graph) else graph


def with_holdings(
    graph: Graph, unpacked: Collection[str], narrowed: Collection[str], context: PlanningContext
) -> Graph:
    """The `unpacked` weights get a view each. The `narrowed` ones get a Cast ahead of their first reader."""
    moved = {*unpacked, *narrowed}
    values = {name: value for part in graph.walk() for name, value in part.constants.items() if name in moved}
    graph = _disowned(graph, moved)
    builder, read_as = Builder(graph, context.names_beside(graph), context.opset), dict[str, str]()

    def source_of(name: str) -> Node:
        value, tensor = values[name], TensorType(values[name].dtype, values[name].shape)
        if name in narrowed:
            builder.types[name] = tensor
            narrow = builder.constant(context.narrowed[value], f"{name}_narrow")
            return Node(canonical(Op.of("Cast", to=value.dtype)), (narrow,), (name,), pinned=True)
        read_as[name] = view = builder.names.fresh(f"{name}_view")
        builder.constants[name], builder.types[name], builder.types[view] = value, tensor, tensor
        return Node(Op("Identity"), (name,), (view,), pinned=True)

    for node in graph.nodes:
        for name in dict.fromkeys(node.reads):
            if name in moved:
                moved.remove(name)
                builder.nodes.append(source_of(name))
        builder.nodes.append(node if read_as.keys().isdisjoint(node.reads) else node.reading(read_as))
    return builder.graph()


def _disowned(graph: Graph, names: Collection[str]) -> Graph:
    """Without these constants, in its tiles too."""
    nodes = [n.with_graphs(lambda body: _disowned(body, names)) if tile_graphs(n) else n for n in graph.nodes]
    return replace(graph, nodes=nodes, constants={n: c for n, c in graph.constants.items() if n not in names})
