"""Runs the whole benchmark, and rewrites the tables and the plot in docs/benchmarks.md.

python -m benchmarks.suite                measure everything
python -m benchmarks.suite WORKLOAD...    measure these again, and keep the other rows of the last run
"""

from __future__ import annotations

import argparse
import hashlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks import page, paired, peers, prediction, threshold, work_model, yardstick
from benchmarks.page import ABLATED, ABLATIONS, REAL, SYNTHETIC, Outcome
from benchmarks.workloads import HELD_OUT, WORKLOADS, Workload

RESULTS = Path("build/bench")
_FLAGS = {"eopt": (), "size": ("--cost", "size"), **ABLATIONS}
_TOO_LARGE_TO_RUN_AS_GIVEN = "int4_external"
_SIDE_TABLES = {"paired": paired, "threshold": threshold, "work_model": work_model, "prediction": prediction}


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
    for variant in _variants(workload.name):
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "optimized.onnx")
            if variant in _FLAGS:
                run = peers.optimize("eopt", workload, target, *_FLAGS[variant])
            else:
                run = peers.optimize(variant, workload, target)
            if not run.ok:
                continue
            if (digest := hashlib.sha256(target.read_bytes()).digest()) not in measured:
                measured[digest] = yardstick.measure(workload, target)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            yield variant, Outcome.of(measured[digest], original, size, run)


def _measure(name: str) -> object:
    if name in _SIDE_TABLES:
        return [_SIDE_TABLES[name].COLUMNS, *_SIDE_TABLES[name].rows()]
    return {variant: asdict(outcome) for variant, outcome in _outcomes(WORKLOADS[name])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    everything = list(dict.fromkeys([*REAL, *SYNTHETIC, *HELD_OUT, *WORKLOADS, *_SIDE_TABLES]))
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=everything)
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names:
        if name not in everything:
            parser.error(f"no workload is named {name}; choose from {', '.join(everything)}")
        print(name, flush=True)
        (RESULTS / f"{name}.json").write_text(json.dumps(_measure(name)), encoding="utf-8")
    saved = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in RESULTS.glob("*.json")}
    sides = {name: saved.pop(name) for name in _SIDE_TABLES if name in saved}
    page.write({name: {v: Outcome(**o) for v, o in found.items()} for name, found in saved.items()}, sides)


if __name__ == "__main__":
    main()
