"""A topological order that can be repaired locally when a class changes its choice."""

import itertools
import math
from collections.abc import Callable, Iterable

from eopt.extract.select.problem import postorder


class Order:
    """Every class has a higher `rank` than the classes that it reads.

    Ranks are tuples that end in infinity. There is always room just below one, so a repair
    renumbers only the classes that move.
    """

    def __init__(self, children_first: Iterable[int]) -> None:
        self.rank: dict[int, tuple[float, ...]] = {c: (i, math.inf) for i, c in enumerate(children_first)}
        self._serial = itertools.count()

    def forget(self, unused: int) -> None:
        """Rank a class above all others, so that the first repair to meet it places it."""
        self.rank[unused] = (math.inf,)

    def repair(self, reader: int, children: Callable[[int], Iterable[int]]) -> tuple[bool, int]:
        """Move all that `reader` depends on below it, unless there is a cycle.

        Returns whether that worked, and the number of classes visited.
        """
        rank = self.rank
        floor = rank[reader]
        moved, cyclic = postorder([reader], lambda c: [d for d in children(c) if rank[d] >= floor])
        if not cyclic:
            for c in moved[:-1]:
                rank[c] = (*floor[:-1], next(self._serial), math.inf)
        return not cyclic, len(moved)
