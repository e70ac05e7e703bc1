"""Finds the affine maps that the layers behind them could take in."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.rules.engine.spelled import ends_layer
from eopt.rules.engine.surroundings import only_reader

# A layer's operand is taken to be near 1. A shift this much larger cancels leading bits of the data, as in
# (year - 2000) / 5, and inside the layer it would do so only after the products have been rounded.
_LARGEST_SHIFT = 256


def unshared_weights(graph: Graph, nodes: Sequence[Node]) -> Iterator[str]:
    """The stored weights of layers, perhaps rearranged, that would go if their one reader had another."""
    for node in filter(_is_layer, nodes):
        name = node.inputs[1]
        while only_reader(name, graph) and (source := graph.producers.get(name)) and _rearranges(source):
            name = source.inputs[0]
        if name in graph.constants and only_reader(name, graph):
            yield node.inputs[1]


def feeding_layers(graph: Graph, nodes: Sequence[Node]) -> Iterator[str]:
    """Results of affine nodes, Transposes, views and Pads that reach only layers, through more such."""
    computed = graph.activations()
    # By how much each node's operand is multiplied on its way to a layer.
    gains = {n: np.ones(()) for n in nodes if _is_layer(n) and computed.isdisjoint(n.inputs[1:])}
    for node in reversed(nodes):
        name, kind = node.outputs[0], node.op.kind
        is_affine = kind in traits.ARITHMETIC or kind in ("Neg", "BatchNormalization")
        is_passed = _rearranges(node) or kind == "Pad"  # which may become the layer's own padding
        if not (is_affine or is_passed) or name not in computed or name in graph.outputs:
            continue
        readers = [r for r in graph.consumers.get(name, ()) if r.op.kind not in traits.READS_SHAPE]
        if not readers or not all(reader in gains for reader in readers):
            continue
        gain = reduce(partial(_by_channel, np.maximum), [gains[reader] for reader in readers])
        if is_affine:
            with np.errstate(all="ignore"):
                gain, shift = (_by_channel(np.multiply, gain, m) for m in _magnitudes(node, graph, computed))
            is_benign = np.isfinite(gain).all() and (shift <= _LARGEST_SHIFT).all()
            if not is_benign or ends_layer(node, graph, computed):
                continue
        gains[node] = gain
        yield name


def _by_channel(combine: np.ufunc, first: Array, second: Array) -> Array:
    is_aligned = first.size == second.size or 1 in (first.size, second.size)
    return np.asarray(combine(first if is_aligned else first.max(), second))


def _is_layer(node: Node) -> bool:
    kind = node.op.kind
    return len(node.inputs) > 1 and (kind in traits.CONVOLUTION or kind in traits.MATRIX_PRODUCT)


def _rearranges(node: Node) -> bool:
    return node.op.kind in traits.VIEW or node.op.kind == "Transpose"


def _magnitudes(node: Node, graph: Graph, computed: Collection[str]) -> tuple[Array, Array]:
    """Those of its scale and of its shift. NaN stands for what is not known, or no affine map."""
    kind, zero, one = node.op.kind, np.zeros(()), np.ones(())
    given = [_magnitude(name, graph) for name in node.inputs if name not in computed]
    is_first = node.inputs[0] in computed
    if len(given) != len(node.inputs) - 1 or not (is_first or kind in ("Add", "Sub", "Mul")):
        return one * np.nan, zero
    if kind == "BatchNormalization":
        if len({values.size for values in given}) > 1:
            return one * np.nan, zero
        scale, bias, mean, variance = given
        gain = scale / np.sqrt(variance + node.op.get("epsilon"))
        return gain, mean * gain + bias
    if kind in traits.SCALING:
        return given[0] if kind == "Mul" else 1 / given[0], zero
    return one, given[0] if given else zero


def _magnitude(name: str, graph: Graph) -> Array:
    """Of each element of a stored constant that varies along one axis at most."""
    tensor = graph.type_of(name)
    while (source := graph.producers.get(name)) and _rearranges(source):
        name = source.inputs[0]
    constant = tensor.constant or graph.constants.get(name)
    if not constant or not constant.size or constant.size != max(tensor.sizes, default=1):
        return np.array(np.nan)
    return np.abs(constant.array().astype(np.float64)).ravel()
