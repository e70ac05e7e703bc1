import itertools
import json
import math
import random
import subprocess
import sys

import pytest

from benchmarks.selection import network
from eopt.extract import solve_json
from eopt.extract.select import Choice, Problem, components, select, solver
from eopt.ir.errors import OptionError


def make(*menus, roots=(0,)):
    return Problem([[Choice(cost, tuple(reads)) for cost, *reads in menu] for menu in menus], roots)


def reached(problem, picks):
    """The classes that the roots need, or None if they have a cycle."""
    done, path = set(), set()
    stack = [(root, False) for root in problem.roots]
    while stack:
        c, leaving = stack.pop()
        if leaving:
            path.remove(c)
            done.add(c)
        elif c in path or not problem.choices[c]:
            return None
        elif c not in done:
            path.add(c)
            stack += [(c, True), *((child, False) for child in problem.choices[c][picks[c]].children)]
    return done


def cost_of(problem, picks):
    assert reached(problem, picks) == set(picks)
    return math.fsum(problem.choices[c][pick].cost for c, pick in picks.items())


def all_selections(problem):
    for picks in itertools.product(*(range(max(1, len(menu))) for menu in problem.choices)):
        if classes := reached(problem, picks):
            yield {c: picks[c] for c in classes}


def random_problem(rng, count):
    scale = rng.choice([1e-9, 1, 1e9])
    costs = rng.choice([[0, 1, 2], [1, 2, 3, 5, 8], [0, 1e-9, 3e-9, 1e-4, 1]])

    def choice(c):
        pool = range(count) if rng.random() < 0.4 else range(c + 1, count)
        reads = rng.choices(pool, k=rng.choice([0, 1, 1, 2, 2, 3])) if pool else []
        return Choice(scale * rng.choice(costs), tuple(reads))

    menus = [[choice(c) for _ in range(rng.choice([0, *[1, 2, 2, 3] * 4]))] for c in range(count)]
    return Problem(menus, rng.choices(range(count), k=rng.randint(1, 4)))


@pytest.mark.parametrize("enumeration_steps", [0, solver.MAX_ENUMERATION_STEPS])
def test_matches_brute_force(monkeypatch, enumeration_steps):
    monkeypatch.setattr(solver, "MAX_ENUMERATION_STEPS", enumeration_steps)
    rng = random.Random(enumeration_steps)
    for _ in range(500):
        problem = random_problem(rng, rng.randint(2, 9))
        selections = list(all_selections(problem))
        if not selections:
            with pytest.raises(OptionError, match="cannot be computed"):
                select(problem)
            continue
        optimum = min(selections, key=lambda picks: cost_of(problem, picks))
        least = pytest.approx(cost_of(problem, optimum), rel=1e-11, abs=0)
        start = rng.choice(selections)
        assert cost_of(problem, select(problem)) == least
        assert cost_of(problem, select(problem, start=start)) == least
        assert cost_of(problem, select(problem, start=start, effort=0)) <= cost_of(problem, start)
        assert select(problem, start=optimum) == optimum


@pytest.mark.parametrize("walk_steps", [0, 1, components.WALK_STEPS_PER_CHOICE])
def test_tangled_problems_stay_valid_when_limits_bite(monkeypatch, walk_steps):
    monkeypatch.setattr(components, "WALK_STEPS_PER_CHOICE", walk_steps)
    rng = random.Random(walk_steps)
    for _ in range(60):
        problem = random_problem(rng, 60)
        choices = [[Choice(9.0, (c + 1,) if c < 59 else ()), *menu] for c, menu in enumerate(problem.choices)]
        problem = Problem(choices, [0, *rng.sample(range(60), rng.choice([5, 30, 55]))])
        start = dict.fromkeys(range(60), 0)
        assert cost_of(problem, select(problem, start=start)) <= cost_of(problem, start)


