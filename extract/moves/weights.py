"""Tensors made from weights alone: kept in memory for good, or made again on every run.

Selection has stored those that shrink the file. Each that is left is larger than its source.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from eopt.cost_models.meter import Works, with_more_work
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate, Decision
from eopt.extract.disjoint import components
from eopt.extract.moves.branch import Branch
from eopt.extract.tuning import LEAN_PARTS, WEIGHT_SIZES_TRIED
from eopt.ir.graph import Graph, Node


def keep_weights(branch: Branch) -> Sequence[Candidate]:
    """Goes on from each set of weights that may be worth keeping."""
    space, goal, start, best = branch.space, branch.goal, branch.start, branch.best
    weights = space.once((Weights, start), lambda: Weights(start.planned, space.context))

    def keeping(kept: frozenset[Derivation]) -> Candidate:
        def build() -> Candidate:
            graph, decisions = weights.keeping(kept)
            return space.candidate(start, graph, decisions) if decisions else start

        return space.once((keep_weights, start, kept), build)

    def rank(change: _Change, live: int) -> float:
        usage = start.usage
        if change.loaded < 0 and -change.loaded >= weights.growth_at_load:
            # With nothing left to fold, the copies and the spike that folding caused go too.
            left = usage.loaded_bytes + change.loaded
            usage = replace(
                usage, copied_bytes=min(usage.copied_bytes, left), spike_bytes=min(usage.spike_bytes, left)
            )
        changed = replace(
            usage,
            loaded_bytes=usage.loaded_bytes + change.loaded,
            stored_bytes=usage.stored_bytes + change.stored,
            folding_bytes=max(usage.folding_bytes + change.folding, 0),
            peak_bytes=live,
            working_bytes=space.context.meter.working_bytes(live, live),
        )
        return goal.rank(with_more_work(changed, change.works))

    others = weights.promising(rank) if goal.budget is None else [frozenset[Derivation]()]
    for kept in dict.fromkeys([weights.as_written(), *others]):
        best = branch.best_from(keeping(kept), best)
    assert best
    if goal.budget is not None and weights.derivations:
        # What a lean plan leaves of the budget goes to weights that then need no work.
        lean = replace(branch, goal=replace(goal, budget=goal.budget // LEAN_PARTS), best=None)
        fitting = [c for c in (*lean.go_on(keeping(frozenset())), best) if goal.need(c.usage) <= goal.budget]
        rooms = [goal.room_for_weights(candidate.usage) for candidate in fitting]
        for kept in dict.fromkeys(map(weights.filling, sorted({*rooms[:1], *rooms[-2:]}))):
            best = branch.best_from(keeping(kept), best)
    return [best]


@dataclass(frozen=True, eq=False)
class Derivation:
    """Connected nodes that read only weights. `at_load` says that the runtime would fold them.

    Their `inner` bytes are those of the tensors on the way to the results.
    """

    nodes: tuple[Node, ...]
    results: tuple[str, ...]
    growth: int
    largest: int
    works: Works
    at_load: bool
    inner: int

    @property
    def work(self) -> float:
        return float(self.works[0])


class _Change(NamedTuple):
    """In bytes and work, from the graph as it is written."""

    loaded: int = 0
    stored: int = 0
    folding: int = 0
    works: Works | float = 0

    def keeping(self, derivation: Derivation, sign: int = 1) -> _Change:
        growth, at_load = sign * derivation.growth, derivation.at_load
        return _Change(
            self.loaded + growth,
            self.stored + growth * (not at_load),
            self.folding + sign * derivation.inner * at_load,
            self.works - sign * derivation.works,
        )


class Weights:
    def __init__(self, graph: Graph, context: PlanningContext) -> None:
        self._graph, self._context = graph, context
        self._folded, self._read_through = context.target.folded(graph), context.target.read_through(graph)
        found = (self._derivation(nodes) for nodes in _connected(graph, context))
        # Keeping the first saves the most work for a byte.
        self.derivations = sorted((d for d in found if d and d.growth > 0), key=lambda d: -d.work / d.growth)
        self.growth_at_load = sum(d.growth for d in self.derivations if d.at_load)

    def _derivation(self, nodes: Sequence[Node]) -> Derivation | None:
        graph, context, members = self._graph, self._context, set(nodes)
        made = [name for node in nodes for name in node.writes]
        readers = {name: [r for r in graph.consumers.get(name, ()) if r not in members] for name in made}
        results = tuple(name for name in made if readers[name] or name in graph.outputs)
        at_load = self._folded.issuperset(results)
        if at_load:
            roots = [node for node in nodes if all(name in graph.constants for name in node.reads)]
            pinnable = all(context.target.can_pin(node, graph, context) for node in roots)
            has_choice = pinnable and all(map(context.may_recompute, nodes))
        else:
            sizes = [tensor.nbytes for tensor in graph.types_of(made)]
            has_choice = context.foldable.issuperset(results) and max(sizes) <= context.folder.max_bytes
        if not has_choice:
            return None
        sources = {name for node in nodes for name in node.reads if name in graph.constants}
        freed = sum(
            graph.constants[name].nbytes for name in sources if members.issuperset(graph.consumers[name])
        )
        sizes = [tensor.nbytes for tensor in graph.types_of(results)]
        uses = max((len(readers[name]) for name in results), default=1) if not at_load else 1
        meter, works = context.meter, np.zeros(context.meter.columns)
        for node in (node for node in nodes if self._read_through.isdisjoint(node.writes)):
            works += uses * meter.works(meter.workpiece(node, graph))
        for name in results:
            for reader in (reader for reader in readers[name] if name in reader.inputs):
                works += meter.unpacking_works(reader, reader.inputs.index(name), graph)
        growth, inner = sum(sizes) - freed, sum(t.nbytes for t in graph.types_of(made)) - sum(sizes)
        live = (graph.type_of(name).nbytes for name in results if name not in self._read_through)
        return Derivation(tuple(nodes), results, growth, max(live, default=0), works, at_load, inner)

    def as_written(self) -> frozenset[Derivation]:
        return frozenset(derivation for derivation in self.derivations if derivation.at_load)

    def promising(self, rank: Callable[[_Change, int], float]) -> Iterator[frozenset[Derivation]]:
        """The best sets to keep, if tiling can hide what the others take while they are live, and if not.

        `rank` also takes the bytes that are live.
        """
        sizes = sorted({d.largest for d in self.derivations}, reverse=True)[:WEIGHT_SIZES_TRIED]
        for caps in ([(sizes[0], 0)], [(size, size) for size in (*sizes, 0)]) if sizes else ():
            options = (option for cap, live in caps for option in self._prefixes(cap, live, rank))
            _, cap, count = min(options)
            free = [derivation for derivation in self.derivations if derivation.largest <= cap]
            yield frozenset(self.derivations).difference(free[count:])

    def _prefixes(
        self, cap: int, live: int, rank: Callable[[_Change, int], float]
    ) -> Iterator[tuple[float, int, int]]:
        """Keeps all that are larger than `cap`, and one more of the others each time."""
        free = [d for d in self.derivations if d.largest <= cap]
        change = _Change()
        for derivation in self.derivations:
            if derivation.at_load == (derivation.largest <= cap):
                change = change.keeping(derivation, -1 if derivation.at_load else 1)
        for count, derivation in enumerate(free):
            yield rank(change, live), cap, count
            change = change.keeping(derivation)
        yield rank(change, 0), cap, len(free)

    def filling(self, room: float) -> frozenset[Derivation]:
        """The set to keep that saves the most work within `room` bytes."""
        kept = []
        for derivation in self.derivations:
            if derivation.growth <= room:
                kept.append(derivation)
                room -= derivation.growth
        return frozenset(kept)

    def keeping(self, kept: Collection[Derivation]) -> tuple[Graph, list[Decision]]:
        graph = self._graph
        to_store = [d for d in self.derivations if d in kept and not d.at_load]
        to_pin = [d for d in self.derivations if d not in kept and d.at_load]
        if not to_store and not to_pin:
            return graph, []
        values = self._context.folder.compute(graph, dict.fromkeys(n for d in to_store for n in d.results))
        stored = [d for d in to_store if all(name in values for name in d.results)]
        gone = {node for d in stored for node in d.nodes}
        pinned = {
            node for d in to_pin for node in d.nodes if all(name in graph.constants for name in node.reads)
        }
        nodes = [
            replace(node, pinned=True) if node in pinned else node for node in graph.nodes if node not in gone
        ]
        constants = {**graph.constants, **{name: values[name] for d in stored for name in d.results}}
        decisions = [Decision("stored", d.results, "is kept as a weight", -d.growth, -d.work) for d in stored]
        decisions += [
            Decision("unfolded", d.results, "is made on each run, not at load", d.growth, d.work)
            for d in to_pin
        ]
        return replace(graph, nodes=nodes, constants=constants).pruned(), decisions


def _connected(graph: Graph, context: PlanningContext) -> list[list[Node]]:
    frozen = context.target.frozen(graph, context.exact)
    known, nodes = set(graph.constants), []
    for node in graph.nodes:
        allowed = context.may_recompute(node) or not context.foldable.isdisjoint(node.writes)
        if allowed and node.reads and known.issuperset(node.reads) and node not in frozen:
            known.update(node.writes)
            nodes.append(node)
    producers = graph.producers
    return components(
        nodes, ((producers[name], node) for node in nodes for name in node.reads if name in producers)
    )
