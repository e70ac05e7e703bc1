"""Branch and bound over the linear relaxation of a selection problem, which HiGHS solves.

The tree is searched here because HiGHS's own integer solver cannot bound the work at its root by a
count, and would start afresh for each cycle that has to be banned.
"""

import heapq
import itertools
import time
from collections.abc import Iterator

import highspy
import numpy as np

from eopt.extract.selection.heuristics import greedy
from eopt.extract.selection.problem import Limits, Picks, Problem, needed, total_cost

# One unit of work is a simplex iteration on one column. Each solve also pays for its set-up.
MAX_WORK = 20_000_000
SETUP_ITERATIONS = 200
MAX_SOLVES = 200
# HiGHS's tolerances are absolute, near 1e-7. With the cost to beat at this scale it sees 13 digits.
COST_SCALE = 1e6
TOLERANCE = 1e-6

_Row = tuple[dict[int, float], float, float]
_Fixings = dict[int, float]


def branch_and_bound(problem: Problem, cost_to_beat: float, limits: Limits) -> Picks | None:
    """The cheapest selection found below `cost_to_beat`. It is the optimum unless a bound was reached."""
    if not cost_to_beat:
        return None
    relaxation = _Relaxation(problem, cost_to_beat, limits)
    best, best_value = None, COST_SCALE
    serial = itertools.count()
    postponed: list[tuple[float, int, _Fixings]] = []
    fixings: _Fixings = {}
    for _ in range(MAX_SOLVES * limits.effort**2):
        if relaxation.iterations_left <= 0 or limits.expired():
            break
        bound = relaxation.solve(fixings)
        if bound < best_value - TOLERANCE:
            rounded = relaxation.rounded()
            picks = needed(problem, greedy(problem, rounded))
            value = total_cost(problem, picks) / cost_to_beat * COST_SCALE
            if value < best_value:
                best, best_value = picks, value
        if bound < best_value - TOLERANCE:
            if relaxation.ban_cycles(rounded):
                continue
            if (column := relaxation.branching_column()) is not None:
                heapq.heappush(postponed, (bound, next(serial), fixings | {column: 0.0}))
                fixings = fixings | {column: 1.0}
                continue
        if not postponed or postponed[0][0] >= best_value - TOLERANCE:
            break
        fixings = heapq.heappop(postponed)[2]
    return best


