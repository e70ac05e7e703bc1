"""Other selections from the same e-graph. Prices know nothing of the peak, so a dearer one may win."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate
from eopt.extract.moves.bodies import plan_bodies
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.forms import open_forms
from eopt.extract.moves.passes import split_passes
from eopt.extract.moves.recompute import recompute_after_tiles
from eopt.extract.moves.tile import tile
from eopt.extract.select.choose import Avoided, Selection
from eopt.extract.tuning import FRUITLESS_SHARE, NODES_IN_A_TRIAL, NODES_PER_EFFORT
from eopt.ir.egraph import Apply, ENode


class _Prospect(NamedTuple):
    promise: float  # the best rank that the selection could reach
    is_fruitless: bool


def reselect(branch: Branch) -> Sequence[Candidate]:
    """Dearer e-nodes seldom get below tiles, so a tiled plan stays."""
    space, goal, best = branch.space, branch.goal, branch.best_from(branch.start, branch.best)
    is_tiled = any(decision.kind == "tiled" for decision in best.decisions)
    if not space.selection or goal.outside or is_tiled:
        return [best]
    quick = branch.without(open_forms, split_passes, plan_bodies, tile, recompute_after_tiles)

    def trial(selection: Selection) -> _Prospect:
        nonlocal best
        before, start = goal.rank(best.usage), space.start_from(selection)
        best = quick.best_from(start, best)
        has_gained = goal.rank(best.usage) < before - space.context.close_enough
        return _Prospect(space.rank_at_floor(start, goal), goal.budget is None and not has_gained)

    if space.can_gain(branch.start, goal, goal.rank(best.usage)):
        _try_selections(space.selection, space.context, trial)
    return [best]


def _try_selections(
    first: Selection, context: PlanningContext, trial: Callable[[Selection], _Prospect]
) -> None:
    """Passes other selections to `trial`. Each avoids one more choice than the best so far that has any."""
    age, seen = itertools.count(), {frozenset(first.taken.items())}
    queue = [(-math.inf, next(age), avoided) for avoided in _choices(first)]
    tried: set[Avoided] = set()
    trials = context.effort * NODES_PER_EFFORT // (NODES_IN_A_TRIAL + len(first.graph.nodes))
    fruitless = 0
    while queue and len(tried) < trials and fruitless < trials * FRUITLESS_SHARE and context.has_time():
        if (avoided := heapq.heappop(queue)[-1]) in tried:
            continue
        tried.add(avoided)
        other = first.avoiding(avoided)
        if (picks := frozenset(other.taken.items())) not in seen:
            seen.add(picks)
            promise, is_fruitless = trial(other)
            fruitless = fruitless + 1 if is_fruitless else 0
            for more in _choices(other):
                heapq.heappush(queue, (promise, next(age), avoided | more))


def _choices(selection: Selection) -> Iterator[Avoided]:
    """The choices that have an alternative, the largest first. Those of repeated layers go together."""
    classes = selection.egraph.classes
    groups: dict[tuple[int, Hashable], list[tuple[int, ENode]]] = {}
    for number, index in selection.taken.items():
        offers, types = selection.offers[number], classes[number].types
        node = offers[index].node
        # What is made from weights is weighed elsewhere, without computing it.
        if isinstance(node, Apply) and len(offers) > 1 and not classes[number].foldable:
            types += tuple(classes[child].types[0] for child in node.children)
            size = sum(tensor.nbytes for tensor in types)
            groups.setdefault((size, (node.op, types)), []).append((number, node))
    return (frozenset(groups[key]) for key in sorted(groups, key=lambda key: -key[0]))
