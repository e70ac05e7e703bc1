"""Optimizes a 52-layer INT4 model, and MiniLM if it can be downloaded, and measures their processes."""

from __future__ import annotations

import tempfile
from pathlib import Path

import eopt
from benchmarks.fit import MIB, SIZES
from benchmarks.workloads import WORKLOADS, Workload


def show(workload: Workload) -> None:
    size, feeds = f"{SIZES[workload.name]}MiB", workload.feeds(workload.dims)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "optimized.onnx")
        stats = eopt.optimize_file(workload.path(), target, inputs=feeds, fit=size, measure=True)
    for label, run in stats.measured.items():
        print(
            f"  {label:6} {run.private_bytes / MIB:5.0f} MiB private, "
            f"{run.resident_bytes / MIB:5.0f} MiB at the peak, {run.seconds:.2f} s a run"
        )
    print(f"  With --fit {size}, eopt")
    for step in stats.steps:
        print(f"    {step.summary}")


def main() -> None:
    print("The whole process, in ONNX Runtime at default settings on one thread. The first run needs 4 GB.\n")
    print("A 52-layer INT4 decoder, built here:", flush=True)
    show(WORKLOADS["int4_merged"])
    print("\nall-MiniLM-L6-v2 on 8 sentences of 512 tokens:", flush=True)
    try:
        WORKLOADS["minilm"].path()
    except OSError as problem:
        print(f"  skipped, since it could not be downloaded: {problem}")
    else:
        show(WORKLOADS["minilm"])


if __name__ == "__main__":
    main()
