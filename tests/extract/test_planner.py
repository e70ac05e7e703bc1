"""The list of moves, and what each adds to a search."""

from dataclasses import replace

import numpy as np
import pytest
from case_checks import model_of
from planning import LEAN, assert_same_results, planning

from eopt.extract.moves.branch import search
from eopt.extract.moves.order import reorder
from eopt.extract.moves.recompute import recompute
from eopt.extract.moves.reschedule import reschedule
from eopt.extract.moves.tile import tile
from eopt.extract.planner import MOVES, plan

ROWS, WIDE = 512, 4 * 512 * 1024
WEIGHTS = {"w": np.linspace(-1, 1, 1024, dtype=np.float32), "v": np.linspace(0, 2, 1024, dtype=np.float32)}
# Both wide tensors are made before either is reduced.
TWO_ARMS = """g (float[n,1] x) => (float[n,1] y) <int64[1] last = {1}> {
    a = Mul(x, w)  b = Add(x, v)  s = ReduceMax(a, last)  t = ReduceMin(b, last)  y = Add(s, t) }"""
# `a` waits for its second reader while two other wide tensors are live.
FAR_APART = """g (float[n,1] x) => (float[n,1] y) <int64[1] last = {1}> {
    a = Mul(x, w)  s = ReduceMax(a, last)  b = Add(s, v)  c = Tanh(b)  t = ReduceMin(c, last)
    d = Add(a, t)  y = ReduceMax(d, last) }"""


@pytest.mark.parametrize(
    ("text", "move", "kind", "before", "after"),
    [
        (TWO_ARMS, reorder, "reordered", 2, 1),
        (FAR_APART, recompute, "recomputed", 3, 2),
        (FAR_APART, reschedule, "recomputed", 3, 2),
        (FAR_APART, tile, "tiled", 3, 0),
    ],
)
def test_each_move_lowers_the_peak_by_itself(text, move, kind, before, after):
    model = model_of(text, **WEIGHTS)
    with planning(model, dims={"n": ROWS}, runtime="plain") as (space, goal, written):
        goal = replace(goal, budget=int((after + 0.25) * WIDE))
        best = search(space, goal, (move,))
        assert search(space, goal, ()).usage.peak_bytes // WIDE == before
        assert (best.usage.peak_bytes // WIDE, {d.kind for d in best.decisions}) == (after, {kind})
        assert_same_results(model, written(best), x=(37, 1))


def test_a_move_goes_on_from_what_the_earlier_ones_found():
    seen = []

    def watch(branch):
        seen.append([candidate.usage.peak_bytes // WIDE for candidate in branch.plans])
        return branch.go_on(*branch.plans)

    with planning(model_of(FAR_APART, **WEIGHTS), dims={"n": ROWS}, runtime="plain") as (space, goal, _):
        search(space, replace(goal, budget=int(2.5 * WIDE)), (recompute, watch))
    assert seen == [[3, 2]]


def test_all_moves_together_are_no_worse_than_any_alone():
    with planning(model_of(FAR_APART, **WEIGHTS), dims={"n": ROWS}, cost=LEAN) as (space, goal, _):
        alone = [goal.rank(search(space, goal, (move,)).usage) for move in MOVES]
        assert goal.rank(plan(space, goal).usage) <= min(alone) < max(alone) <= goal.rank(space.input.usage)
