"""Remove choices that no best selection needs. Sets of classes are the bits of an integer."""

from eopt.extract.select.problem import Choice, Problem, SearchLimits

MAX_RIVALS = 64


def prune(
    problem: Problem, children_first: list[int], limits: SearchLimits
) -> tuple[Problem, list[list[int]]]:
    """A smaller problem with the same least cost, and the old index of each choice in it."""
    choices = problem.choices
    needs = _unavoidable(problem, children_first, limits)
    free: set[int] = set()
    origins: list[list[int]] = [[] for _ in choices]
    for c in children_first:
        if limits.expired():
            return problem, [list(range(len(menu))) for menu in choices]
        offers = []
        for index, (cost, children) in enumerate(choices[c]):
            reads = 0
            for child in children:
                if child not in free:
                    reads |= needs[child]
            if not reads >> c & 1:
                offers.append((cost, index, reads))
        if any(not cost and not reads for cost, _, reads in offers):
            free.add(c)
        rivals: list[int] = []
        for _, index, reads in sorted(offers):
            # A choice is dominated if it needs every child of a cheaper one, or of an equal, earlier one.
            if not any(rival & reads == rival for rival in rivals[:MAX_RIVALS]):
                origins[c].append(index)
                rivals.append(sum(1 << child for child in choices[c][index].children if child not in free))
        origins[c].sort()

    pruned: list[list[Choice]] = [[] for _ in choices]
    queue = list(problem.roots)
    seen = set(queue)
    for c in queue:
        pruned[c] = [choices[c][index] for index in origins[c]]
        for choice in pruned[c]:
            queue += [child for child in choice.children if child not in seen]
            seen.update(choice.children)
    return Problem(pruned, problem.roots), origins


def _unavoidable(problem: Problem, children_first: list[int], limits: SearchLimits) -> list[int]:
    """For each class, itself and the classes that every way of computing it goes through.

    The sets are too large, and of no use, if the time runs out.
    """
    needs = [-1] * len(problem.choices)
    changed = True
    while changed and not limits.expired():
        changed = False
        for c in children_first:
            common = -1
            for choice in problem.choices[c]:
                reads = 1 << c
                for child in choice.children:
                    reads |= needs[child]
                common &= reads
            changed |= common != needs[c]
            needs[c] = common
    return needs
