"""Finds the nodes that could run in another order of the axes, so that the graph loses Transposes.

Tensors that such nodes join form a region, and the Transposes at its border vote for a perm. A tensor needs
a Transpose if its writer and its readers disagree on the layout, so the nodes to turn are a minimum cut.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from eopt.ir.graph import Graph, Node
from eopt.ir.ops import traits
from eopt.rules.engine.cuts import source_side
from eopt.rules.engine.spelled import feeds_product, is_layer_statistic
from eopt.rules.engine.surroundings import only_reader
from eopt.rules.language.functions import added_axes, remaining_perm

Perm: TypeAlias = tuple[int, ...]

_TURNED, _KEPT = "turned", "kept"
# What a Transpose weighs in the cut. Behind a Pad or ahead of a bias, it may keep that from joining a layer.
_AS_VIEW, _AS_COPY, _AS_OBSTACLE = 1, 4, 5


class _Drop(NamedTuple):
    """The two sides of a node that adds or drops these axes of the longer one."""

    long: str
    short: str
    axes: Sequence[int]


class LayoutFinder:
    def __init__(
        self, graph: Graph, nodes: Sequence[Node], elementwise: Collection[str], any_layout: Collection[str]
    ) -> None:
        """Only `nodes` may change."""
        self._graph, self._computed = graph, graph.activations()
        self._undone: dict[str, str] = {}  # results of Transposes that cancel already, and what they equal
        self._transposes = {node for node in nodes if node.op.kind == "Transpose" and self._perm(node)}
        self._borders = list(self._find_borders(nodes))
        nodes = [node for node in nodes if node.op.kind in any_layout or node.op.kind in traits.RESHAPING]
        self._drops = {node: drop for node in nodes if (drop := self._drop(node))}
        # The other operands are settings, such as pads.
        self._data = {
            node: node.inputs[: None if node.op.kind in elementwise or node.op.kind == "Concat" else 1]
            for node in nodes
            if (node.op.kind in any_layout or node in self._drops) and not is_layer_statistic(node, graph)
        }
        self._perms = self._elect()

    def turns(self) -> Iterator[tuple[str, Perm]]:
        """The tensors that the nodes to turn need in the other layout, each with its perm."""
        movable = {node: perm for node in self._data if (perm := self._perm_for(node))}
        turned = source_side(self._edges(movable), _TURNED, _KEPT)
        for node in filter(turned.__contains__, movable):
            if node.op.kind in traits.RESHAPING:
                yield from ((name, self._perms[self._same(name)]) for name in self._drops[node][:2])
            else:
                yield from ((name, movable[node]) for name in self._data[node] if name)

    def _rank(self, name: str) -> int:
        return len(self._graph.type_of(name).shape or ())

    def _same(self, name: str) -> str:
        return self._undone.get(name, name)

    def _perm(self, transpose: Node) -> Perm:
        axes = range(self._rank(transpose.inputs[0]))
        perm = tuple(transpose.op.get("perm") or axes[::-1])
        return perm if sorted(perm) == list(axes) else ()

    def _find_borders(self, nodes: Sequence[Node]) -> Iterator[tuple[str, Perm]]:
        """Each side of each row of Transposes, with the perm under which the row would cancel."""
        graph, origins = self._graph, dict[str, tuple[str, Perm]]()
        for node in filter(self._transposes.__contains__, nodes):
            source, first = origins.get(node.inputs[0], (node.inputs[0], range(self._rank(node.inputs[0]))))
            result, perm = node.outputs[0], tuple(first[axis] for axis in self._perm(node))
            origins[result] = source, perm
            readers = [n for n in graph.consumers.get(result, ()) if n not in self._transposes]
            if _is_identity(perm):
                self._undone[result] = source
            elif feeds_product(node, graph):
                self._transposes.remove(node)
            elif source in self._computed and (readers or result in graph.outputs):
                yield from ((source, perm), (result, tuple(map(perm.index, range(len(perm))))))

    def _drop(self, node: Node) -> _Drop | None:
        graph, source, result = self._graph, node.inputs[0], node.outputs[0]
        if node.op.kind in traits.RESHAPING:
            for long, short in ((source, result), (result, source)):
                if added := added_axes(graph.type_of(short), graph.type_of(long)):
                    return _Drop(long, short, added)
        elif node.op.get("keepdims") == 0 and (rank := self._rank(source)) > self._rank(result):
            listed = [axis for tensor in graph.types_of(node.inputs[1:2]) for axis in tensor.items or ()]
            axes = [axis % rank for axis in (node.op.get("axis"), *listed) if isinstance(axis, int)]
            return _Drop(source, result, axes or range(rank))
        return None

    def _full(self, node: Node) -> list[str]:
        """Its computed operands and results of the highest rank. Each reader may have its own constant."""
        ranks = {name: self._rank(name) for name in (*self._data[node], *node.writes) if name}
        rank = max(ranks.values())
        return [self._same(name) for name in ranks if ranks[name] == rank > 1 and name in self._computed]

    def _regions(self) -> dict[str, str]:
        """For each tensor in a region, the one that stands for it."""
        neighbours, regions = defaultdict[str, list[str]](list), dict[str, str]()
        for names in map(self._full, self._data):
            for name in names:
                neighbours[name].append(names[0])
                neighbours[names[0]].append(name)
        for first in [*neighbours, *(self._same(drop.short) for drop in self._drops.values())]:
            pending = [first]
            while pending:
                if (name := pending.pop()) not in regions:
                    regions[name] = first
                    pending += neighbours[name]
        return regions

    def _elect(self) -> dict[str, Perm]:
        """The perm of each tensor whose region has a vote. Votes pass on to where axes were dropped."""
        regions, votes = self._regions(), defaultdict[str, Counter[Perm]](Counter)
        for tensor, perm in self._borders:
            votes[regions.setdefault(tensor, tensor)][perm] += 1
        for long, short, axes in sorted(self._drops.values(), key=lambda drop: -self._rank(drop.long)):
            for perm, count in votes[regions.get(self._same(long), long)].items():
                if not _is_identity(left := remaining_perm(perm, axes)):
                    votes[regions[self._same(short)]][left] += count
        winners = {region: counts.most_common(1)[0][0] for region, counts in votes.items() if counts}
        return {name: winners[region] for name, region in regions.items() if region in winners}

    def _perm_for(self, node: Node) -> Perm | None:
        perm = next(map(self._perms.get, self._full(node)), None)
        if perm and (drop := self._drops.get(node)):
            left = remaining_perm(perm, drop.axes)
            is_absorbed = _is_identity(left) and node.op.kind not in traits.RESHAPING
            return perm if is_absorbed or left == self._perms.get(self._same(drop.short)) else None
        return perm

    def _edges(self, movable: dict[Node, Perm]) -> Iterator[tuple[Collection[Hashable], int]]:
        """For each tensor, who writes or reads it in which layout, and what its Transpose weighs."""
        graph, perms = self._graph, self._perms
        members = defaultdict[tuple[str, Perm], dict[Hashable, None]](dict)
        for tensor, perm in self._borders:
            if perm == perms[tensor]:  # any other merges with a new Transpose, whichever way
                members[tensor, perm][_TURNED] = None
        kept = [*graph.inputs, *graph.captures, *graph.outputs]
        for node in graph.nodes:
            names = [self._same(name) for name in (*node.reads, *node.writes) if name in self._computed]
            if node in movable:
                for name, perm in self._turned_by(node, movable[node], names):
                    members[name, perm].update(dict.fromkeys([node, *[_KEPT] * (perm != perms.get(name))]))
            elif node.op.kind in traits.RESHAPING:
                kept += [name for name in names if name in perms and not self._absorbs(node, name)]
            elif node not in self._transposes and node.op.kind not in traits.READS_SHAPE:
                kept += names
        for name in filter(perms.__contains__, map(self._same, kept)):
            members[name, perms[name]][_KEPT] = None
        obstacles = {name for node in movable for name in self._towards_layer(node)}
        for (name, perm), sides in members.items():
            weight = _AS_OBSTACLE if name in obstacles else _AS_COPY
            yield sides, _AS_VIEW if self._is_view(name, perm) else weight

    def _turned_by(self, node: Node, perm: Perm, names: Sequence[str]) -> Iterator[tuple[str, Perm]]:
        """Those of `names` that are in another layout if the node is."""
        drop, data = self._drops.get(node), set(map(self._same, (*self._data[node], *node.writes)))
        for name in filter(data.__contains__, names):
            own = remaining_perm(perm, drop.axes) if drop and name == self._same(drop.short) else perm
            if self._rank(name) and not _is_identity(own):
                yield name, own

    def _towards_layer(self, node: Node) -> Sequence[str]:
        """The side on which a layer could take this node in."""
        if node.op.kind == "Pad":
            return node.writes
        is_affine = node.op.kind in traits.ARITHMETIC and not self._computed.issuperset(node.inputs)
        return node.inputs if is_affine or node.op.kind in traits.RESHAPING else ()

    def _absorbs(self, view: Node, name: str) -> bool:
        """Whether a Transpose beside it is a view too, or only reorders what a weight's rows multiply."""
        graph, perm, result = self._graph, self._perms[name], view.outputs[0]
        reader = only_reader(result, graph)
        is_flattened = name != result and self._rank(result) == 2 and perm[0] == 0
        is_dense = (
            reader and reader.op.kind in traits.MATRIX_PRODUCT and reader.inputs[-1] not in self._computed
        )
        return self._is_view(name, perm) or bool(is_flattened and is_dense)

    def _is_view(self, name: str, perm: Perm) -> bool:
        shape = (1,) * len(perm) + (self._graph.type_of(name).shape or ())
        return _is_identity([axis for axis in perm if shape[axis - len(perm)] != 1])


def _is_identity(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)