def test_a_shared_class_is_paid_once():
    problem = make([(0, 1, 2)], [(3,), (0, 3)], [(3,), (0, 3)], [(5,)])
    assert select(problem) == {0: 0, 1: 1, 2: 1, 3: 0}


@pytest.mark.parametrize("effort", [0, 1])
def test_ties_keep_the_start_or_else_the_earlier_choice(effort):
    problem = make([(2,), (1, 1), (1, 2)], [(1,), (1,)], [(1,)])
    assert select(problem, effort=effort) == {0: 0}
    assert select(problem, effort=effort, start={0: 1, 1: 1}) == {0: 1, 1: 1}
    assert select(problem, effort=effort, start={0: 2, 2: 0}) == {0: 2, 2: 0}


@pytest.mark.parametrize("effort", [0, 1])
def test_every_layer_of_a_deep_residual_network_is_fused(effort):
    problem = network(layers=1_500, shape_classes=0)
    assert cost_of(problem, select(problem, effort=effort)) == pytest.approx(1_500 * 1.660001)


def test_shape_arithmetic_improves_beside_costs_a_billion_times_larger():
    problem = network(layers=24, shape_classes=100)
    start = dict.fromkeys(range(len(problem.choices)), 0)
    rough, exact = (select(problem, start=start, effort=effort) for effort in (0, 1))
    assert cost_of(problem, exact) < cost_of(problem, rough)
    assert select(problem, start=start) == exact


def test_no_time_still_gives_a_valid_selection():
    problem = make([(5,), (1, 1)], [(1,)])
    assert select(problem, start={0: 0}, seconds=0) == {0: 0}


def test_no_roots_need_nothing():
    assert select(Problem([], [])) == {}


def test_tiny_problems_do_not_import_highs():
    script = (
        "import sys; from eopt.extract.select import *;"
        "select(Problem([[Choice(2, ()), Choice(1, ())]], [0])); sys.exit('highspy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (make([(-1,)]), {}, "cost -1"),
        (make([(math.nan,)]), {}, "cost nan"),
        (make([(1, 7)]), {}, "reads 7"),
        (make([(1,)], roots=[-1]), {}, "root -1"),
        (make([(1,)]), {"effort": -1}, "effort"),
        (make([(1,)]), {"seconds": -1}, "seconds"),
        (make([(1,)]), {"start": {}}, "no valid choice for class 0"),
        (make([(1,), (1, 0)]), {"start": {0: 1}}, "cycle"),
    ],
)
def test_bad_problems_are_named(problem, options, message):
    with pytest.raises(OptionError, match=message):
        select(problem, **options)


def test_json_skips_subsumed_nodes(tmp_path):
    nodes = {
        "gone": {"eclass": "top", "cost": 0, "children": [], "subsumed": True},
        "dear": {"eclass": "top", "cost": 9, "children": []},
        "sum": {"eclass": "top", "cost": 1, "children": ["old", "old"]},
        "old": {"eclass": "leaf", "cost": 0, "children": [], "subsumed": True},
        "new": {"eclass": "leaf", "cost": 5, "children": []},
    }
    path = tmp_path / "egraph.json"
    path.write_text(json.dumps({"nodes": nodes, "root_eclasses": ["top"]}))
    assert solve_json(path) == {"top": "sum", "leaf": "new"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ("[]", "not a serialized e-graph"),
        ('{"nodes": {}}', "'root_eclasses' is missing"),
        ('{"nodes": {}, "root_eclasses": []}', "no class"),
        ('{"nodes": {"n": {"eclass": "c", "children": ["m"]}}, "root_eclasses": ["c"]}', "'m' is missing"),
        ('{"nodes": {"n": {"eclass": "c", "children": ["n"]}}, "root_eclasses": ["c"]}', "cycle"),
    ],
)
def test_bad_json_is_named(tmp_path, text, message):
    path = tmp_path / "egraph.json"
    path.write_text(text)
    with pytest.raises(OptionError, match=message):
        solve_json(path)
