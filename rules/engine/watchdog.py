"""Keeps the e-graphs of one model within the limits, by starting again without the rules that explode."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import TypeVar

from eopt.ir.errors import LimitError
from eopt.ir.limits import Caps
from eopt.rules.engine.database import Database, open_database
from eopt.rules.engine.mirror import Mirror
from eopt.rules.engine.process import Killed
from eopt.rules.engine.program import Program
from eopt.rules.engine.rounds import Overrun, Rounds
from eopt.rules.engine.trace import Stop, Trace
from eopt.rules.language.rulebook import Rulebook

T = TypeVar("T")

# A rule that grew too far may still change the e-graph this often; after a second time, never.
_TURNS_AFTER_BLAME = 2
# After so many starts, all of the user's rules are left out; after twice as many, the graph is.
_PATIENCE = 5


@dataclass(frozen=True)
class Watchdog:
    """A rule that is backed off stays so for every graph. With no way to `warn`, a limit is an error."""

    limits: Caps
    deadline: float
    trace: Trace = field(default_factory=Trace)
    warn: Callable[[str], None] | None = None
    allowed: dict[str, int] = field(default_factory=dict)

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def aside(self) -> Watchdog:
        """For e-graphs that only answer a question. Their matches and their limits are no part of the run."""
        return replace(self, trace=Trace(), warn=lambda _: None, allowed=dict(self.allowed))

    def reached(self, limit: str, when: str) -> None:
        """For the stages around the e-graph, which share its limits."""
        if (stop := Stop(limit, ())) not in self.trace.stops:
            self.trace.stops.append(stop)
        if not self.warn:
            raise LimitError(f"{stop} {when}")
        self.warn(f"{stop} {when}")

    def guard(self, book: Rulebook, attempt: Callable[[Database], T]) -> T | None:
        """What `attempt` makes of a fresh e-graph, or None if the limits leave it no room."""
        for start in range(2 * _PATIENCE):
            if start == _PATIENCE:
                self.allowed.update({rule.name: 0 for rule in book.rules if not rule.built_in})
            try:
                return self._watched(book, attempt)
            except Killed as killed:
                self._back_off(Overrun(Stop(killed.reason, ()), survived=False))
                break
            except Overrun as overrun:
                self._back_off(overrun)
                if not overrun.stop.rules:
                    break
        return None

    def saturate(self, program: Program, mirror: Mirror, waiting: Collection[str] = ()) -> None:
        """For an `attempt` to call once its graph is loaded. See `Rounds.run`."""
        process = mirror.database.process
        # Half of the time is held back, to start again without a rule that uses up the rest.
        process.deadline = self.deadline - self.seconds_left / 2
        try:
            Rounds(program, mirror, self.limits, self.trace, self.allowed).run(waiting)
        except Overrun as overrun:
            # What the rounds found so far is as good as a new start, unless rules still wait their turn.
            own = {rule.name for rule in program.rules if not rule.built_in}
            if overrun.stop.limit != "iterations" or (waiting and own.intersection(overrun.stop.rules)):
                raise
            self._back_off(overrun)
        process.deadline = self.deadline

    def _watched(self, book: Rulebook, attempt: Callable[[Database], T]) -> T:
        if not self.seconds_left:
            raise Killed("time")
        with open_database(book) as database:
            database.process.deadline, database.process.memory_limit = self.deadline, self.limits.memory_bytes
            try:
                return attempt(database)
            finally:
                self.trace.peak_bytes = max(self.trace.peak_bytes, database.process.peak_bytes)

    def _back_off(self, overrun: Overrun) -> None:
        stop = overrun.stop
        for name in stop.rules:
            self.allowed[name] = _TURNS_AFTER_BLAME if overrun.survived and name not in self.allowed else 0
        if stop not in self.trace.stops:
            self.trace.stops.append(stop)
            if not self.warn:
                raise LimitError(str(stop))
            self.warn(f"{stop}, which eopt backed off" if stop.rules else f"{stop}, so rules were left out")
