"""The parts of a band that are worth tiling: those whose large tensors stay inside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from eopt.extract.disjoint import components
from eopt.extract.moves import Scene
from eopt.extract.tiling.bands import Band, data_slots
from eopt.ir.graph import Node

# Tensors within this factor of each other count as one size, which bounds the parts to try.
_SIMILAR = 1.5


def parts_of(band: Band, scene: Scene) -> list[tuple[Node, ...]]:
    """For each size of tensor in the band, what tensors of at least that size hold together."""
    graph = scene.graph
    edges = [
        (source, node, name)
        for node, slicing in band.items()
        for name, _ in data_slots(node, slicing)
        if (source := graph.producers.get(name)) in band
    ]
    size = {name: graph.type_of(name).nbytes for _, _, name in edges}
    floors: list[float] = []
    for value in sorted(set(size.values()), reverse=True):
        if not floors or value < floors[-1]:
            floors.append(value / _SIMILAR)
    found: dict[tuple[Node, ...], None] = {}
    for floor in floors:
        links = [(a, b) for a, b, name in edges if size[name] >= floor or name in scene.welded]
        for nodes in components(band, links):
            if len(nodes) > 1 and (part := _closed(nodes, band, scene)) not in found:
                found[part] = None
                found.update(dict.fromkeys(_trimmed(part, band, scene)))
    return list(found)


def _closed(nodes: Sequence[Node], band: Band, scene: Scene) -> tuple[Node, ...]:
    """With the band's nodes on paths between these."""
    graph, position = scene.graph, scene.plan.position
    span = [node for node in graph.nodes[position[nodes[0]] : position[nodes[-1]] + 1] if node in band]
    after, before = set(nodes), set(nodes)
    for node in span:
        if any(graph.producers.get(name) in after for name in node.reads):
            after.add(node)
    for node in reversed(span):
        if node in before:
            before.update(filter(None, map(graph.producers.get, node.reads)))
    return tuple(node for node in span if node in after and node in before)


def _trimmed(part: Sequence[Node], band: Band, scene: Scene) -> Iterator[tuple[Node, ...]]:
    """The stretch with the largest tensors, widened to where the fewest bytes go in and come out."""
    graph, count = scene.graph, len(part)
    index = {node: at for at, node in enumerate(part)}
    # What crosses if the part starts at, or ends before, each node; as differences.
    entering, leaving = np.zeros(count + 2), np.zeros(count + 2)
    largest, core = 0, [0, count - 1]
    for name in dict.fromkeys(name for node in part for name in (*node.reads, *node.writes)):
        if name not in scene.plan.home:
            continue
        size, made = graph.type_of(name).nbytes, index.get(graph.producers[name], -1)
        readers = [index.get(reader, count) for reader in graph.consumers.get(name, ())]
        inside = max((at for at in readers if at < count), default=made)
        if made >= 0 and inside > made and size * _SIMILAR >= largest:
            core = [made, inside] if size > largest * _SIMILAR else [min(core[0], made), max(core[1], inside)]
            largest = max(largest, size)
        # Starting or ending inside a fusion, or on a merged axis, is the last resort.
        awkward = (
            name in scene.fused or name in scene.welded or (made >= 0 and band[part[made]].cut.outer != 1)
        )
        weight = size * (4 if awkward else 1) + awkward
        entering[made + 1] += weight
        entering[inside + 1] -= weight
        if made >= 0:
            leaving[made + 1] += weight
            leaving[(count if name in graph.outputs else max(readers, default=made)) + 1] -= weight
    starts, ends = np.cumsum(entering)[: core[0] + 1], np.cumsum(leaving)[core[1] + 1 : count + 1]
    firsts, lasts = np.flatnonzero(starts == starts.min()), np.flatnonzero(ends == ends.min()) + core[1] + 1
    for first in (firsts[0], firsts[-1]):
        for last in (lasts[0], lasts[-1]):
            yield tuple(part[first:last])
