"""Runs the rules on a graph under a watchdog, which backs off those that make it explode."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from eopt.ir.egraph import EGraph
from eopt.ir.errors import LimitError, RuleError
from eopt.ir.files import scratch_folder
from eopt.ir.graph import Graph, Node
from eopt.ir.limits import Caps
from eopt.rules.engine.database import Database
from eopt.rules.engine.mirror import Mirror, Services
from eopt.rules.engine.process import Killed, borrowed
from eopt.rules.engine.program import Program
from eopt.rules.engine.readback import Contradiction, read_back
from eopt.rules.language.rulebook import Contract, Rule, Rulebook

# A rule that exploded may still change the e-graph this often; after a second time, never.
_TURNS_AFTER_BLAME = 2
_MAX_RESTARTS = 8


@dataclass
class RuleRecord:
    matches: int = 0
    seconds: float = 0.0
    nodes_added: int = 0


@dataclass(frozen=True)
class Stop:
    """A limit that was reached: "nodes", "iterations", "time", "memory", or a "crash" of egglog."""

    limit: str
    rules: tuple[str, ...]

    def __str__(self) -> str:
        cause = "egglog crashed" if self.limit == "crash" else f"the limit on {self.limit} was reached"
        return f"{cause}; backed off {', '.join(map(repr, self.rules))}" if self.rules else cause


@dataclass
class Trace:
    """What saturation did, over all of a model's graphs. It is current at every moment."""

    sizes: list[int] = field(default_factory=list)
    rules: dict[str, RuleRecord] = field(default_factory=dict)
    stops: list[Stop] = field(default_factory=list)
    peak_bytes: int = 0


@contextmanager
def open_database(book: Rulebook) -> Iterator[Database]:
    with scratch_folder() as folder, borrowed() as process:
        yield Database(process, book, Path(folder))


class _Exploded(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Saturator:
    """Saturates the graphs of one model. A rule that is backed off stays so for all of them."""

    def __init__(
        self,
        book: Rulebook,
        rules: Sequence[Rule],
        services: Services,
        limits: Caps,
        trace: Trace,
        strict: bool,
    ) -> None:
        self.book, self.rules, self.services, self.limits = book, rules, services, limits
        self.trace, self.strict = trace, strict
        self._turns: dict[str, int] = {}
        self._growth: Counter[str] = Counter()  # e-nodes added in the current attempt
        self._deadline = time.monotonic() + limits.seconds

    def saturate(self, graph: Graph, sealed: Collection[Node], keep_bits: Collection[str]) -> EGraph | None:
        """None if the limits leave no room even to load the graph."""
        while len(self.trace.stops) <= _MAX_RESTARTS and time.monotonic() < self._deadline:
            try:
                with open_database(self.book) as database:
                    return self._attempt(database, graph, sealed, keep_bits)
            except _Exploded as explosion:
                self._back_off(explosion.stop)
                if not explosion.stop.rules:
                    return None
        if not self.trace.stops:
            self._back_off(Stop("time", ()))
        return None

    def _back_off(self, stop: Stop) -> None:
        self.trace.stops.append(stop)
        if self.strict:
            raise LimitError(str(stop))
        for name in stop.rules:
            spared = name not in self._turns and stop.limit in ("nodes", "iterations")
            self._turns[name] = _TURNS_AFTER_BLAME if spared else 0

    def _attempt(
        self, database: Database, graph: Graph, sealed: Collection[Node], keep_bits: Collection[str]
    ) -> EGraph:
        process = database.process
        process.deadline, process.memory_limit = self._deadline, self.limits.memory_bytes
        self._growth.clear()
        try:
            mirror = Mirror(database, self.services)
            mirror.load(graph, sealed, keep_bits)
            database.flush()
            self._iterate(mirror, guard_bits=bool(keep_bits))
            process.deadline = self._deadline
            return read_back(mirror)
        except Killed as killed:
            marker = Path(database.folder, "running")
            running = marker.read_text().strip() if marker.exists() else ""
            blamed = tuple(name for name, ruleset in database.rulesets.items() if ruleset == running)
            raise _Exploded(Stop(killed.reason, blamed or self._top_growers(self._growth))) from None
        except Contradiction as problem:
            fired = [r.name for r in self.rules if self.trace.rules.get(r.name, RuleRecord()).matches]
            suspects = [r.name for r in self.rules if r.name in fired and not r.built_in] or fired
            names = ", ".join(map(repr, dict.fromkeys(suspects)))
            raise RuleError(f"a rule is unsound: {problem}. Run `eopt rules check` on {names}") from None
        finally:
            self.trace.peak_bytes = max(self.trace.peak_bytes, process.peak_bytes)

    def _iterate(self, mirror: Mirror, *, guard_bits: bool) -> None:
        database, process = mirror.database, mirror.database.process
        program = Program(database, self.rules, self.services.opsets.get("", 0), guard_bits=guard_bits)
        # A class may turn out to be one whose bits must be kept, so exact rules go first.
        waiting = {r.name for r in self.rules if guard_bits and r.contract is Contract.ROUNDING}
        order = list(dict.fromkeys(rule.name for rule in self.rules))
        turns: Counter[str] = Counter()
        sizes = process.call("sizes")
        nodes = sum(sizes[table] for table in database.constructors)
        if nodes > self.limits.nodes:
            raise _Exploded(Stop("nodes", ()))
        # Half of the time left is held back, to start again without a rule that uses up the rest.
        process.deadline = (time.monotonic() + self._deadline) / 2
        changed: list[str] = []
        for _ in range(self.limits.iterations):
            program.extend()
            names = {
                database.rulesets[name]: name
                for name in order
                if name in database.rulesets
                and name not in waiting
                and turns[name] < self._turns.get(name, math.inf)
            }
            changed = []
            for ruleset, matches, seconds, after in process.call(
                "iterate", list(names), database.constructors, self.limits.nodes
            ):
                record = self.trace.rules.setdefault(names[ruleset], RuleRecord())
                record.matches, record.seconds = record.matches + matches, record.seconds + seconds
                if after is not None:
                    record.nodes_added += max(after - nodes, 0)
                    self._growth[names[ruleset]] += after - nodes
                    changed.append(names[ruleset])
                    nodes = after
            turns.update(changed)
            self.trace.sizes.append(nodes)
            if nodes > self.limits.nodes:
                raise _Exploded(Stop("nodes", self._top_growers(self._growth)))
            if time.monotonic() > process.deadline:
                raise Killed("time")
            if built := sorted({table for name in changed for table in program.builds[name]}):
                mirror.adopt(built)
                database.flush()
            if not changed:
                if not waiting:
                    return
                waiting = set()
        self._back_off(Stop("iterations", self._top_growers(Counter({n: turns[n] for n in changed}))))

    def _top_growers(self, growth: Counter[str]) -> tuple[str, ...]:
        """Built-in rules end by themselves, but multiply what a user's rule feeds them."""
        own = {rule.name for rule in self.rules if not rule.built_in}
        most = max(growth.values(), default=0)
        suspects = {n: grown for n, grown in growth.items() if n in own and grown * 10 >= most} or growth
        most = max(suspects.values(), default=0)
        return tuple(name for name, grown in suspects.items() if grown > 0 and grown * 2 >= most)
