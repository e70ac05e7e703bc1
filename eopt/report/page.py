"""The sections of the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from eopt.extract.decisions import Decision, Step
from eopt.frontier_rows import FrontierRow
from eopt.inspection import Inspection, LiveTensor
from eopt.ir.host.units import format_bytes, format_count, format_work
from eopt.process_figures import OfProcess, process_notes, process_rows
from eopt.report.charts import frontier_chart, memory_chart
from eopt.report.markup import Markup, joined, table, tag
from eopt.report.style import STYLE
from eopt.stats import AtSizes, Diagnosis, Stats

# A limit that keeps a page small: names listed for one decision.
NAMED_TENSORS = 2

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render(
    title: str,
    *,
    before: Inspection,
    after: Inspection | None = None,
    stats: Stats | None = None,
    frontier: Sequence[FrontierRow] = (),
) -> str:
    """A page that needs no script and loads nothing."""
    states = {"before": before} | ({"after": after} if after else {})
    sizes = ", ".join(f"{name} = {size}" for name, size in before.dims.items())
    parts = [
        tag("h1", title),
        tag("p.note", f"At {sizes}." if sizes else "All input sizes are fixed."),
        _figures(before, after),
        tag("h2", "The whole process"),
        _process([kind.title() if after else "Bytes" for kind in states], list(states.values())),
        *(tag("p.note", note) for note in (process_notes(stats) if stats else ())),
        tag("h2", "Live memory over time"),
        tag("p.note", "Computed tensors only, without weights and inputs. A loop is drawn at its own peak."),
        memory_chart({kind: state.timeline for kind, state in states.items()}),
    ]
    if stats and stats.ranges:
        parts += [tag("h2", "Over the range of sizes"), _range(stats)]
    if stats and stats.diagnosis:
        parts += [tag("h2", "Why little was saved"), _diagnosis(stats.diagnosis)]
    if stats and stats.rule_outcomes:
        rows = [[tag("code", own.rule), own.outcome, own.detail] for own in stats.rule_outcomes]
        parts += [tag("h2", "Your rules"), table(["Rule", "Outcome", "Detail"], rows, numbers=0)]
    if frontier:
        parts += [tag("h2", "Memory against work"), _frontier(frontier)]
    if stats and stats.steps:
        parts += [tag("h2", "What changed"), _steps(stats.steps)]
    for kind, state in states.items():
        parts += [
            tag("h2", f"Tensors at the peak, {kind}" if after else "Tensors at the peak"),
            _peak(state, kind),
        ]
    if stats and stats.decisions:
        parts += [tag("h2", "Decisions"), _decisions(stats.decisions)]
    if stats and stats.warnings:
        parts += [tag("h2", "Warnings"), table(["Message"], [[line] for line in stats.warnings], numbers=0)]
    return document(title, parts)


def document(title: str, parts: Sequence[Markup]) -> str:
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(STYLE)))
    return f"<!doctype html>\n{tag('html', head, tag('body', *parts), lang='en')}\n"


def _figures(before: Inspection, after: Inspection | None) -> Markup:
    def card(label: str, read: Callable[[Inspection], float], show: Callable[[float], str]) -> Markup:
        old, new = read(before), read(after or before)
        change = f", {_signed(100 * (new / old - 1), '{:,.1f}%'.format)}" if old else ""
        same = "unchanged" if old == new else "about the same"
        was = tag("small", same if show(old) == show(new) else f"was {show(old)}{change}") if after else ""
        return tag("div", tag("dt", label), tag("dd", show(new), was))

    return tag(
        "dl",
        card("Private memory", lambda state: state.private_bytes, format_bytes),
        card("Live tensors", lambda state: state.peak_bytes, format_bytes),
        card("Stored weights", lambda state: state.stored_bytes, format_bytes),
        card("Estimated time", lambda state: sum(state.timeline.work), format_work),
        card("FLOPs", lambda state: state.flops, format_count),
        card("Nodes", lambda state: state.nodes, "{:,}".format),
    )


def _process(titles: Sequence[str], states: Sequence[OfProcess]) -> Markup:
    rows = [
        [tag("span.part" if label[0] == " " else "b", label.strip()), *map(format_bytes, sizes)]
        for label, sizes in process_rows(states)
    ]
    return table(["Predicted", *titles], rows, numbers=len(states))


def _peak(state: Inspection, kind: str) -> Markup:
    if (node := state.peak_node) is None or not state.tensors:
        return tag("p.note", "The model computes nothing that takes memory.")
    where = [part for name in reversed(node.inside) for part in (" inside ", tag("code", name))]
    named = tag("code", node.name or ", ".join(node.outputs))
    lead = tag("p.note", f"{format_bytes(state.peak_bytes)} are live at {node.op} ", named, *where, ".")

    def row(tensor: LiveTensor) -> list[object]:
        shape = "" if tensor.shape is None else f"[{', '.join(tensor.shape)}]"
        share = tag(f"span.share.{kind}", style=f"width:{100 * tensor.bytes / state.peak_bytes:.0f}%")
        origin = tag("small", f"from {tensor.op} ", tag("code", tensor.producer))
        size = tag("small", tag("code", f"{tensor.size} B")) if tensor.size else ""
        return [
            joined([tag("code", tensor.name), origin, tag("small", tensor.note) if tensor.note else ""]),
            joined([tag("code", tensor.dtype + shape), size]),
            joined([format_bytes(tensor.bytes), share]),
        ]

    rows = [row(tensor) for tensor in state.tensors]
    return joined([lead, table(["Tensor", "Type and size", "Bytes"], rows, numbers=1)])


def _range(stats: Stats) -> Markup:
    def row(at: AtSizes) -> list[object]:
        peaks = (f"{'≈' * at.guessed}{format_bytes(p)}" for p in (at.peak_bytes_before, at.peak_bytes_after))
        sizes = ", ".join(f"{name} = {size:,}" for name, size in at.dims.items())
        return [sizes, *peaks, format_work(at.work_before[0]), *(f"{ratio:.2f}×" for ratio in at.time_ratios)]

    times = (f"After, on {count} thread{'s' * (count > 1)}" for count in stats.threads)
    columns = ["Sizes", "Peak before", "After", "Time before", *times]
    note = "Times are estimates. ≈ rests on a guess at a size that the inputs' shapes do not determine."
    return joined(
        [tag("p.note", note), table(columns, list(map(row, stats.over_range)), numbers=len(columns) - 1)]
    )


def _diagnosis(found: Diagnosis) -> Markup:
    rows = [[obstacle.move, obstacle.detail] for obstacle in found.obstacles]
    blocked = table(["Move", "What blocked it"], rows, numbers=0) if rows else ""
    advice = tag("p", tag("b", "Try next: "), found.next_step, ".") if found.next_step else ""
    return joined([tag("p", found.holders), blocked, advice])


def _steps(steps: Sequence[Step]) -> Markup:
    rows = [
        [
            step.kind,
            step.summary,
            _signed(step.private_change_bytes, format_bytes),
            _signed(step.peak_change_bytes, format_bytes),
            _signed(step.work_change, format_work),
        ]
        for step in steps
    ]
    return table(["Step", "Summary", "Private memory", "Live tensors", "Work"], rows, numbers=3)


def _decisions(decisions: Sequence[Decision]) -> Markup:
    def row(decision: Decision) -> list[object]:
        others = len(decision.tensors) - NAMED_TENSORS
        names = tag("code", ", ".join(decision.tensors[:NAMED_TENSORS]))
        return [
            decision.kind,
            joined([decision.detail, tag("small", names, f" and {others:,} more" if others > 0 else "")]),
            format_bytes(decision.bytes_saved).replace("-", "−"),
            _signed(decision.work_added, format_work),
        ]

    rows = [row(decision) for decision in sorted(decisions, key=lambda decision: -decision.bytes_saved)]
    note = "Largest first. Each saves its bytes at the steps that it affects, so savings do not add up."
    return joined(
        [tag("p.note", note), table(["Kind", "What", "Bytes saved", "Work added"], rows, numbers=2)]
    )


def _frontier(frontier: Sequence[FrontierRow]) -> Markup:
    rows = [
        [
            tag("code.flag", row.flag),
            row.summary,
            format_bytes(row.need_bytes),
            format_bytes(row.peak_bytes),
            _signed(row.stored_growth_bytes, format_bytes),
            f"{row.relative_work:.2f}×",
            f"{row.nodes:,}",
        ]
        for row in frontier
    ]
    note = tag("p.note", "Each point is a plan. It needs its peak plus any growth in stored bytes.")
    columns = ["Flag", "Plan", "Needs", "Peak", "Stored", "Work", "Nodes"]
    process = _process([row.flag for row in frontier], frontier)
    return joined([note, frontier_chart(frontier), table(columns, rows, numbers=5), process])


def _signed(change: float, show: Callable[[float], str]) -> str:
    return f"{'+' if change > 0 else '−'}{show(abs(change))}" if change else "0"
