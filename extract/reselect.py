"""Other selections from the same e-graph. Prices know nothing of the peak, so a dearer one may win."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator

from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Decision
from eopt.extract.select.choose import Avoided, Selection
from eopt.ir.egraph import Apply, ENode

# A trial takes about as long as this many nodes, plus the graph's own; the effort buys so many nodes.
_NODES_IN_A_TRIAL, _NODES_PER_EFFORT = 100, 4_000


def try_selections(first: Selection, context: PlanningContext, rank: Callable[[Selection], float]) -> None:
    """Passes other selections to `rank`. Each avoids one more choice than the best so far that has any."""
    age, seen = itertools.count(), {frozenset(first.taken.items())}
    queue = [(-math.inf, next(age), avoided) for avoided in _choices(first)]
    tried: set[Avoided] = set()
    trials = context.effort * _NODES_PER_EFFORT // (_NODES_IN_A_TRIAL + len(first.graph.nodes))
    while queue and len(tried) < trials and context.has_time():
        if (avoided := heapq.heappop(queue)[-1]) in tried:
            continue
        tried.add(avoided)
        other = first.avoiding(avoided)
        if (picks := frozenset(other.taken.items())) not in seen:
            seen.add(picks)
            place = rank(other)
            for more in _choices(other):
                heapq.heappush(queue, (place, next(age), avoided | more))


def changes(first: Selection, other: Selection) -> Iterator[Decision]:
    """The input's tensors that `other` gets in another way."""
    for number, index in other.taken.items():
        names = other.egraph.classes[number].names
        if names and first.taken.get(number) != index:
            yield Decision(
                "reselected", tuple(names), "is computed in a dearer way that needs less memory", 0, 0
            )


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
