"""Turns one chosen e-node a class back into a graph, with the input's names where they survive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from eopt.extract.select.problem import postorder
from eopt.ir.constants import Constant
from eopt.ir.egraph import OMITTED, Apply, EGraph, ENode, Given, Pick, Stored
from eopt.ir.graph import UNKNOWN, Graph, Names, Node, Op, TensorType
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.results import without_unread_results


def rebuild(
    egraph: EGraph, chosen: Mapping[int, ENode], original: Graph, names: Names
) -> tuple[Graph, dict[int, str]]:
    """Also gives the name of each chosen class that is a tensor."""
    classes = egraph.classes
    name_of = {number: node.name for number, node in chosen.items() if isinstance(node, Given)}
    for name in original.outputs:
        if egraph.class_of[name] in chosen:
            name_of.setdefault(egraph.class_of[name], name)
    picks: dict[int, dict[int, int]] = {}
    for number, node in chosen.items():
        if isinstance(node, Pick):
            picks.setdefault(node.bundle, {})[node.index] = number

    def named(number: int, stem: str) -> str:
        if number not in name_of:
            own, node = classes[number].names, chosen[number]
            written = node.origin.outputs[0] if isinstance(node, Apply) and node.origin else ""
            name_of[number] = written if written in own else own[0] if own else names.fresh(stem)
        types[name_of[number]] = classes[number].types[0]
        return name_of[number]

    def picked(bundle: int, index: int, stem: str) -> str:
        number = picks.get(bundle, {}).get(index)
        return names.fresh("unused") if number is None else named(number, stem)

    nodes: list[Node] = []
    constants: dict[str, Constant] = {}
    types: dict[str, TensorType] = {
        name: original.type_of(name) for name in (*original.inputs, *original.captures)
    }
    # The classes in the input's order, as far as their operands allow.
    order, _ = postorder(sorted(chosen), lambda number: chosen[number].children)
    for number in order:
        match chosen[number]:
            case Stored(constant):
                constants[named(number, "c")] = constant
            case Apply(op, operands, present, origin):
                if number in picks or len(present) > 1:
                    outputs = [picked(number, index, op.name) if p else "" for index, p in enumerate(present)]
                    types.update(zip(outputs, classes[number].types, strict=True))
                else:
                    outputs = [named(number, op.name)]
                reads = ["" if operand == OMITTED else name_of[operand] for operand in operands]
                is_read = [index in picks.get(number, ()) for index in range(len(outputs))]
                nodes.append(without_unread_results(_node(op, reads, outputs, origin), is_read))
    types.pop("", UNKNOWN)
    for name in dict.fromkeys(original.outputs):
        if (
            (number := egraph.class_of[name]) in chosen
            and name_of[number] != name
            and name not in original.captures
        ):
            if name in original.constants:
                constants[name] = original.constants[name]
            else:
                nodes.append(Node(Op("Identity"), (name_of[number],), (name,)))
            types[name] = classes[number].types[0]
    return replace(original, nodes=nodes, constants=constants, types=types), name_of


def _node(op: Op, reads: list[str], outputs: list[str], origin: Node | None) -> Node:
    if origin is None:
        return Node(canonical(op), tuple(reads), tuple(outputs))
    count = len(origin.inputs)
    if op.graphs:
        origin = origin.reading(dict(zip(origin.captures, reads[count:], strict=True)))
    return Node(
        origin.op, tuple(reads[:count]), tuple(outputs), origin.name, origin.notes, origin=origin.origin
    )
