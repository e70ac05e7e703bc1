"""Runs the rules in one e-graph round by round, and keeps the accounts that say which is to blame."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from eopt.ir.limits import Caps
from eopt.rules.engine.mirror import Mirror
from eopt.rules.engine.process import Killed
from eopt.rules.engine.program import Program
from eopt.rules.engine.trace import RuleRecord, Stop, Trace

# Facts count against the limit on nodes too. eopt itself states about five a node.
_ROWS_PER_NODE = 20
# egglog cannot be asked for its size while a rule runs, but its memory shows when it is far past the limit.
_BYTES_PER_NODE, _SPARE_BYTES = 2048, 64 << 20


class Overrun(Exception):
    """A limit was reached. Only if the process `survived` can the e-graph still be read."""

    def __init__(self, stop: Stop, survived: bool) -> None:
        super().__init__(str(stop))
        self.stop, self.survived = stop, survived


class Rounds:
    """`allowed` says in how many rounds a rule may change the e-graph, if not in all."""

    def __init__(
        self, program: Program, mirror: Mirror, limits: Caps, trace: Trace, allowed: Mapping[str, int]
    ) -> None:
        self._program, self._mirror, self._limits = program, mirror, limits
        self._trace, self._allowed = trace, allowed
        self._database, self._process = mirror.database, mirror.database.process
        self._order = list(dict.fromkeys(rule.name for rule in program.rules))
        self._own = {rule.name for rule in program.rules if not rule.built_in}
        self._turns: Counter[str] = Counter()
        self._nodes_by: Counter[str] = Counter()
        self._rows_by: Counter[str] = Counter()
        self._nodes = self._rows = 0
        self._began = time.monotonic()
        self._running: tuple[str, float] | None = None  # a rule, and since when

    def run(self, waiting: Collection[str] = ()) -> None:
        """Runs until nothing changes. The `waiting` rules join in once the others are done."""
        try:
            changed: list[str] = []
            for _ in range(self._limits.iterations):
                if not (changed := self._round(waiting)):
                    if not waiting:
                        return
                    waiting = ()
            restless = Counter({name: self._turns[name] for name in changed})
            raise Overrun(Stop("iterations", self._foremost(restless)), survived=True)
        except Killed as killed:
            raise Overrun(Stop(killed.reason, self._blamed(killed.reason)), survived=False) from None
        finally:
            if self._running:
                self._record(self._running[0]).seconds += time.monotonic() - self._running[1]

    def _round(self, waiting: Collection[str]) -> list[str]:
        """The rules that changed something."""
        database, sizes = self._database, self._process.call("sizes")
        self._nodes, self._rows = sum(sizes[table] for table in database.constructors), sum(sizes.values())
        try:
            self._require_room()
            self._program.extend(
                {
                    table.partition(".")[2]
                    for table, size in sizes.items()
                    if size and table.startswith(("op.", "t."))
                }
            )
            self._process.catch_up()  # no rule is to blame for the time that this takes
            names = [
                name
                for name in self._order
                if name in database.rulesets
                and name not in waiting
                and self._turns[name] < self._allowed.get(name, math.inf)
            ]
            changed = self._apply(names)
        finally:
            self._trace.sizes.append(self._nodes)
        self._turns.update(changed)
        self._require_room()
        if built := sorted({table for name in changed for table in self._program.builds[name]}):
            self._mirror.adopt(built)
            database.flush()
        return changed

    def _apply(self, names: Sequence[str]) -> list[str]:
        database, limit, changed = self._database, self._limits.nodes, []
        rulesets = [database.rulesets[name] for name in names]
        with self._process.growing_at_most(_SPARE_BYTES + _BYTES_PER_NODE * limit):
            reports = self._process.stream(
                "iterate", rulesets, database.constructors, limit, limit * _ROWS_PER_NODE
            )
            self._running = (names[0], time.monotonic()) if names else None
            for index, (matches, seconds, after) in enumerate(reports):
                self._running = (names[index + 1], time.monotonic()) if index + 1 < len(names) else None
                record = self._record(name := names[index])
                record.matches, record.seconds = record.matches + matches, record.seconds + seconds
                if after:
                    record.nodes_added += max(after[0] - self._nodes, 0)
                    self._nodes_by[name] += after[0] - self._nodes
                    self._rows_by[name] += after[1] - self._rows
                    self._nodes, self._rows = after
                    changed.append(name)
        self._running = None
        return changed

    def _record(self, name: str) -> RuleRecord:
        return self._trace.rules.setdefault(name, RuleRecord())

    def _require_room(self) -> None:
        if self._nodes > self._limits.nodes:
            raise Overrun(Stop("nodes", self._foremost(self._nodes_by)), survived=True)
        if self._rows > self._limits.nodes * _ROWS_PER_NODE:
            raise Overrun(Stop("nodes", self._foremost(self._rows_by)), survived=True)

    def _blamed(self, limit: str) -> tuple[str, ...]:
        """The rule that was running, unless it merely happened to be, or choked on what others built."""
        growers, now = self._foremost(self._rows_by), time.monotonic()
        if not self._running:
            return growers
        name, since = self._running
        is_bystander = limit == "time" and growers and (now - since) * 4 < now - self._began
        is_fed = name not in self._own and not self._own.isdisjoint(growers)
        return growers if is_bystander or is_fed else (name,)

    def _foremost(self, amounts: Counter[str]) -> tuple[str, ...]:
        """Built-in rules end by themselves, but multiply what a user's rule feeds them."""
        most = max(amounts.values(), default=0)
        own = {name: amount for name, amount in amounts.items() if name in self._own and amount * 10 >= most}
        suspects = own or amounts
        most = max(suspects.values(), default=0)
        return tuple(name for name, amount in suspects.items() if amount > 0 and amount * 2 >= most)
