"""Solve one component: by enumeration if it is tiny, else by heuristics and then exact search."""

import math

from eopt.extract.select.heuristics import greedy, local_search
from eopt.extract.select.problem import Picks, Problem, SearchLimits, needed, postorder, total_cost
from eopt.extract.select.pruning import prune

MAX_ENUMERATED_CLASSES = 48
MAX_ENUMERATION_STEPS = 1_000
MAX_EXACT_CLASSES = 8_000


def solve(problem: Problem, current: Picks, limits: SearchLimits) -> Picks:
    """A selection that costs no more than `current`."""
    if limits.effort and len(problem.choices) <= MAX_ENUMERATED_CLASSES and (best := _enumerate(problem)):
        return best
    if limits.expired():
        return current
    if len(problem.choices) <= MAX_EXACT_CLASSES * limits.effort:
        candidates = _exact(problem, current, limits)
    else:
        candidates = [local_search(problem, hint, limits) for hint in (current, {})]
    return needed(problem, min([*candidates, current], key=lambda picks: total_cost(problem, picks)))


def _exact(problem: Problem, current: Picks, limits: SearchLimits) -> list[Picks]:
    """Selections of which the cheapest is the optimum, unless a limit was reached."""
    pruned, origins = prune(problem, list(greedy(problem, current)), limits)
    if limits.expired():
        return []
    hint = {c: origins[c].index(pick) for c, pick in current.items() if pick in origins[c]}
    candidates = [local_search(pruned, hint, limits)]
    if (cost := total_cost(pruned, candidates[0])) and not limits.expired():
        # HiGHS brings numpy, which many runs never need.
        from eopt.extract.select.branching import branch_and_cut

        better, proven = branch_and_cut(pruned, cost, limits)
        if better:
            # Local search restores the earlier choices that the relaxation dropped on a tie.
            candidates.append(local_search(pruned, hint | better, limits))
        if not proven and not limits.expired():
            candidates.append(local_search(pruned, {}, limits))
    return [{c: origins[c][pick] for c, pick in picks.items()} for picks in candidates]


def _enumerate(problem: Problem) -> Picks | None:
    """The first of the cheapest selections, or None if there are too many to try."""
    choices = problem.choices
    cheapest = [min(choice.cost for choice in menu) for menu in choices]
    best: Picks = {}
    best_cost = math.inf
    stack: list[tuple[tuple[int, ...], tuple[int, ...]]] = [(tuple(problem.roots), ())]
    for _ in range(MAX_ENUMERATION_STEPS):
        if not stack:
            return best
        wanted, decided = stack.pop()
        picks = dict(zip(wanted, decided, strict=False))
        bound = math.fsum([choices[c][picks[c]].cost if c in picks else cheapest[c] for c in wanted])
        if bound >= best_cost:
            continue
        if len(decided) < len(wanted):
            for index, choice in reversed(list(enumerate(choices[wanted[len(decided)]]))):
                added = tuple([child for child in choice.children if child not in wanted])
                stack.append((wanted + added, (*decided, index)))
        elif not _has_cycle(problem, picks):
            best, best_cost = picks, bound
    return None


def _has_cycle(problem: Problem, picks: Picks) -> bool:
    return postorder(picks, lambda c: problem.choices[c][picks[c]].children)[1]
