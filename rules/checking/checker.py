"""Sorts rules by what they claim, and checks each kind."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from eopt.ir.graph import Model
from eopt.rules.checking.cases import Case
from eopt.rules.checking.declarations import wrong_declarations
from eopt.rules.checking.equalities import EqualityCheck
from eopt.rules.checking.results import RuleResult, RuleVerdict
from eopt.rules.checking.tiling import TilingCheck
from eopt.rules.checking.workshop import Workshop
from eopt.rules.engine.program import REWRITING, TILING, needed_for
from eopt.rules.language.expand import bindings, expand
from eopt.rules.language.rulebook import Instance, Rule

# By rule, the models on which it must fire, and the near misses on which it must not.
Examples: TypeAlias = Mapping[str, Sequence[Model]]


def check(shop: Workshop, files: Collection[Path], examples: Examples) -> Iterator[RuleResult]:
    """One result for each named rule in `files`, and one for each declaration there that is wrong.

    A file that adds to another's family or relation also answers for what the other's rules then do.
    """
    book = shop.book
    yield from wrong_declarations(shop, files, _cases(examples, examples))
    others = {
        name: [m for m in members if m.place.path not in files] for name, members in book.families.items()
    }
    before = replace(book, families=others)
    known = {(rule, tuple(choice.values())) for rule in book.rules for choice in bindings(before, rule)}
    chosen = [i for i in shop.instances if i.rule.place.path in files or (i.rule, i.operators) not in known]
    for instance in chosen:  # reading has only validated a user's files
        expand(
            book,
            instance.rule,
            dict(zip(dict(instance.rule.families), instance.operators, strict=True)),
            checked=True,
        )
    names = [rule.name for rule in book.rules if rule.place.path in files]
    yield from check_instances(shop, chosen, examples, names)


def check_instances(
    shop: Workshop, chosen: Sequence[Instance], examples: Examples, names: Iterable[str] = ()
) -> Iterator[RuleResult]:
    """One result for each of the `names`, each chosen rule, and each rewrite that uses their facts."""
    book = shop.book
    rewriting = set(needed_for(book, REWRITING))
    named: dict[str, list[Instance]] = {name: [] for name in names}
    concerned = _concerned(shop, chosen, rewriting)
    if shop.is_thorough:
        shop.favour(chosen, concerned)
    for instance in concerned:
        named.setdefault(instance.rule.name, []).append(instance)
    tiling = set(needed_for(book, TILING)) - rewriting
    tiling |= {rule for rule in book.rules if not TILING.isdisjoint(rule.writes)}
    of_tiles: dict[str, RuleResult] = {}
    for name, instances in named.items():
        results = []
        if merging := [instance for instance in instances if "union" in instance.writes]:
            results.append(EqualityCheck(shop, merging, _cases(examples, [name])).result())
        if any(instance.rule in tiling for instance in instances):
            if not of_tiles:
                stating = [
                    instance for group in named.values() for instance in group if instance.rule in tiling
                ]
                cases = _cases(examples, dict.fromkeys(instance.rule.name for instance in stating))
                of_tiles = {result.name: result for result in TilingCheck(shop, stating, cases).results()}
            results.append(of_tiles[name])
        file = next(rule.place.path for rule in book.rules if rule.name == name)
        results = results or [_untestable(name, file, instances, rewriting)]
        yield min(results, key=lambda result: list(RuleVerdict).index(result.verdict))


def refutes(shop: Workshop, name: str, opset: int, case: Case) -> bool:
    """Whether this one case shows the rule to be wrong."""
    instances = [instance for instance in shop.instances if instance.rule.name == name]
    if merging := [instance for instance in instances if "union" in instance.writes]:
        return EqualityCheck(shop, merging, ()).refutes(opset, case)
    return TilingCheck(shop, instances, ()).refutes(opset, case)


def _cases(examples: Examples, names: Iterable[str]) -> list[tuple[int, Case]]:
    models = [model for name in names for model in examples.get(name, ())]
    return [(model.opsets.get("", 0), case) for model in models if (case := Case.of(model.graph))]


def _concerned(shop: Workshop, given: Iterable[Instance], rewriting: Collection[Rule]) -> list[Instance]:
    chosen = set(map(id, given))
    # Tiling facts need no such search: a node is cut by whatever all the rules say of it.
    while True:
        stated = {head for i in shop.instances if id(i) in chosen for head in _stated(i)}
        readers = {id(i) for i in shop.instances if i.rule in rewriting and not stated.isdisjoint(i.reads)}
        if readers <= chosen:
            return [instance for instance in shop.instances if id(instance) in chosen]
        chosen |= readers


def _stated(instance: Instance) -> set[str]:
    return {head for head in instance.writes if head.startswith("t.")}


def _untestable(
    name: str, file: Path, instances: Sequence[Instance], rewriting: Collection[Rule]
) -> RuleResult:
    if not instances:
        return RuleResult(name, file, RuleVerdict.NOT_EXERCISED, detail="its families hold no known operator")
    if not any(instance.rule in rewriting for instance in instances):
        return RuleResult(name, file, RuleVerdict.NOT_EXERCISED, detail="no rewrite or tiling uses its facts")
    if any(not REWRITING.isdisjoint(instance.rule.writes) for instance in instances):
        return RuleResult(name, file, RuleVerdict.FACTS_ONLY, detail="a permission, with no equality to run")
    return RuleResult(
        name, file, RuleVerdict.FACTS_ONLY, detail="helper facts, tested through the rules that use them"
    )
