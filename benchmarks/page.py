"""Writes the suite's records between the markers in docs/benchmarks.md and the README, and draws the plot.

Only records of the source that the suite last ran on are shown. A dash stands for any that is missing.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers import EOPT, ORIGINAL, PACKAGES, PEERS, Invocation
from benchmarks.records import RESULTS, WorkloadRecords, machine, read_record, source_digest
from benchmarks.tables import MISSING, TABLES, PageTable, is_right
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
LAST_RUN = "last_run.json"
BLOCK = re.compile(r"^<!-- (\w+) -->\n.*?^<!-- end -->", re.DOTALL | re.MULTILINE)
_COLOURS = {"original": "#9aa0a6", "best peer": "#e3a008", "eopt": "#1a63c9"}

RecordsByName = Callable[[str], WorkloadRecords]


def markdown(table: PageTable, records: RecordsByName) -> str:
    width = len(table.columns)
    body = (row for name in table.workloads for row in table.rows(name, records(name)))
    rows = table.columns, ["---"] * width, *([*row, *[MISSING] * (width - len(row))] for row in body)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _bars(records: WorkloadRecords) -> list[float]:
    """A peer whose result is wrong does not compete."""

    def least(*tools: Invocation) -> float:
        found = (records.get("memory", how) for how in tools)
        return float(min((memory["private"] for memory in found if "private" in memory), default=math.nan))

    return [least(ORIGINAL), least(*(peer for peer in PEERS if is_right(records, peer))), least(EOPT)]


def plot(bars: Mapping[str, list[float]], target: Path) -> None:
    """Each workload's bars are scaled to its original, since the workloads are far apart in size."""
    from matplotlib.figure import Figure

    figure, half = Figure((11, 7), layout="constrained"), math.ceil(len(bars) / 2)
    for axes, names in zip(figure.subplots(1, 2, sharex=True), ([*bars][:half], [*bars][half:]), strict=True):
        for index, (label, colour) in enumerate(_COLOURS.items()):
            rows = [row + (index - 1) * 0.29 for row in range(len(names))]
            shares = [100 * bars[name][index] / bars[name][0] for name in names]
            drawn = axes.barh(rows, shares, 0.29, label=label, color=colour)
            axes.bar_label(drawn, [f"{bars[name][index]:.0f}" for name in names], padding=2, fontsize=7)
        axes.set_yticks(range(len(names)), names, fontsize=9)
        axes.set_ylim(half - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Private memory of the whole process: % of the original's, labelled in MiB", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(target, dpi=100)


def write(folder: Path) -> None:
    if not (run := read_record(folder / LAST_RUN)):
        sys.exit(f"{folder} has no results; run `python -m benchmarks.suite` first")
    if run["source"] != source_digest():
        print(f"eopt's source has changed since these results of commit {run['commit']}", file=sys.stderr)

    def records(name: str) -> WorkloadRecords:
        return WorkloadRecords(folder, run["source"], WORKLOADS.get(name))

    peers = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    blocks = {name: markdown(table, records) for name, table in TABLES.items()}
    blocks["setup"] = f"eopt at commit {run['commit']}, on {machine()}, {peers}."
    for name, block in blocks.items():
        if MISSING in block or "failed" in block:
            print(f"{name}: {block.count(MISSING)} missing, {block.count('failed')} failed", file=sys.stderr)
    for page in PAGE, ROOT / "README.md":
        text = page.read_text(encoding="utf-8")
        text = BLOCK.sub(lambda found: f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end -->", text)
        page.write_text(text, encoding="utf-8")
    plot({name: _bars(records(name)) for name in TABLES["whole_process"].workloads}, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: %(default)s")
    write(parser.parse_args().results)
