"""Runs both sides of a claim on several kinds of data, and looks for a difference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Graph, Node, Op
from eopt.ir.ops.random_data import Data, converted, is_float, type_of
from eopt.ir.shapes import dims
from eopt.rules.checking import agreement
from eopt.rules.checking.cases import Bench, Case, TooLarge, Values
from eopt.rules.checking.claims import Claim
from eopt.rules.checking.landmarks import Number
from eopt.rules.checking.pointed import pointed_feeds
from eopt.rules.checking.results import Counterexample
from eopt.rules.checking.undefined import is_hazardous, rounds_coarsely
from eopt.rules.language.rulebook import Contract

_NUDGES = 4


@dataclass(frozen=True)
class Trial:
    """One run of a case: every tensor's value, at these sizes."""

    values: Values
    sizes: Mapping[str, int]
    may_overflow: bool = False  # or underflow, on either side, which then proves nothing


def trials(
    bench: Bench, case: Case, random: np.random.Generator, exact: bool, numbers: Sequence[Number]
) -> Iterator[Trial]:
    """Other rounding may overflow where the original does not, so only integers go to its extremes."""
    if not exact and any(rounds_coarsely(node.op) for node in case.nodes):
        return
    plan = [(data, case.sizes) for data in Data]
    plan += [(Data.PLAIN, case.other_sizes(random)) for _ in range(4 if case.sizes else 0)]
    for data, sizes in plan if case.inputs else plan[:1]:
        feeds = case.feeds(random, data, sizes)
        if data is Data.EXTREME and not exact and any(map(is_float, feeds.values())):
            continue
        values = bench.outcome(case, feeds)
        if values is None and data is Data.EXTREME and any(x.dtype.kind in "iu" for x in feeds.values()):
            values = bench.outcome(case, {name: _as_divisor(feed) for name, feed in feeds.items()})
        if values is not None:
            yield Trial(values, sizes)
        elif data is Data.PLAIN and sizes is case.sizes:
            return
    for feeds in pointed_feeds(case, random, numbers):
        if (values := bench.outcome(case, feeds)) is not None:
            yield Trial(values, case.sizes, may_overflow=not exact)


def _as_divisor(array: Array) -> Array:
    """One zero among the divisors would keep all the other integers from being tried."""
    return np.where(array == 0, np.ones_like(array), array) if array.dtype.kind in "iu" else array


def _is_out_of_range(array: Array) -> bool:
    """Whether it overflowed, or is so near zero that it has lost bits."""
    if array.dtype.kind != "f":
        return is_float(array) and not np.isfinite(array).all()
    is_subnormal = (array != 0) & (np.abs(array) < np.finfo(array.dtype).tiny)
    return bool((is_subnormal | ~np.isfinite(array)).any())


def _are_alike(claim: Claim, values: Values) -> bool:
    return not agreement.layout_difference(values[claim.left], values[claim.right])


class Judge:
    """Decides the claims about one case."""

    def __init__(self, bench: Bench, case: Case, contract: Contract, seed: int, numbers: Sequence[Number]):
        self._bench, self._case, self._contract = bench, case, contract
        self._random = np.random.default_rng(seed)
        self._trials = list(trials(bench, case, self._random, contract is Contract.EXACT, numbers))

    def refute(self, claim: Claim) -> Counterexample | bool:
        """A counterexample, or else whether the claim could be tried at all."""
        tried = False
        for trial in self._trials:
            if (values := self._extended(claim, trial.values, trial.sizes)) is None:
                continue
            try:
                stuck = self._bench.run(claim.nodes, values)
            except TooLarge:
                break
            if stuck and is_hazardous(stuck.op, [values.get(name) for name in stuck.inputs]):
                continue
            if not stuck and self._bench.is_open(claim.nodes, values) and _are_alike(claim, values):
                continue
            if trial.may_overflow and any(map(_is_out_of_range, values.values())):
                continue
            tried = True
            if problem := self._problem(claim, trial, values, stuck):
                wanted, got = values.get(claim.left, np.empty(0)), values.get(claim.right)
                return Counterexample.of(
                    problem, self._bench, self._shown(claim, values, wanted), values, wanted, got
                )
        return tried

    def _extended(self, claim: Claim, known: Values, sizes: Mapping[str, int]) -> Values | None:
        values = known | {name: constant.array() for name, constant in claim.constants.items()}
        for name, tensor in claim.sizes.items():
            if any(symbol.name not in sizes for item in tensor.items or () for symbol in dims.symbols(item)):
                return None
            items = [dims.evaluate(item, sizes) for item in tensor.items or ()]
            values[name] = converted(items, tensor.dtype).reshape(tensor.sizes)
        return values

    def _problem(self, claim: Claim, trial: Trial, values: Values, stuck: Node | None) -> str:
        if stuck:
            types = ", ".join(f"{values[name].dtype}{list(values[name].shape)}" for name in stuck.reads)
            return f"the rule makes a {stuck.op.kind} of {types}, which does not run"
        wanted, got = values[claim.left], values[claim.right]
        if problem := agreement.layout_difference(wanted, got):
            return problem
        if self._contract is Contract.OPT_IN or agreement.same_bits(wanted, got):
            return ""
        operands = [trial.values[name] for name in (*self._case.inputs, *self._case.constants)]
        is_close = agreement.same_but_rounding(wanted, got, operands)
        if self._contract is Contract.EXACT:
            return (
                "the bits differ, which `:contract rounding` would allow" if is_close else "the values differ"
            )
        if is_close or agreement.same_but_rounding(wanted, got, operands, self._nudged(claim.left, trial)):
            return ""
        return "the values differ by more than rounding"

    def _nudged(self, name: str, trial: Trial) -> Sequence[Array]:
        results = []
        for _ in range(_NUDGES):
            leaves = (*self._case.inputs, *self._case.constants)
            values = {leaf: agreement.nudge(trial.values[leaf], self._random) for leaf in leaves}
            with contextlib.suppress(TooLarge):
                self._bench.run(self._case.nodes, values)
            if name in values and values[name].shape == trial.values[name].shape:
                results.append(values[name])
        return results

    def _shown(self, claim: Claim, values: Values, wanted: Array) -> Graph:
        """The case cut down to the claim, with both sides as its outputs."""
        spelled = {name: values[name] for name in claim.sizes}
        graph = replace(self._case, constants={**self._case.constants, **spelled}).graph()
        sides = {"original": claim.left, "rewritten": claim.right}
        nodes = [*graph.nodes, *claim.nodes]
        computed = {name for node in nodes for name in node.writes}
        names = {name: f"stored{index}" for index, name in enumerate(claim.constants)}
        names |= {name: f"new{i}" for i, name in enumerate(n for node in claim.nodes for n in node.writes)}
        names |= {name: side for side, name in sides.items() if name in computed}
        nodes += [Node(Op("Identity"), (n,), (side,)) for side, n in sides.items() if names.get(n) != side]
        graph = replace(
            graph,
            nodes=[node.renamed(names) for node in nodes],
            outputs=tuple(sides),
            constants={**graph.constants, **{names[name]: value for name, value in claim.constants.items()}},
            types={side: type_of(values.get(name, wanted)) for side, name in sides.items()},
        ).pruned()
        return replace(graph, inputs=tuple(name for name in graph.inputs if name in graph.consumers))
