"""The sweep of levels, with a search whose trade-off is known."""

import math
from dataclasses import replace

import pytest
from case_checks import model_of
from planning import planning

import eopt
from eopt.extract.decisions import Decision, Proposal
from eopt.extract.moves.sweep import Sweep
from eopt.extract.tuning import MAX_LEVELS

PEAK = 1 << 24
MODEL = "g (float[2048,1024] x) => (float y) { a = Tanh(x)  b = Exp(a)  y = ReduceMax<keepdims = 0>(b) }"


class Hyperbola:
    """Halving the peak doubles the work, down to a floor."""

    levels = ()

    def __init__(self, scheduled, work, floor):
        self.scheduled, self.work, self.floor, self.asked, self.built = scheduled, work, floor, [], []

    def at(self, level):
        def build():
            self.built.append(level)
            return self.scheduled.graph, [Decision("tiled", (), "", 0, 0)]

        self.asked.append(level)
        return Proposal(level, self.work * (PEAK / level - 1), 0, build) if level >= self.floor else None


def swept(floor, budget=None, **weights):
    cost = eopt.MemoryCost(slowdown_charge=0, **weights)
    with planning(model_of(MODEL), runtime="plain", cost=cost) as (space, goal, _):
        goal = replace(goal, budget=budget)
        search = Hyperbola(space.scheduled(space.start, goal), space.start.usage.work, floor)
        best = Sweep(space.start, search, space).best(goal, math.inf)
        assert best is space.start  # what was built did not keep its promise
    return search


def test_it_closes_in_on_the_floor_where_memory_is_worth_the_work():
    search = swept(floor=PEAK / 100, work_weight=0.1)
    assert PEAK / 100 <= search.built[0] < 1.2 * PEAK / 100
    assert len(search.built) <= 2 < len(search.asked) <= MAX_LEVELS


def test_it_builds_nothing_where_the_work_is_too_dear():
    search = swept(floor=1, work_weight=5)
    assert search.asked and not search.built


def test_under_a_budget_it_builds_the_least_work_that_fits_first():
    assert swept(floor=1, budget=PEAK // 5).built[0] == pytest.approx(PEAK // 5)
