"""Orders and recomputes exactly, within short windows between the narrow points of a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from eopt.extract.decisions import Candidate, Decision, Proposal
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.pebbling import Game, Schedule, Task, mask
from eopt.extract.moves.sweep import swept
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tuning import (
    NEGLIGIBLE,
    STATES_IN_ALL,
    STATES_PER_WINDOW,
    WINDOW_NODES,
    WINDOW_NODES_PER_EFFORT,
)
from eopt.ir.graph import Graph, Node


def reschedule(branch: Branch) -> Sequence[Candidate]:
    """Searches from the branch's start, which has no copies yet, and from its best plan."""
    space, goal, plans = branch.space, branch.goal, branch.plans
    for start in dict.fromkeys([branch.start, goal.best_of(*plans)]) if space.context.effort else ():
        to_beat = min(branch.to_beat, goal.rank(goal.best_of(*plans).usage))
        if space.rank_at_floor(start, goal) < to_beat - NEGLIGIBLE:
            plans += (swept(branch, start, Rescheduler, to_beat),)
    return branch.go_on(*plans)


class Rescheduler:
    def __init__(self, scheduled: ScheduledGraph) -> None:
        self.scheduled, self._liveness, self._graph = scheduled, scheduled.liveness, scheduled.graph
        self._tops = {
            window: int(scheduled.profile[window.start : window.stop].max()) for window in self._cut()
        }
        self._options: dict[range, list[Schedule]] = {}
        effort, solved = scheduled.context.effort, dict[Game, list[Schedule]]()
        # The highest window first: no other needs to get lower than that one can.
        self._floor, states_left = scheduled.floor, STATES_IN_ALL * effort**2
        for window, top in sorted(self._tops.items(), key=lambda entry: -entry[1]):
            if not scheduled.context.has_time():
                self._floor = max(self._floor, top)
            if top <= self._floor:
                break
            game, held = self._game(window)
            if game not in solved:
                states = min(states_left, STATES_PER_WINDOW * effort**2)
                solved[game], visited = game.schedules(self._floor - held, top - held, states)
                states_left -= visited
            self._options[window] = [s._replace(peak=s.peak + held) for s in solved[game]]
            self._floor = max(self._floor, min((s.peak for s in self._options[window]), default=top))
        peaks = {option.peak for options in self._options.values() for option in options}
        self.levels: Sequence[float] = sorted({max(peak, self._floor) for peak in peaks})

    def _cut(self) -> Iterator[range]:
        """Each window ends where the fewest bytes are carried over, among the ends that it could have."""
        longest = WINDOW_NODES + WINDOW_NODES_PER_EFFORT * self.scheduled.context.effort
        carried, start = self._liveness.carried, 0
        while len(carried) - start > longest:
            stop = start + longest - int(np.argmin(carried[start + longest : start + longest // 2 : -1]))
            yield range(start, stop)
            start = stop
        if len(carried):
            yield range(start, len(carried))

    def _game(self, window: range) -> tuple[Game, int]:
        """Also gives the bytes that are held throughout. Repeated layers give equal games."""
        scheduled, liveness, graph = self.scheduled, self._liveness, self._graph
        nodes = graph.nodes[window.start : window.stop]
        buffers = [
            b for b in liveness.during(window.start, window[-1]) if scheduled.with_outputs or not b.is_output
        ]
        held = {b.name: b.size for b in buffers if b.start < window.start and b.end > window.stop}
        held |= {b.name: b.size for b in buffers if b.start < window.start and b.is_output}
        sizes = {buffer.name: buffer.size for buffer in buffers if buffer.name not in held}
        made = [name for node in nodes for name in node.writes]
        homes = {
            name: liveness.home[name].name
            for n in nodes
            for name in (*n.reads, *n.writes)
            if name in liveness.home
        }
        bit = {name: index for index, name in enumerate(dict.fromkeys([*made, *homes, *homes.values()]))}

        def task(step: int, node: Node) -> Task:
            counted = scheduled.with_outputs or not any(name in graph.outputs for name in node.writes)
            may_copy = counted and scheduled.may_copy(node) and scheduled.absent.isdisjoint(node.writes)
            return Task(
                mask(bit[name] for name in node.reads if name in bit),
                mask(bit[name] for name in node.writes),
                liveness.inside.get(step, 0),
                float(scheduled.copy_works(node)[0]) if may_copy else None,
            )

        def is_wanted(name: str) -> bool:
            readers = graph.consumers.get(name, ())
            return name in graph.outputs or any(
                liveness.position[reader] >= window.stop for reader in readers[-1:]
            )

        game = Game(
            tuple(map(task, window, nodes)),
            tuple(sizes.get(name, 0) for name in bit),
            tuple(bit[homes.get(name, name)] for name in bit),
            mask(bit[name] for name in made if is_wanted(name)),
        )
        return game, sum(held.values())

    def at(self, level: float) -> Proposal | None:
        if level < self._floor:
            return None
        taken = {
            window: next(option for option in self._options[window] if option.peak <= level)
            for window, top in self._tops.items()
            if top > level
        }
        if not taken:
            return None
        reached = max(taken[window].peak if window in taken else top for window, top in self._tops.items())
        copies = sum(len(schedule.order) - len(window) for window, schedule in taken.items())
        work = sum(schedule.work for schedule in taken.values())
        return Proposal(reached, work, copies, partial(self._build, taken, reached))

    def _build(self, taken: Mapping[range, Schedule], reached: int) -> tuple[Graph, list[Decision]]:
        graph, context = self._graph, self.scheduled.context
        listing = [
            graph.nodes[window[index]]
            for window in self._tops
            for index in (taken[window].order if window in taken else range(len(window)))
        ]
        builder, runs_left = self.scheduled.builder(), Counter(listing)
        current: dict[str, str] = {}
        seen: set[tuple[Node, tuple[str, ...]]] = set()
        decisions = []
        for node in listing:
            runs_left[node] -= 1
            # The last run keeps the names, which later windows and the outputs use.
            if runs_left[node]:
                copy = builder.copy_of(node, current, "early")
                context.recomputable.update(copy.writes)
                decisions.append(self._decision(node))
            else:
                copy = node if current.keys().isdisjoint(node.reads) else node.reading(current)
                for name in node.writes:
                    current.pop(name, None)
            builder.nodes.append(replace(copy, pinned=True) if (node, copy.inputs) in seen else copy)
            seen.add((node, copy.inputs))
        saved = max(self._tops.values()) - reached
        return builder.graph(), decisions or [Decision("reordered", (), "", saved, 0)]

    def _decision(self, node: Node) -> Decision:
        size = sum(tensor.nbytes for tensor in self._graph.types_of(node.writes))
        work = self.scheduled.context.meter.node_work(node, self._graph)
        return Decision("recomputed", node.writes, f"{node.op.name} runs once more", size, work)
