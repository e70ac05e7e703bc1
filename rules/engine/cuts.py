"""The minimum cut of a hypergraph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import pairwise
from typing import TypeAlias

_Room: TypeAlias = dict[Hashable, dict[Hashable, float]]  # how much more each arc can carry


def source_side(
    edges: Iterable[tuple[Collection[Hashable], int]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """The fewest vertices that go with `source`, if the edges with members on both sides weigh the least."""
    room: _Room = defaultdict(lambda: defaultdict(float))
    vertices: set[Hashable] = set()
    for members, weight in edges:
        way_in, way_out = object(), object()
        room[way_in][way_out] = weight
        for member in members:
            room[member][way_in] = room[way_out][member] = math.inf
        vertices.update(members)
    # What cannot reach the sink never will, so each search stays near its start.
    side = {source}
    for start in list(room[source]):
        while start not in side:
            came_from = _search(room, start, sink, side)
            if sink in came_from:
                _augment(room, came_from, sink)
            else:
                side.update(came_from)
    return side & vertices - {source}


def _search(room: _Room, start: Hashable, sink: Hashable, closed: set[Hashable]) -> dict[Hashable, Hashable]:
    came_from, queue = {start: start}, [start]
    for vertex in queue:
        for onward, left in room[vertex].items():
            if left and onward not in came_from and onward not in closed:
                came_from[onward] = vertex
                if onward == sink:
                    return came_from
                queue.append(onward)
    return came_from


def _augment(room: _Room, came_from: dict[Hashable, Hashable], sink: Hashable) -> None:
    path = [sink]
    while (earlier := came_from[path[-1]]) != path[-1]:
        path.append(earlier)
    flow = min(room[tail][head] for head, tail in pairwise(path))
    for head, tail in pairwise(path):
        room[tail][head] -= flow
        room[head][tail] += flow
