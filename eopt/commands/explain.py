"""Which rules fired, and why one tensor ended up as it did."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Unpack

from eopt.extract.decisions import Candidate, counted
from eopt.extract.select.choose import Selection
from eopt.extraction import Extraction
from eopt.ir.egraph import Apply, Pick
from eopt.ir.errors import unknown_name
from eopt.ir.host.memo import forgetting
from eopt.ir.host.outputs import Outputs
from eopt.ir.host.units import format_bytes
from eopt.ir.liveness import as_run
from eopt.ir.onnx.load import Source
from eopt.ir.ops import traits
from eopt.options import Options, Settings
from eopt.pipeline import extraction, give_reasons
from eopt.reasons.neighbours import Alternative, Neighbourhood, alternatives_of, neighbourhood_of
from eopt.stats import Progress, RuleOutcome


@dataclass(frozen=True)
class Explanation:
    """`fired` has each rule's matches, and `rule_outcomes` what became of the user's rules.

    The other fields are about the tensor, if one was named.
    """

    fired: dict[str, int]
    tensor: str | None = None
    alternatives: tuple[Alternative, ...] = ()
    reasons: tuple[str, ...] = ()
    egraph: Neighbourhood | None = None
    rule_outcomes: tuple[RuleOutcome, ...] = ()


@forgetting()
def explain(model_or_path: Source, tensor: str | None = None, **options: Unpack[Options]) -> Explanation:
    return explained(model_or_path, tensor, Settings.of(options), Progress(warnings.warn))


def explained(
    source: Source,
    tensor: str | None,
    settings: Settings,
    progress: Progress,
    outputs: Outputs | None = None,
    report: Path | None = None,
) -> Explanation:
    with extraction(source, settings, progress) as extracted:
        found = _explanation(extracted, tensor)
        if outputs and report:
            from eopt.report.classes import class_page

            outputs.sources += extracted.job.model.files
            outputs.write_text(report, class_page(found.tensor or "", found.egraph, found.reasons))
        return found


def _explanation(extracted: Extraction, tensor: str | None) -> Explanation:
    types = {name: t for graph in extracted.job.whole.walk() for name, t in graph.types.items()}
    if tensor is not None and tensor not in types:
        raise unknown_name("tensor", tensor, types)
    progress, graph = extracted.job.progress, extracted.simplified.graph
    extracted.context.tile_facts(graph, graph.nodes)  # so that the tiling rules' matches are counted
    records = sorted(progress.stats.egraph.rules.items(), key=lambda entry: -entry[1].matches)
    fired = {name: record.matches for name, record in records if record.matches}
    best, outcomes = cache(extracted.best), []
    if not all(rule.built_in for rule in (*extracted.job.book.rules, *extracted.job.book.switched_off)):
        give_reasons(extracted, best())
        outcomes = progress.stats.rule_outcomes
    found = Explanation(fired, rule_outcomes=tuple(outcomes))
    if tensor is None:
        return found
    title = f"{tensor}: {types[tensor]}, {format_bytes(types[tensor].nbytes)}"
    # The outermost graph that knows it is the one that makes it.
    selection = next((s for s in reversed(extracted.context.selections) if tensor in s.egraph.class_of), None)
    if selection is None:
        return replace(found, tensor=title, reasons=("It never entered the e-graph: no output needs it.",))
    number = selection.egraph.class_of[tensor]
    return replace(
        found,
        tensor=title,
        alternatives=alternatives_of(number, selection),
        reasons=tuple(_reasons(tensor, selection, extracted, best)),
        egraph=neighbourhood_of(number, selection, extracted.job.meter.allows),
    )


def _reasons(
    tensor: str, selection: Selection, extracted: Extraction, best: Callable[[], Candidate]
) -> Iterator[str]:
    number = selection.egraph.class_of[tensor]
    eclass = selection.egraph.classes[number]
    if number not in selection.taken:
        yield "Removed: the cheapest way to compute its readers does not need it."
        return
    if twins := [name for name in eclass.names if name != tensor]:
        yield f"Shared: the rules found it equal to {', '.join(twins)}, so it is obtained once."
    chosen = selection.offers[number][selection.taken[number]].node
    if chosen is None:
        yield "Folded: storing it costs less than the nodes and weights that compute it."
    if not isinstance(chosen, Apply | Pick):
        return
    plan = best()
    decisions = [d for d in plan.decisions if not set(eclass.names).isdisjoint(d.tensors)]
    for decision in decisions:
        yield (
            f"{decision.kind.capitalize()}: {decision.detail}. "
            f"That saves {format_bytes(decision.bytes_saved)} there "
            f"for {decision.work_added / max(plan.usage.work, 1):+.2%} work."
        )
    if eclass.foldable and not any(decision.kind == "stored" for decision in decisions):
        yield f"Not folded: storing {format_bytes(eclass.types[0].nbytes)} costs more than computing it."
    if not decisions:
        yield _why_kept(eclass.names, eclass.recomputable, plan, extracted)


def _why_kept(names: list[str], recomputable: bool, plan: Candidate, extracted: Extraction) -> str:
    run = as_run(plan.graph, extracted.job.settings.target)
    readers = sum(len(plan.graph.consumers.get(name, ())) for name in names)
    kept = f"Kept whole for its {counted(readers, 'reader')}" if readers else "Kept whole as an output"
    at_peak = {buffer.name for buffer in run.at_peak()}
    if not any(name in run.home and run.home[name].name in at_peak for name in names):
        return (
            f"{kept}: it is not live at the peak of {format_bytes(run.peak)}, so dropping it gains nothing."
        )
    cause = (
        "no recomputation or tiling of it improves the score"
        if recomputable
        else "no rule lets it be recomputed"
    )
    kept += f", although it is live at the peak of {format_bytes(run.peak)}: {cause}."
    uncut = ", ".join(_uncut_neighbours(names, extracted))
    return f"{kept} No rule lets it be tiled through {uncut}." if uncut else kept


def _uncut_neighbours(names: list[str], extracted: Extraction) -> list[str]:
    """The operators that write or read the tensor, and have no axis to tile along."""
    graph = extracted.simplified.graph
    nodes = [node for node in graph.nodes if not set(names).isdisjoint((*node.writes, *node.reads))]
    facts = extracted.context.tile_facts(graph, nodes)
    cut = {node for node, found in facts.items() if found.tiled_axes or found.regroups}
    return sorted({node.op.kind for node in nodes if node not in cut} - traits.READS_SHAPE)
