"""Freezes a saturated e-graph into plain data, leaving out what could not be written or run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from eopt.ir.constants import Constant
from eopt.ir.egraph import OMITTED, Apply, EClass, EGraph, ENode, Given, Pick, Stored
from eopt.ir.graph import TensorType
from eopt.ir.onnx.forms import attribute_operands
from eopt.rules.engine.codec import is_writable
from eopt.rules.engine.database import Cell
from eopt.rules.engine.mirror import Mirror
from eopt.rules.engine.withdrawn import restore_needed
from eopt.rules.language.terms import ABSENT, CONS, NIL, VALUE


class Contradiction(Exception):
    """Rules made two tensors equal that cannot be."""


def read_back(mirror: Mirror) -> EGraph:
    tables = [table for table in mirror.database.constructors if table not in (ABSENT, NIL, CONS, VALUE)]
    merged, rows = mirror.database.dump([*tables, "t.foldable", "t.recomputable"])
    classes = [EClass(entry.types) for entry in mirror.entries]
    present = {(table, row[1:]) for table in tables for row in rows[table]}
    seen: set[Hashable] = set()
    withdrawn: list[tuple[int, ENode]] = []
    for number, entry in enumerate(mirror.entries):
        eclass = classes[merged.get(number, number)]
        eclass.names += entry.names
        if number in merged:
            eclass.types = _joined(eclass, entry.types)
        if entry.node is None or number >= mirror.loaded:
            continue
        loaded = _renumbered(entry.node, merged)
        if merged.get(number, number) in loaded.children:  # it does nothing
            continue
        if entry.row:
            key = entry.row[0], _canonical(mirror, *entry.row, merged)
            if key not in present:
                withdrawn.append((merged.get(number, number), loaded))
            if key in seen or key not in present:
                continue
            seen.add(key)
        eclass.nodes.append(loaded)
    for number, eclass in enumerate(classes):
        mirror.entries[number].types = eclass.types
    had = {_kernel(mirror, node) for eclass in classes for node in eclass.nodes if isinstance(node, Apply)}
    for table in sorted(tables):
        for number, *cells in rows[table]:
            mirror.database.process.require_time()
            if (table, tuple(cells)) not in seen and (made := mirror.interpret(table, cells)):
                node, types = made
                if (
                    node
                    and number not in node.children
                    and _agree(classes[number].types, types)
                    and _can_be_written(mirror, node, types, had)
                ):
                    classes[number].nodes.append(_renumbered(node, merged))
    for _, number in rows.get("t.foldable", ()):
        classes[number].foldable = True
    for _, number in rows.get("t.recomputable", ()):
        classes[number].recomputable = True
    if withdrawn:
        restore_needed(classes, withdrawn)
    _store_attribute_operands(classes, mirror.services.opsets)
    class_of = {name: merged.get(number, number) for name, number in mirror.number_of.items() if name}
    return EGraph(classes, class_of, keeps_input=not withdrawn)


def _store_attribute_operands(classes: list[EClass], opsets: Mapping[str, int]) -> None:
    """An operand that this opset writes as an attribute gets a class that can only be stored."""
    stored: dict[Constant, int] = {}
    for eclass in classes[:]:
        for index, node in enumerate(eclass.nodes):
            if isinstance(node, Apply) and (slots := attribute_operands(node.op, opsets)):
                operands = list(node.operands)
                for slot, operand in enumerate(operands):
                    if slot in slots and operand != OMITTED and (value := classes[operand].types[0].constant):
                        if value not in stored:
                            stored[value] = len(classes)
                            classes.append(EClass(classes[operand].types, [Stored(value)]))
                        operands[slot] = stored[value]
                eclass.nodes[index] = replace(node, operands=tuple(operands))


def _canonical(
    mirror: Mirror, table: str, cells: Sequence[Cell], merged: Mapping[int, int]
) -> tuple[Cell, ...]:
    sorts = mirror.database.book.sorts(table)
    return tuple([merged.get(int(c), c) if s == "Tensor" else c for s, c in zip(sorts, cells, strict=True)])


def _renumbered(node: ENode, merged: Mapping[int, int]) -> ENode:
    if isinstance(node, Given | Stored) or not any(child in merged for child in node.children):
        return node
    if isinstance(node, Pick):
        return Pick(merged[node.bundle], node.index)
    return replace(node, operands=tuple(merged.get(operand, operand) for operand in node.operands))


def _agree(first: Sequence[TensorType], second: Sequence[TensorType]) -> bool:
    return len(first) == len(second) and not any(map(_contradict, first, second))


def _contradict(first: TensorType, second: TensorType) -> bool:
    if first.dtype and second.dtype and first.dtype != second.dtype:
        return True
    if first.shape is None or second.shape is None or first.shape == second.shape:
        return False
    pairs = zip(first.shape, second.shape, strict=False)
    return len(first.shape) != len(second.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def _joined(eclass: EClass, other: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
    """The more informative of two descriptions of one value."""
    if not eclass.types or not other:
        return eclass.types or other
    name, first, second = repr(eclass.names[0]) if eclass.names else "a tensor", eclass.types[0], other[0]
    if not _agree(eclass.types, other):
        raise Contradiction(f"{name} would be both {first} and {second}")
    if first.constant and second.constant and first.items and second.items and first.items != second.items:
        raise Contradiction(f"{name} would be both {list(first.items)} and {list(second.items)}")

    def knowledge(tensor: TensorType) -> tuple[bool, ...]:
        return tensor.constant is not None, tensor.shape is not None, bool(tensor.dtype)

    return tuple(max(pair, key=knowledge) for pair in zip(eclass.types, other, strict=True))


def _kernel(mirror: Mirror, node: Apply) -> tuple[str, tuple[int, ...]]:
    return node.op.kind, tuple([0 if o == OMITTED else mirror.type_of(o).dtype for o in node.operands])


def _can_be_written(
    mirror: Mirror, node: ENode, types: Sequence[TensorType], had: set[tuple[str, tuple[int, ...]]]
) -> bool:
    if not isinstance(node, Apply):
        return True
    services = mirror.services
    if node.op.domain:
        return node.op.domain in services.opsets
    kernel = _kernel(mirror, node)
    return is_writable(node.op, mirror.operand_types(node.operands), services.opsets) and (
        kernel in had or services.evaluator.supports(node.op, kernel[1], [tensor.dtype for tensor in types])
    )