class _Relaxation:
    """A column in [0, 1] for each choice, and one for each class that sums those of its choices."""

    def __init__(self, problem: Problem, cost_to_beat: float, limits: Limits) -> None:
        self.choices = problem.choices
        self.deadline = limits.deadline
        self.choice_columns: dict[int, range] = {}
        self.class_column: dict[int, int] = {}
        costs: list[float] = []
        for c, menu in enumerate(problem.choices):
            if menu:
                self.choice_columns[c] = range(len(costs), len(costs) + len(menu))
                # A choice that dear loses anyway, and would spoil the scaling.
                costs += [min(choice.cost / cost_to_beat, 2.0) * COST_SCALE for choice in menu]
                if len(menu) > 1:
                    costs.append(0.0)
                self.class_column[c] = len(costs) - 1
        self.costs = np.array(costs)
        self.lower = np.zeros(len(costs))
        self.lower[[self.class_column[root] for root in problem.roots]] = 1.0
        self.values: list[float] = []
        self.iterations_left = MAX_WORK * limits.effort**2 // len(costs)
        self.highs = highspy.Highs()
        self.highs.setOptionValue("output_flag", False)
        self.highs.setOptionValue("threads", 1)
        self.highs.addVars(len(costs), self.lower, np.ones(len(costs)))
        self.columns = np.arange(len(costs), dtype=np.int32)
        self.highs.changeColsCost(len(costs), self.columns, self.costs)
        self._add_rows(list(self._structure(set(problem.roots))))

    def _structure(self, roots: set[int]) -> Iterator[_Row]:
        for c, columns in self.choice_columns.items():
            if len(columns) > 1:
                yield dict.fromkeys(columns, 1.0) | {self.class_column[c]: -1.0}, 0.0, 0.0
            readers: dict[int, dict[int, float]] = {}
            for column, choice in zip(columns, self.choices[c], strict=True):
                for child in choice.children:
                    if child not in roots:
                        readers.setdefault(child, {self.class_column[child]: 1.0})[column] = -1.0
            for row in readers.values():
                yield row, 0.0, highspy.kHighsInf

    def _add_rows(self, rows: list[_Row]) -> None:
        starts = [0, *itertools.accumulate(len(terms) for terms, _, _ in rows)]
        self.highs.addRows(
            len(rows),
            np.array([lower for _, lower, _ in rows]),
            np.array([upper for _, _, upper in rows]),
            starts[-1],
            np.array(starts[:-1], dtype=np.int32),
            np.array([column for terms, _, _ in rows for column in terms], dtype=np.int32),
            np.array([factor for terms, _, _ in rows for factor in terms.values()]),
        )

    def solve(self, fixings: _Fixings) -> float:
        """The least cost with these columns fixed. Infinite if there is none, or the work runs out."""
        lower, upper = self.lower.copy(), np.ones(len(self.lower))
        lower[list(fixings)] = upper[list(fixings)] = list(fixings.values())
        self.highs.changeColsBounds(len(lower), self.columns, lower, upper)
        self.highs.setOptionValue("simplex_iteration_limit", min(self.iterations_left, highspy.kHighsIInf))
        seconds_left = max(0.0, self.deadline - time.monotonic())
        self.highs.setOptionValue("time_limit", self.highs.getRunTime() + seconds_left)
        self.highs.run()
        info = self.highs.getInfo()
        self.iterations_left -= SETUP_ITERATIONS + info.simplex_iteration_count
        if self.highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return highspy.kHighsInf
        self.values = list(self.highs.getSolution().col_value)
        return float(info.objective_function_value)

    def rounded(self) -> Picks:
        """The heaviest choice of each class that the last solution uses."""
        return {
            c: max(columns, key=self.values.__getitem__) - columns.start
            for c, columns in self.choice_columns.items()
            if self.values[self.class_column[c]] > TOLERANCE
        }

    def branching_column(self) -> int | None:
        """The fractional column with the most cost at stake."""
        values = np.array(self.values)
        fractional = np.flatnonzero(np.minimum(values, 1 - values) > TOLERANCE)
        if not fractional.size:
            return None
        return int(fractional[np.argmax((values * (self.costs + TOLERANCE))[fractional])])

    def ban_cycles(self, picks: Picks) -> bool:
        """Require a way out of each cycle in `picks`. Returns whether that cuts off the last solution."""
        rows: list[_Row] = []
        for cycle in self._cycles(picks):
            exits = [
                column
                for c in sorted(cycle)
                for column, choice in zip(self.choice_columns[c], self.choices[c], strict=True)
                if cycle.isdisjoint(choice.children)
            ]
            heaviest = max((self.class_column[c] for c in sorted(cycle)), key=self.values.__getitem__)
            if sum(self.values[column] for column in exits) < self.values[heaviest] - TOLERANCE:
                rows.append((dict.fromkeys(exits, 1.0) | {heaviest: -1.0}, 0.0, highspy.kHighsInf))
        if rows:
            self._add_rows(rows)
        return bool(rows)

    def _cycles(self, picks: Picks) -> Iterator[set[int]]:
        """Disjoint cycles: at least one, if there is any."""
        finished: set[int] = set()
        for first in picks:
            path = {} if first in finished else {first: iter(self.choices[first][picks[first]].children)}
            while path:
                last = next(reversed(path))
                child = next((d for d in path[last] if d in picks and d not in finished), None)
                if child is None:
                    finished.add(path.popitem()[0])
                elif child in path:
                    cycle: set[int] = set()
                    while child not in cycle:
                        cycle.add(path.popitem()[0])
                    finished |= cycle
                    yield cycle
                else:
                    path[child] = iter(self.choices[child][picks[child]].children)
