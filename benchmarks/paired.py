"""Time ratios with little noise: `python -m benchmarks.paired [WORKLOAD...]`.

The original and eopt's results take turns in one process, so that a busy spell slows all alike.
A second session of the original shows how much noise is left.
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnxruntime as ort

import eopt
from benchmarks.page import REAL
from benchmarks.workloads import WORKLOADS, Workload

_COSTS, _ROUNDS = ("memory", "flops", "size"), 7
_NAMES = *REAL, "int4_merged", "merged_dims"
COLUMNS = "workload", "seconds", "the original again", *(f"`--cost {cost}`" for cost in _COSTS)


def _row(workload: Workload, folder: str) -> list[str]:
    """Each figure has the work model's estimate after it."""
    paths = [workload.path(), *(Path(folder, f"{cost}.onnx") for cost in _COSTS)]
    stats = [
        eopt.optimize_file(paths[0], path, cost=cost, dims=workload.dims)
        for cost, path in zip(_COSTS, paths[1:], strict=True)
    ]
    estimates = [usage.work / 1e9 for usage in (stats[0].before, *(s.after for s in stats)) if usage]
    options, feeds = ort.SessionOptions(), workload.feeds(workload.dims)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    times: dict[ort.InferenceSession, list[float]] = {
        ort.InferenceSession(p, options): [] for p in (paths[0], *paths)
    }
    for session in [*times] * _ROUNDS:
        began = time.process_time()
        session.run(None, feeds)
        times[session].append(time.process_time() - began)
    (seconds, again, *others), (estimate, *guesses) = map(min, times.values()), estimates
    ratios = (
        f"{s / seconds:.2f}× ({guess / estimate:.2f})" for s, guess in zip(others, guesses, strict=True)
    )
    return [workload.name, f"{seconds:.2f} ({estimate:.2f})", f"{again / seconds:.2f}×", *ratios]


def rows(names: Sequence[str] = _NAMES) -> Iterator[list[str]]:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield _row(WORKLOADS[name], folder)


if __name__ == "__main__":
    print(*COLUMNS, sep=" | ")
    for row in rows(sys.argv[1:] or _NAMES):
        print(*row, sep=" | ", flush=True)
