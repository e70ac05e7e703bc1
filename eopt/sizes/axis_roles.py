"""What each dynamic input axis is for."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from enum import Enum

from eopt.ir.graph import Graph, TensorType
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import FLOATS
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Symbol
from eopt.ir.shapes.facts import is_plain
from eopt.ir.shapes.symbols import declared_shape


class AxisRole(Enum):
    """Each with the smallest and the largest size that such an axis usually has."""

    BATCH = 1, 256
    SEQUENCE = 1, 2048
    CACHE = 0, 2048
    IMAGE_SIDE = 32, 2048
    SIGNAL = 16, 1 << 18  # a long run of numbers, such as audio
    SET = 1, 1 << 14  # one of several lists that are unrelated in length
    FEATURE = ()  # the same in every run


def axis_roles(graph: Graph, flags: Mapping[str, str], caches: Collection[str]) -> dict[str, AxisRole]:
    """For the symbols in `flags`, which has the name that a user gives each."""
    places: dict[str, list[tuple[str, int]]] = {symbol: [] for symbol in flags}
    for name in graph.inputs:
        for axis, dim in enumerate(graph.type_of(name).shape or ()):
            places.get(symbol_name(dim), []).append((name, axis))
    ranks = {
        s: [len(graph.type_of(name).sizes) for name, axis in found if not axis] for s, found in places.items()
    }
    # The axis of a vector is a length, unless other inputs have rows.
    has_rows = any(rank > 1 for some in ranks.values() for rank in some)
    leading = {symbol for symbol, some in ranks.items() if some and has_rows}
    cached = {name for symbol in caches for name, _ in places.get(symbol, ())}
    is_named = _written(graph).issuperset(flags[symbol] for symbol in leading)

    def role(symbol: str) -> AxisRole:
        tensors = graph.types_of(name for name, _ in places[symbol])
        if symbol in caches:
            return AxisRole.CACHE
        if symbol in leading:
            return AxisRole.SET if len(leading) > 1 and is_named else AxisRole.BATCH
        if cached.issuperset(name for name, _ in places[symbol]):
            return AxisRole.FEATURE
        if any(tensor.dtype not in FLOATS for tensor in tensors):
            return AxisRole.SEQUENCE
        shape = tensors[0].shape or ()
        if len(shape) > 3 and sum(symbol_name(dim) in places for dim in shape[1:]) > 1:
            return AxisRole.IMAGE_SIDE
        is_narrow = all(dim == 1 for dim in shape if isinstance(dim, int))
        return AxisRole.SIGNAL if is_narrow else AxisRole.SEQUENCE

    return {symbol: role(symbol) for symbol in places}


def symbol_name(dim: Dim) -> str:
    """Empty unless the size is one symbol."""
    return atom.name if isinstance(atom := dims.as_atom(dim), Symbol) else ""


def caches_of(graph: Graph, symbols: Collection[str]) -> dict[str, Dim | None]:
    """The axes along which an input comes out with more appended, each with its new length if known."""
    return {**dict.fromkeys(_named_as_caches(graph, symbols)), **dict(_appended_to(graph))}


def _appended_to(graph: Graph) -> Iterator[tuple[str, Dim]]:
    for node in filter(None, (graph.producers.get(_source(name, graph)) for name in graph.outputs)):
        if node.op.kind == "Concat" and node.inputs and _source(node.inputs[0], graph) in graph.inputs:
            old, new = graph.types_of((node.inputs[0], node.outputs[0]))
            if _may_be_cache(old) and (axis := _only_change(old.shape or (), new.shape or ())):
                before, after = ((tensor.shape or ())[axis] for tensor in (old, new))
                yield from [(symbol_name(before), after)] * bool(symbol_name(before))


def _named_as_caches(graph: Graph, symbols: Collection[str]) -> Iterator[str]:
    """No shape is inferred through a branch or an unknown operator, but the axes' names show a cache."""

    def said(name: str) -> tuple[int | str, ...]:
        return tuple(declared_shape(graph.declared.get(name)) or ())

    def is_proven(tensor: TensorType) -> bool:
        return tensor.shape is not None and all(is_plain(dim, symbols) for dim in tensor.shape)

    outputs = dict.fromkeys(said(name) for name in graph.outputs if not is_proven(graph.type_of(name)))
    inputs = {said(name): tensor for name in graph.inputs if _may_be_cache(tensor := graph.type_of(name))}
    written = _written(graph)
    for (before, tensor), after in itertools.product(inputs.items(), outputs):
        if (axis := _only_change(before, after)) and (name := symbol_name((tensor.shape or ())[axis])):
            old, new = str(before[axis]), after[axis]
            if isinstance(new, str) and new and (new in written or new.startswith((f"{old} +", f"{old}+"))):
                yield name


def _may_be_cache(tensor: TensorType) -> bool:
    return tensor.dtype in FLOATS and len(tensor.sizes) > 2


def _source(name: str, graph: Graph) -> str:
    while (node := graph.producers.get(name)) and (
        node.op.kind in traits.CONVERSION or node.op.kind == "Identity"
    ):
        name = node.inputs[0]
    return name


def _written(graph: Graph) -> set[int | str]:
    return {axis for name in graph.inputs for axis in declared_shape(graph.declared.get(name)) or ()}


def _only_change(before: tuple[object, ...], after: tuple[object, ...]) -> int | None:
    if len(before) != len(after):
        return None
    changed = [axis for axis, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]
    return changed[0] if len(changed) == 1 else None
