"""Branch and cut over the linear relaxation of a selection problem, which HiGHS solves.

The tree is searched here because HiGHS's own integer solver cannot bound the work at its root by a
count, and would start afresh for each cycle that has to be banned.
"""

import heapq
import itertools
import math
import time
from collections.abc import Iterator

import highspy
import numpy as np

from eopt.extract.select.heuristics import greedy
from eopt.extract.select.landmarks import Landmarks
from eopt.extract.select.problem import Choice, Picks, Problem, SearchLimits, needed, total_cost

# A step is a visit to one choice. A simplex iteration covers many in the same time.
MAX_STEPS, MAX_QUICK_STEPS = 300_000, 20_000
STEPS_PER_SOLVE = 1_000
CHOICES_PER_SIMPLEX_STEP = 50
# HiGHS's tolerances are absolute, near 1e-7. With the cost to beat at this scale it sees 13 digits.
COST_SCALE = 1e6
TOLERANCE = 1e-6
MIN_VIOLATION = 0.01

_Row = tuple[dict[int, float], float, float]
_Fixings = dict[int, float]


def branch_and_cut(problem: Problem, cost_to_beat: float, limits: SearchLimits) -> tuple[Picks | None, bool]:
    """The cheapest selection found below `cost_to_beat`, and whether it is proven that none is cheaper."""
    relaxation = _Relaxation(problem, cost_to_beat, limits)
    best, cutoff = None, COST_SCALE - TOLERANCE
    serial = itertools.count()
    postponed: list[tuple[float, int, _Fixings]] = []
    fixings: _Fixings = {}
    while (bound := relaxation.solve(fixings)) is not None:
        if bound < cutoff:
            if relaxation.cut() and not relaxation.exhausted():
                continue
            picks = relaxation.rounded()
            value = total_cost(problem, picks) / cost_to_beat * COST_SCALE
            if value < cutoff:
                best, cutoff = picks, value - TOLERANCE
        if bound < cutoff and (column := relaxation.branching_column()) is not None:
            heapq.heappush(postponed, (bound, next(serial), fixings | {column: 0.0}))
            fixings = fixings | {column: 1.0}
        elif postponed and postponed[0][0] < cutoff:
            fixings = heapq.heappop(postponed)[2]
        else:
            return best, not relaxation.exhausted()
    return best, False


class _Relaxation:
    """A column in [0, 1] for each choice that costs something, then one for each class that must buy one.

    Choices of no cost get no column: cycles of them would make the bound worthless. Landmarks stand in.
    """

    def __init__(self, problem: Problem, cost_to_beat: float, limits: SearchLimits) -> None:
        self.problem = problem
        self.limits = limits
        self.landmarks = Landmarks(problem)
        self.steps_left = (MAX_QUICK_STEPS if limits.quickly else MAX_STEPS) * limits.effort**2
        self.priced = len(self.landmarks.costs)
        # A choice that dear loses anyway, and would spoil the scaling.
        self.costs = np.minimum(self.landmarks.costs, 2 * cost_to_beat) / cost_to_beat * COST_SCALE
        self.values = np.zeros(self.priced)
        self.indices = np.arange(self.priced, dtype=np.int32)
        buyers = [c for c, menu in enumerate(problem.choices) if menu and all(cost for cost, _ in menu)]
        self.highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self.highs.setOptionValue("output_flag", False)
        self.highs.setOptionValue("threads", 1)
        count = self.priced + len(buyers)
        self.highs.addVars(count, np.zeros(count), np.ones(count))
        self.highs.changeColsCost(self.priced, self.indices, self.costs)
        self._add_rows(list(self._structure({c: self.priced + i for i, c in enumerate(buyers)})))

    def _structure(self, class_column: dict[int, int]) -> Iterator[_Row]:
        roots = set(self.problem.roots)
        for c, columns in enumerate(self.landmarks.columns):
            if c in class_column:
                total = dict.fromkeys(columns, 1.0)
                yield (total, 1.0, 1.0) if c in roots else (total | {class_column[c]: -1.0}, 0.0, 0.0)
            readers: dict[int, dict[int, float]] = {}
            for column in columns:
                for child in self.landmarks.children[column]:
                    if column < self.priced and child in class_column and child not in roots:
                        readers.setdefault(child, {class_column[child]: 1.0})[column] = -1.0
            for row in readers.values():
                yield row, 0.0, math.inf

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

    def exhausted(self) -> bool:
        return self.landmarks.steps >= self.steps_left or self.limits.expired()

    def solve(self, fixings: _Fixings) -> float | None:
        """The least cost with these columns fixed, or None once a limit is reached."""
        if self.exhausted():
            return None
        lower, upper = np.zeros(self.priced), np.ones(self.priced)
        lower[list(fixings)] = upper[list(fixings)] = list(fixings.values())
        self.highs.changeColsBounds(self.priced, self.indices, lower, upper)
        iteration_steps = 1 + self.priced // CHOICES_PER_SIMPLEX_STEP
        iterations = min(self.steps_left // iteration_steps, highspy.kHighsIInf)
        self.highs.setOptionValue("simplex_iteration_limit", iterations)
        seconds_left = max(0.0, self.limits.deadline - time.monotonic())
        self.highs.setOptionValue("time_limit", self.highs.getRunTime() + seconds_left)
        self.highs.run()
        info, status = self.highs.getInfo(), self.highs.getModelStatus()
        self.steps_left -= STEPS_PER_SOLVE + self.priced + info.simplex_iteration_count * iteration_steps
        if status not in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kModelEmpty):
            return math.inf if status == highspy.HighsModelStatus.kInfeasible else None
        self.values = np.array(self.highs.getSolution().col_value[: self.priced])
        return float(info.objective_function_value)

    def cut(self) -> bool:
        """Require the landmarks that the last solution misses. Returns whether there were any."""
        rows: list[_Row] = []
        for share in (TOLERANCE, 1 - TOLERANCE):
            for landmark in self.landmarks.missed_by(np.flatnonzero(self.values > share).tolist()):
                if self.values[landmark].sum() < 1 - MIN_VIOLATION:
                    rows.append((dict.fromkeys(landmark, 1.0), 1.0, math.inf))
                if self.exhausted():
                    break
            if rows or self.branching_column() is None:
                break
        self._add_rows(rows)
        return bool(rows)

    def rounded(self) -> Picks:
        """The greedy selection when each choice is discounted by the share that the last solution buys."""
        prices = np.where(self.values > 1 - TOLERANCE, 0.0, self.costs * (1 - self.values)).tolist()
        # Each class has its priced columns first, in the order of its choices.
        menus = []
        for menu, columns in zip(self.problem.choices, self.landmarks.columns, strict=True):
            priced = iter(columns)
            menus.append([Choice(cost and prices[next(priced)], children) for cost, children in menu])
        self.steps_left -= 4 * len(self.landmarks.owner)
        return needed(self.problem, greedy(Problem(menus, self.problem.roots), {}))

    def branching_column(self) -> int | None:
        """The fractional column with the most cost at stake."""
        fractional = np.flatnonzero(np.minimum(self.values, 1 - self.values) > TOLERANCE)
        if not fractional.size:
            return None
        return int(fractional[np.argmax((self.values * self.costs)[fractional])])
