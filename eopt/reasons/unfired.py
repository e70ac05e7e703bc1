"""Finds out how far a user's rule got that never fired, by running the rules again beside its probes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from eopt.extraction import Extraction
from eopt.ir.egraph import Apply, EGraph
from eopt.ir.graph import Graph, Node
from eopt.reasons.expressions import name_of, small_value, written
from eopt.rules.engine.program import REWRITING, TILING, missing_at, needed_for
from eopt.rules.engine.saturate import Saturator
from eopt.rules.engine.tile_facts import ask, worth_asking
from eopt.rules.engine.watchdog import Watchdog
from eopt.rules.language.probes import (
    LETS,
    OPERATORS,
    PATTERN,
    RuleProbe,
    operators_in,
    pattern_of,
    probes_of,
    probing,
)
from eopt.rules.language.rulebook import Contract, Rule, Rulebook
from eopt.rules.language.sorts import PRIMITIVES
from eopt.rules.language.syntax import Form, walk
from eopt.stats import RuleOutcome

_SPELLED_DEPTH = 3


@dataclass(frozen=True)
class Sighting:
    """A tensor at which a probe matched, and how that is computed."""

    tensor: str | None
    expression: str
    keeps_bits: bool = False


def unfired_outcomes(extracted: Extraction, rules: Sequence[Rule], of_tiles: bool) -> Iterator[RuleOutcome]:
    """One for each of these forms of rules, which are all about tiles or all about the e-graph."""
    if not rules:
        return
    job, present = extracted.job, _kinds_seen(extracted, of_tiles)
    book, probes = probing(job.book), dict[Rule, list[RuleProbe]]()
    for rule in rules:
        named = operators_in(book, rule, pattern) if (pattern := pattern_of(book, rule)) else []
        if absent := next((kinds for kinds in named if present.isdisjoint(kinds)), None):
            listed = ", ".join(absent[:3]) + " or their kin" * (len(absent) > 3)
            where = "simplified model has no large" if of_tiles else "model has no"
            yield RuleOutcome(rule.name, "absent", f"never matched: the {where} {listed}")
        else:
            probes[rule] = probes_of(book, rule)
    if not probes:
        return
    watchdog = job.watchdog.aside()
    added = {probe.rule: rule for rule, chain in probes.items() for probe in chain}
    seen = dict((_among_nodes if of_tiles else _in_egraphs)(extracted, book, added, watchdog))
    cut_short = {name for stop in watchdog.trace.stops for name in stop.rules or [r.name for r in added]}
    for rule, chain in probes.items():
        passed = [probe for probe in chain if probe.rule.name in seen]
        failed = next(iter(chain[chain.index(passed[-1]) + 1 :] if passed else chain), None)
        if failed and failed.rule.name in cut_short:
            yield RuleOutcome(
                rule.name, "unknown", "did not fire, and a limit ended the search for the cause"
            )
        else:
            yield _outcome(rule, failed, seen[passed[-1].rule.name] if passed else None, extracted)


def _outcome(
    rule: Rule, failed: RuleProbe | None, last: Sighting | None, extracted: Extraction
) -> RuleOutcome:
    tensor = last.tensor if last else None
    at = ""
    if last and tensor:  # a node that was withdrawn can no longer be spelled out
        at = f" at {tensor}" + f" = {last.expression}" * (not last.expression.startswith(f"{tensor}:"))
    if failed and failed.step == PATTERN and last:
        detail = (
            f"never matched. It comes closest{at}, where an attribute or an operand differs. "
            "Without `...`, what a pattern leaves out must have its default"
        )
        return RuleOutcome(rule.name, "unmatched", detail, tensor)
    if failed and failed.step in (OPERATORS, PATTERN):
        return RuleOutcome(rule.name, "unmatched", f"never matched: {_unjoined(rule, extracted)}")
    if failed:
        guard = (
            "its :let, in which a term has no value" if failed.step == LETS else f"the guard {failed.step}"
        )
        return RuleOutcome(rule.name, "guarded", f"stopped by {guard}{at}", tensor)
    book, opset = extracted.job.book, extracted.context.opset
    built = filter(book.signature, book.heads([*(rule.sides or ())[1:], *rule.actions]))
    if missing := missing_at(opset, built):
        detail = f"matched{at}, but opset {opset} has no {', '.join(missing)}; see --opset"
        return RuleOutcome(rule.name, "dropped", detail, tensor)
    if last and last.keeps_bits and rule.contract is Contract.ROUNDING:
        cause = "its contract is rounding, and a quantizer or an oscillator depends on these bits"
    elif book.heads([*(rule.sides or ())[1:], *rule.actions]) & {*book.tables, *PRIMITIVES} - rule.writes:
        cause = "what it builds asks for a property or a number that has no value there"
    else:
        return RuleOutcome(
            rule.name, "superseded", f"matched{at}, but a rule with :subsume came first", tensor
        )
    return RuleOutcome(rule.name, "guarded", f"matched{at}, but {cause}", tensor)


def _unjoined(rule: Rule, extracted: Extraction) -> str:
    book = extracted.job.book
    named = operators_in(book, rule, pattern) if (pattern := pattern_of(book, rule)) else []
    frozen = {node.op.kind for _, nodes, _ in extracted.saturated for node in nodes}
    if closed := sorted(frozen.intersection(kind for kinds in named for kind in kinds)):
        return f"the model's {closed[0]} must reach the runtime as it is, so no rule may look inside"
    if len(named) == 1 and pattern and sum(isinstance(item, Form) for item in walk(pattern)) == 1:
        return "no node fits it; rules never match one that is random, odd, or not as it is declared"
    return "the model has its operators, but no one graph joins them as its pattern does"


def _kinds_seen(extracted: Extraction, of_tiles: bool) -> set[str]:
    if of_tiles:
        return {node.op.kind for graph in extracted.simplified.walk() for node in worth_asking(graph)}
    classes = (eclass for found in extracted.context.selections for eclass in found.egraph.classes)
    made = {node.op.kind for eclass in classes for node in eclass.nodes if isinstance(node, Apply)}
    return made.union(node.op.kind for graph, _, _ in extracted.saturated for node in graph.nodes)


def _in_egraphs(
    extracted: Extraction, book: Rulebook, probes: Mapping[Rule, Rule], watchdog: Watchdog
) -> Iterator[tuple[str, Sighting]]:
    rules = [*probes, *needed_for(book, REWRITING)]  # so that they see what others will withdraw
    saturator = Saturator(book, rules, extracted.job.services, watchdog)
    named = {probe.name: rule for probe, rule in probes.items()}
    for graph, frozen, keep_bits in extracted.saturated:
        if not (egraph := saturator.saturate(graph, frozen, keep_bits)):
            continue
        # The model's own tensors come first.
        first = {firing.rule: firing.number for firing in sorted(egraph.firings, key=lambda f: -f.number)}
        for name in first.keys() & named.keys():
            pattern, names = pattern_of(book, named[name]), egraph.classes[first[name]].names
            kinds = operators_in(book, named[name], pattern) if pattern else []
            text = _spelled(first[name], egraph, {kind for some in kinds for kind in some}, _SPELLED_DEPTH)
            tensor = name_of(first[name], egraph) if pattern else None
            yield name, Sighting(tensor, text, not keep_bits.isdisjoint(names or keep_bits))


def _spelled(number: int, egraph: EGraph, kinds: Collection[str], depth: int) -> str:
    """A class by its nodes of these kinds, and any other operand with its type, which guards ask about."""
    eclass = egraph.classes[number]
    node = next((node for node in eclass.nodes if isinstance(node, Apply) and node.op.kind in kinds), None)
    if node and depth:
        return written(node, lambda operand: _spelled(operand, egraph, kinds, depth - 1))
    typed = f"{eclass.names[0]}: {eclass.types[0]}" if eclass.names else name_of(number, egraph)
    return small_value(number, egraph) or typed


def _among_nodes(
    extracted: Extraction, book: Rulebook, probes: Mapping[Rule, Rule], watchdog: Watchdog
) -> Iterator[tuple[str, Sighting]]:
    for graph, node, applied in tile_rules_applied(
        extracted, book, [*needed_for(book, TILING), *probes], watchdog
    ):
        types = [f"{name}: {graph.type_of(name)}" for name in node.inputs]
        text = written(Apply(node.op, tuple(range(len(types)))), types.__getitem__)
        yield from ((rule.name, Sighting(node.writes[0], text)) for rule in applied)


def tile_rules_applied(
    extracted: Extraction, book: Rulebook, rules: Sequence[Rule], watchdog: Watchdog
) -> Iterator[tuple[Graph, Node, set[Rule]]]:
    """For each node of the simplified model that could be tiled."""
    for graph in extracted.simplified.walk():
        nodes = worth_asking(graph)
        keys = [(node.op, graph.types_of(node.inputs)) for node in nodes]
        distinct = dict(zip(keys, nodes, strict=True))
        answers = (
            ask(book, rules, extracted.job.services, watchdog, graph, [*distinct.values()]) if nodes else []
        )
        applied = {key: found for key, (_, found) in zip(distinct, answers, strict=False)}
        yield from ((graph, node, applied.get(key, set())) for node, key in zip(nodes, keys, strict=True))
