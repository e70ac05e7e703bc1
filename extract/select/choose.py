"""Prices every e-node by the cost model, selects one a class, and computes the folds that it chose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from eopt.cost_models.meter import Meter, Workpiece, Works
from eopt.extract.prices import Prices
from eopt.extract.select import Choice, Problem, select
from eopt.extract.select.rebuild import rebuild
from eopt.extract.select.recipes import folded_at_load, recipes_of
from eopt.extract.tuning import NOVELTY
from eopt.ir.egraph import OMITTED, Apply, EGraph, ENode, Stored
from eopt.ir.folding import ConstantFolder
from eopt.ir.graph import UNKNOWN, Graph, Names
from eopt.ir.ops import traits

Avoided: TypeAlias = frozenset[tuple[int, ENode | None]]


@dataclass(frozen=True)
class Offer:
    """One way to get a class; `node` is None for storing it."""

    node: ENode | None
    cost: float


@dataclass(frozen=True)
class Selection:
    """The chosen graph, what the rules allow for its tensors, and what else was on offer."""

    graph: Graph
    foldable: frozenset[str]
    recomputable: frozenset[str]
    folded: tuple[str, ...]
    egraph: EGraph
    class_of: Mapping[str, int]
    offers: Mapping[int, list[Offer]]
    taken: Mapping[int, int]
    avoiding: Callable[[Avoided], Selection]
    """Selects again, without these e-nodes of these classes wherever there is another way."""


@dataclass(frozen=True)
class Chooser:
    meter: Meter
    prices: Prices
    folder: ConstantFolder
    names: Names
    effort: int

    def choose(self, egraph: EGraph, original: Graph, seconds: float) -> Selection:
        return self._choose(egraph, original, seconds, {}, frozenset())

    def _choose(
        self, egraph: EGraph, original: Graph, seconds: float, values: dict[int, ENode], avoided: Avoided
    ) -> Selection:
        """`values` gathers the folds, so that selecting again computes none twice."""
        recipes = recipes_of(egraph)
        roots = [egraph.class_of[name] for name in original.outputs]
        failed: set[int] = set()
        while True:
            offers = self._offers(egraph, recipes, failed, roots)
            choices: list[list[Choice]] = [[] for _ in egraph.classes]
            for number, some in offers.items():
                choices[number] = [
                    Choice(offer.cost, offer.node.children if offer.node else ()) for offer in some
                ]
            forbidden = [
                (number, index)
                for number, some in offers.items()
                for index, offer in enumerate(some)
                if isinstance(offer.node, Apply) and not self.meter.allows(offer.node.op.kind)
            ]
            fine = (
                sum(offer.cost for some in offers.values() for offer in some) if avoided or forbidden else 0
            )
            for number, index in forbidden:  # dearer than all that is merely avoided
                cost, children = choices[number][index]
                choices[number][index] = Choice(cost + (2 + len(avoided)) * fine, children)
            for number, unwanted in avoided:
                index = [offer.node for offer in offers[number]].index(unwanted)
                cost, children = choices[number][index]
                choices[number][index] = Choice(cost + fine, children)
            start = dict.fromkeys(offers, 0) if egraph.keeps_input else None
            taken = select(
                Problem(choices, roots),
                effort=self.effort,
                start=start,
                seconds=seconds,
                quickly=bool(avoided),
            )
            nodes = {number: offers[number][index].node for number, index in taken.items()}
            to_fold = [number for number, node in nodes.items() if node is None]
            values |= self._fold(egraph, [n for n in to_fold if n not in values], recipes, original)
            if values.keys() >= set(to_fold):
                break
            failed.update(set(to_fold) - values.keys())
        chosen = {number: node or values[number] for number, node in nodes.items()}
        graph, name_of = rebuild(egraph, chosen, original, self.names)
        return Selection(
            graph,
            frozenset(name for number, name in name_of.items() if egraph.classes[number].foldable),
            frozenset(name for number, name in name_of.items() if egraph.classes[number].recomputable),
            tuple(name_of[number] for number in sorted(to_fold)),
            egraph,
            {name: number for number, name in name_of.items()},
            offers,
            taken,
            partial(self._choose, egraph, original, seconds, values),
        )

    def _offers(
        self, egraph: EGraph, recipes: Mapping[int, ENode], failed: Collection[int], roots: Iterable[int]
    ) -> dict[int, list[Offer]]:
        """For the classes that the roots can reach."""
        offers: dict[int, list[Offer]] = {}
        at_load = folded_at_load(recipes, self.meter.target) if self.meter.target.optimizes else set()
        pending = list(roots)
        while pending:
            if (number := pending.pop()) in offers:
                continue
            eclass = egraph.classes[number]
            distinct: dict[object, ENode] = {}
            for node in eclass.nodes:
                distinct.setdefault(twin_of(node), node)
            offers[number] = [
                Offer(node, self._cost(egraph, number, node, at_load)) for node in distinct.values()
            ]
            if eclass.foldable and Stored not in distinct and number not in failed:
                tensor = eclass.types[0]
                if tensor.constant or (number in recipes and tensor.nbytes <= self.folder.max_bytes):
                    offers[number].append(Offer(None, tensor.nbytes * self.prices.stored_byte))
            pending += [child for node in distinct.values() for child in node.children]
        return offers

    def _cost(self, egraph: EGraph, number: int, node: ENode, at_load: Collection[int]) -> float:
        prices, classes = self.prices, egraph.classes
        if isinstance(node, Stored):
            return node.constant.nbytes * prices.stored_byte
        if not isinstance(node, Apply):
            return 0
        inputs = tuple([UNKNOWN if o == OMITTED else classes[o].types[0] for o in node.operands])
        works = self.meter.works(Workpiece(node.op, inputs, classes[number].types))
        growth = 0
        if self.meter.target.folds(node.op) and all(child in at_load for child in node.children):
            works = np.full_like(works, self.meter.cost.ns_per_node)
            made = sum(t.nbytes for t in classes[number].types)
            growth = max(made - sum(t.nbytes for t in inputs), 0)
            if growth and any(isinstance(other, Stored) for other in classes[number].nodes):
                growth = made  # widened at load, a narrow weight takes more than the wide one would
        elif node.op.kind in traits.READS_SHAPE and isinstance(classes[node.operands[0]].nodes[0], Apply):
            # Asking a computed tensor for its shape keeps it alive, whole and unfused.
            read = self.meter.bytes_of(inputs[0])
            works = self.meter.times(0 * read, read)
        elif (
            node.op.name == "Gather"
            and node.operands[0] not in at_load
            and classes[node.operands[0]].foldable
        ):
            # No tile can hide a dequantized table from a look-up, which needs all of it at once.
            growth = inputs[0].nbytes
        inner = [part for body in node.op.graphs for part in body.walk()]
        weights = sum(constant.nbytes for part in inner for constant in part.constants.values())
        count = 1 + sum(len(part.nodes) for part in inner) + (0 if node.origin else NOVELTY)
        for body in node.op.graphs:
            works = works + self.meter.usage(body).range_work
        held = weights * prices.stored_byte + growth * prices.loaded_byte
        # Work on weights alone is the planner's to weigh, as it sees what storing them does to the memory.
        on_weights = classes[number].foldable
        work = prices.work * float(works[0]) if on_weights else prices.for_work(works, _mean)
        return work + count * prices.node + held

    def _fold(
        self, egraph: EGraph, wanted: Iterable[int], recipes: Mapping[int, ENode], original: Graph
    ) -> dict[int, ENode]:
        known = {number: egraph.classes[number].types[0].constant for number in wanted}
        needed: dict[int, ENode] = {}
        pending = [number for number, constant in known.items() if constant is None]
        while pending:
            if (number := pending.pop()) not in needed:
                needed[number] = recipes[number]
                pending += recipes[number].children
        if needed:
            recipe, name_of = rebuild(egraph, needed, replace(original, outputs=()), self.names.copy())
            large = {name_of[number]: number for number, constant in known.items() if constant is None}
            known |= {large[name]: value for name, value in self.folder.compute(recipe, large).items()}
        return {number: Stored(constant) for number, constant in known.items() if constant is not None}


def twin_of(node: ENode) -> object:
    """Commuted twins cost the same. Only the first is offered, as fusions look for the input's order."""
    if isinstance(node, Apply):
        return node.op, *sorted(node.operands)
    return Stored if isinstance(node, Stored) else node


def _mean(works: Works) -> float:
    return float(works.sum()) / len(works)
