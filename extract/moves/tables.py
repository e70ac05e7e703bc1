"""Tables that are both looked up and multiplied by, which the runtime would hold twice at full width.

The product can read the table as it lies, at a cost that shows with few rows. Or the look-ups read a narrow
table, and only the product has a wide one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.moves.branch import Branch
from eopt.ir.builder import Builder
from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.ops import traits


def transpose_inside(branch: Branch) -> Sequence[Candidate]:
    """A product takes in a Transpose only in its own graph, so those that subgraphs read may move there."""
    space, best = branch.space, branch.start
    for name in _transposed_for_subgraphs(best.planned):
        if space.context.may_recompute(node := best.planned.producers[name]) and space.context.has_time():
            graph, size = (
                _with_transpose_inside(best.planned, node, space.context),
                best.planned.type_of(name).nbytes,
            )
            decision = Decision("unfolded", (name,), "is read from its source by each subgraph", size, 0)
            best = branch.goal.best_of(best, space.candidate(best, graph, [decision]))
    return branch.go_on(best)


def narrow_tables(branch: Branch) -> Sequence[Candidate]:
    """Comes back to the best plan of the later moves, which may hold the table once already."""
    space, best = branch.space, branch.best_from(branch.start, branch.best)
    if not space.context.narrowed or not (tables := _narrowable_tables(best.planned, space.context)):
        return [best]
    detail = "is stored and looked up in 16 bits"
    decisions = [Decision("narrowed", (name,), detail, value.nbytes, 0) for name, value in tables.items()]
    narrow = space.candidate(best, _with_narrow_tables(best.planned, tables, space.context), decisions)
    return [branch.goal.best_of(best, narrow)]


def _transposed_for_subgraphs(graph: Graph) -> list[str]:
    def is_only_captured(name: str) -> bool:
        readers = graph.consumers.get(name, ())
        return name not in graph.outputs and all(name not in reader.inputs for reader in readers)

    transposes = (n for n in graph.nodes if n.op.kind == "Transpose" and n.inputs[0] in graph.constants)
    return [node.outputs[0] for node in transposes if is_only_captured(node.outputs[0])]


def _with_transpose_inside(graph: Graph, transpose: Node, context: PlanningContext) -> Graph:
    """Each subgraph transposes a view of the weight, which the runtime cannot fold."""
    (weight,), (result,), names = transpose.inputs, transpose.outputs, context.names_beside(graph)
    view = Node(Op("Identity"), (weight,), (names.fresh(f"{weight}_view"),), pinned=True)
    types = {view.outputs[0]: graph.type_of(weight)}

    def inside(body: Graph) -> Graph:
        if result not in body.captures:
            return body
        body = replace(body, types={**body.types, **types})
        if result not in body.outputs and all(result not in node.inputs for node in body.nodes):
            return replace(body, nodes=[node.with_graphs(inside) for node in body.nodes])
        body = body.reading({result: (own := names.fresh(result))})
        return replace(body, nodes=[Node(transpose.op, view.outputs, (own,)), *body.nodes])

    nodes = [view if node is transpose else node.with_graphs(inside) for node in graph.nodes]
    return replace(graph, nodes=nodes, types={**graph.types, **types})


def _table_of(node: Node) -> str | None:
    is_picking = node.op.kind in traits.LOOKUP and node.op.kind in traits.KEEPS_ELEMENTS
    return node.inputs[0] if is_picking else None


def _narrowable_tables(graph: Graph, context: PlanningContext) -> dict[str, Constant]:
    """The narrow forms of those that are looked up, and otherwise only read at load."""
    folded, nodes = context.target.folded(graph), [node for part in graph.walk() for node in part.nodes]
    wanted = set(map(_table_of, nodes)).difference(*(part.outputs for part in graph.walk()))
    for node in nodes:
        if not folded.issuperset(node.writes):
            wanted.difference_update(name for name in node.inputs if name != _table_of(node))
    found = {name: context.narrowed.get(value) for name, value in graph.constants.items() if name in wanted}
    return {
        name: value for name, value in found.items() if value and value.nbytes > context.meter.bytes_per_node
    }


def _with_narrow_tables(graph: Graph, tables: Mapping[str, Constant], context: PlanningContext) -> Graph:
    names = context.names_beside(graph)
    narrow = {table: names.fresh(f"{table}_narrow") for table in tables}

    def looking_up(part: Graph) -> Graph:
        builder = Builder(part, names, context.opset)
        for table in (table for table in tables if table in part.consumers):
            builder.types[narrow[table]] = TensorType(tables[table].dtype, tables[table].shape)
            if part is graph:
                builder.constants[narrow[table]], wide = tables[table], builder.constants.pop(table)
                builder.add("Cast", [narrow[table]], TensorType(wide.dtype, wide.shape), table, to=wide.dtype)
        for node in part.nodes:
            if (table := _table_of(node) or "") in tables:
                result, rows = part.type_of(node.outputs[0]), names.fresh(f"{node.outputs[0]}_narrow")
                builder.types[rows] = TensorType(tables[table].dtype, result.shape)
                builder.nodes.append(replace(node, inputs=(narrow[table], *node.inputs[1:]), outputs=(rows,)))
                builder.add("Cast", [rows], result, node.outputs[0], to=result.dtype)
            else:
                builder.nodes.append(node.with_graphs(looking_up))
        return builder.graph()

    return looking_up(graph).pruned()
