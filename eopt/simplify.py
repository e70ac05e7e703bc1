"""Saturates and selects every graph of a model, the innermost first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TypeAlias

from eopt.cost_models import FlopsCost
from eopt.cost_models.operators import load_of
from eopt.extract.prices import Prices
from eopt.extract.select.choose import Chooser, Selection
from eopt.ir.amplifiers import ahead_of_amplifiers, weights_to_leave_computed
from eopt.ir.errors import OptionError
from eopt.ir.folding import ConstantFolder
from eopt.ir.graph import Function, Graph, Model, Node
from eopt.ir.onnx.inlining import kind_of
from eopt.job import Job
from eopt.rules.engine.saturate import Saturator
from eopt.rules.language.rulebook import Rule

# A fold holds its operands and its result, and a copy of each on the way in and out of the runtime.
_COPIES_IN_A_FOLD = 4

# A graph as the rules got it, with its frozen nodes and the tensors whose bits must be kept.
Saturated: TypeAlias = tuple[Graph, set[Node], set[str]]


class Simplifier:
    """Gathers, over all the graphs, which tensors the rules let the planner store or recompute."""

    def __init__(self, job: Job, rules: Sequence[Rule], scratch: Path) -> None:
        """Folded weights wait in the `scratch` folder."""
        self.before = job.progress.stats.before = job.meter.usage(job.whole)
        score: object = job.meter.cost.score(self.before)
        if not isinstance(score, Real) or math.isnan(score):
            raise OptionError(f"{type(job.meter.cost).__name__}.score gave {score!r}, which is no number")
        if job.given_meter is not job.meter:
            job.progress.stats.before = job.given_meter.repriced(self.before, job.whole, job.meter)
        self._job, self.names, prices = job, job.model.names(), Prices.around(self.before, job.meter)
        largest_fold = job.watchdog.limits.memory_bytes // _COPIES_IN_A_FOLD
        self.folder = ConstantFolder(
            job.services.evaluator, scratch / "folded", largest_fold, self._has_time_for
        )
        self._saturator = Saturator(job.book, rules, job.services, job.watchdog)
        # In a function's body, a rule that builds a call could make the function call itself.
        local = set(map(kind_of, job.model.functions))
        inner = [rule for rule in rules if not local or local.isdisjoint(job.book.operators_named(rule))]
        self._body_saturator = replace(self._saturator, rules=inner)
        self._chooser = Chooser(job.meter, prices, self.folder, self.names, job.settings.effort)
        self.selections: list[Selection] = []
        self.saturated: list[Saturated] = []

    def _has_time_for(self, node: Node, graph: Graph) -> bool:
        load = load_of(node.op, graph.types_of(node.inputs), graph.types_of(node.outputs))
        if FlopsCost().work(load) < self._job.watchdog.seconds_left * 1e9:
            return True
        self._job.watchdog.reached("time", "while folding constants, so some are left to the runtime")
        return False

    def model(self) -> Model:
        model = self._job.model
        # A function may be called from anywhere.
        amplified = bool(model.functions) and any(map(self._keep_bits, model.roots))
        functions = [self._function(function, amplified) for function in model.functions]
        inner_amplifier = any(self._keep_bits(function.body) for function in model.functions)
        graph = self._graph(model.graph, inner_amplifier, self._saturator)
        opsets = self._imports(model.opsets, graph, *(function.body for function in functions))
        return replace(model, graph=graph, functions=functions, opsets=opsets)

    def _function(self, function: Function, all_bits: bool) -> Function:
        if function.opsets.get("") != self._job.model.opsets.get(""):
            return function
        body = self._graph(function.body, all_bits, self._body_saturator)
        return replace(function, body=body, opsets=self._imports(function.opsets, body))

    def _imports(self, opsets: Mapping[str, int], *graphs: Graph) -> dict[str, int]:
        """With the domains that users' rules brought in."""
        used = {node.op.domain for graph in graphs for part in graph.walk() for node in part.nodes}
        known = self._job.services.opsets
        return {**opsets, **{name: known[name] for name in sorted(used - opsets.keys()) if name in known}}

    def _keep_bits(self, graph: Graph, all_bits: bool = False) -> set[str]:
        return ahead_of_amplifiers(graph, self._job.settings.target, all_bits)

    def _graph(self, graph: Graph, all_bits: bool, saturator: Saturator) -> Graph:
        graph = graph.pruned()
        keep_bits = self._keep_bits(graph, all_bits)
        if any(node.op.graphs for node in graph.nodes):
            nodes = [
                node.with_graphs(
                    partial(self._graph, all_bits=not keep_bits.isdisjoint(node.writes), saturator=saturator)
                )
                for node in graph.nodes
            ]
            graph = replace(graph, nodes=nodes)
        if not graph.nodes:
            return graph
        frozen = self._job.settings.target.frozen(graph, self._job.settings.exact)
        if len(saturator.rules) == len(self._saturator.rules):
            self.saturated.append((graph, frozen, keep_bits))
        with self._job.progress.stage("saturate"):
            egraph = saturator.saturate(graph, frozen, keep_bits)
        if egraph is None:
            return graph
        computed = weights_to_leave_computed(graph, self._job.settings.target, keep_bits)
        egraph = egraph.without_folding(computed)
        with self._job.progress.stage("select"):
            self.selections.append(self._chooser.choose(egraph, graph, self._job.watchdog.seconds_left / 2))
        return self.selections[-1].graph
