"""Runs a rule in the real engine, but has it record each equality instead of merging the two sides.

A wrong rule then spoils no other instance in the e-graph, and both sides stay there to be run.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from eopt.ir.constants import Constant
from eopt.ir.egraph import OMITTED, Apply, Pick, Stored
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.limits import Caps
from eopt.rules.engine import codec
from eopt.rules.engine.database import Database
from eopt.rules.engine.hints import hints_everywhere
from eopt.rules.engine.mirror import Mirror, Services
from eopt.rules.engine.program import Program
from eopt.rules.engine.rounds import Overrun, Rounds
from eopt.rules.engine.trace import Trace
from eopt.rules.engine.watchdog import Watchdog
from eopt.rules.language.rulebook import Instance, Rule, Rulebook, Table
from eopt.rules.language.terms import OUT, VALUE, Call, EgglogRule, Term, Variable, table_name

# Limits that protect the checker from a rule that never ends.
_CAPS = Caps(nodes=30_000, iterations=24, seconds=120, memory_bytes=1 << 30)
EXPLODED = "the e-graph explodes, even on small cases"

# No rule file can declare these names.
_CLAIMED, _LOADED = Table("_claimed", ("i64", "Tensor", "Tensor")), Table("_loaded", ("Tensor",))


class Unwritable(Exception):
    """The term is never selected: the opset, the runtime or the rule's attributes do not allow it."""


@dataclass
class Claim:
    """Two tensors that a rule calls equal, with what it takes to compute them from a case's tensors.

    `sizes` are vectors of symbolic sizes that the rule spelled out, and `reads` the cases' tensors.
    """

    instance: Instance
    left: str = ""
    right: str = ""
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)
    sizes: dict[str, TensorType] = field(default_factory=dict)
    reads: list[str] = field(default_factory=list)


def strict_watchdog() -> Watchdog:
    return Watchdog(_CAPS, time.monotonic() + _CAPS.seconds)


def find_claims(
    book: Rulebook,
    tested: Sequence[Rule],
    helpers: Sequence[Rule],
    graph: Graph,
    services: Services,
    *,
    only_loaded: bool,
) -> tuple[list[Claim], list[Instance]]:
    """The claims that could be written as a model, and the instances that made any other.

    `only_loaded` keeps the tested rules away from the nodes that rules build.
    """
    book = replace(book, tables=book.tables | {table.name: table for table in (_CLAIMED, _LOADED)})
    instances: list[Instance] = []

    def recording(instance: Instance) -> Instance:
        if instance.rule not in tested or "union" not in instance.writes:
            return instance
        instances.append(instance)
        return _recording(instance, len(instances) - 1, only_loaded)

    def attempt(database: Database) -> tuple[_Terms, list[tuple[int, ...]]]:
        mirror = _Terms(database, services)
        mirror.load(graph, (), ())
        for number in range(mirror.loaded):
            database.add(table_name(_LOADED.name), number)
        database.flush()
        program = Program(database, [*helpers, *tested], services.opsets[""], edit=recording)
        try:
            Rounds(program, mirror, _CAPS, Trace(), {}).run()
        except Overrun as overrun:  # a rule that never ends may still be right
            if not overrun.survived:
                raise
        return mirror, database.dump([table_name(_CLAIMED.name)])[1].get(table_name(_CLAIMED.name), [])

    found = strict_watchdog().guard(book, attempt)
    assert found
    mirror, rows = found
    claims, dropped = [], []
    holders: dict[int, int] = {}
    for _, index, *pair in rows:
        left, right = sorted(pair, key=lambda number: number >= mirror.loaded)
        if (row := mirror.entries[right].row) and row[0] == VALUE:  # it only links equal tensors
            left, right = holders.setdefault(right, left), left
        try:
            claims.append(mirror.claim(instances[index], left, right))
        except Unwritable:
            dropped.append(instances[index])
    return claims, dropped


