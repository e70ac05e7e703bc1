"""What only the input graph can tell of a node: a pattern sees operands, but not who else reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from eopt.ir.graph import Graph, Node
from eopt.ir.onnx.schemas import ODD
from eopt.ir.ops import traits
from eopt.ir.weights import transposed_twins


def only_reader(name: str, graph: Graph) -> Node | None:
    """The one node that reads the elements of a tensor that is no output."""
    readers = (node for node in graph.consumers.get(name, ()) if node.op.kind not in traits.READS_SHAPE)
    first = next(readers, None)
    return first if next(readers, None) is None and name not in graph.outputs else None


def siblings(graph: Graph) -> Iterator[tuple[str, str]]:
    """Results of one operator on one first operand, each with the next: all pairs would be too many."""
    latest: dict[tuple[str, str], str] = {}
    for node in graph.nodes:
        if node.inputs and node.outputs and (name := node.outputs[0]):
            if earlier := latest.get(key := (node.op.kind, node.inputs[0])):
                yield earlier, name
            latest[key] = name


def twin_tables(graph: Graph) -> Iterator[tuple[str, str]]:
    """Each stored copy of a table's transpose, and the table. A look-up needs its table as it lies."""
    nodes = (node for part in graph.walk() for node in part.nodes)
    looked_up = {name for node in nodes if node.op.kind in traits.LOOKUP for name in node.inputs[:1]}
    for later, earlier in transposed_twins(graph.constants):
        yield (earlier, later) if later in looked_up else (later, earlier)


def results_read(node: Node, graph: Graph) -> list[bool]:
    return [name in graph.consumers or name in graph.outputs for name in node.outputs]


def drops_nothing(node: Node, graph: Graph) -> bool:
    """Whether this is a Dropout outside training with an unread mask. Rules see its shortest form."""
    if node.op.kind != "Dropout" or not node.outputs[0] or any(results_read(node, graph)[1:]):
        return False
    return all(graph.type_of(name).items == (0,) for name in node.inputs[2:] if name)


def taken_branch(node: Node, graph: Graph) -> Graph | None:
    if node.op.kind != "If" or (known := graph.type_of(node.inputs[0]).constant) is None or known.size != 1:
        return None
    branch = node.op.get("then_branch" if known.array().item() else "else_branch")
    return branch if isinstance(branch, Graph) and not branch.shell.sparse_initializer else None


def concatenations(graph: Graph, frozen: Collection[Node]) -> Iterator[tuple[Node, list[str]]]:
    """Each Concat whose operands differ once inner Concats are opened and empty tensors left out.

    Only the outermost Concat of a nest counts, so that a long nest takes linear time.
    """
    axes = {n: axis for n in graph.nodes if (axis := _concat_axis(n, graph)) is not None and n not in frozen}
    inner = {
        name
        for outer, axis in axes.items()
        for name, uses in Counter(outer.inputs).items()
        if uses == 1 and name in graph.producers and axes.get(graph.producers[name]) == axis
        if only_reader(name, graph)
    }
    for node, axis in axes.items():
        pieces, pending = [], [] if node.outputs[0] in inner else list(reversed(node.inputs))
        while pending:
            if (name := pending.pop()) in inner:
                pending += reversed(graph.producers[name].inputs)
            elif (graph.type_of(name).shape or ())[axis : axis + 1] != (0,):
                pieces.append(name)
        if node.outputs[0] not in inner and tuple(pieces) != node.inputs:
            yield node, pieces


def _concat_axis(node: Node, graph: Graph) -> int | None:
    if node.op.kind != "Concat" or node.op.get(ODD) or not isinstance(axis := node.op.get("axis"), int):
        return None
    shape = graph.type_of(node.outputs[0]).shape
    return axis % len(shape) if shape else None
