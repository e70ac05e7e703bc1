"""Which rules fired, and why one tensor ended up as it did."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Unpack

from eopt.extract.decisions import Candidate, counted
from eopt.extract.select.choose import Offer, Selection
from eopt.extraction import Extraction
from eopt.ir.egraph import OMITTED, Apply, Given, Pick, Stored
from eopt.ir.errors import unknown_name
from eopt.ir.graph import Op
from eopt.ir.host.memo import forgetting
from eopt.ir.host.units import format_bytes
from eopt.ir.liveness import as_run
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops import traits
from eopt.options import Options, Settings
from eopt.pipeline import extraction
from eopt.stats import Progress


@dataclass(frozen=True)
class Alternative:
    """`cost` is what this node alone adds to the score; its operands are paid for once, by all readers."""

    expression: str
    cost: float
    chosen: bool


@dataclass(frozen=True)
class Explanation:
    """`fired` has each rule's matches. The other fields are about the tensor, if one was named."""

    fired: dict[str, int]
    tensor: str | None = None
    alternatives: tuple[Alternative, ...] = ()
    reasons: tuple[str, ...] = ()


@forgetting()
def explain(model_or_path: Source, tensor: str | None = None, **options: Unpack[Options]) -> Explanation:
    return explained(model_or_path, tensor, Settings.of(options), Progress(warnings.warn))


def explained(source: Source, tensor: str | None, settings: Settings, progress: Progress) -> Explanation:
    with extraction(source, settings, progress) as extracted:
        graph = extracted.simplified.graph
        extracted.context.tile_facts(graph, graph.nodes)  # so that the tiling rules' matches are counted
        records = sorted(progress.stats.egraph.rules.items(), key=lambda entry: -entry[1].matches)
        fired = {name: record.matches for name, record in records if record.matches}
        if tensor is None:
            return Explanation(fired)
        types = {name: t for graph in extracted.job.whole.walk() for name, t in graph.types.items()}
        if tensor not in types:
            raise unknown_name("tensor", tensor, types)
        title = f"{tensor}: {types[tensor]}, {format_bytes(types[tensor].nbytes)}"
        selection = next((s for s in extracted.context.selections if tensor in s.egraph.class_of), None)
        if selection is None:
            return Explanation(fired, title, reasons=("It never entered the e-graph: no output needs it.",))
        number = selection.egraph.class_of[tensor]
        alternatives = tuple(
            Alternative(_expression(offer, selection), offer.cost, selection.taken.get(number) == index)
            for index, offer in enumerate(selection.offers.get(number, ()))
        )
        return Explanation(fired, title, alternatives, tuple(_reasons(tensor, selection, extracted)))


def _expression(offer: Offer, selection: Selection) -> str:
    def operand(number: int, depth: int) -> str:
        if number == OMITTED:
            return "none"
        eclass = selection.egraph.classes[number]
        if (known := eclass.types[0].constant) and known.size <= 8:
            return str(known.array().tolist())
        if eclass.names or not depth or not eclass.nodes:
            return eclass.names[0] if eclass.names else str(eclass.types[0])
        return written(eclass.nodes[0], depth - 1)

    def written(node: Given | Stored | Apply | Pick | None, depth: int) -> str:
        match node:
            case Given(name):
                return f"the input {name}"
            case Stored(constant):
                return f"a stored constant of {format_bytes(constant.nbytes)}"
            case Pick(bundle, index):
                return f"result {index} of {operand(bundle, depth + 1)}"
            case Apply(op, operands):
                defaults = canonical(Op(op.name, domain=op.domain)).attributes
                plain = [
                    a
                    for a in op.attributes
                    if a not in defaults and isinstance(a[1], int | float | str | tuple)
                ]
                parts = [*(operand(number, depth) for number in operands), *(f"{k}={v!r}" for k, v in plain)]
                return f"{op.kind}({', '.join(parts)})"
        return "fold it, and store the result"

    return written(offer.node, 2)


def _reasons(tensor: str, selection: Selection, extracted: Extraction) -> Iterator[str]:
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
    plan = extracted.best()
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
    kept = f"Kept whole for its {counted(readers, 'reader')}"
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
