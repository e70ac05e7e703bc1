"""Asks the tiling rules about nodes.

A fact must hold of a node, not of its class, whose other members differ. So each distinct node is
loaded on operands of its own into an e-graph in which nothing merges.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from eopt.ir.egraph import Given
from eopt.ir.graph import Graph, Names, Node
from eopt.ir.limits import Limits
from eopt.ir.ops import traits
from eopt.ir.ops.results import result_type
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes import dims
from eopt.ir.tiles import TileFacts
from eopt.rules.engine.database import Database
from eopt.rules.engine.mirror import Mirror, Services
from eopt.rules.engine.program import TILING, Program
from eopt.rules.engine.stated_facts import NodeRows, Results, facts_from
from eopt.rules.engine.trace import Trace
from eopt.rules.engine.watchdog import Watchdog
from eopt.rules.language.rulebook import Instance, Rule, Rulebook, Table, in_library
from eopt.rules.language.terms import OUT, Call, EgglogRule, table_name

_APPLIED = Table("_applied", ("Tensor", "i64"))  # no rule file can declare this name


class TileRules:
    """A `TileOracle`."""

    def __init__(self, book: Rulebook, rules: Sequence[Rule], services: Services, watchdog: Watchdog) -> None:
        self._book, self._rules, self._services, self._watchdog = book, rules, services, watchdog
        self._built_in = book.as_built_in(), [rule for rule in rules if in_library(rule.place)]
        self._known: dict[Hashable, TileFacts] = {}

    def __call__(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, TileFacts]:
        keys = {
            node: (node.op, graph.types_of(node.inputs), results)
            for node in nodes
            if (results := graph.types_of(node.outputs)) and _may_tile(node, graph)
        }
        asked = {key: node for node, key in keys.items() if key not in self._known and not node.op.graphs}
        self._learn(self._book, self._rules, graph, asked)
        # Declaring one of the runtime's operators costs none of its tiles.
        redeclared = {key: node for key, node in asked.items() if node.op.kind in self._book.redeclared}
        self._learn(*self._built_in, graph, redeclared)
        return {node: self._known[key] for node, key in keys.items() if key in self._known}

    def _learn(self, book: Rulebook, rules: Sequence[Rule], graph: Graph, nodes: Mapping[Any, Node]) -> None:
        """What is known of an axis already comes first."""
        if not (nodes and rules):
            return
        found = ask(book, rules, self._services, self._watchdog, graph, [*nodes.values()])
        answers = [facts for facts, _ in found] or [TileFacts({})] * len(nodes)
        for key, facts in zip(nodes, answers, strict=True):
            known = self._known.get(key, facts)
            self._known[key] = replace(known, tiled_axes={**facts.tiled_axes, **known.tiled_axes})


def worth_asking(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _may_tile(node, graph) and not node.op.graphs]


def _may_tile(node: Node, graph: Graph) -> bool:
    """Not if it only computes with sizes."""
    if not node.writes or (result := graph.type_of(node.writes[0])).shape is None:
        return False
    reads_data = any(tensor.shape and tensor.items is None for tensor in graph.types_of(node.inputs[:1]))
    return bool(result.shape and result.items is None) or (reads_data and node.op.kind not in traits.PICK)


def ask(
    book: Rulebook,
    rules: Sequence[Rule],
    services: Services,
    watchdog: Watchdog,
    graph: Graph,
    nodes: Sequence[Node],
) -> list[tuple[TileFacts, set[Rule]]]:
    """Each node's facts and the rules that applied to it, or nothing at a limit."""
    found = ask_for_rows(book, rules, services, watchdog, graph, nodes)
    return [(facts_from(*rows), applied) for rows, applied in found]


