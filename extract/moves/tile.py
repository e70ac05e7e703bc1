"""Runs the regions around the peak a tile at a time. `eopt.extract.tiling` finds and writes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from eopt.extract.decisions import Candidate
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.sweep import swept
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.sizes import with_sizes_from_inputs
from eopt.extract.tiling.tiler import Tiler
from eopt.extract.tuning import WORTH_TILES


def tile(branch: Branch) -> Sequence[Candidate]:
    goal, first, last = branch.goal, branch.start, branch.plans[-1]
    # A small gain from recomputing is seldom left once the peak is tiled, and is looked for again afterwards.
    matters = goal.rank(last.usage) < goal.rank(first.usage) - branch.space.context.close_enough
    starts = [last, first] if matters else [first]
    tiled = (swept(branch, start, _tiler, branch.to_beat, WORTH_TILES) for start in starts)
    return branch.go_on(*branch.plans, goal.best_of(*tiled))


def _tiler(scheduled: ScheduledGraph) -> Tiler:
    graph = with_sizes_from_inputs(scheduled.graph, scheduled.context)
    return Tiler(scheduled if graph is scheduled.graph else replace(scheduled, graph=graph))
