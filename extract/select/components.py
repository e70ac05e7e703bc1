"""Cut a problem at its forced classes, and improve the pieces one at a time.

A component is a set of forced classes, its roots, with the optional classes that they compete for.
Components share no cost. They can only get in each other's way by closing a cycle.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from eopt.extract.select.order import Order
from eopt.extract.select.problem import Choice, Picks, Problem, SearchLimits, needed
from eopt.extract.select.solver import solve

WALK_STEPS_PER_CHOICE = 32
MAX_MERGED_CLASSES = 24


class _Component(NamedTuple):
    roots: list[int]
    optional: list[int]


def improve_components(
    problem: Problem, picks: Picks, forced: set[int], free: set[int], limits: SearchLimits
) -> None:
    """Improve `picks` in place. They come children first, and stay valid after every step."""
    improver = _Improver(problem, picks, limits)
    components = list(_components(problem, [c for c in picks if c in forced], forced | free))
    for component in components:
        improver.register(component)
    for component in components:
        if limits.expired():
            return
        if improver.owner[component.roots[0]] is component:
            improver.improve(component)


def _components(problem: Problem, forced: list[int], settled: set[int]) -> Iterator[_Component]:
    neighbors: dict[int, list[int]] = {c: [] for c in forced if len(problem.choices[c]) > 1}
    contested = list(neighbors)
    queue = contested.copy()
    for c in queue:
        for choice in problem.choices[c]:
            for child in choice.children:
                if child not in settled:
                    if child not in neighbors:
                        neighbors[child] = []
                        queue.append(child)
                    neighbors[child].append(c)
                    neighbors[c].append(child)
    seen: set[int] = set()
    for first in contested:
        if first not in seen:
            seen.add(first)
            members = [first]
            for c in members:
                for neighbor in neighbors[c]:
                    if neighbor not in seen:
                        seen.add(neighbor)
                        members.append(neighbor)
            yield _Component([c for c in members if c in settled], [c for c in members if c not in settled])


class _Improver:
    def __init__(self, problem: Problem, picks: Picks, limits: SearchLimits) -> None:
        self.choices = problem.choices
        self.picks = picks
        self.limits = limits
        self.order = Order(picks)
        self.owner: dict[int, _Component] = {}
        # Repeated layers pose the same small problem again and again.
        self.solved: dict[tuple[Problem, tuple[int, ...]], Picks] = {}

    def register(self, component: _Component) -> None:
        self.owner.update(dict.fromkeys(component.roots + component.optional, component))

    def improve(self, component: _Component) -> None:
        piece, obstacles = self._isolate(component)
        while merged := self._merge(component, obstacles):
            component = merged
            piece, obstacles = self._isolate(component)
        members = component.roots + component.optional
        current = tuple(self.picks[c] for c in members) + (0,) * (len(piece.choices) - len(members))
        best = self.solved.get((piece, current))
        if best is None:
            best = solve(piece, needed(piece, dict(enumerate(current))), self.limits)
            self.solved[piece, current] = best
        changes = {c: best[i] for i, c in enumerate(members) if best.get(i, current[i]) != current[i]}
        if not changes:
            return
        self.picks.update(changes)
        for c in component.optional:
            self.order.forget(c)
        for root in sorted(component.roots, key=self.order.rank.__getitem__):
            self.order.repair(root, self._children)

    def _children(self, c: int) -> tuple[int, ...]:
        return self.choices[c][self.picks[c]].children

    def _merge(self, component: _Component, obstacles: list[int]) -> _Component | None:
        """Join the components that lie on this one's cycles, if together they stay small."""
        others = {self.owner[c].roots[0]: self.owner[c] for c in obstacles if c in self.owner}
        group = [component, *others.values()]
        size = sum(len(part.roots) + len(part.optional) for part in group)
        if not others or size > MAX_MERGED_CLASSES * self.limits.effort:
            return None
        merged = _Component(
            [c for part in group for c in part.roots], [c for part in group for c in part.optional]
        )
        self.register(merged)
        return merged

    def _isolate(self, component: _Component) -> tuple[Problem, list[int]]:
        """The component as a problem of its own, and the outside classes that lead back into it.

        Paths through those become extra roots of no cost, so that a selection without a cycle in
        the piece has none in the whole.
        """
        rank = self.order.rank
        members = component.roots + component.optional
        local = {c: index for index, c in enumerate(members)}
        roots = sorted(component.roots, key=rank.__getitem__)
        outside, walk_limit = self._classes_above(roots[0], members)
        junctions: list[tuple[Choice]] = []

        def join(targets: tuple[int, ...]) -> int:
            if len(targets) == 1:
                return targets[0]
            junctions.append((Choice(0.0, targets),))
            return len(members) + len(junctions) - 1

        def localize(children: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(dict.fromkeys([local[child] for child in children if child in local]))

        # A class that the walk did not enter is taken to depend on every root below it.
        if len(outside) > walk_limit:
            up_to_root = [local[roots[0]]]
            for root in roots[1:]:
                up_to_root.append(join((up_to_root[-1], local[root])))
            for c in outside[walk_limit:]:
                local[c] = up_to_root[bisect.bisect(roots, rank[c], key=rank.__getitem__) - 1]
        for c in sorted(outside[:walk_limit], key=rank.__getitem__):
            if targets := localize(self._children(c)):
                local[c] = join(targets)
        menus = [tuple([Choice(cost, localize(reads)) for cost, reads in self.choices[c]]) for c in members]
        piece_roots = (*range(len(roots)), *range(len(members), len(members) + len(junctions)))
        return Problem((*menus, *junctions), piece_roots), [c for c in outside if c in local]

    def _classes_above(self, lowest: int, members: list[int]) -> tuple[list[int], int]:
        """What `members` may read that ranks above `lowest`, and how many of those the walk may enter."""
        rank = self.order.rank
        floor = rank[lowest]
        seen = set(members)
        found: list[int] = []

        def visit(children: tuple[int, ...]) -> None:
            for child in children:
                if child not in seen and rank[child] > floor:
                    seen.add(child)
                    found.append(child)

        limit = 0
        for c in members:
            for choice in self.choices[c]:
                limit += WALK_STEPS_PER_CHOICE * max(1, self.limits.effort)
                visit(choice.children)
        for entered, c in enumerate(found):
            if entered == limit:
                break
            visit(self._children(c))
        return found, limit
