"""Prices every e-node by the cost model, selects one a class, and computes the folds that it chose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from eopt.cost_models import Usage
from eopt.cost_models.meter import Meter
from eopt.cost_models.operators import Load, load_of
from eopt.extract.rebuild import rebuild
from eopt.extract.selection import Choice, Problem, select
from eopt.ir.egraph import OMITTED, Apply, EGraph, ENode, Stored
from eopt.ir.folding import Folder
from eopt.ir.graph import UNKNOWN, Graph, Names

# Among choices that the objective rates alike, this much of work and of size decides.
_TIE_BREAK = 1e-5
# A node that a rule made is dearer by this share, so the input's form, which runtimes know, wins a tie.
_NOVELTY = 1e-3

Avoided: TypeAlias = frozenset[tuple[int, ENode]]


@dataclass(frozen=True)
class Prices:
    """The objective's slope: what one more nanosecond, stored byte or node costs.

    A `loaded_byte` is one that the runtime computes at load and keeps.
    """

    work: float
    stored_byte: float
    node: float
    loaded_byte: float

    @staticmethod
    def around(usage: Usage, meter: Meter) -> Prices:
        # Planning may remove most of the working memory, so a stored byte is priced as if it had.
        base = replace(usage, peak_bytes=0, working_bytes=0)
        score = meter.cost.score
        file = int(meter.cost.file_bytes(usage))
        work, size, nodes = usage.work / 100 + 1, file // 100 + 1, usage.nodes // 100 + 1
        steps = (
            (work, replace(base, work=base.work + work, flops=int(base.flops * 1.01))),
            (
                size,
                replace(base, stored_bytes=base.stored_bytes + size, loaded_bytes=base.loaded_bytes + size),
            ),
            (
                nodes,
                replace(
                    base,
                    nodes=base.nodes + nodes,
                    node_bytes=base.node_bytes + nodes * meter.runtime.bytes_per_node,
                ),
            ),
            (size, replace(base, loaded_bytes=base.loaded_bytes + size)),
        )
        per_work, per_byte, per_node, per_loaded_byte = (
            max(score(moved) - score(base), 0) / step for step, moved in steps
        )
        scale = _TIE_BREAK * (per_work * work + per_byte * size + per_node * nodes or 1)
        tie_byte = scale / size
        tie_node = tie_byte * meter.cost.file_bytes_per_node
        return Prices(per_work + scale / work, per_byte + tie_byte, per_node + tie_node, per_loaded_byte)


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
    offers: Mapping[int, list[Offer]]
    taken: Mapping[int, int]
    avoiding: Callable[[Avoided], Selection]
    """Selects again, without these e-nodes of these classes wherever there is another way."""


class Chooser:
    def __init__(self, meter: Meter, prices: Prices, folder: Folder, names: Names, effort: int) -> None:
        self._meter, self._prices, self._folder, self._names, self._effort = (
            meter,
            prices,
            folder,
            names,
            effort,
        )

    def choose(self, egraph: EGraph, original: Graph, seconds: float) -> Selection:
        return self._choose(egraph, original, seconds, {}, frozenset())

    def _choose(
        self, egraph: EGraph, original: Graph, seconds: float, values: dict[int, ENode], avoided: Avoided
    ) -> Selection:
        """`values` gathers the folds, so that selecting again computes none twice."""
        recipes = _recipes(egraph)
        roots = [egraph.class_of[name] for name in original.outputs]
        failed: set[int] = set()
        while True:
            offers = self._offers(egraph, recipes, failed, roots)
            choices: list[list[Choice]] = [[] for _ in egraph.classes]
            for number, some in offers.items():
                choices[number] = [
                    Choice(offer.cost, offer.node.children if offer.node else ()) for offer in some
                ]
            fine = sum(offer.cost for some in offers.values() for offer in some) if avoided else 0
            for number, unwanted in avoided:
                index = [offer.node for offer in offers[number]].index(unwanted)
                choices[number][index] = Choice(offers[number][index].cost + fine, unwanted.children)
            start = dict.fromkeys(offers, 0) if egraph.keeps_input else None
            taken = select(Problem(choices, roots), effort=self._effort, start=start, seconds=seconds)
            nodes = {number: offers[number][index].node for number, index in taken.items()}
            to_fold = [number for number, node in nodes.items() if node is None]
            values |= self._fold(egraph, [n for n in to_fold if n not in values], recipes, original)
            if values.keys() >= set(to_fold):
                break
            failed.update(set(to_fold) - values.keys())
        chosen = {number: node or values[number] for number, node in nodes.items()}
        graph, name_of = rebuild(egraph, chosen, original, self._names)
        return Selection(
            graph,
            frozenset(name for number, name in name_of.items() if egraph.classes[number].foldable),
            frozenset(name for number, name in name_of.items() if egraph.classes[number].recomputable),
            tuple(name_of[number] for number in sorted(to_fold)),
            egraph,
            offers,
            taken,
            partial(self._choose, egraph, original, seconds, values),
        )

    def _offers(
        self, egraph: EGraph, recipes: Mapping[int, ENode], failed: Collection[int], roots: Iterable[int]
    ) -> dict[int, list[Offer]]:
        """For the classes that the roots can reach."""
        offers: dict[int, list[Offer]] = {}
        at_load = _folded_at_load(recipes) if self._meter.runtime.optimizes else set()
        pending = list(roots)
        while pending:
            if (number := pending.pop()) in offers:
                continue
            eclass = egraph.classes[number]
            distinct: dict[object, ENode] = {}
            for node in eclass.nodes:
                # Commuted twins cost the same, and the runtime's fusions look for the input's order.
                twin = (node.op, *sorted(node.operands)) if isinstance(node, Apply) else type(node)
                distinct.setdefault(twin if isinstance(node, Apply | Stored) else node, node)
            offers[number] = [
                Offer(node, self._cost(egraph, number, node, at_load)) for node in distinct.values()
            ]
            if eclass.foldable and Stored not in distinct and number not in failed:
                tensor = eclass.types[0]
                if tensor.constant or (number in recipes and tensor.nbytes <= self._folder.max_bytes):
                    offers[number].append(Offer(None, tensor.nbytes * self._prices.stored_byte))
            pending += [child for node in distinct.values() for child in node.children]
        return offers

    def _cost(self, egraph: EGraph, number: int, node: ENode, at_load: Collection[int]) -> float:
        prices, classes = self._prices, egraph.classes
        if isinstance(node, Stored):
            return node.constant.nbytes * prices.stored_byte
        if not isinstance(node, Apply):
            return 0
        inputs = tuple([UNKNOWN if o == OMITTED else classes[o].types[0] for o in node.operands])
        load = load_of(node.op, inputs, classes[number].types)
        growth = 0
        if node.op.name != "DequantizeLinear" and all(child in at_load for child in node.children):
            load = Load(0, 0, 0)
            growth = max(sum(t.nbytes for t in classes[number].types) - sum(t.nbytes for t in inputs), 0)
        elif node.op.name in ("Shape", "Size") and isinstance(classes[node.operands[0]].nodes[0], Apply):
            # Asking a computed tensor for its shape keeps it alive, whole and unfused.
            load = Load(0, 0, inputs[0].nbytes)
        elif (
            node.op.name == "Gather"
            and node.operands[0] not in at_load
            and classes[node.operands[0]].foldable
        ):
            # No tile can hide a dequantized table from a look-up, which needs all of it at once.
            growth = inputs[0].nbytes
        inner = [part for body in node.op.graphs for part in body.walk()]
        weights = sum(constant.nbytes for part in inner for constant in part.constants.values())
        count = 1 + sum(len(part.nodes) for part in inner) + (0 if node.origin else _NOVELTY)
        work = self._meter.cost.work(load) + sum(self._meter.usage(body).work for body in node.op.graphs)
        held = weights * prices.stored_byte + growth * prices.loaded_byte
        return work * prices.work + count * prices.node + held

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
            recipe, name_of = rebuild(egraph, needed, replace(original, outputs=()), self._names.copy())
            large = {name_of[number]: number for number, constant in known.items() if constant is None}
            known |= {large[name]: value for name, value in self._folder.compute(recipe, large).items()}
        return {number: Stored(constant) for number, constant in known.items() if constant is not None}


def _recipes(egraph: EGraph) -> dict[int, ENode]:
    """A way to compute each constant class from stored ones, operands before their readers."""
    recipes: dict[int, ENode] = {}
    pending = []
    for number, eclass in enumerate(egraph.classes):
        stored = next((node for node in eclass.nodes if isinstance(node, Stored)), None)
        if stored or (eclass.foldable and eclass.types[0].constant):
            recipes[number] = stored or Stored(eclass.types[0].constant)  # type: ignore[arg-type]
        elif eclass.foldable or len(eclass.types) > 1:
            pending.append(number)
    while pending:
        for number in pending:
            for node in egraph.classes[number].nodes:
                if node.children and all(child in recipes for child in node.children):
                    recipes[number] = node
                    break
        if len(pending) == len(pending := [number for number in pending if number not in recipes]):
            break
    return recipes


def _folded_at_load(recipes: Mapping[int, ENode]) -> set[int]:
    folded: set[int] = set()
    for number, node in recipes.items():
        if folded.issuperset(node.children) and not (
            isinstance(node, Apply) and node.op.name == "DequantizeLinear"
        ):
            folded.add(number)
    return folded
