"""Freezes a saturated e-graph into plain data, leaving out what could not be written or run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from eopt.ir.constants import Constant
from eopt.ir.egraph import OMITTED, Apply, EClass, EGraph, ENode, Given, Pick, Stored
from eopt.ir.graph import UNKNOWN, TensorType
from eopt.ir.onnx.forms import attribute_operands
from eopt.rules.engine.codec import is_writable
from eopt.rules.engine.database import Cell
from eopt.rules.engine.firings import firings_in, log_tables
from eopt.rules.engine.mirror import Mirror
from eopt.rules.engine.withdrawn import restore_needed
from eopt.rules.language.operators import kinds_in
from eopt.rules.language.terms import ABSENT, CONS, NIL, STRUCTURES, VALUE


class Contradiction(Exception):
    """Rules made two tensors equal that cannot be."""


def read_back(mirror: Mirror) -> EGraph:
    tables = [table for table in mirror.database.constructors if table not in (ABSENT, NIL, CONS, VALUE)]
    logs = log_tables(mirror.database)
    merged, rows = mirror.database.dump([*tables, *logs, "t.foldable", "t.recomputable"])
    classes = [EClass(entry.types) for entry in mirror.entries]
    present = {(table, row[1:]) for table in tables for row in rows[table]}
    places: dict[Hashable, tuple[int, int] | str] = {}  # each row's class and e-node, or why it was dropped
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
            if key in places or key not in present:
                continue
            places[key] = merged.get(number, number), len(eclass.nodes)
        eclass.nodes.append(loaded)
    for number, eclass in enumerate(classes):
        mirror.entries[number].types = eclass.types
    had = {_kernel(mirror, node) for eclass in classes for node in eclass.nodes if isinstance(node, Apply)}
    for table in sorted(tables):
        for number, *cells in rows[table]:
            mirror.database.process.require_time()
            if (key := (table, tuple(cells))) in places:
                continue
            if isinstance(made := _usable(mirror, number, table, cells, had), str):
                places[key] = made
                classes[number].dropped += (made,)
            else:
                places[key] = number, len(classes[number].nodes)
                classes[number].nodes.append(_renumbered(made, merged))
    for _, number in rows.get("t.foldable", ()):
        classes[number].foldable = True
    for _, number in rows.get("t.recomputable", ()):
        classes[number].recomputable = True
    if withdrawn:
        restore_needed(classes, withdrawn)
    _store_attribute_operands(classes, mirror.services.opsets)
    class_of = {name: merged.get(number, number) for name, number in mirror.number_of.items() if name}

    def fate(table: str, cells: tuple[Cell, ...]) -> ENode | str:
        place = places.get((table, cells), "a rule with :subsume withdrew it")
        return place if isinstance(place, str) else classes[place[0]].nodes[place[1]]

    firings = [f for log in logs for f in firings_in(mirror.database.book, log, rows.get(log, ()), fate)]
    return EGraph(classes, class_of, not withdrawn, firings)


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


def _usable(
    mirror: Mirror, number: int, table: str, cells: Sequence[Cell], had: set[tuple[str, tuple[int, ...]]]
) -> ENode | str:
    """The e-node that a rule made for this class, or why it cannot be used. The input `had` some kernels."""
    node, types = mirror.interpret(table, cells) or (None, ())
    if node is None:
        return _without_result(mirror, table, cells)
    name = _name_of(table)
    if number in node.children:
        return f"its {name} would read its own result"
    if not _agree(wanted := mirror.entries[number].types, types):
        return f"its {name} gives {types[0]}, where {(*wanted, UNKNOWN)[0]} is needed"
    if not isinstance(node, Apply):
        return node
    services, kernel = mirror.services, _kernel(mirror, node)
    if node.op.domain:
        return node if node.op.domain in services.opsets else f"the model does not import {node.op.domain}"
    if not is_writable(node.op, mirror.operand_types(node.operands), services.opsets):
        return f"opset {services.opsets.get('', 0)} has no such {name}"
    if kernel in had or services.evaluator.supports(node.op, kernel[1], [tensor.dtype for tensor in types]):
        return node
    dtypes = dict.fromkeys(str(TensorType(dtype)) for dtype in kernel[1] if dtype)
    return f"ONNX Runtime has no {name} for {' and '.join(dtypes)}"


def _without_result(mirror: Mirror, table: str, cells: Sequence[Cell]) -> str:
    """Blames the innermost term that has none."""
    while True:
        sorts = mirror.database.book.sorts(table)
        given = [mirror.entries[int(c)] for c, sort in zip(cells, sorts, strict=True) if sort == "Tensor"]
        inner = [own.row for own in given if own.row and not own.types and own.row[0] not in STRUCTURES]
        if not inner:
            listed = " and ".join(str(own.types[0]) for own in given if own.types)
            return f"{_name_of(table)} has no result for {listed or 'its arguments'}"
        table, cells = inner[0]


def _name_of(table: str) -> str:
    return next(iter(kinds_in([table])), table.removeprefix("f."))
