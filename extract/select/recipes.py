"""How each constant class of an e-graph could be computed ahead of time."""

from __future__ import annotations

from collections.abc import Mapping

from eopt.ir.egraph import Apply, EGraph, ENode, Stored
from eopt.ir.targets.target import Target


def recipes_of(egraph: EGraph) -> dict[int, ENode]:
    """A way to compute each constant class from stored ones, operands before their readers."""
    recipes: dict[int, ENode] = {}
    pending = []
    for number, eclass in enumerate(egraph.classes):
        stored = next((node for node in eclass.nodes if isinstance(node, Stored)), None)
        if stored:
            recipes[number] = stored
        elif eclass.foldable and (known := eclass.types[0].constant):
            recipes[number] = Stored(known)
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


def folded_at_load(recipes: Mapping[int, ENode], target: Target) -> set[int]:
    """The constant classes that the runtime computes once."""
    folded: set[int] = set()
    for number, node in recipes.items():
        if folded.issuperset(node.children) and (not isinstance(node, Apply) or target.folds(node.op)):
            folded.add(number)
    return folded
