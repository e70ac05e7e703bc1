"""Runs the whole benchmark, and rewrites the tables and the plot in docs/benchmarks.md.

python -m benchmarks.suite                measure everything
python -m benchmarks.suite WORKLOAD...    measure these again, and keep the other rows of the last run
"""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from benchmarks import (
    fit,
    page,
    paired,
    peers,
    prediction,
    slowdown_weights,
    threshold,
    tool_chains,
    whole_process,
    work_model,
    yardstick,
)
from benchmarks.page import ABLATED, ABLATIONS, REAL, SYNTHETIC, Outcome
from benchmarks.workloads import HELD_OUT, REFERENCE, WORKLOADS, Workload

RESULTS = Path("build/bench")
_FLAGS = {"eopt": (), "size": ("--cost", "size"), **ABLATIONS}
_TIMED_RUNS = 3
_TOO_LARGE_TO_RUN_AS_GIVEN = "int4_external"
_SIDE_TABLES = {
    "paired": paired,
    "threshold": threshold,
    "work_model": work_model,
    "prediction": prediction,
    "whole_process": whole_process,
    "fit": fit,
    "tool_chains": tool_chains,
    "slowdown_weights": slowdown_weights,
}


def _variants(name: str) -> Iterator[str]:
    yield "eopt"
    if name in REAL:
        yield from ("size", *peers.SCRIPTS)
    elif name in SYNTHETIC:
        yield from peers.SCRIPTS
    if name in ABLATED:
        yield from ABLATIONS


def _outcomes(workload: Workload) -> Iterator[tuple[str, Outcome]]:
    original = None
    if workload.name != _TOO_LARGE_TO_RUN_AS_GIVEN:
        original = yardstick.measure(workload, workload.path())
        yield "original", Outcome.of(original, original, workload.path().stat().st_size)
    measured: dict[bytes, yardstick.Figures] = {}  # variants often write the same file
    with tempfile.TemporaryDirectory() as scratch:
        targets = {v: Path(scratch, str(i), "optimized.onnx") for i, v in enumerate(_variants(workload.name))}
        for variant, run in _fastest_runs(workload, targets).items():
            target = targets[variant]
            if (digest := hashlib.sha256(target.read_bytes()).digest()) not in measured:
                measured[digest] = yardstick.measure(workload, target)
            size = sum(file.stat().st_size for file in target.parent.iterdir())
            yield variant, Outcome.of(measured[digest], original, size, run)


def _fastest_runs(workload: Workload, targets: Mapping[str, Path]) -> dict[str, peers.Run]:
    """eopt and the peers that come near it take turns, so that a busy spell slows all alike."""

    def run(variant: str) -> peers.Run:
        shutil.rmtree(targets[variant].parent, ignore_errors=True)
        targets[variant].parent.mkdir()
        tool = "eopt" if variant in _FLAGS else variant
        return peers.optimize(tool, workload, targets[variant], *_FLAGS.get(variant, ()))

    runs = {variant: done for variant in targets if (done := run(variant)).ok}
    racing = [
        v for v in ("eopt", *peers.PACKAGES) if v in runs and runs[v].seconds < 2 * runs["eopt"].seconds
    ]
    for variant in racing * (_TIMED_RUNS - 1) if workload.name not in HELD_OUT else ():
        if not (again := run(variant)).ok:
            raise RuntimeError(f"{variant} failed on {workload.name} the second time: {again.log}")
        runs[variant] = min(runs[variant], again, key=lambda done: done.seconds)
    return runs


def _measure(name: str) -> object:
    if name in _SIDE_TABLES:
        return [_SIDE_TABLES[name].COLUMNS, *_SIDE_TABLES[name].rows()]
    return {variant: asdict(outcome) for variant, outcome in _outcomes(WORKLOADS[name])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    everything = list(dict.fromkeys([*REAL, *SYNTHETIC, *HELD_OUT, *REFERENCE, *_SIDE_TABLES]))
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=everything)
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names:
        if name not in everything:
            parser.error(f"the suite has no workload named {name}; choose from {', '.join(everything)}")
        print(name, flush=True)
        (RESULTS / f"{name}.json").write_text(json.dumps(_measure(name)), encoding="utf-8")
    saved = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in RESULTS.glob("*.json")}
    sides = {name: saved.pop(name) for name in _SIDE_TABLES if name in saved}
    page.write({name: {v: Outcome(**o) for v, o in found.items()} for name, found in saved.items()}, sides)


if __name__ == "__main__":
    main()
