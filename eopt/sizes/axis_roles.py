"""What each dynamic input axis is for, how long it can get, and which axes follow from others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from eopt.executor.inputs.roles import find_roles
from eopt.ir.graph import Graph, Model, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import FLOATS
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Operation, Symbol
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.facts import is_plain
from eopt.ir.shapes.symbols import declared_shape, spelled

# From a Range to the table that it indexes: an offset, a mask, and some reshaping.
_POSITION_STEPS = 12


class AxisRole(Enum):
    """Each with the smallest and the largest size that such an axis usually has."""

    BATCH = 1, 256
    SEQUENCE = 1, 2048
    CACHE = 0, 2048
    IMAGE_SIDE = 32, 2048
    SIGNAL = 16, 1 << 18  # a long run of numbers, such as audio
    SET = 1, 1 << 14  # one of several lists that are unrelated in length
    FEATURE = ()  # the same in every run


@dataclass(frozen=True)
class AxisFacts:
    """By symbol. `limits` are the largest sizes that the model runs at. A `derived` axis has no role."""

    roles: Mapping[str, AxisRole]
    limits: Mapping[str, int]
    derived: Mapping[str, Dim]


def axis_facts(model: Model, inference: Inference) -> AxisFacts:
    graph, symbols = model.graph, inference.input_symbols
    shapes = {name: graph.type_of(name) for name in graph.inputs if graph.type_of(name).shape}
    caches = dict(_caches(graph, shapes))
    derived = _derived(inference, [*_masks(model, shapes, caches), *_relations(graph, inference)])
    places: dict[str, list[tuple[str, int]]] = {name: [] for name in symbols if name not in derived}
    for name, tensor in shapes.items():
        for axis, dim in enumerate(tensor.shape or ()):
            places.get(_name_of(dim), []).append((name, axis))
    leading = {s for s, at in places.items() if any(axis == 0 < len(shapes[n].sizes) - 1 for n, axis in at)}
    cached = {name for symbol in caches for name, _ in places.get(symbol, ())}
    is_named = _written(graph).issuperset(inference.inputs.flags[symbol] for symbol in leading)

    def role(symbol: str) -> AxisRole:
        tensors = [shapes[name] for name, _ in places[symbol]]
        if symbol in caches:
            return AxisRole.CACHE
        if symbol in leading:
            return AxisRole.SET if len(leading) > 1 and is_named else AxisRole.BATCH
        if cached.issuperset(name for name, _ in places[symbol]):
            return AxisRole.FEATURE
        if not all(map(_is_real, tensors)):
            return AxisRole.SEQUENCE
        shape = tensors[0].shape or ()
        if len(shape) > 3 and sum(_name_of(dim) in places for dim in shape[1:]) > 1:
            return AxisRole.IMAGE_SIDE
        is_narrow = all(size == 1 for dim, size in zip(shape, tensors[0].sizes, strict=True) if dim == size)
        return AxisRole.SIGNAL if is_narrow else AxisRole.SEQUENCE

    limits: dict[str, int] = {}
    for length, rows in _position_tables(graph):
        for name in {symbol.name for symbol in dims.symbols(length)}.intersection(symbols).difference(
            leading
        ):
            limits[name] = min(rows, limits.get(name, rows))
    limits |= dict.fromkeys(caches, min(limits.values())) if limits else {}
    return AxisFacts({symbol: role(symbol) for symbol in places}, limits, derived)


def _name_of(dim: Dim) -> str:
    return atom.name if isinstance(atom := dims.as_atom(dim), Symbol) else ""


def _is_real(tensor: TensorType) -> bool:
    return tensor.dtype in FLOATS


def _written(graph: Graph) -> set[int | str]:
    return {axis for name in graph.inputs for axis in declared_shape(graph.declared.get(name)) or ()}


def _caches(graph: Graph, shapes: Mapping[str, TensorType]) -> Iterator[tuple[str, Dim | None]]:
    """The axes along which an input comes out again with more appended, each with its length then if known."""
    inputs = {(t, tuple(declared_shape(graph.declared[n]) or ())) for n, t in shapes.items() if _is_real(t)}
    outputs = {(graph.type_of(n), tuple(declared_shape(graph.declared.get(n)) or ())) for n in graph.outputs}
    written = _written(graph)
    for tensor, said in sorted(inputs, key=str):
        for result, said_after in sorted(outputs, key=str) if len(said) > 2 else ():
            if (axis := _only_change(tensor.shape or (), result.shape or ())) is not None:
                old, new = (tensor.shape or ())[axis], (result.shape or ())[axis]
                if _name_of(old) and dims.symbols(old).isdisjoint(dims.symbols(new - old)):
                    yield _name_of(old), new
                    continue
            # No shape is inferred through every operator, but exporters name these axes tellingly.
            if (axis := _only_change(said, said_after)) and (name := _name_of((tensor.shape or ())[axis])):
                after = said_after[axis]
                if isinstance(after, str) and after and (after in written or str(said[axis]) in after):
                    yield name, None


def _only_change(before: tuple[object, ...], after: tuple[object, ...]) -> int | None:
    if len(before) != len(after):
        return None
    changed = [axis for axis, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]
    return changed[0] if len(changed) == 1 and changed[0] else None


def _masks(
    model: Model, shapes: Mapping[str, TensorType], caches: Mapping[str, Dim | None]
) -> Iterator[tuple[str, Dim]]:
    """A decoder's mask covers the cached tokens and the new ones, whatever its axis is called."""
    if len(caches) != 1:
        return
    roles, (cache, total) = find_roles(model), next(iter(caches.items()))
    lengths = {n: (t.shape or ())[1] for n, t in shapes.items() if len(t.sizes) == 2 and not _is_real(t)}
    tokens = [dim for name, dim in lengths.items() if name in roles and roles[name].indexes]
    others = {dim for name, tensor in shapes.items() if name not in lengths for dim in tensor.shape or ()}
    if total is None and tokens:
        total = next(dim for dim in others if _name_of(dim) == cache) + tokens[0]
    for dim in lengths.values() if total is not None else ():
        if _name_of(dim) and dim not in (*tokens, *others) and total is not None:
            yield _name_of(dim), total


