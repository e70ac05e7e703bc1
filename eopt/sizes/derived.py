"""Input axes whose sizes follow from those of others. That guides estimates, and proves nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from eopt.executor.inputs.roles import find_roles
from eopt.ir.graph import Graph, Model
from eopt.ir.ops.random_data import FLOATS
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Operation
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.facts import is_plain
from eopt.ir.shapes.symbols import spelled
from eopt.sizes.axis_roles import symbol_name


def derived_axes(
    model: Model, inference: Inference, caches: Mapping[str, Dim | None], ranged: Collection[str]
) -> dict[str, Dim]:
    """By symbol. An axis with a size follows others only if they give that size; a `ranged` one never."""
    unset, derived = set(inference.inputs.unset), dict[str, Dim]()
    for name, size in (*_masks(model, caches), *_relations(model.graph, inference)):
        if name in derived or name in ranged or not is_plain(size, inference.input_symbols):
            continue
        size = dims.substitute(size, derived)
        leaders = {symbol.name for symbol in dims.symbols(size)}
        agrees = leaders.isdisjoint(unset) and dims.estimate(size) == inference.input_dims[name]
        if name not in leaders and (name in unset or agrees):
            derived = {other: dims.substitute(dim, {name: size}) for other, dim in derived.items()}
            derived[name] = size
    return derived


def _masks(model: Model, caches: Mapping[str, Dim | None]) -> Iterator[tuple[str, Dim]]:
    """A decoder's mask covers the cached tokens and the new ones, whatever its axis is called."""
    if len(caches) != 1:
        return
    roles, (cache, total) = find_roles(model), next(iter(caches.items()))
    tensors = {name: model.graph.type_of(name) for name in roles}
    lengths = {
        n: (t.shape or ())[1] for n, t in tensors.items() if len(t.sizes) == 2 and t.dtype not in FLOATS
    }
    tokens = [dim for name, dim in lengths.items() if roles[name].indexes]
    others = {dim for name, tensor in tensors.items() if name not in lengths for dim in tensor.shape or ()}
    if total is None:
        total = next((dim + new for dim in others if symbol_name(dim) == cache for new in tokens), None)
    for dim in lengths.values():
        if symbol_name(dim) and dim not in (*tokens, *others) and total is not None:
            yield symbol_name(dim), total


def _relations(graph: Graph, inference: Inference) -> Iterator[tuple[str, Dim]]:
    """An axis with the size that its name spells, or that an operator needs it to have."""
    symbols, flags = inference.input_symbols, inference.inputs.flags
    by_flag = {flag: symbols[name] for name, flag in reversed(flags.items())}
    for name, flag in flags.items():
        if (size := spelled(flag, by_flag)) is not None:
            yield name, size
    sizes = dict.fromkeys(dim for tensor in dict.fromkeys(graph.types.values()) for dim in tensor.shape or ())
    sizes |= dict.fromkeys(dim for pair in inference.learned.agreeing for dim in pair)
    calls = (atom for dim in sizes if isinstance(atom := dims.as_atom(dim), Operation))
    pairs = [*inference.learned.agreeing, *((a.left, a.right) for a in calls if a.function == "broadcast")]
    found = [
        (symbol_name(a), b) for pair in pairs for a, b in (pair, pair[::-1]) if symbol_name(a) in symbols
    ]
    order = {name: index for index, name in enumerate(symbols)}
    yield from sorted(found, key=lambda entry: -order[entry[0]])  # a later axis follows an earlier one
