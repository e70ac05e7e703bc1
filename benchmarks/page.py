"""Writes the benchmark's results between the markers in docs/benchmarks.md, and draws its plot."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks import peers, yardstick
from benchmarks.workloads import HELD_OUT, REFERENCE

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
REAL = "minilm", "minilm_q8", "piper", "whisper_encoder", "resnet50", "gpt2", "smollm2_int4"
SYNTHETIC = "int4_merged", "int4_unpack", "merged_dims", "expand_norm_matmul", "folding_chain"
ABLATED = "int4_merged", "int4_unpack", "minilm", "whisper_encoder"
ABLATIONS = {
    "no recomputation": ("--skip", "recompute"),
    "no tiling": ("--skip", "tile"),
    "no pins": ("--runtime", "plain"),
    "no pins or tiling": ("--runtime", "plain", "--skip", "tile"),
}


@dataclass(frozen=True)
class Outcome:
    """A model's figures, and those of the tool that wrote it."""

    nodes: int
    loaded: float
    working: float
    seconds: float
    megabytes: float
    error: float | None
    tool_seconds: float
    tool_mib: float

    @staticmethod
    def of(
        found: yardstick.Figures,
        original: yardstick.Figures | None,
        size: int,
        run: peers.Run | None = None,
    ) -> Outcome:
        error = yardstick.error(original, found) if original else None
        seconds, mib = (run.seconds, run.mib) if run else (0.0, 0.0)
        return Outcome(
            found.nodes, found.loaded, found.working, found.seconds, size / 1e6, error, seconds, mib
        )


Found = Mapping[str, Outcome]
Results = Mapping[str, Found]
Rows = Iterable[Sequence[str]]


def _cell(found: Found, variant: str, show: Callable[[Outcome], str]) -> str:
    return show(found[variant]) if variant in found else "–"


def _ratio(found: Found, outcome: Outcome) -> str:
    return (
        f"{outcome.seconds / found['original'].seconds:.2f}×"
        if "original" in found
        else f"{outcome.seconds:.0f} s"
    )


def _held(outcome: Outcome) -> str:
    return f"{outcome.loaded:.0f} + {outcome.working:.0f}"


def _error(outcome: Outcome) -> str:
    return "–" if outcome.error is None else f"{outcome.error:.0e}" if outcome.error else "0"


def _each(results: Results, names: Iterable[str]) -> Iterator[tuple[str, Found]]:
    return ((name, results[name]) for name in names if name in results)


def _memory(results: Results, names: Iterable[str]) -> Rows:
    yield "workload", "original", "eopt", "time", "error", "nodes", "file MB"
    for name, found in _each(results, names):
        old, new = found.get("original"), found["eopt"]
        sizes = f"{old.nodes} → {new.nodes}" if old else f"{new.nodes}"
        file = f"{old.megabytes:.1f} → {new.megabytes:.1f}" if old else f"{new.megabytes:.0f}"
        yield name, _cell(found, "original", _held), _held(new), _ratio(found, new), _error(new), sizes, file


def _by_variant(
    results: Results, names: Iterable[str], variants: Sequence[str], show: Callable[[Found, Outcome], str]
) -> Rows:
    yield "workload", *({"size": "eopt --cost size"}.get(variant, variant) for variant in variants)
    for name, found in _each(results, names):
        yield name, *(show(found, found[variant]) if variant in found else "–" for variant in variants)


def _tables(results: Results) -> dict[str, Rows]:
    def run(found: Found, outcome: Outcome) -> str:
        wrong = f", error {_error(outcome)}" if (outcome.error or 0) > 1e-4 else ""
        return f"{_held(outcome)}, {_ratio(found, outcome)}{wrong}"

    def size(_: Found, outcome: Outcome) -> str:
        return f"{outcome.nodes}, {outcome.megabytes:.1f} MB"

    def tool(_: Found, outcome: Outcome) -> str:
        return f"{outcome.tool_seconds:.1f} s, {outcome.tool_mib:.0f} MiB"

    others = list(peers.SCRIPTS)
    return {
        "memory": _memory(results, REFERENCE),
        "held_out": _memory(results, HELD_OUT),
        "peers": _by_variant(results, (*REAL, *SYNTHETIC), ["eopt", *others], run),
        "size": _by_variant(results, REAL, ["original", "size", *others], size),
        "optimizer": _by_variant(results, REFERENCE, ["eopt", *others], tool),
        "ablation": _by_variant(results, ABLATED, ["eopt", *ABLATIONS], run),
    }


def _markdown(rows: Rows) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _setup() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("onnxruntime", "onnx", "egglog", *peers.PACKAGES)
    )
    return f"{os.cpu_count()} cores of {processor[0]}, Python {platform.python_version()}, {packages}."


def _plot(results: Results) -> None:
    from matplotlib.figure import Figure

    shown = dict(_each(results, (*REAL, *SYNTHETIC[:4])))
    figure = Figure((8, 6), layout="constrained")
    axes = figure.subplots()
    series = (
        ("original", ["original"], "#9aa0a6"),
        ("best peer", list(peers.SCRIPTS), "#e3a008"),
        ("eopt", ["eopt"], "#1a63c9"),
    )
    for index, (label, variants, colour) in enumerate(series):
        totals = [min(f[v].loaded + f[v].working for v in variants if v in f) for f in shown.values()]
        bars = axes.barh(
            [row + (index - 1) * 0.28 for row in range(len(shown))], totals, 0.28, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    axes.set_yticks(range(len(shown)), list(shown))
    axes.set_xlabel("MiB in ONNX Runtime at default settings: loaded + working")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def write(results: Results, others: Mapping[str, Rows]) -> None:
    text = PAGE.read_text(encoding="utf-8")
    blocks = {name: _markdown(rows) for name, rows in {**_tables(results), **others}.items()}
    for name, block in {"setup": _setup(), **blocks}.items():
        before, opening, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{opening}{block}\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text, encoding="utf-8")
    _plot(results)
