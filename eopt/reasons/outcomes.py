"""What became of each of a user's rules, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from eopt.extract.decisions import Candidate, counted
from eopt.extract.select.choose import Offer, Selection, twin_of
from eopt.extraction import Extraction
from eopt.ir.egraph import Apply, EGraph, Firing
from eopt.ir.host.units import format_bytes, format_work
from eopt.reasons.expressions import expression, in_millionths, name_of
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
    found = list(_of_rewrites(extracted, plan, rewriting))
    found += _of_tile_rules(extracted, plan, tiling, blocked) if tiling else []
    stops = {name: stop for stop in job.watchdog.trace.stops for name in stop.rules or [r.name for r in own]}
    fired = {outcome.rule for outcome in found}
    for rule in (rule for rule in own if rule.name not in fired):
        if rule.name in stops:
            found.append(RuleOutcome(rule.name, "unknown", f"was left out, as {stops[rule.name]}"))
        elif rule not in rewriting and rule not in tiling:
            found.append(RuleOutcome(rule.name, "off", "did not run, as no rule reads what it states"))
    yield from found
    for rules, of_tiles in ((rewriting, False), (tiling, True)):
        if unfired := [rule for rule in rules if rule.name not in fired and rule.name not in stops]:
            yield from unfired_outcomes(extracted, unfired, of_tiles)


def _why_off(rule: Rule, extracted: Extraction) -> str:
    if not rule.labels.isdisjoint(extracted.job.settings.skip):
        return "is turned off by --skip"
    if rule.contract is Contract.OPT_IN:
        return "is opt-in, so it needs --enable"
    return "is turned off by --exact, as its contract is rounding"


def _of_rewrites(extracted: Extraction, plan: Candidate, rules: Sequence[Rule]) -> Iterator[RuleOutcome]:
    equating = {rule.name for rule in rules if "union" in rule.writes}
    by_rule: dict[str, list[tuple[Firing, Selection]]] = {}
    for selection in plan.selections or extracted.context.selections:
        for firing in selection.egraph.firings:
            by_rule.setdefault(firing.rule, []).append((firing, selection))
    for name, firings in by_rule.items():
        used = {
            (id(selection), f.number): (f, selection) for f, selection in firings if _is_taken(f, selection)
        }
        if name not in equating:
            yield RuleOutcome(name, "used", f"stated its fact of {counted(len(firings), 'tensor')}")
        elif not used:
            # Of the places where it had a chance, the largest says the most.
            firing, selection = max(firings, key=lambda pair: _chance(*pair))
            yield _unused(firing, selection, extracted)
        else:
            firing, selection = next(iter(used.values()))
            tensor = name_of(firing.number, selection.egraph)
            if plan.selections:
                yield RuleOutcome(name, "used", f"is in the result at {counted(len(used), 'tensor')}", tensor)
            else:
                detail = f"fired and was selected at {tensor}, but the plan as a whole lost to the input"
                yield RuleOutcome(name, "lost", detail, tensor)


def _offer_of(firing: Firing, selection: Selection) -> Offer | None:
    if firing.built is None or isinstance(firing.built, str):
        return None
    offers = selection.offers.get(firing.number, ())
    return next(
        (offer for offer in offers if offer.node and twin_of(offer.node) == twin_of(firing.built)), None
    )


def _is_taken(firing: Firing, selection: Selection) -> bool:
    if (index := selection.taken.get(firing.number)) is None:
        return False
    return firing.built is None or _offer_of(firing, selection) is selection.offers[firing.number][index]


def _chance(firing: Firing, selection: Selection) -> tuple[bool, bool, int]:
    size = sum(tensor.nbytes for tensor in selection.egraph.classes[firing.number].types)
    return not _why_dropped(firing, selection.egraph), firing.number in selection.taken, size


def _why_dropped(firing: Firing, egraph: EGraph) -> str:
    """The cause may lie in an operand that the rule built."""
    if firing.built is None or isinstance(firing.built, str):
        return firing.built or ""
    pending, seen = list(firing.built.children), set[int]()
    while pending:
        if (number := pending.pop()) not in seen and not (eclass := egraph.classes[number]).names:
            seen.add(number)
            if not eclass.nodes and not eclass.foldable:
                return next(iter(eclass.dropped), "one of its operands cannot be computed")
            pending += eclass.nodes[0].children if len(eclass.nodes) == 1 else ()
    return ""


def _unused(firing: Firing, selection: Selection, extracted: Extraction) -> RuleOutcome:
    egraph, number, meter = selection.egraph, firing.number, extracted.job.meter
    tensor = name_of(number, egraph)

    def outcome(kind: str, detail: str) -> RuleOutcome:
        return RuleOutcome(firing.rule, kind, f"fired at {tensor}{detail}", tensor)

    if cause := _why_dropped(firing, egraph):
        return outcome("dropped", f", but {cause}")
    if number not in selection.taken or not (offer := _offer_of(firing, selection)):
        return outcome("superseded", ", which the result does without")
    winner, rivals = selection.offers[number][selection.taken[number]], selection.offers[number]
    forced = selection.avoiding(frozenset((number, rival.node) for rival in rivals if rival is not offer))
    ours, theirs = (expression(own.node, egraph) for own in (offer, winner))
    if not _is_taken(firing, forced):
        banned = [kind for kind in _kinds_built(offer, egraph) if not meter.allows(kind)]
        cause = f"the cost model forbids {banned[0]}" if banned else f"{ours} needs that tensor itself"
        return outcome("dropped", f", but {cause}")
    added, spared = _price_beyond(forced, selection), _price_beyond(selection, forced)
    old, new = meter.usage(selection.graph), meter.usage(forced.graph)
    changes = [
        f"{show(abs(more))} {'more' if more > 0 else 'less'} {what}"
        for more, show, what in (
            (round(new.work - old.work), format_work, "time"),
            (new.stored_bytes - old.stored_bytes, format_bytes, "of weights"),
        )
        if more
    ]
    changes += [f"{counted(new.nodes - old.nodes, 'node')} more"] * (new.nodes > old.nodes)
    rival = "folding it" if winner.node is None else theirs
    prices = f"{in_millionths(added)} against {in_millionths(spared)} millionths of the score"
    return outcome(
        "lost", f" and lost: {ours} against {rival} costs {prices} ({', '.join(changes) or 'a tie'})"
    )


def _price_beyond(selection: Selection, other: Selection) -> float:
    """Of the e-nodes that the other selection does not take."""
    own = selection.taken.items() - other.taken.items()
    return sum(selection.offers[number][index].cost for number, index in sorted(own))


def _kinds_built(offer: Offer, egraph: EGraph) -> Iterator[str]:
    pending, seen = [offer.node], set[int]()
    while pending:
        if isinstance(node := pending.pop(), Apply):
            yield node.op.kind
        fresh = [n for n in (node.children if node else ()) if n not in seen and not egraph.classes[n].names]
        seen.update(fresh)
        pending += [inner for number in fresh for inner in egraph.classes[number].nodes]


def _of_tile_rules(
    extracted: Extraction, plan: Candidate, rules: Sequence[Rule], blocked: Sequence[Obstacle]
) -> Iterator[RuleOutcome]:
    job = extracted.job
    watchdog = job.watchdog.aside()
    cause = blocked[0].detail if blocked else "the best plan needs none there"
    tiled = {name for made in plan.decisions if made.kind in ("tiled", "sliced") for name in made.tensors}
    for _, node, applied in tile_rules_applied(extracted, job.book, needed_for(job.book, TILING), watchdog):
        for rule in (rule for rule in rules if rule in applied):
            if tiled.isdisjoint(node.writes):
                detail = f"stated its facts of {node.writes[0]}, but no tiles run through it: {cause}"
                yield RuleOutcome(rule.name, "lost", detail, node.writes[0])
            else:
                yield RuleOutcome(
                    rule.name, "used", f"lets tiles run through {node.writes[0]}", node.writes[0]
                )
