"""Searches for the best plan for a graph, by making each move in turn."""

from __future__ import annotations

from eopt.extract.decisions import Candidate
from eopt.extract.goals import Goal
from eopt.extract.moves.bodies import plan_bodies, recompute_inside_tiles
from eopt.extract.moves.branch import Move, search
from eopt.extract.moves.forms import open_forms
from eopt.extract.moves.holding import hold_weights, start_unpacked
from eopt.extract.moves.order import reorder
from eopt.extract.moves.passes import split_passes
from eopt.extract.moves.recompute import recompute, recompute_after_tiles
from eopt.extract.moves.reschedule import reschedule
from eopt.extract.moves.reselect import reselect
from eopt.extract.moves.slices import push_slices
from eopt.extract.moves.tables import narrow_tables, transpose_inside
from eopt.extract.moves.tile import tile
from eopt.extract.moves.versions import specialize
from eopt.extract.moves.weights import keep_weights
from eopt.extract.space import SearchSpace

MOVES: tuple[Move, ...] = (
    hold_weights,
    narrow_tables,
    specialize,
    reselect,
    open_forms,
    split_passes,
    push_slices,
    transpose_inside,
    plan_bodies,
    keep_weights,
    start_unpacked,
    reorder,
    recompute,
    tile,
    recompute_inside_tiles,
    recompute_after_tiles,
    reschedule,
)


def plan(space: SearchSpace, goal: Goal) -> Candidate:
    """Under a budget, the least work within it, or else the plan that misses it by the least."""
    return search(space, goal, MOVES)
