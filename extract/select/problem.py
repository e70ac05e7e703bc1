"""The selection problem, and the walks over it that every stage needs."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple


class Choice(NamedTuple):
    """One way to compute a class: its own cost, and the indices of the classes that it reads."""

    cost: float
    children: tuple[int, ...]


class Problem(NamedTuple):
    """`choices[c]` lists the ways to compute class `c`. Every root must be computed."""

    choices: Sequence[Sequence[Choice]]
    roots: Sequence[int]


class SearchLimits(NamedTuple):
    """`effort` scales the counts that bound a search. `deadline` is on the monotonic clock."""

    effort: int
    deadline: float
    quickly: bool = False

    def expired(self) -> bool:
        return time.monotonic() >= self.deadline


Picks = dict[int, int]
"""For each class, the index of its choice."""


def postorder(roots: Iterable[int], children: Callable[[int], Iterable[int]]) -> tuple[list[int], bool]:
    """The classes below `roots`, children first, and whether a cycle made that order impossible."""
    order: list[int] = []
    finished: dict[int, bool] = {}
    cyclic = False
    stack = [(-1, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in finished:
                finished[child] = False
                stack.append((child, iter(children(child))))
                break
            cyclic = cyclic or not finished[child]
        else:
            done = stack.pop()[0]
            finished[done] = True
            order.append(done)
    return order[:-1], cyclic


def needed(problem: Problem, picks: Mapping[int, int]) -> Picks:
    """The picks that the roots depend on."""
    kept = {root: picks[root] for root in problem.roots}
    queue = list(kept)
    for current in queue:
        for child in problem.choices[current][kept[current]].children:
            if child not in kept:
                kept[child] = picks[child]
                queue.append(child)
    return kept


def total_cost(problem: Problem, picks: Mapping[int, int]) -> float:
    """What the roots cost under `picks`."""
    return math.fsum(problem.choices[c][pick].cost for c, pick in needed(problem, picks).items())
