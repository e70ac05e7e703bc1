"""Which graph holds a weight that tile bodies read.

While planning, it is the innermost body that holds all its readers. ONNX Runtime repacks and fuses
only the weights that a graph owns, and fails to load a fused dequantization of captured ones. But
it keeps extra copies of those that a body owns in the file. So a file has every weight at the top,
and a body borrows one through a node that changes nothing, which the runtime folds at load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from eopt.ir.constants import Constant, ints
from eopt.ir.elements import BITS
from eopt.ir.graph import Graph, Names, Node, Op
from eopt.ir.onnx.schemas import canonical
from eopt.ir.tiles import has_tiles, tile_graphs

MUST_OWN = "Conv", "QLinearConv", "DequantizeLinear"


def _bodies(graph: Graph) -> Iterator[Graph]:
    return (body for node in graph.nodes for body in tile_graphs(node))


def _tree(graph: Graph) -> Iterator[Graph]:
    yield graph
    for body in _bodies(graph):
        yield from _tree(body)


def _read_directly(graph: Graph) -> dict[str, None]:
    reads = (name for node in graph.nodes for name in (node.inputs if tile_graphs(node) else node.reads))
    return dict.fromkeys([*graph.outputs, *reads])


def _in_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> list[Node]:
    return [node.with_graphs(change) if tile_graphs(node) else node for node in graph.nodes]


def _wanted(graph: Graph) -> set[str]:
    return {name for node in graph.nodes if node.op.kind in MUST_OWN for name in node.inputs}


def stored_bytes(graph: Graph) -> int:
    """In the file, which has a weight once however many tile bodies hold it."""
    held = [value for part in _tree(graph) for value in part.constants.values() if not value.is_small]
    once = {id(value): value.nbytes for value in held}
    repeated = sum(value.nbytes for value in held) - sum(once.values()) if has_tiles(graph) else 0
    return sum(part.weight_bytes for part in graph.walk()) - repeated


def with_weights_in_tiles(graph: Graph, names: Names) -> Graph:
    """Each weight in the innermost tile body that holds its readers; small ones wherever they are read.

    So is one that its reader must own, under a name of its own in each body.
    """
    values = {name: value for part in _tree(graph) for name, value in part.constants.items()}

    def place(part: Graph, above: frozenset[str]) -> Graph:
        direct = _read_directly(part)
        owned = {name: values[name] for name in direct if name in values and name not in above}
        below: set[str] = set()
        for body in _bodies(part):
            read = [
                n for inner in _tree(body) for n in _read_directly(inner) if n in values and n not in above
            ]
            owned |= {name: values[name] for name in read if name in below}
            below.update(read)
        within = above.union(owned)
        nodes = _in_bodies(part, lambda body: place(body, within))
        wanted = _wanted(part)
        copied = (name for name in direct if name in above and (values[name].is_small or name in wanted))
        copies = {name: names.fresh(name) for name in copied}
        if not copies:
            return replace(part, nodes=nodes, constants=owned)
        constants = owned | {copy: values[name] for name, copy in copies.items()}
        types = {**part.types, **{copy: part.type_of(name) for name, copy in copies.items()}}
        return replace(part, nodes=[node.reading(copies) for node in nodes], constants=constants, types=types)

    return place(graph, frozenset()).pruned()


def with_weights_at_top(graph: Graph, names: Names) -> Graph:
    """The form that is written to a file."""
    lifted: dict[str, Constant] = {}
    first = {id(value): name for name, value in graph.constants.items()}

    def borrow(body: Graph) -> Graph:
        weights = {name: value for name, value in body.constants.items() if not value.is_small}
        constants = {name: value for name, value in body.constants.items() if name not in weights}
        stored = {name: first.setdefault(id(value), name) for name, value in weights.items()}
        lifted.update({stored[name]: value for name, value in weights.items()})
        wanted = _wanted(body)
        local = {name: names.fresh(f"{name}_borrowed") for name in weights if name in wanted}
        nodes = []
        for name, copy in local.items():
            rank = len(weights[name].shape)
            if BITS[weights[name].dtype] < 8:  # Reshape has no kernel for these
                nodes.append(Node(Op.of("Transpose", perm=tuple(range(rank))), (stored[name],), (copy,)))
            else:
                constants[same := names.fresh("same_shape")] = ints([0] * rank)
                nodes.append(Node(canonical(Op("Reshape")), (stored[name], same), (copy,)))
        nodes += [node.reading(stored | local) for node in _in_bodies(body, borrow)]
        types = {**body.types, **{top: body.type_of(name) for name, top in stored.items()}}
        return replace(body, nodes=nodes, constants=constants, types=types)

    nodes = [
        node.with_graphs(borrow if tile_graphs(node) else lambda body: with_weights_at_top(body, names))
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes, constants={**graph.constants, **lifted})


def with_weights_given_back(graph: Graph, names: Names) -> Graph:
    """Undoes `with_weights_at_top`, for a model that eopt wrote."""

    def is_borrowing(node: Node, body: Graph) -> bool:
        if not node.inputs or node.inputs[0] not in graph.constants or node.outputs[0] in body.outputs:
            return False
        rank = len(graph.constants[node.inputs[0]].shape)
        if node.op.kind == "Reshape" and not node.op.get("allowzero") and node.inputs[1] in body.constants:
            return bool(body.constants[node.inputs[1]].array().tolist() == [0] * rank)
        return node.op.kind == "Transpose" and node.op.get("perm") == tuple(range(rank))

    def restore(body: Graph) -> Graph:
        original = {node.outputs[0]: node.inputs[0] for node in body.nodes if is_borrowing(node, body)}
        return replace(body, nodes=[node.reading(original) for node in _in_bodies(body, restore)]).pruned()

    nodes = [
        node.with_graphs(restore if tile_graphs(node) else lambda body: with_weights_given_back(body, names))
        for node in graph.nodes
    ]
    restored = replace(graph, nodes=nodes)
    return with_weights_in_tiles(restored, names) if has_tiles(restored) else restored
