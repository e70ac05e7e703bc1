"""Sorts rules by what they claim, and checks each kind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from eopt.ir.graph import Evaluator, Model
from eopt.rules.checking.cases import Case
from eopt.rules.checking.equalities import EqualityCheck
from eopt.rules.checking.results import RuleResult, Verdict
from eopt.rules.checking.tiling import TilingCheck
from eopt.rules.checking.workshop import Workshop
from eopt.rules.engine.program import REWRITING, TILING, needed_for
from eopt.rules.language.expand import bindings
from eopt.rules.language.rulebook import Rulebook
from eopt.rules.language.terms import Instance


def check(
    book: Rulebook,
    files: Collection[Path],
    examples: Mapping[str, Sequence[Model]],
    evaluator_for: Callable[[Mapping[str, int]], Evaluator],
    seed: int,
) -> Iterator[RuleResult]:
    """One result for each named rule in `files`. `examples` has the models on which each must fire.

    A file that adds an operator to a family also answers for what other files' rules do with it.
    """
    shop = Workshop(book, evaluator_for, seed)
    named: dict[str, list[Instance]] = {rule.name: [] for rule in book.rules if rule.place.path in files}
    for instance in _concerned(shop, files):
        named.setdefault(instance.rule.name, []).append(instance)
    tiling = set(needed_for(shop.instances, TILING)) - set(needed_for(shop.instances, REWRITING))
    tiling |= {instance.rule for instance in shop.instances if not TILING.isdisjoint(instance.writes)}
    of_tiles: dict[str, RuleResult] = {}
    for name, instances in named.items():
        results = []
        if merging := [instance for instance in instances if "union" in instance.writes]:
            cases = [
                (m.opsets.get("", 0), case) for m in examples.get(name, ()) if (case := Case.of(m.graph))
            ]
            results.append(EqualityCheck(shop, merging, cases).result())
        if any(instance.rule in tiling for instance in instances):
            if not of_tiles:
                stating = [
                    instance for group in named.values() for instance in group if instance.rule in tiling
                ]
                of_tiles = {result.name: result for result in TilingCheck(shop, stating).results()}
            results.append(of_tiles[name])
        file = next(rule.place.path for rule in book.rules if rule.name == name)
        yield min(
            results or [_untestable(name, file, instances)], key=lambda r: list(Verdict).index(r.verdict)
        )


def _concerned(shop: Workshop, files: Collection[Path]) -> list[Instance]:
    book = shop.book
    others = {
        name: [m for m in members if m.place.path not in files] for name, members in book.families.items()
    }
    before = replace(book, families=others)
    known = {(rule, tuple(choice.values())) for rule in book.rules for choice in bindings(before, rule)}
    return [i for i in shop.instances if i.rule.place.path in files or (i.rule, i.operators) not in known]


def _untestable(name: str, file: Path, instances: Sequence[Instance]) -> RuleResult:
    if not instances:
        return RuleResult(name, file, Verdict.NOT_EXERCISED, detail="its families hold no known operator")
    if any(not REWRITING.isdisjoint(instance.writes) for instance in instances):
        return RuleResult(name, file, Verdict.FACTS_ONLY, detail="a permission, with no equality to run")
    return RuleResult(
        name, file, Verdict.FACTS_ONLY, detail="helper facts, tested through the rules that use them"
    )
