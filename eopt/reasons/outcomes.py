"""What became of each of a user's rules, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from eopt.extract.decisions import Candidate
from eopt.extraction import Extraction
from eopt.ir.tiles import tile_graphs
from eopt.reasons.fired import fired_outcomes
from eopt.reasons.unfired import tile_rules_applied, unfired_outcomes
from eopt.rules.engine.program import REWRITING, TILING, needed_for
from eopt.rules.language.rulebook import Contract, Rule
from eopt.stats import RULE_OUTCOMES, Diagnosis, Obstacle, RuleOutcome


def rule_outcomes(extracted: Extraction, plan: Candidate, diagnosis: Diagnosis | None) -> list[RuleOutcome]:
    """One for each name: that of the form that got furthest."""
    best: dict[str, RuleOutcome] = {}
    blocked = [own for own in (diagnosis.obstacles if diagnosis else ()) if own.move in ("tile", "all")]
    for found in sorted(
        _outcomes(extracted, plan, blocked), key=lambda found: RULE_OUTCOMES.index(found.outcome)
    ):
        best.setdefault(found.rule, found)
    return list(best.values())


def _outcomes(extracted: Extraction, plan: Candidate, blocked: Sequence[Obstacle]) -> Iterator[RuleOutcome]:
    job, book = extracted.job, extracted.job.book
    for rule in book.switched_off:
        if not rule.built_in:
            yield RuleOutcome(rule.name, "off", _why_off(rule, extracted))
    if not (own := [rule for rule in book.rules if not rule.built_in]):
        return
    rewriting, tiling = ([r for r in needed_for(book, goals) if r in own] for goals in (REWRITING, TILING))
    found = [*fired_outcomes(extracted, plan), *_of_tile_rules(extracted, plan, tiling, blocked)]
    yield from found
    stated = {outcome.rule for outcome in found if outcome.outcome == "stated"}
    settled = {outcome.rule for outcome in found if outcome.outcome != "stated"}
    stops = {name: stop for stop in job.watchdog.trace.stops for name in stop.rules or [r.name for r in own]}
    unfired = []
    for rule in own:
        if rule.name in settled or (rule.name in stated and rule.writes.isdisjoint({"union", *TILING})):
            continue
        if rule.name in stops:
            yield RuleOutcome(rule.name, "unknown", f"was left out, as {stops[rule.name]}")
        elif rule in rewriting or rule in tiling:
            unfired.append(rule)
        else:
            yield RuleOutcome(rule.name, "off", "did not run, as no rule reads what it states")
    yield from unfired_outcomes(extracted, [rule for rule in unfired if rule in rewriting], of_tiles=False)
    yield from unfired_outcomes(extracted, [rule for rule in unfired if rule not in rewriting], of_tiles=True)


def _why_off(rule: Rule, extracted: Extraction) -> str:
    if not rule.labels.isdisjoint(extracted.job.settings.skip):
        return "is turned off by --skip"
    if rule.contract is Contract.OPT_IN:
        return "is opt-in, so it needs --enable"
    return "is turned off by --exact, as its contract is rounding"


def _of_tile_rules(
    extracted: Extraction, plan: Candidate, rules: Sequence[Rule], blocked: Sequence[Obstacle]
) -> Iterator[RuleOutcome]:
    if not rules:
        return
    book, watchdog = extracted.job.book, extracted.job.watchdog.aside()
    cause = blocked[0].detail if blocked else "the best plan needs none there"
    tiled = {name for made in plan.decisions if made.kind in ("tiled", "sliced") for name in made.tensors}
    bodies = (body for graph in plan.graph.walk() for node in graph.nodes for body in tile_graphs(node))
    tiled.update(node.origin for body in bodies for graph in body.walk() for node in graph.nodes)
    for _, node, applied in tile_rules_applied(extracted, book, needed_for(book, TILING), watchdog):
        name = node.writes[0]
        for rule in (rule for rule in rules if rule in applied):
            if rule.writes.isdisjoint(TILING):
                yield RuleOutcome(rule.name, "stated", f"stated a fact of {name}", name)
            elif tiled.isdisjoint((node.origin, *node.writes)):
                detail = f"stated its facts of {name}, but no tiles run through it: {cause}"
                yield RuleOutcome(rule.name, "lost", detail, name)
            else:
                yield RuleOutcome(rule.name, "used", f"lets tiles run through {name}", name)
