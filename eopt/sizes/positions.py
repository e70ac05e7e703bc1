"""The longest inputs that a model's tables of positions allow."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping

from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.sizes.axis_roles import AxisRole

# From a Range to the table that it indexes: an offset, a mask, and some reshaping.
_POSITION_STEPS = 12
# A table of fewer rows holds kinds, not positions.
_FEWEST_POSITIONS = 16
_LONGEST = 1 << 31


def position_limits(graph: Graph, roles: Mapping[str, AxisRole]) -> dict[str, int]:
    """By symbol, the size at which a table is used up. A cache gets the least of them."""
    caches = dict.fromkeys((name for name, role in roles.items() if role is AxisRole.CACHE), 0)
    lengths = {name for name, role in roles.items() if role not in (AxisRole.BATCH, AxisRole.CACHE)}
    limits: dict[str, int] = {}
    for length, rows in dict.fromkeys(_tables(graph)):
        axes = sorted(lengths.intersection(symbol.name for symbol in dims.symbols(length)))
        if rows >= _FEWEST_POSITIONS and (limit := _first_reaching(length, rows, axes, caches)) < _LONGEST:
            limits |= {name: min(limit, limits.get(name, limit)) for name in axes}
    return limits | dict.fromkeys(caches, min(limits.values())) if limits else {}


def _first_reaching(length: Dim, rows: int, axes: list[str], others: Mapping[str, int]) -> int:
    def rows_at(size: int) -> int:
        return dims.evaluate(length, {**others, **dict.fromkeys(axes, size)})

    return bisect.bisect_left(range(_LONGEST), rows, key=rows_at)


def _tables(graph: Graph) -> Iterator[tuple[Dim, int]]:
    """Lengths that a stored table has a row for each position of, with the number of positions."""
    weights = {name for part in graph.walk() for name in part.constants}
    for part in graph.walk():
        for node in part.nodes:
            if node.op.kind == "Slice" and node.inputs[0] in weights:
                before, after = part.types_of((node.inputs[0], node.outputs[0]))
                yield from zip(after.shape or (), before.sizes, strict=False)
            elif (slot := record_of(node.op.kind).positions_slot) and any(node.inputs[slot : slot + 1]):
                ids, table = part.types_of((node.inputs[0], node.inputs[slot]))
                yield from zip((ids.shape or ())[1:], table.static_shape or (), strict=False)
            elif node.op.kind == "Gather" and not node.op.get("axis") and _counts_up(node, part):
                table, indices = part.types_of(node.inputs)
                if len(table.static_shape or ()) == 2 and indices.shape:
                    rows = table.sizes[0]
                    yield indices.shape[-1], rows - 2 * (rows % 64 == 2)  # some keep two rows for padding


def _counts_up(lookup: Node, graph: Graph) -> bool:
    """Whether a look-up's indices are positions."""
    names = [lookup.inputs[1]]
    for _ in range(_POSITION_STEPS):
        sources = [graph.producers[name] for name in names if name in graph.producers]
        is_named = any("position" in name.lower() for name in names if name in graph.inputs)
        if is_named or any(node.op.kind in ("Range", "CumSum") for node in sources):
            return True
        names = [node.inputs[0] for node in sources if node.op.kind in traits.KEEPS_ELEMENTS]
        names += [name for node in sources if node.op.kind in traits.COMMUTATIVE for name in node.inputs]
        names = list(dict.fromkeys(names))
    return False
