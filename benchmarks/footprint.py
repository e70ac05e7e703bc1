"""Measures what a model costs its whole process, and its speed at every size that its users run.

    python -m benchmarks.footprint WORKLOAD [OPTIMIZED.onnx...]

A fresh process creates an ONNX Runtime session at default settings, on one thread, and runs it three
times. Figures are MiB above what the process held before, with its inputs (Linux only):
  peak      the highest resident set, loading included: what `top` shows
  private   the highest anonymous memory: what a container's limit kills for, since the kernel can
            drop pages that are mapped from a file
`slower` is the result's best time over the original's, taken in turns in one process, at the measured
sizes and at each everyday one. A difference under 0.3 ms counts as none.
`error` is the largest output difference over the output's largest magnitude (at least 0.01), taken at
all the workload's sizes.
"""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.feeds import Feeds
from benchmarks.workloads import WORKLOADS, Workload

THREADS = 1, 2
_UNNOTICED_SECONDS = 3e-4
_LEAST_TURNS, _LEAST_SECONDS = 4, 1.5  # of timing two models, at each size
_POLL_SECONDS = 0.002
# A script, so that the process imports only what a user's would.
_CHILD = r"""import ctypes, pickle, re, sys, onnxruntime as ort
def mib(field): return int(re.findall(field + r":\s+(\d+)", open("/proc/self/status").read())[0]) / 1024
feed, options = pickle.load(open(sys.argv[2], "rb")), ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
ctypes.CDLL(None).malloc_trim(0)
with open("/proc/self/clear_refs", "w") as marks: marks.write("5")
start = mib("VmRSS")
print(mib("RssAnon"), flush=True)
session = ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
for _ in range(3): session.run(None, feed)
print(mib("VmHWM") - start, mib("RssAnon"))"""


@dataclass(frozen=True)
class ProcessMemory:
    peak: float
    private: float

    def __str__(self) -> str:
        return f"peak {self.peak:.0f}, private {self.private:.0f} MiB"


def footprint(workload: Workload, path: Path) -> ProcessMemory:
    with tempfile.NamedTemporaryFile() as feeds:
        pickle.dump(workload.feeds(workload.dims), feeds)
        feeds.flush()
        return watched([sys.executable, "-c", _CHILD, path, feeds.name], path)


def watched(command: Sequence[str | Path], model: Path) -> ProcessMemory:
    """Of a process that prints what `_CHILD` does."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        start = child.stdout.readline()
        private = _highest_private(child)
        if child.returncode:
            raise RuntimeError(f"{model} does not run")
        peak, last = map(float, child.stdout.read().split())
    return ProcessMemory(peak, max(float(start), private, last) - float(start))


def best_seconds(workload: Workload, paths: Sequence[Path], threads: int = 1) -> list[list[float]]:
    """For the original and then each of `paths`, taken in turns: at the measured and the everyday sizes."""
    models, best = [session(path, threads) for path in (workload.path(), *paths)], []
    least_seconds = _LEAST_SECONDS * len(models) / 2
    for dims in (workload.dims, *workload.everyday):
        turns: list[list[float]] = []
        feeds, began = workload.feeds(dims), time.perf_counter()
        while len(turns) < _LEAST_TURNS or time.perf_counter() - began < least_seconds:
            turns.append([seconds(model, feeds) for model in models])
        best.append(np.min(turns, axis=0))
    return [list(map(float, column)) for column in zip(*best, strict=True)]


def slower(before: Iterable[float], after: Iterable[float]) -> list[float]:
    pairs = zip(before, after, strict=True)
    return [1.0 if abs(new - old) < _UNNOTICED_SECONDS else new / old for old, new in pairs]


def outputs(workload: Workload, path: Path) -> list[Feeds]:
    """At each of the workload's sizes."""
    model = session(path)
    names = [output.name for output in model.get_outputs()]
    sizes = workload.dims, workload.other_dims, *workload.everyday
    return [dict(zip(names, model.run(names, workload.feeds(dims)), strict=True)) for dims in sizes]


def error(before: Sequence[Feeds], after: Sequence[Feeds], last_token: bool = False) -> float:
    """Compares the outputs that the result has; a changed shape or a value not finite gives infinity."""
    worst = 0.0
    for old, new in zip(before, after, strict=True):
        for name, got in new.items():
            wanted = old[name][:, -1:] if last_token and name == "logits" else old[name]
            if got.shape != wanted.shape or not np.isfinite(got).all():
                return float("inf")
            if got.size:
                worst = max(worst, float(np.abs(got - wanted).max() / max(np.abs(wanted).max(), 1e-2)))
    return worst


def format_ratios(ratios: list[float]) -> str:
    return " ".join(f"{ratio:.2f}" for ratio in ratios)


def _highest_private(child: subprocess.Popen[str]) -> float:
    """Polls until the process ends, since the kernel keeps no high-water mark of anonymous memory."""
    highest = 0.0
    while child.poll() is None:
        for kib in re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            highest = max(highest, int(kib) / 1024)
        time.sleep(_POLL_SECONDS)
    return highest


def session(path: Path, threads: int = 1) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or the idle session takes a core
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def seconds(model: ort.InferenceSession, feeds: Feeds) -> float:
    began = time.perf_counter()
    model.run(None, feeds)
    return time.perf_counter() - began


if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]
    print(f"original:  {footprint(chosen, chosen.path())}")
    for other in map(Path, sys.argv[2:]):
        ratios = {n: format_ratios(slower(*best_seconds(chosen, [other], n))) for n in THREADS}
        times = "; ".join(f"{text} on {n}" for n, text in ratios.items())
        memory = footprint(chosen, other)
        worst = error(outputs(chosen, chosen.path()), outputs(chosen, other))
        print(f"optimized: {memory}, error {worst:.0e}, slower {times} threads")
