"""What commands print. Every string goes out as plain text: never markup, never a control code."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from eopt.ir.errors import OutputError
from eopt.ir.host.units import format_bytes, format_count
from eopt.process_figures import process_notes, process_rows

if TYPE_CHECKING:
    from eopt.commands.explain import Explanation
    from eopt.commands.run import RunResult
    from eopt.frontier_rows import FrontierRow
    from eopt.inspection import Inspection
    from eopt.stats import RuleOutcome, Stats

_LARGEST_SHOWN = 5
_TENSORS_SHOWN = 15
_OUTCOMES_SHOWN = 20
_TITLE_WIDTH = 9


def _harmless(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def write(text: str, file: TextIO | None = None) -> None:
    """Only a result that cannot be stored is an error. Progress, or a reader such as `head`, may go."""
    try:
        print(text, end="", file=file, flush=True)
    except OSError as problem:
        stream = file or sys.stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python would try again as it exits
        if stream is sys.stdout and not isinstance(problem, BrokenPipeError):
            raise OutputError(f"cannot write to standard output: {problem.strerror}") from None


def say(text: object = "", file: TextIO | None = None) -> None:
    write(_harmless(f"{text}\n"), file)


def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


def stage(name: str) -> None:
    say(f"{name}...", sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """`align` has an "l" or an "r" for each column."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, side in zip(header, align, strict=True):
        grid.add_column(
            Text(title), justify="right" if side == "r" else "left", overflow="fold", no_wrap=side == "r"
        )
    for row in rows:
        grid.add_row(*(Text(_harmless(str(cell))) for cell in row))
    drawn = io.TextIOWrapper(
        io.BytesIO(), sys.stdout.encoding, "backslashreplace"
    )  # rich picks lines to suit
    Console(file=drawn, width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000).print(grid)
    drawn.seek(0)
    say("\n".join(line.rstrip() for line in drawn))


def _change(before: float, after: float) -> str:
    return f"{after / before - 1:+.1%}" if before and after != before else ""


def _signed(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_bytes(abs(size))}"


def show_extraction(stats: Stats) -> None:
    before, after = stats.before, stats.after
    assert before and after
    lines = [
        *((label, old, new, format_bytes) for label, (old, new) in process_rows([before, after])),
        ("peak of live tensors", before.peak_bytes, after.peak_bytes, format_bytes),
        ("stored weights", before.stored_bytes, after.stored_bytes, format_bytes),
        ("FLOPs", before.flops, after.flops, format_count),
        ("estimated time", before.work, after.work, _duration),
        ("nodes", before.nodes, after.nodes, format_count),
    ]
    table(
        ("planned", "before", "after", "change"),
        [(n, f(a), f(b), _change(a, b)) for n, a, b, f in lines],
        "lrrr",
    )
    if stats.ranges:
        _show_range(stats)
    say(f"\nNo order of these nodes can peak below {format_bytes(stats.peak_lower_bound_bytes or 0)}.")
    if stats.guessed:
        say(f"These peaks rest on a guess at the size of {stats.guessed[0]}.")
    for step in stats.steps:
        live = f", {_signed(step.peak_change_bytes)} live" if step.peak_change_bytes else ""
        work = step.work_change / max(before.work, 1)
        say(f"{step.summary}: {_signed(step.private_change_bytes)} private{live}, {work:+.1%} work")
    moves = [decision for decision in stats.decisions if decision.bytes_saved > 0 and decision.tensors]
    for decision in sorted(moves, key=lambda decision: -decision.bytes_saved)[:_LARGEST_SHOWN]:
        say(f"  {decision.kind} {decision.tensors[0]} ({_signed(-decision.bytes_saved)}): {decision.detail}")
    if notes := list(process_notes(stats)):
        say("\n" + "\n".join(notes))
    if found := stats.diagnosis:
        say(f"\nLittle was saved. {found.holders}")
        for obstacle in found.obstacles:
            say(f"  {obstacle.move}: {obstacle.detail}")
        if found.next_step:
            say(f"Try next: {found.next_step}.")
    _show_outcomes(stats.rule_outcomes, _OUTCOMES_SHOWN)
    if stats.measured:
        _show_measured(stats)
    if stats.verified:
        say(f"\n{stats.verified}")


def _show_outcomes(outcomes: Sequence[RuleOutcome], most: int) -> None:
    outcomes = [own for own in outcomes if own.outcome != "stated"]  # they only serve other rules
    idle = [own for own in outcomes if own.outcome != "used"]
    if outcomes:
        say(f"\nYour rules: {len(outcomes) - len(idle)} of {len(outcomes)} changed the result.")
    for own in idle[:most]:
        say(f"  {own.rule} {own.detail}.")
    if idle[most:]:
        say(f"  `eopt explain` has the other {len(idle) - most}.")


def _duration(work: float) -> str:
    return f"{work / 1e6:,.3g} ms" if work < 1e8 else f"{work / 1e9:,.2f} s"


