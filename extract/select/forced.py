"""Find the classes that every selection contains. They cut a network into independent components."""

from collections.abc import Callable
from functools import cache

from eopt.extract.select.problem import Picks, Problem, SearchLimits, needed

MAX_PROOF_CLASSES = 128
MAX_PROOF_READERS = 32


def forced_classes(problem: Problem, witness: Picks, limits: SearchLimits) -> set[int]:
    """Classes that the roots cannot do without. Some may be missed.

    `witness` has a pick for every class that can be computed, children first.
    """
    choices = problem.choices
    readers: dict[int, list[int]] = {c: [] for c in witness}
    for c, pick in witness.items():
        for child in choices[c][pick].children:
            readers[child].append(c)
    candidates = needed(problem, witness)
    forced = set(problem.roots)
    # As sets, so that a node with thousands of operands is not read whole for each of them.
    children = cache(lambda c: [frozenset(choice.children) for choice in choices[c]])
    for c in reversed(witness):
        if c not in forced and c in candidates and not limits.expired():
            dependents = _dependents(c, readers, forced)
            if not forced.isdisjoint(_lost(children, c, dependents)):
                forced.add(c)
        if c in forced:
            first, *others = choices[c]
            forced |= set(first.children).intersection(*(choice.children for choice in others))
    return forced


def _dependents(removed: int, readers: dict[int, list[int]], forced: set[int]) -> list[int]:
    """Nearby classes whose witness needs `removed`.

    The walk passes one forced class, so that x = Transpose(Transpose(x)) cannot vouch for x.
    """
    forced_passed = {removed: 0}
    queue = [removed]
    for c in queue:
        if forced_passed[c] < 2 and len(queue) < MAX_PROOF_CLASSES:
            for reader in readers[c][:MAX_PROOF_READERS]:
                if reader not in forced_passed:
                    forced_passed[reader] = forced_passed[c] + (reader in forced)
                    queue.append(reader)
    return queue[1:]


def _lost(children: Callable[[int], list[frozenset[int]]], removed: int, suspects: list[int]) -> set[int]:
    """The suspects that cannot be computed without `removed`, even if all other classes can."""
    lost = {removed, *suspects}
    while True:
        before = len(lost)
        for c in suspects:
            if c in lost and any(map(lost.isdisjoint, children(c))):
                lost.remove(c)
        if len(lost) in (1, before):
            return lost
