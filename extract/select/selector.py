"""The whole of selection: tidy the problem, find a first selection, then improve each component."""

import math
import time
from collections.abc import Mapping

from eopt.extract.select.components import improve_components
from eopt.extract.select.forced import forced_classes
from eopt.extract.select.problem import Choice, Picks, Problem, SearchLimits, needed, postorder
from eopt.ir.errors import OptionError


def select(
    problem: Problem,
    *,
    effort: int = 1,
    start: Mapping[int, int] | None = None,
    seconds: float | None = None,
    quickly: bool = False,
) -> dict[int, int]:
    """The index of the chosen `Choice` for exactly the classes that the roots need.

    The result never costs more than `start`, a valid selection. Ties keep its choice, or else the
    earlier one. Effort 0 runs greedy and local search, 1 adds exact search, and more raises its bounds.
    The bounds are counts, so results repeat unless `seconds` runs out and stops the search early.
    `quickly` is for one trial among many, whose exact search gets few steps.
    """
    if effort < 0:
        raise OptionError(f"effort must be 0 or more, not {effort}")
    if seconds is not None and not seconds >= 0:
        raise OptionError(f"seconds must be 0 or more, not {seconds}")
    limits = SearchLimits(effort, math.inf if seconds is None else time.monotonic() + seconds, quickly)
    _check(problem)
    start = {} if start is None else _checked_start(problem, start)
    witness = _witness(problem, start)
    for root in problem.roots:
        if root not in witness:
            raise OptionError(f"root class {root} cannot be computed without a cycle or an empty class")
    tidy, picks, origins = _tidy(problem, witness, start)
    free = _free_classes(tidy, picks)
    improve_components(tidy, picks, forced_classes(tidy, picks, limits) - free, free, limits)
    return {c: origins[c][pick] for c, pick in sorted(needed(tidy, picks).items())}


def _check(problem: Problem) -> None:
    count = len(problem.choices)
    for root in problem.roots:
        if not 0 <= root < count:
            raise OptionError(f"root {root} is not one of the {count} classes")
    for c, menu in enumerate(problem.choices):
        for cost, children in menu:
            if not 0 <= cost < math.inf:
                raise OptionError(f"class {c} has the cost {cost}; costs must be finite and not negative")
            for child in children:
                if not 0 <= child < count:
                    raise OptionError(f"class {c} reads {child}, which is not one of the {count} classes")


def _checked_start(problem: Problem, start: Mapping[int, int]) -> Picks:
    """The part of `start` that the roots need, children first."""

    def children(c: int) -> tuple[int, ...]:
        if not 0 <= start.get(c, -1) < len(problem.choices[c]):
            raise OptionError(f"the start selection has no valid choice for class {c}")
        return problem.choices[c][start[c]].children

    order, cyclic = postorder(problem.roots, children)
    if cyclic:
        raise OptionError("the start selection has a cycle")
    return {c: start[c] for c in order}


def _witness(problem: Problem, start: Picks) -> Picks:
    """Extend `start` to every class that can be computed, children first, whatever it costs."""
    blocked: dict[int, list[tuple[int, int]]] = {}
    witness: Picks = {}
    queue = list(start.items())
    queue += [(c, i) for c, menu in enumerate(problem.choices) if c not in start for i in range(len(menu))]
    for c, index in queue:
        if c not in witness:
            for child in problem.choices[c][index].children:
                if child not in witness:
                    blocked.setdefault(child, []).append((c, index))
                    break
            else:
                witness[c] = index
                queue += blocked.pop(c, ())
    return witness


def _tidy(problem: Problem, witness: Picks, start: Picks) -> tuple[Problem, Picks, dict[int, list[int]]]:
    """Drop impossible choices and all but the cheapest of twins, and list the start's choice first.

    From here on a tie goes to the earlier choice. Also returns the witness in the new numbering,
    and each choice's old index.
    """
    choices: list[list[Choice]] = [[] for _ in problem.choices]
    picks: Picks = {}
    origins: dict[int, list[int]] = {}
    for c, pick in witness.items():
        menu = problem.choices[c]
        if len(menu) == 1:
            choices[c], picks[c], origins[c] = [menu[0]], 0, [0]
            continue
        preferred = sorted(range(len(menu)), key=lambda index: index != start.get(c))
        cheapest: dict[frozenset[int], int] = {}
        for index in preferred:
            reads = frozenset(menu[index].children)
            possible = c not in reads and witness.keys() >= reads
            if possible and (reads not in cheapest or menu[index].cost < menu[cheapest[reads]].cost):
                cheapest.pop(reads, None)
                cheapest[reads] = index
        origins[c] = list(cheapest.values())
        choices[c] = [menu[index] for index in origins[c]]
        picks[c] = list(cheapest).index(frozenset(menu[pick].children))
    return Problem(choices, problem.roots), picks, origins


def _free_classes(problem: Problem, witness: Picks) -> set[int]:
    """Classes whose witness costs nothing all the way down, and so is final."""
    free: set[int] = set()
    for c, pick in witness.items():
        menu = problem.choices[c]
        cost, children = menu[pick]
        if not cost and free.issuperset(children) and all(earlier.cost for earlier in menu[:pick]):
            free.add(c)
    return free
