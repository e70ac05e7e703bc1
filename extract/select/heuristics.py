"""Greedy selection and local search."""

import heapq
import math
from collections.abc import Mapping

from eopt.extract.select.order import Order
from eopt.extract.select.problem import Picks, Problem, SearchLimits

LOCAL_STEPS_PER_CHOICE = 40


def greedy(problem: Problem, hint: Mapping[int, int]) -> Picks:
    """A pick for every class that can be computed, children first and without a cycle.

    Follows `hint` wherever that makes no cycle, and otherwise takes the cheapest tree. Roots and
    hinted classes are paid for anyway, so they add nothing to the trees that read them.
    """
    choices = problem.choices
    paid = {*problem.roots, *hint}
    readers: list[list[tuple[int, int]]] = [[] for _ in choices]
    waiting = [[len(choice.children) for choice in menu] for menu in choices]
    tree_cost = [[choice.cost for choice in menu] for menu in choices]
    ready = []
    for c, menu in enumerate(choices):
        for index, (cost, children) in enumerate(menu):
            for child in children:
                readers[child].append((c, index))
            if not children:
                ready.append((hint.get(c, index) != index, cost, index, c))
    heapq.heapify(ready)
    picks: Picks = {}
    while ready:
        _, cost, index, c = heapq.heappop(ready)
        if c in picks:
            continue
        picks[c] = index
        share = 0.0 if c in paid else cost
        for reader, slot in readers[c]:
            if reader not in picks:
                tree_cost[reader][slot] += share
                waiting[reader][slot] -= 1
                if not waiting[reader][slot]:
                    heapq.heappush(
                        ready, (hint.get(reader, slot) != slot, tree_cost[reader][slot], slot, reader)
                    )
    return picks


def local_search(problem: Problem, hint: Mapping[int, int], limits: SearchLimits) -> Picks:
    """Start from `greedy`, then change one class at a time to a cheaper or an equal, earlier choice."""
    search = _LocalSearch(problem, greedy(problem, hint))
    contested = [c for c in search.picks if len(problem.choices[c]) > 1]
    improved = True
    while improved:
        improved = False
        for c in contested:
            if search.steps_left < 0 or limits.expired():
                return search.picks
            if search.uses[c]:
                improved |= search.improve(c)
    return search.picks


class _LocalSearch:
    """Counts the uses of each class, so that a move is priced by the classes that it adds and frees."""

    def __init__(self, problem: Problem, picks: Picks) -> None:
        self.choices = problem.choices
        self.picks = picks
        self.order = Order(picks)
        self.uses = [0] * len(self.choices)
        self.steps_left = LOCAL_STEPS_PER_CHOICE * sum(map(len, self.choices))
        self._acquire(tuple(problem.roots))

    def improve(self, c: int) -> bool:
        menu, current = self.choices[c], self.picks[c]
        freed = math.fsum([menu[current].cost, *self._release(menu[current].children)])
        offers = []
        for index, (cost, children) in enumerate(menu):
            if index != current and cost <= freed and self.steps_left >= 0:
                price = math.fsum([cost, *self._acquire(children)])
                self._release(children)
                if (price, index) < (freed, current):
                    offers.append((price, index))
        for _, index in sorted(offers):
            self.picks[c] = index
            acyclic, visited = self.order.repair(c, self._children)
            self.steps_left -= visited
            if acyclic:
                break
        else:
            self.picks[c] = current
        self._acquire(self._children(c))
        return self.picks[c] != current

    def _children(self, c: int) -> tuple[int, ...]:
        return self.choices[c][self.picks[c]].children

    def _acquire(self, classes: tuple[int, ...]) -> list[float]:
        return self._count(classes, 1, 1)

    def _release(self, classes: tuple[int, ...]) -> list[float]:
        return self._count(classes, -1, 0)

    def _count(self, classes: tuple[int, ...], change: int, turning_point: int) -> list[float]:
        """Change use counts, and return the costs of the classes that come into or go out of use."""
        uses, costs, queue = self.uses, [], list(classes)
        for c in queue:
            uses[c] += change
            if uses[c] == turning_point:
                cost, children = self.choices[c][self.picks[c]]
                costs.append(cost)
                queue += children
        self.steps_left -= len(costs)
        return costs
