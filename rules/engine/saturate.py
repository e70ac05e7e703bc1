"""From a graph to the e-graph of all that the rules allow for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from eopt.ir.egraph import EGraph
from eopt.ir.errors import RuleError
from eopt.ir.graph import Graph, Node
from eopt.rules.engine.database import Database
from eopt.rules.engine.firings import logged, with_log
from eopt.rules.engine.mirror import Mirror, Services
from eopt.rules.engine.program import Program
from eopt.rules.engine.readback import Contradiction, read_back
from eopt.rules.engine.watchdog import Watchdog
from eopt.rules.language.rulebook import Contract, Rule, Rulebook


@dataclass(frozen=True)
class Saturator:
    book: Rulebook
    rules: Sequence[Rule]
    services: Services
    watchdog: Watchdog

    def saturate(self, graph: Graph, frozen: Collection[Node], keep_bits: Collection[str]) -> EGraph | None:
        """None if the limits leave no room for the graph, or the built-in rules contradict each other."""

        def attempt(database: Database) -> EGraph:
            opset = self.services.opsets.get("", 0)
            edit = partial(logged, database.book)
            program = Program(database, self.rules, opset, guard_bits=bool(keep_bits), edit=edit)
            program.anticipate(node.op.kind for node in graph.nodes if node not in frozen)
            mirror = Mirror(database, self.services)
            mirror.load(graph, frozen, keep_bits)
            database.flush()
            # A class may turn out to be one whose bits must be kept, so exact rules go first.
            waiting = {rule.name for rule in self.rules if keep_bits and rule.contract is Contract.ROUNDING}
            self.watchdog.saturate(program, mirror, waiting)
            return read_back(mirror)

        try:
            return self.watchdog.guard(with_log(self.book), attempt)
        except Contradiction as problem:
            records = self.watchdog.trace.rules
            fired = [rule for rule in self.rules if rule.name in records and records[rule.name].matches]
            own = [rule for rule in fired if not rule.built_in]
            if self.watchdog.warn and not own:
                self.watchdog.warn(f"rules were left out, as they contradict each other: {problem}")
                return None
            names = ", ".join(dict.fromkeys(repr(rule.name) for rule in own or fired))
            raise RuleError(f"a rule is unsound: {problem}. Run `eopt rules check` on {names}") from None
