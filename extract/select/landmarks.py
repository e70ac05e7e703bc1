"""Landmarks: sets of choices of which every selection must make at least one.

Take any zone of classes that holds a root. The first of them to be computed reads nothing in the
zone, so the choices that read nothing in it are a landmark. A cycle cannot satisfy one.
"""

from collections import deque
from collections.abc import Iterator

from eopt.extract.select.problem import Problem


class Landmarks:
    """Numbers the choices that cost something as columns from 0. The others are always available."""

    def __init__(self, problem: Problem) -> None:
        numbered = [(c, choice) for c, menu in enumerate(problem.choices) for choice in menu]
        numbered.sort(key=lambda entry: not entry[1].cost)
        self.costs = [choice.cost for _, choice in numbered if choice.cost]
        self.owner = [c for c, _ in numbered]
        self.children = [choice.children for _, choice in numbered]
        self.roots = problem.roots
        self.columns: list[list[int]] = [[] for _ in problem.choices]
        for column, c in enumerate(self.owner):
            self.columns[c].append(column)
        self.steps = 0
        self._computed: set[int] = set()
        self._blocked: dict[int, list[int]] = {}

    def missed_by(self, bought: list[int]) -> Iterator[list[int]]:
        """Landmarks with no column in `bought`. There are none if it can compute the roots."""
        offered = [*bought, *range(len(self.costs), len(self.owner))]
        available = set(offered)
        unpaid = self.costs.copy()
        self._computed, self._blocked = set(), {}
        self._offer(offered)
        for root in self.roots:
            while root not in self._computed:
                landmark = self._landmark(root, available)
                yield landmark
                # Buying only the cheapest way out leaves the most landmarks still to be found.
                payment = min(unpaid[column] for column in landmark)
                for column in landmark:
                    unpaid[column] -= payment
                paid = [column for column in landmark if not unpaid[column]]
                available.update(paid)
                self._offer(paid)

    def _offer(self, queue: list[int]) -> None:
        """Compute every class that these further columns allow."""
        computed, blocked = self._computed, self._blocked
        for column in queue:
            if (c := self.owner[column]) not in computed:
                for child in self.children[column]:
                    if child not in computed:
                        blocked.setdefault(child, []).append(column)
                        break
                else:
                    computed.add(c)
                    queue += blocked.pop(c, ())
        self.steps += len(queue)

    def _landmark(self, root: int, available: set[int]) -> list[int]:
        """Grow a zone from `root` until each available choice in it reads from it."""
        zone = {root}
        queue = deque(self.columns[root])
        # A choice that lacks several children waits, in case one of them joins the zone anyway.
        undecided: deque[int] = deque()
        exits = []
        while queue or undecided:
            self.steps += 1
            last_resort = not queue
            column = (queue or undecided).popleft()
            if column not in available:
                exits.append(column)
            elif zone.isdisjoint(self.children[column]):
                missing = [child for child in self.children[column] if child not in self._computed]
                if len(missing) == 1 or last_resort:
                    zone.add(missing[0])
                    queue += self.columns[missing[0]]
                else:
                    undecided.append(column)
        return [column for column in exits if zone.isdisjoint(self.children[column])]
