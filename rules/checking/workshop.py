"""What the checks of all rules share: a bench for each opset, and a supply of random cases."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
from onnx import defs

from eopt.ir.graph import Evaluator, Graph, Op
from eopt.ir.onnx.attribute_values import are_odd
from eopt.ir.onnx.forms import schema_of
from eopt.ir.onnx.schemas import LEGACY
from eopt.ir.ops import traits
from eopt.ir.ops.drafts import Misfit
from eopt.rules.checking.cases import Bench, Case
from eopt.rules.checking.generate import CaseGenerator
from eopt.rules.checking.landmarks import Number
from eopt.rules.checking.mutate import with_symbols
from eopt.rules.checking.patterns import Pattern, Patterns
from eopt.rules.checking.results import case_prefix
from eopt.rules.engine.mirror import Services
from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.operators import POSITIONAL_OPSET, kinds_in, standard_names
from eopt.rules.language.rulebook import Contract, Instance, Rulebook
from eopt.rules.language.terms import Call, table_name

# Between these, most operators changed their form or their meaning.
OLDER_OPSETS = 13, 18, 11, 21

_FIRST_OPSET = 7  # that the runtime has kernels for
_OPSET = table_name("eopt/opset-of")
_ATTEMPTS_PER_CASE = 6
_MOST_OPSETS_AHEAD = 20


class Workshop:
    """It `is_thorough` where few rules are checked, so that each can have several times the effort."""

    def __init__(
        self,
        book: Rulebook,
        evaluator_for: Callable[[Mapping[str, int]], Evaluator],
        seed: int,
        is_thorough: bool,
    ) -> None:
        self.book, self._seed, self.is_thorough = book, seed, is_thorough
        self.bench = cache(lambda opset: Bench(book, opset, evaluator_for))
        self.instances = [
            expand(book, rule, choice) for rule in book.rules for choice in bindings(book, rule)
        ]
        self._patterns = Patterns(self.instances)
        self.refuting: dict[str, tuple[int, Case]] = {}  # by rule, the opset and case on which it failed

    @cached_property
    def latest_opset(self) -> int:
        """The newest that both onnx and the runtime know, where an operator has all its attributes."""
        zero = [np.zeros(1, np.float32)]
        opsets = range(defs.onnx_opset_version(), POSITIONAL_OPSET, -1)
        running = (opset for opset in opsets if self.bench(opset).evaluator.run(Op("Relu"), zero, [True]))
        return next(running, POSITIONAL_OPSET)

    def favour(self, *groups: Iterable[Instance]) -> None:
        """Where several rules state a fact, most cases will take it from these, the first group first."""
        self._patterns.favoured = [{instance.rule for instance in group} for group in groups]

    def numbers(self, instances: Iterable[Instance]) -> list[Number]:
        """Those in these rules, and in the definitions and some helpers that they use."""
        return list(dict.fromkeys(n for pattern in self._of_forms(instances) for n in pattern.numbers))

    def named_opsets(self, instances: Sequence[Instance]) -> list[int]:
        """Those that only just meet a guard on the opset."""
        asking = [instance for instance in instances if _OPSET in instance.reads]
        edges = {
            int(edge)
            for pattern in self._of_forms(asking)
            for unknown in pattern.guards.unknowns
            if isinstance(unknown, Call) and unknown.head == _OPSET
            for edge in pattern.guards.edges(unknown, as_float=False)
        }
        return [opset for opset in sorted(edges) if _FIRST_OPSET <= opset <= self.latest_opset]

    def _of_forms(self, instances: Iterable[Instance]) -> list[Pattern]:
        forms = {instance.rule: instance for instance in instances}.values()
        return [self._patterns.of(form, self.choices(form.rule.name)) for form in forms]

    def choices(self, name: str) -> random.Random:
        """Each rule has a stream of its own, so that a new rule leaves the cases of the others alone."""
        return random.Random(f"{self._seed} {name}")

    def cases(self, instance: Instance, bench: Bench, count: int, choices: random.Random) -> list[Case]:
        """Up to `count` valid cases in the form of the instance's left side."""
        cases: list[Case] = []
        exact = instance.rule.contract is Contract.EXACT and "union" in instance.writes
        per_pattern = max(2, count // 10)  # one takes longer to unfold than a case to draw
        for attempt in range(count * _ATTEMPTS_PER_CASE if _exist_at(instance.reads, bench.opset) else 0):
            if attempt == 0 or (attempt % per_pattern == 0 and self._patterns.has_choices(instance)):
                pattern = self._patterns.of(instance, choices)
            with contextlib.suppress(Misfit):
                case = (builder := CaseGenerator(self.book, bench, pattern, choices, exact)).case()
                is_symbolic = choices.random() < (0.9 if builder.needs_symbols else 0.25)
                cases.append(with_symbols(case, choices) if is_symbolic else case)
            if len(cases) == count:
                break
        return cases


def is_in_force(op: Op, opset: int) -> bool:
    schema = schema_of(op, {"": opset})
    return schema is not None and not schema.deprecated and not op.get(LEGACY)


def _exist_at(tables: Iterable[str], opset: int) -> bool:
    return all(defs.has(kind, opset) for kind in standard_names().intersection(kinds_in(tables)))


def newest_opset(instances: Sequence[Instance]) -> int:
    """The usual one, or the first that has all the operators of some instance."""
    opsets = range(POSITIONAL_OPSET, POSITIONAL_OPSET + _MOST_OPSETS_AHEAD)

    def first_opset(instance: Instance) -> int:
        return next(opset for opset in opsets if _exist_at(instance.reads | instance.writes, opset))

    return min(map(first_opset, instances))


def batch(bench: Bench, cases: Sequence[Case]) -> tuple[list[Case], Graph, Services]:
    """The cases under names of their own, with operators as inference left them, and as one graph."""
    named = [case if case.has_subgraphs else case.prefixed(case_prefix(i)) for i, case in enumerate(cases)]
    graph, services = bench.typed(named)
    typed = [replace(case, nodes=[graph.producers[node.writes[0]] for node in case.nodes]) for case in named]
    return typed, graph, services


def is_valid(case: Case, graph: Graph) -> bool:
    """Whether inference accepts every standard node. The runtime lets some others through, or crashes."""
    if any(node.op.kind in traits.ON_CONTAINERS for node in case.nodes):  # inference gives those no type
        return True
    if any(not node.op.domain and are_odd(node.op.kind, dict(node.op.attributes)) for node in case.nodes):
        return False  # no rule would see it in a model
    known = (node for node in case.nodes if not node.op.domain or node.op.kind in traits.CONTRIBUTED)
    return all(graph.type_of(node.writes[0]).dtype for node in known)
