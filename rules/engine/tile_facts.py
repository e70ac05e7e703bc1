"""Asks the tiling rules about nodes.

A fact must hold of a node, not of its class, whose other members differ. So each distinct node is
loaded on operands of its own into an e-graph in which nothing merges.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from eopt.ir.egraph import Given
from eopt.ir.errors import RuleError
from eopt.ir.graph import Graph, Node
from eopt.ir.limits import Caps
from eopt.ir.tiles import Passage, TileFacts, Window
from eopt.rules.engine.mirror import Mirror, Services
from eopt.rules.engine.process import Killed
from eopt.rules.engine.program import TILING, Program
from eopt.rules.engine.saturate import open_database
from eopt.rules.language.rulebook import Rule, Rulebook
from eopt.rules.language.terms import OUT


class TileRules:
    """A `TileOracle`."""

    def __init__(self, book: Rulebook, rules: Sequence[Rule], services: Services, limits: Caps) -> None:
        self._book, self._rules, self._services, self._limits = book, rules, services, limits
        self._known: dict[Hashable, TileFacts] = {}

    def __call__(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, TileFacts]:
        keys = {node: (node.op, graph.types_of(node.inputs), graph.types_of(node.outputs)) for node in nodes}
        asked = {key: node for node, key in keys.items() if key not in self._known and not node.op.graphs}
        if asked and self._rules:
            try:
                self._known.update(zip(asked, self._ask(graph, list(asked.values())), strict=True))
            except Killed as killed:
                raise RuleError(f"the tiling rules did not end within the limit on {killed.reason}") from None
        return {node: self._known[key] for node, key in keys.items() if key in self._known}

    def _ask(self, graph: Graph, nodes: Sequence[Node]) -> list[TileFacts]:
        with open_database(self._book) as database:
            database.process.limit(self._limits.seconds, self._limits.memory_bytes)
            mirror = Mirror(database, self._services)
            loaded = {}
            for node in nodes:
                operands = [
                    mirror.leaf(graph.type_of(name), Given(name)) if name else 0 for name in node.inputs
                ]
                first = max(mirror.load_node(node, operands, graph))
                row = mirror.entries[first].row
                number = int(row[1][0]) if row and row[0] == OUT else first
                loaded[number] = operands
                for operand in filter(None, operands):
                    database.add("t.operand", number, operand)
            database.flush()
            program = Program(database, self._rules, self._services.opsets.get("", 0))
            for _ in range(self._limits.iterations):
                program.extend()
                rulesets = list(database.rulesets.values())
                reports = database.process.call(
                    "iterate", rulesets, database.constructors, self._limits.nodes
                )
                if all(after is None for *_, after in reports):
                    break
                if built := sorted(set().union(*program.builds.values())):
                    mirror.adopt(built)
                    database.flush()
            _, tables = database.dump(sorted(TILING))
        stated: dict[int, dict[str, list[tuple[Any, ...]]]] = {number: {} for number in loaded}
        for table, rows in tables.items():
            for _, number, *rest in rows:
                stated.get(number, {}).setdefault(table[2:], []).append(tuple(rest))
        ranks = [len(graph.type_of(node.outputs[0]).shape or ()) for node in nodes]
        return [
            _facts(stated[n], operands, rank)
            for (n, operands), rank in zip(loaded.items(), ranks, strict=True)
        ]


def _facts(stated: Mapping[str, Sequence[tuple[Any, ...]]], operands: Sequence[int], rank: int) -> TileFacts:
    """An axis passes only if the facts account for every operand."""
    spelled = next((slot for slot, o in enumerate(operands) if (o,) in stated.get("spells-shape", ())), None)
    passages = {}
    for axis in range(rank):
        axes: dict[int, int | None] = {0: None, **({} if spelled is None else {operands[spelled]: None})}
        axes |= {operand: None for at, operand in stated.get("shares", ()) if at == axis}
        axes |= {operand: to for at, operand, to in stated.get("carries", ()) if at == axis}
        window = None
        for at, operand, to, reads, writes, overlap in stated.get("slides", ()):
            if at == axis and reads > 0 and writes > 0 and overlap >= 0:
                axes[operand], window = to, Window(Fraction(reads, writes), overlap)
        if all(operand in axes for operand in operands):
            sliced = tuple(axes[operand] for operand in operands)
            if spelled is not None or any(to is not None for to in sliced):
                passages[axis] = Passage(sliced, window, spelled, (axis,) in stated.get("rounds", ()))
    return TileFacts(passages, bool(operands) and (operands[0],) in stated.get("regroups", ()))
