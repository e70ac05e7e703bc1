"""An ablation of the default cost's weights for time: `python -m benchmarks.slowdown_weights [WORKLOAD...]`.

A cell has the result's private MiB, its worst time ratio on one thread, and its file's MB.
"""

from __future__ import annotations

import hashlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import eopt
from benchmarks.footprint import footprint, slower
from benchmarks.workloads import WORKLOADS, Workload

_VARIANTS: dict[str, dict[str, float]] = {
    "default": {},
    "no charge": {"slowdown_charge": 0},
    "no charge, `work_weight` 2": {"slowdown_charge": 0, "work_weight": 2},
    "speed-ups in full": {"speedup_share": 1},
}
_NAMES = "training_step", "minilm_fp16", "ocr_detector", "piper", "int4_merged", "int4_unpack"
COLUMNS = "workload", *_VARIANTS


def _row(workload: Workload, target: Path) -> Iterator[str]:
    measured: dict[bytes, str] = {}  # variants often write the same file
    for weights in _VARIANTS.values():
        eopt.optimize_file(
            workload.path(), target, cost=eopt.MemoryCost.model_validate(weights), dims=workload.dims
        )
        if (digest := hashlib.sha256(target.read_bytes()).digest()) not in measured:
            private, worst = footprint(workload, target).private, max(slower(workload, target))
            measured[digest] = f"{private:.0f}, {worst:.2f}×, {target.stat().st_size / 1e6:.0f} MB"
        yield measured[digest]


def rows(names: Sequence[str] = _NAMES) -> Iterator[list[str]]:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield [name, *_row(WORKLOADS[name], Path(folder, "optimized.onnx"))]


if __name__ == "__main__":
    print(*COLUMNS, sep=" | ")
    for row in rows(sys.argv[1:] or _NAMES):
        print(*row, sep=" | ", flush=True)
