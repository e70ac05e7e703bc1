"""Whether what a user's rule built in the e-graph is in the result, and else what it lost to."""

from __future__ import annotations

from collections.abc import Iterator

from eopt.extract.decisions import Candidate, counted
from eopt.extract.select.choose import Offer, Selection, twin_of
from eopt.extraction import Extraction
from eopt.ir.egraph import Apply, EGraph, ENode, Firing, Given, Pick
from eopt.ir.host.units import format_bytes, format_work
from eopt.reasons.expressions import expression, in_millionths, name_of
from eopt.stats import RuleOutcome


def fired_outcomes(extracted: Extraction, plan: Candidate) -> Iterator[RuleOutcome]:
    """A name may have two: one for the facts that it stated, and one for its equations."""
    by_rule: dict[tuple[str, bool], list[tuple[Firing, Selection]]] = {}
    for selection in plan.selections or extracted.context.selections:
        for firing in selection.egraph.firings:
            by_rule.setdefault((firing.rule, firing.equates), []).append((firing, selection))
    for (name, equates), firings in by_rule.items():
        # Where it built something new, the model's own e-node is what it matched, or built the way back.
        novel = {(id(own), f.number) for f, own in firings if _is_novel(f, own)}
        firings = [
            (f, own)
            for f, own in firings
            if (id(own), f.number) not in novel or not (f.built and _is_given(f.built, f.number, own))
        ]
        used = {(id(own), f.number): name_of(f.number, own.egraph) for f, own in firings if _is_used(f, own)}
        tensor = next(iter(used.values()), None)
        if not equates:
            yield RuleOutcome(name, "stated", f"stated a fact {counted(len(firings), 'time')}")
        elif not used:
            # Of the places where it had a chance, the largest says the most.
            yield _unused(*max(firings, key=lambda pair: _chance(*pair)), extracted)
        elif plan.selections:
            yield RuleOutcome(name, "used", f"is in the result at {counted(len(used), 'tensor')}", tensor)
        else:
            detail = f"fired and was selected at {tensor}, but the plan as a whole lost to the input"
            yield RuleOutcome(name, "lost", detail, tensor)


def _is_novel(firing: Firing, selection: Selection) -> bool:
    """Once a rule has merged a tensor with its operand, it matches again and builds what reads itself."""
    if isinstance(firing.built, str):
        return len(selection.egraph.classes[firing.number].names) == 1
    return firing.built is not None and not _is_given(firing.built, firing.number, selection)


def _is_given(node: ENode | str | None, number: int, selection: Selection) -> bool:
    """Whether the model itself gets this class so."""
    classes = selection.egraph.classes
    match node:
        case None | str():
            return False
        case Apply():
            twins = (own for own in classes[number].nodes if twin_of(own) == twin_of(node))
            return any(isinstance(own, Apply) and own.origin for own in twins)
        case Pick(bundle):
            return any(isinstance(own, Apply) and own.origin for own in classes[bundle].nodes)
    return isinstance(node, Given) or len(classes[number].nodes) == 1


def _is_used(firing: Firing, selection: Selection) -> bool:
    """The result must differ from the model there: by another e-node, or by tensors that merged."""
    if not _is_taken(firing, selection):
        return False
    number = firing.number
    node = selection.offers[number][selection.taken[number]].node
    return len(selection.egraph.classes[number].names) > 1 or not _is_given(node, number, selection)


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
    if _is_taken(firing, selection):
        return outcome("superseded", ", but gave only what the model has already")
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
