"""Optimizes a 52-layer INT4 model, and MiniLM if it can be downloaded, and prints the measured memory."""

from __future__ import annotations

import tempfile
from pathlib import Path

import eopt
from benchmarks.workloads import WORKLOADS, Workload

MIB = 1 << 20


def show(workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "optimized.onnx")
        stats = eopt.optimize_file(
            workload.path(), target, inputs=workload.feeds(workload.dims), measure=True
        )
    for step in stats.steps:
        print(f"  {step.summary}")
    for label, run in stats.measured.items():
        loaded, working = run.loaded_bytes / MIB, run.working_bytes / MIB
        print(
            f"  {label:6} {loaded + working:5.0f} MiB = {loaded:3.0f} loaded + {working:4.0f} working, "
            f"{run.seconds:.2f} s a run"
        )


def main() -> None:
    print("Measured in ONNX Runtime at default settings, on one thread. The first run needs 4 GB.\n")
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
