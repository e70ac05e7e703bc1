"""Every schedule of a few nodes that no other beats in both peak and work, found exactly.

The search runs backward from the tensors wanted at the end. A state is the set of tensors that later
steps need, as a bit mask. A move picks the node that runs last, and swaps its results for its
operands. A node that an earlier step needs as well runs twice, which is all that recomputation is.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

_Path: TypeAlias = "tuple[int, _Path] | None"


class Task(NamedTuple):
    """One node. `copy_work` is None if it may run only once; `inside` is what it takes while it runs."""

    reads: int
    writes: int
    inside: int
    copy_work: float | None


class Schedule(NamedTuple):
    """`order` has indices of tasks. `work` is that of the repeated ones."""

    peak: int
    work: float
    order: tuple[int, ...]


@dataclass(frozen=True)
class Game:
    """Tasks in an order in which they can run. A view has another tensor for its entry in `homes`."""

    tasks: tuple[Task, ...]
    sizes: tuple[int, ...]
    homes: tuple[int, ...]
    wanted: int

    def bytes_of(self, tensors: int) -> int:
        return sum(self.sizes[home] for home in {self.homes[tensor] for tensor in _members(tensors)})

    def schedules(self, floor: int, ceiling: int, max_states: int) -> tuple[list[Schedule], int]:
        """Those that peak under `ceiling`, the least work first, and the count of states visited.

        Any peak under `floor` counts as `floor`.
        """
        tasks, bytes_of = self.tasks, cache(self.bytes_of)
        maker = {tensor: index for index, task in enumerate(tasks) for tensor in _members(task.writes)}
        ancestors: list[int] = []
        for task in tasks:
            parents = {maker[tensor] for tensor in _members(task.reads) if tensor in maker}
            ancestors.append(mask(a for p in parents for a in (p, *_members(ancestors[p]))))
        views = [
            mask(t for t, home in enumerate(self.homes) if home != t and maker.get(home) == index)
            for index in range(len(tasks))
        ]
        floor = max(floor, *(bytes_of(task.reads | task.writes) + task.inside for task in tasks))
        found: list[Schedule] = []
        lowest: dict[int, int] = {}
        # Ties go to the newest state, so the search dives, and to the later node, so it keeps the order.
        age, visited = itertools.count(0, -1), 0
        queue: list[tuple[float, int, int, int, _Path]] = [(0, floor, next(age), self.wanted, None)]
        while queue and floor < ceiling and visited < max_states:
            work, peak, _, state, path = heapq.heappop(queue)
            if peak >= min(lowest.get(state, math.inf), ceiling):
                continue
            lowest[state], visited = peak, visited + 1
            due = [index for index, task in enumerate(tasks) if task.writes & state]
            if not due:
                found.append(Schedule(peak, work, tuple(_unrolled(path))))
                ceiling = peak
            needed_earlier = 0
            for index in due:
                needed_earlier |= ancestors[index]
            for index in due:
                reads, writes, inside, copy_work = tasks[index]
                added = copy_work if needed_earlier >> index & 1 else 0
                if added is None or views[index] & state:
                    continue
                height = max(peak, bytes_of(state | reads | writes) + inside)
                if height < min(lowest.get(before := state & ~writes | reads, math.inf), ceiling):
                    heapq.heappush(queue, (work + added, height, next(age), before, (index, path)))
        return found, visited


def mask(members: Iterable[int]) -> int:
    return sum({1 << member for member in members})


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _unrolled(path: _Path) -> Iterator[int]:
    while path:
        index, path = path
        yield index
