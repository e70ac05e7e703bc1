"""Checks the rules that state tiling facts. They work together, so they share one pool of nodes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.errors import LimitError
from eopt.ir.graph import Graph, Node
from eopt.ir.ops.random_data import Data, type_of
from eopt.ir.tiles import TiledAxis, TileFacts
from eopt.rules.checking.carrying import compare_carried
from eopt.rules.checking.cases import Bench, Case
from eopt.rules.checking.claims import EXPLODED, strict_watchdog
from eopt.rules.checking.mutate import mutated
from eopt.rules.checking.overruling import overruled, rivals
from eopt.rules.checking.results import (
    UNMATCHED,
    Counterexample,
    RuleResult,
    RuleVerdict,
    missed_operands,
    missed_operators,
    missed_sizes,
)
from eopt.rules.checking.slices import (
    Mismatch,
    compare_order,
    compare_slices,
    compare_unhidden,
    impossible_axis,
)
from eopt.rules.checking.sweeps import swept
from eopt.rules.checking.workshop import OLDER_OPSETS, Workshop, batch, is_valid, newest_opset
from eopt.rules.engine.mirror import Services
from eopt.rules.engine.program import TILING, needed_for
from eopt.rules.engine.stated_facts import facts_from
from eopt.rules.engine.tile_facts import ask_for_rows
from eopt.rules.language.rulebook import Instance, Rule

# Cases for one form of a rule at one opset. A thorough check draws several times as many.
_CASES, _CASES_PER_OPERATOR = 6, 1
_THOROUGH_EFFORT = 10
_MUTANTS = 60  # for each rule, in a thorough check
_OLDEST_OPSET = 9  # for the operators that were withdrawn


class TilingCheck:
    """`instances` are those of the rules to check. `examples` are cases with their opsets."""

    def __init__(self, shop: Workshop, instances: Sequence[Instance], examples: Sequence[tuple[int, Case]]):
        self._shop, self._instances, self._examples = shop, instances, examples
        self._rules = needed_for(shop.book, TILING)
        self._rivals = rivals(shop.book, shop.instances, [instance.rule for instance in instances])
        self._checked = {instance.rule.name: instance.rule for instance in instances}
        self._passed: Counter[str] = Counter()
        self._tried: set[tuple[Rule, str]] = set()  # forms, with the operator that each applied to
        self._cut: dict[str, list[tuple[int, Case]]] = {name: [] for name in self._checked}
        self._numbers = {name: shop.numbers(self._instances_of(name)) for name in self._checked}
        self._failed: dict[str, Counterexample] = {}
        self._obstacles: dict[Rule, str] = {}

    def results(self) -> list[RuleResult]:
        newest = newest_opset(self._instances)
        try:
            for opset, example in self._examples:
                if not example.has_subgraphs:
                    ends = range(1, len(example.nodes) + 1)  # only a case's last node is cut
                    self._try(
                        self._shop.bench(opset), [replace(example, nodes=example.nodes[:n]) for n in ends]
                    )
            for index, opset in enumerate(
                (newest, OLDER_OPSETS[0], _OLDEST_OPSET, newest, *OLDER_OPSETS[1:])
            ):
                unrefuted = [i for i in self._instances if i.rule.name not in self._failed]
                wanted = unrefuted if index < 2 else self._untried(unrefuted, by_operator=index == 3)
                if wanted:
                    bench = self._shop.bench(opset)
                    self._try(bench, list(self._cases(bench, wanted, harder=index >= 2)))
            for bench in map(self._shop.bench, self._shop.named_opsets(self._instances)):
                self._try(bench, list(self._cases(bench, self._instances, harder=False)))
            for opset, variants in self._variants().items():
                self._try(self._shop.bench(opset), variants)
        except LimitError:
            self._tried.clear()
            self._obstacles = {instance.rule: EXPLODED for instance in self._instances}
        return [self._result(name) for name in self._checked]

    def refutes(self, opset: int, case: Case) -> bool:
        self._try(self._shop.bench(opset), [case])
        return bool(self._failed)

    def _instances_of(self, name: str) -> list[Instance]:
        return [instance for instance in self._instances if instance.rule.name == name]

    def _variants(self) -> dict[int, list[Case]]:
        """The cases that were cut so far, with other attributes and with small changes, by opset."""
        cut = {name: cases for name, cases in self._cut.items() if cases and name not in self._failed}
        if not self._shop.is_thorough:
            return swept(self._shop, list(itertools.chain(*cut.values())))
        variants: dict[int, list[Case]] = {}
        for name, cases in cut.items():
            numbers, choices = self._numbers[name], self._shop.choices(name)
            for opset, changed in swept(self._shop, cases, numbers).items():
                variants.setdefault(opset, []).extend(changed)
            for opset, case in choices.choices(cases, k=_MUTANTS):
                variants.setdefault(opset, []).append(mutated(case, choices, numbers))
        return variants

    def _untried(self, instances: Sequence[Instance], by_operator: bool = False) -> list[Instance]:
        """To say that a slice may round is never wrong, so a form that says no more needs no trial."""
        tried = {rule for rule, _ in self._tried}

        def is_tried(instance: Instance) -> bool:
            members = instance.operators if by_operator else ()
            return instance.rule in tried and all((instance.rule, kind) in self._tried for kind in members)

        return [one for one in instances if not is_tried(one) and one.writes != {"t.rounds"}]

    def _result(self, name: str) -> RuleResult:
        instances = self._instances_of(name)
        result = RuleResult(name, self._checked[name].place.path, RuleVerdict.PASSED, self._passed[name])
        if found := self._failed.get(name):
            return replace(result, verdict=RuleVerdict.FAILED, detail=found.problem, counterexample=found)
        for instance in self._untried(instances) or instances * (not result.instances):
            detail = f"line {instance.rule.place.line}: {self._obstacles.get(instance.rule, UNMATCHED)}"
            return replace(result, verdict=RuleVerdict.NOT_EXERCISED, detail=detail)
        tried = {kind for rule, kind in self._tried if rule.name == name}
        nodes = [case.nodes[-1] for _, case in self._cut[name]]
        missed = missed_operators(instances, tried) + missed_operands(self._shop.book, instances, nodes)
        missed += missed_sizes(self._numbers[name])
        return replace(result, detail=f"slices match the whole{missed}")

    def _cases(self, bench: Bench, wanted: Sequence[Instance], harder: bool) -> Iterator[Case]:
        for rule, group in itertools.groupby(wanted, lambda instance: instance.rule):
            instances = list(group)
            count = max(_CASES // len(instances), _CASES_PER_OPERATOR)
            count *= _THOROUGH_EFFORT if harder or self._shop.is_thorough else 1
            choices = self._shop.choices(f"{bench.opset} {' '.join(map(str, rule.expressions))}")
            for instance in instances:
                yield from self._shop.cases(instance, bench, count, choices)

    def _try(self, bench: Bench, drawn: Sequence[Case]) -> None:
        drawn = sorted(drawn, key=lambda case: case.weight)
        cases, graph, services = batch(bench, drawn)
        originals = dict(zip(cases, drawn, strict=True))
        cases = [case for case in cases if case.nodes and is_valid(case, graph)]
        answers = self._ask(self._rules, services, graph, [case.nodes[-1] for case in cases])
        for case, (readings, applied) in zip(cases, answers, strict=True):
            node = case.nodes[-1]
            suspects = [name for name in self._checked if name in {rule.name for rule in applied}]
            if refuted := [name for name in suspects if name in self._failed]:
                for rule in applied:
                    self._obstacles.setdefault(
                        rule, f'it applies, but only beside "{refuted[0]}", which failed'
                    )
                continue
            outcomes = [self._compare(bench, case, facts) for facts in readings if suspects]
            if wrong := next((outcome for outcome in outcomes if not isinstance(outcome, bool)), None):
                for name in self._blamed(suspects, services, graph, node, readings, wrong[0]):
                    self._failed[name] = wrong[1]
                    self._shop.refuting[name] = bench.opset, originals[case]
            elif any(outcomes):
                self._passed.update(suspects)
                self._tried.update((rule, node.op.kind) for rule in applied)
                for name in suspects:
                    self._cut[name].append((bench.opset, originals[case]))
            else:
                for rule in applied if suspects else ():
                    self._obstacles.setdefault(rule, self._obstacle(node, readings[0], graph))

    def _ask(
        self, rules: Sequence[Rule], services: Services, graph: Graph, nodes: Sequence[Node]
    ) -> list[tuple[list[TileFacts], set[Rule]]]:
        """For each node, its facts and the rules that applied.

        Where built-in facts hide a user's, a second reading has the facts as the user stated them.
        """
        book = self._shop.book
        joint = ask_for_rows(book, rules, services, strict_watchdog(), graph, nodes)
        answers = [([facts_from(*rows)], applied) for rows, applied in joint]
        if any(not self._rivals.isdisjoint(applied) for _, applied in joint):
            unrivalled = [rule for rule in rules if rule not in self._rivals]
            own = ask_for_rows(book, unrivalled, services, strict_watchdog(), graph, nodes)
            for (readings, _), (rows, _), (own_rows, _) in zip(answers, joint, own, strict=True):
                if (facts := overruled(rows, own_rows)) not in readings:
                    readings.append(facts)
        return answers

    def _obstacle(self, node: Node, facts: TileFacts, graph: Graph) -> str:
        """Why a node that the rules matched was not cut."""
        if facts.tiled_axes or facts.regroups:
            return f"it applies, but ONNX Runtime ran no {node.op.kind} that could be cut; add an example"
        if graph.type_of(node.writes[0]).shape is None:
            return f"{node.op.kind} cannot be cut, as its shape is unknown; declare it with :like"
        signature = self._shop.book.signature(node.op.kind)
        slots = [p.name for p in signature.parameters if p.is_operand] if signature else []
        if lacking := ", ".join(slots[slot] for slot in facts.unaccounted if slot < len(slots)):
            return f"{node.op.kind} cannot be cut, as there is no fact for {lacking}"
        return f"{node.op.kind} cannot be cut, as no axis has a fact for every operand"

    def _compare(
        self, bench: Bench, case: Case, facts: TileFacts
    ) -> tuple[int | None, Counterexample] | bool:
        """The axis with a counterexample, or else whether anything could be compared."""
        node, tried = case.nodes[-1], False
        random = np.random.default_rng(self._shop.choices(f"{node.op.kind} {case.weight}").getrandbits(32))
        plan = [(Data.PLAIN, case.sizes), (Data.SPECIAL, case.sizes)]
        plan += [(Data.PLAIN, case.other_sizes(random)) for _ in range(3 if case.sizes else 0)]
        for data, sizes in plan if facts.tiled_axes or facts.regroups else ():
            if (values := bench.outcome(case, case.feeds(random, data, sizes))) is None:
                continue
            operands = [values[name] if name else None for name in node.inputs]
            results = [values[name] if name else None for name in node.outputs]
            outcomes: dict[int | None, Mismatch | bool] = {
                axis: _compare_axis(bench, node, operands, results, axis, tiled)
                for axis, tiled in facts.tiled_axes.items()
            }
            if facts.regroups:
                outcomes[None] = compare_order(values[node.inputs[0]], values[node.outputs[0]])
            elif facts.hiding and data is Data.PLAIN:
                outcomes[None] = compare_unhidden(bench.evaluator, node, operands, facts.hiding)
            for axis, outcome in outcomes.items():
                if isinstance(outcome, Mismatch):
                    shown = replace(case.graph(), types={name: type_of(values[name]) for name in node.writes})
                    problem = f"{node.op.kind}: {outcome.problem}"
                    return axis, Counterexample.of(problem, bench, shown, values, outcome.wanted, outcome.got)
                tried |= outcome
        return tried

    def _blamed(
        self,
        suspects: list[str],
        services: Services,
        graph: Graph,
        node: Node,
        readings: Sequence[TileFacts],
        axis: int | None,
    ) -> list[str]:
        """The rules without which the wrong fact goes away. Shared helpers are seldom the cause."""

        def fact(found: Sequence[TileFacts]) -> object:
            ends = found[0], found[-1]
            return [(one.regroups, one.hiding) if axis is None else one.tiled_axes.get(axis) for one in ends]

        def without(name: str) -> Sequence[TileFacts]:
            return self._ask([rule for rule in self._rules if rule.name != name], services, graph, [node])[0][
                0
            ]

        needed = [name for name in suspects if fact(without(name)) != fact(readings)] or suspects
        naming = {i.rule.name for i in self._instances if f"op.{node.op.kind}" in i.reads}
        return [name for name in needed if name in naming] or needed


def _compare_axis(
    bench: Bench,
    node: Node,
    operands: Sequence[Array | None],
    results: Sequence[Array | None],
    axis: int,
    tiled: TiledAxis,
) -> Mismatch | bool:
    if wrong := impossible_axis(operands, results, axis, tiled):
        return wrong
    if tiled.has_state:
        return compare_carried(bench.threaded, node, operands, results, axis, tiled)
    return compare_slices(bench.evaluator, node, operands, results, axis, tiled)