def ask_for_rows(
    book: Rulebook,
    rules: Sequence[Rule],
    services: Services,
    watchdog: Watchdog,
    graph: Graph,
    nodes: Sequence[Node],
) -> list[tuple[NodeRows, set[Rule]]]:
    book = replace(book, tables=book.tables | {_APPLIED.name: _APPLIED})
    applied = table_name(_APPLIED.name)
    # The user's counts are for the model's e-graph. Cut short here, a fact might lack its `rounds`.
    limits = Limits(memory=watchdog.limits.memory_bytes).for_model(len(nodes))
    trace = Trace(rules=watchdog.trace.rules, stops=watchdog.trace.stops)
    watchdog = replace(watchdog, limits=limits, trace=trace)

    def attempt(database: Database) -> tuple[dict[int, list[int]], Mapping[str, Sequence[tuple[Any, ...]]]]:
        def noting(instance: Instance) -> Instance:
            *early, last = instance.stages
            notes = [
                Call(applied, (action.arguments[0], rules.index(instance.rule)))
                for action in last.actions
                if isinstance(action, Call) and action.head.startswith("t.")
                if book.sorts(action.head)[:1] == ("Tensor",)
            ]
            return replace(instance, stages=(*early, EgglogRule(last.facts, (*last.actions, *notes))))

        program = Program(database, rules, services.opsets.get("", 0), edit=noting)
        program.anticipate(node.op.kind for node in nodes)
        mirror = Mirror(database, services)
        loaded = dict(_load(mirror, graph, node) for node in nodes)
        database.flush()
        watchdog.saturate(program, mirror)
        return loaded, database.dump([*map(table_name, sorted(TILING)), applied])[1]

    if not (found := watchdog.guard(book, attempt)):
        return []
    loaded, tables = found
    stated: dict[int, dict[str, list[tuple[Any, ...]]]] = {}
    for table, rows in tables.items():
        for _, number, *rest in rows:
            stated.setdefault(number, {}).setdefault(table[2:], []).append(tuple(rest))
    return [
        (
            NodeRows(stated.get(number, {}), operands, _results(node, graph, book)),
            {rules[i] for n in (number, *operands) if n for (i,) in stated.get(n, {}).get(_APPLIED.name, ())},
        )
        for node, (number, operands) in zip(nodes, loaded.items(), strict=True)
    ]


def _load(mirror: Mirror, graph: Graph, node: Node) -> tuple[int, list[int]]:
    """The class of the node's term, and those of its operands."""
    if not node.outputs[0]:  # rules know a node by its first result
        types = {name: graph.type_of(name) for name in (*node.reads, *node.writes)}
        node = replace(node, outputs=(Names(types).fresh("first"), *node.outputs[1:]))
        graph = Graph((), (), (), types=types | {node.outputs[0]: result_type(node, graph, 0)})
    operands = [mirror.leaf(graph.type_of(name), Given(name)) if name else 0 for name in node.inputs]
    number = next(filter(None, mirror.load_node(node, operands, graph)))
    row, signature = mirror.entries[number].row, mirror.database.book.signature(node.op.kind)
    if row and row[0] == OUT and not (signature and signature.with_all_results):
        number = int(row[1][0])
    for operand in filter(None, operands):
        mirror.database.add("t.operand", number, operand)
    shapes = (graph.type_of(names[0]).shape or () if names else () for names in (node.inputs, node.outputs))
    for axis, (before, after) in enumerate(zip(*shapes, strict=False)):
        if isinstance(times := dims.divide(after, before), int) and 0 < times <= LARGEST_SIZE:
            mirror.database.add("t.eopt/multiple", number, axis, operands[0], times)
    if node.op.kind == "Einsum":
        ranks = [len(graph.type_of(name).shape or ()) for name in (*node.inputs, *node.outputs)]
        for axis, slot, own_axis in _subscripts(node.op.get("equation", ""), ranks):
            mirror.database.add("t.subscript", number, axis, operands[slot], own_axis)
    return number, operands


def _results(node: Node, graph: Graph, book: Rulebook) -> Results:
    signature = book.signature(node.op.kind)
    rank = len(graph.type_of(node.outputs[0]).shape or ()) if node.outputs[0] else None
    return Results(tuple(map(bool, node.outputs)), bool(signature and signature.bundles), rank)


def _subscripts(equation: object, ranks: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each letter and each operand, the operand's one axis with that letter, or -1."""
    terms = re.split(",|->", str(equation).replace(" ", ""))
    if "->" not in str(equation) or len(terms) != len(ranks):
        return
    spelled = []
    for term, rank in zip(terms, ranks, strict=True):
        before, ellipsis, after = term.partition("...")
        count = rank - len(before) - len(after) if ellipsis else 0
        spelled.append([*before, *range(-count, 0), *after])  # they broadcast from the right
    if list(map(len, spelled)) == list(ranks):
        summed = dict.fromkeys(
            letter for letters in spelled for letter in letters if letter not in spelled[-1]
        )
        for axis, letter in enumerate([*summed, *spelled[-1]], -len(summed)):
            for slot, letters in enumerate(spelled[:-1]):
                if letters.count(letter) <= 1:
                    yield axis, slot, letters.index(letter) if letter in letters else -1
