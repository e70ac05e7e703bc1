"""What `--fit` reaches, and at what speed: `python -m benchmarks.fit [WORKLOAD...]`."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import eopt
from benchmarks.footprint import error_and_times, footprint, print_table, seconds, session
from benchmarks.workloads import HELD_OUT, WORKLOADS, Workload

COLUMNS = (
    *("workload", "original", "`--fit`", "private", "predicted", "peak"),
    *("error", "time, 1 thread", "time, 2 threads", "uncached"),
)
MIB = 1 << 20
SIZES = {"minilm": 40, "whisper_encoder": 36, "piper": 50, "resnet50": 36, "gpt2": 290, "int4_merged": 24}
_NAMES = *SIZES, *(name for name in HELD_OUT if not name.startswith(("distilgpt2", "resnet50")))
_PROCESSES = 3


def _size(workload: Workload, original: float) -> int:
    is_large = workload.path().stat().st_size > 250 * MIB
    return SIZES.get(workload.name) or min(int(original / (13 if is_large else 7)), 80)


def _uncached(workload: Workload, path: Path) -> float:
    """Seconds added to the smallest run. A new session has mapped its data, but read only what it packs."""
    smallest = min((workload.dims, *workload.everyday), key=lambda dims: math.prod(dims.values()))
    fresh, feeds = session(path), workload.feeds(smallest)
    for data in path.parent.glob("*.data"):
        with data.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds(fresh, feeds) - min(seconds(fresh, feeds) for _ in range(2))


def _row(workload: Workload) -> list[str]:
    original = footprint(workload, workload.path()).private
    row = [workload.name, f"{original:.0f}", str(size := _size(workload, original))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimized.onnx")
        try:
            stats = eopt.optimize_file(workload.path(), path, dims=workload.dims, fit=size * MIB)
        except eopt.BudgetError as refusal:
            print(refusal, file=sys.stderr)
            return [*row, "refused", *["–"] * (len(COLUMNS) - len(row) - 1)]
        assert stats.after
        found = max((footprint(workload, path) for _ in range(_PROCESSES)), key=lambda run: run.private)

        return [
            *row,
            *(f"{mib:.0f}" for mib in (found.private, stats.after.private_bytes / MIB, found.peak)),
            *error_and_times(workload, path),
            f"{_uncached(workload, path):+.2f} s",
        ]


def rows(names: Sequence[str] = _NAMES) -> Iterator[list[str]]:
    return (_row(WORKLOADS[name]) for name in names)


if __name__ == "__main__":
    print_table(COLUMNS, rows, _NAMES)
