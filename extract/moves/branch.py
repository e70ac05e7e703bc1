"""The interface of a move: it takes a branch of the search, and gives the plans found along it.

A move makes what it can of the branch's plans, and lets the later moves go on from there. It may do so
several times, for instance once for each set of weights to keep.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from eopt.extract.decisions import Candidate
from eopt.extract.goals import Goal
from eopt.extract.space import SearchSpace

Move: TypeAlias = Callable[["Branch"], Sequence[Candidate]]


@dataclass(frozen=True)
class Branch:
    """`plans` has the branch's start, then what earlier moves made of it. `best` is from other branches.

    The moves in `passed` have been made, or are left out.
    """

    space: SearchSpace
    goal: Goal
    moves: tuple[Move, ...]
    plans: tuple[Candidate, ...]
    best: Candidate | None
    passed: frozenset[Move] = frozenset()

    @property
    def start(self) -> Candidate:
        return self.plans[0]

    @property
    def to_beat(self) -> float:
        return self.goal.rank(self.best.usage) if self.best else math.inf

    def without(self, *moves: Move) -> Branch:
        return replace(self, passed=self.passed.union(moves))

    def go_on(self, *plans: Candidate) -> Sequence[Candidate]:
        """Hands these plans to the next move."""
        move = next((move for move in self.moves if move not in self.passed), None)
        return move(replace(self, plans=plans).without(move)) if move else plans

    def best_from(self, start: Candidate, best: Candidate | None) -> Candidate:
        """The best that the later moves make of `start`, or else `best`."""
        return self.goal.best_of(*filter(None, [best, *replace(self, best=best).go_on(start)]))


def search(space: SearchSpace, goal: Goal, moves: tuple[Move, ...]) -> Candidate:
    """The input stays a candidate, unless a user's rule has withdrawn part of it."""
    best = Branch(space, goal, moves, (), None).best_from(space.start, space.start)
    keeps_input = all(selection.egraph.keeps_input for selection in space.context.selections)
    return goal.best_of(best, space.input) if keeps_input else best