def _relations(graph: Graph, inference: Inference) -> Iterator[tuple[str, Dim]]:
    """An axis with the size that its name spells, or that an operator needs it to have."""
    symbols, flags = inference.input_symbols, inference.inputs.flags
    by_flag = {flag: symbols[name] for name, flag in reversed(flags.items())}
    for name, flag in flags.items():
        if (size := spelled(flag, by_flag)) is not None:
            yield name, size
    sizes = dict.fromkeys(dim for tensor in dict.fromkeys(graph.types.values()) for dim in tensor.shape or ())
    sizes |= dict.fromkeys(dim for pair in inference.agreeing for dim in pair)
    calls = (atom for dim in sizes if isinstance(atom := dims.as_atom(dim), Operation))
    pairs = [*inference.agreeing, *((a.left, a.right) for a in calls if a.function == "broadcast")]
    found = [(_name_of(a), b) for pair in pairs for a, b in (pair, pair[::-1]) if _name_of(a) in symbols]
    order = {name: index for index, name in enumerate(symbols)}
    yield from sorted(found, key=lambda entry: -order[entry[0]])  # a later axis follows an earlier one


def _derived(inference: Inference, relations: list[tuple[str, Dim]]) -> dict[str, Dim]:
    """An axis that was given a size follows others only if they lead to that size."""
    unset, derived = inference.inputs.unset, dict[str, Dim]()
    for name, size in relations:
        if name in derived or not is_plain(size, inference.input_symbols):
            continue
        size = dims.substitute(size, derived)
        leaders = {symbol.name for symbol in dims.symbols(size)}
        agrees = leaders.isdisjoint(unset) and dims.estimate(size) == inference.input_dims[name]
        if name not in leaders and (name in unset or agrees):
            derived = {other: dims.substitute(dim, {name: size}) for other, dim in derived.items()}
            derived[name] = size
    return derived


def _position_tables(graph: Graph) -> Iterator[tuple[Dim, int]]:
    """Lengths that a stored table has a row for each position of, with the number of positions."""
    weights = {name for part in graph.walk() for name in part.constants}
    for part in graph.walk():
        for node in part.nodes:
            if node.op.kind == "Slice" and node.inputs[0] in weights:
                before, after = part.types_of((node.inputs[0], node.outputs[0]))
                pairs = zip(before.sizes, after.shape or (), strict=False)
                yield from ((new, old) for old, new in pairs if old > 1 and not isinstance(new, int))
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
        if any(node.op.kind in ("Range", "CumSum") for node in sources) or any(
            "position" in name.lower() for name in names if name in graph.inputs
        ):
            return True
        names = [node.inputs[0] for node in sources if node.op.kind in traits.KEEPS_ELEMENTS]
        names += [name for node in sources if node.op.kind in traits.COMMUTATIVE for name in node.inputs]
        names = list(dict.fromkeys(names))
    return False