def _recording(instance: Instance, index: int, only_loaded: bool) -> Instance:
    *early, last = instance.stages
    actions: list[Term] = []
    sides: list[Term] = []
    for action in last.actions:
        if isinstance(action, Call) and action.head == "union":
            actions.append(Call(table_name(_CLAIMED.name), (index, *action.arguments)))
            sides += action.arguments
        elif not (isinstance(action, Call) and action.head == "subsume"):
            actions.append(action)
    matched = [
        fact.arguments[0]
        for fact in instance.stages[0].facts
        if isinstance(fact, Call) and fact.head == "=" and isinstance(fact.arguments[0], Variable)
        if isinstance(term := fact.arguments[1], Call) and term.head.startswith("op.")
    ]
    guard = [Call(table_name(_LOADED.name), (side,)) for side in sides if only_loaded and side in matched][:1]
    stages = *early, EgglogRule(last.facts, tuple(actions))
    return replace(instance, stages=tuple(EgglogRule((*s.facts, *guard), s.actions) for s in stages))


class _Terms(Mirror):
    """Spells classes out as nodes, each by the first e-node that it had."""

    find_hints = staticmethod(hints_everywhere)

    def claim(self, instance: Instance, left: int, right: int) -> Claim:
        claim = Claim(instance)
        names: dict[int, tuple[str, ...]] = {}
        claim.left, claim.right = (self._spelled(number, claim, names)[0] for number in (left, right))
        return claim

    def _spelled(self, number: int, claim: Claim, names: dict[int, tuple[str, ...]]) -> tuple[str, ...]:
        if number not in names:
            names[number] = self._new_names(number, claim, names)
        return names[number]

    def _new_names(self, number: int, claim: Claim, names: dict[int, tuple[str, ...]]) -> tuple[str, ...]:
        entry, name = self.entries[number], f"new{number}"
        node = entry.node or self._ill_typed(number)
        if entry.names or (isinstance(node, Apply) and node.origin):
            own = tuple(entry.names) or (
                node.origin.writes if isinstance(node, Apply) and node.origin else ()
            )
            claim.reads += own
            return own
        if isinstance(node, Stored):
            claim.constants[name] = node.constant
        elif isinstance(node, Pick):
            return (self._spelled(node.bundle, claim, names)[node.index],)
        elif isinstance(node, Apply):
            self._require_kernel(node, entry.types)
            operands = ["" if o == OMITTED else self._spelled(o, claim, names)[0] for o in node.operands]
            results = tuple(f"{name}_{index}" for index in range(len(node.outputs)))
            claim.nodes.append(Node(node.op, tuple(operands), results))
            return results
        elif entry.row and entry.row[0] == OUT:  # of a bundle that is ill-typed
            return self._spelled(int(entry.row[1][0]), claim, names)[:1]
        elif entry.types and entry.types[0].items is not None:
            claim.sizes[name] = entry.types[0]
        else:
            raise Unwritable
        return (name,)

    def _ill_typed(self, number: int) -> Apply | None:
        """A node that inference refused. The engine would drop it, but the rule is wrong to make it."""
        table, cells = self.entries[number].row or ("", ())
        signature = self.database.book.signature_of_table(table)
        decoded = signature and codec.decode(signature, cells, self._members, self._attribute, 0)
        return Apply(*decoded) if decoded else None

    def _require_kernel(self, node: Apply, results: Sequence[TensorType]) -> None:
        types = self.operand_types(node.operands)
        if any(tensor and not tensor.dtype for tensor in types):
            return  # an operand is ill-typed, or running will tell
        if not codec.is_writable(node.op, types, self.services.opsets):
            raise Unwritable
        dtypes = [tensor.dtype if tensor else 0 for tensor in types]
        if not self.services.evaluator.supports(
            node.op, dtypes, [t.dtype or 1 for t in results] or dtypes[:1]
        ):
            raise Unwritable