def _show_range(stats: Stats) -> None:
    rows = [
        (
            *(f"{size:,}" for size in row.dims.values()),
            *(f"{'~' * row.guessed}{format_bytes(p)}" for p in (row.peak_bytes_before, row.peak_bytes_after)),
            _duration(row.work_before[0]),
            *(f"{ratio:.2f}x" for ratio in row.time_ratios),
        )
        for row in stats.over_range
    ]
    times = (f"after, on {count} thread{'s' * (count > 1)}" for count in stats.threads)
    header = *stats.ranges, "peak before", "after", "time before", *times
    say()
    table(header, rows, "r" * len(header))
    if any(row.guessed for row in stats.over_range):
        say("~ rests on a guess at a size that the inputs' shapes do not determine.")


def _show_measured(stats: Stats) -> None:
    old, new = stats.measured["before"], stats.measured["after"]
    sizes = [
        ("private memory", old.private_bytes, new.private_bytes),
        ("peak memory", old.resident_bytes, new.resident_bytes),
        ("  held once loaded", old.loaded_bytes, new.loaded_bytes),
        ("  added by the runs", old.working_bytes, new.working_bytes),
        ("live tensors, without arena or optimizations", old.live_bytes, new.live_bytes),
        ("  as predicted", old.predicted_live_bytes, new.predicted_live_bytes),
    ]
    rows = [(name, format_bytes(a), format_bytes(b), _change(a, b)) for name, a, b in sizes]
    rows.append(("time", f"{old.seconds:.3f} s", f"{new.seconds:.3f} s", _change(old.seconds, new.seconds)))
    say()
    table(("measured in ONNX Runtime", "before", "after", "change"), rows, "lrrr")


def show_inspection(found: Inspection) -> None:
    at = (
        f" at {found.peak_node.op} {found.peak_node.name or found.peak_node.outputs[0]}"
        if found.peak_node
        else ""
    )
    for label, (size,) in process_rows([found]):
        say(f"{label}: {format_bytes(size)}")
    say(f"peak of live tensors: {format_bytes(found.peak_bytes)}{at}")
    say(
        f"stored weights: {format_bytes(found.stored_bytes)} ({format_bytes(found.loaded_bytes)} once loaded)"
    )
    say(f"FLOPs: {format_count(found.flops)}\nnodes: {found.nodes:,}")
    if found.dims:
        say(f"sizes: {', '.join(f'{name}={size}' for name, size in found.dims.items())}")
    rows = [
        (
            f"{tensor.name} ({tensor.note})" if tensor.note else tensor.name,
            f"{tensor.op} {tensor.producer}".strip(),
            tensor.dtype if tensor.shape is None else f"{tensor.dtype}[{', '.join(tensor.shape)}]",
            tensor.size or "",
            format_bytes(tensor.bytes),
        )
        for tensor in found.tensors[:_TENSORS_SHOWN]
    ]
    if rest := found.tensors[_TENSORS_SHOWN:]:
        rows.append((f"{len(rest)} more", "", "", "", format_bytes(sum(tensor.bytes for tensor in rest))))
    say()
    table(("live at the peak", "producer", "type", "bytes", "size"), rows, "llllr")


def show_frontier(rows: Sequence[FrontierRow]) -> None:
    process = dict(process_rows(rows))
    cells = [
        (
            r.flag,
            *(format_bytes(sizes[index]) for sizes in process.values()),
            format_bytes(r.peak_bytes),
            format_bytes(r.stored_growth_bytes),
            f"{r.relative_work:.3f}x",
            r.nodes,
            r.summary,
        )
        for index, r in enumerate(rows)
    ]
    titles = ("\n".join(textwrap.wrap(label.strip(), _TITLE_WIDTH)) for label in process)
    header = "flag", *titles, "live\ntensors", "weight\ngrowth", "work", "nodes", "how"
    table(header, cells, "r" * (len(header) - 1) + "l")


def show_run(result: RunResult) -> None:
    sizes = {
        "planned arena": result.planned_bytes,
        "used": result.used_bytes,
        "live bound": result.peak_bytes,
    }
    for label, size in sizes.items():
        say(f"{label}: {format_bytes(size)} ({size} bytes)")
    for name, value in result.outputs.items():
        shown = f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        say(f"output {name}: {shown}")


def show_explanation(found: Explanation, draws: bool) -> None:
    from eopt.cli.drawing import drawn
    from eopt.reasons.expressions import in_millionths

    table(("rule", "matches"), found.fired.items(), "lr")
    _show_outcomes(found.rule_outcomes, len(found.rule_outcomes))
    if found.tensor:
        say(f"\n{found.tensor}\n")
        if draws and found.egraph:
            say("\n".join(drawn(found.egraph, _harmless)))
        else:
            rows = [
                ("chosen" * way.chosen, way.expression, in_millionths(way.cost)) for way in found.alternatives
            ]
            table(("", "alternative", "its own cost, in millionths of the score"), rows, "llr")
        say("\n" + "\n".join(found.reasons))
