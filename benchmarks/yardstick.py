"""Measures a model as its user meets it: in ONNX Runtime at default settings, on one thread.

    python -m benchmarks.yardstick WORKLOAD [OPTIMIZED.onnx]

Memory is the process's resident set, in MiB (Linux only):
  loaded    held after the session is created
  working   the further peak over three runs, outputs included
  total     their sum; folding a tensor into a weight moves it from working to loaded
`error` is the largest output difference over the output's largest magnitude, taken at the
measured sizes and at other ones.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Figures:
    nodes: int
    loaded: float
    working: float
    seconds: float
    outputs: list[dict[str, np.ndarray]]

    @property
    def total(self) -> float:
        return self.loaded + self.working

    def __str__(self) -> str:
        return (
            f"{self.nodes} nodes, loaded {self.loaded:.0f}, working {self.working:.0f}, "
            f"total {self.total:.0f} MiB, {self.seconds:.3f} s"
        )


def count_nodes(graph: onnx.GraphProto) -> int:
    """Counts the nodes of a graph and its subgraphs, Constant aside."""
    own = sum(node.op_type != "Constant" for node in graph.node)
    return own + sum(count_nodes(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))


def measure(workload: Workload, path: Path) -> Figures:
    feeds = [workload.feeds(dims) for dims in (workload.dims, workload.other_dims)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(_run, path, feeds).result()
    return Figures(count_nodes(onnx.load(path, load_external_data=False).graph), *figures)


def error(before: Figures, after: Figures) -> float:
    """Compares the outputs that `after` has; a changed shape or a new NaN gives infinity."""
    worst = 0.0
    for wanted, got in zip(before.outputs, after.outputs, strict=True):
        for name, value in got.items():
            if value.shape != wanted[name].shape or not np.isfinite(value).all():
                return float("inf")
            worst = max(worst, float(np.abs(value - wanted[name]).max() / np.abs(wanted[name]).max()))
    return worst


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _run(
    path: Path, feeds: list[dict[str, np.ndarray]]
) -> tuple[float, float, float, list[dict[str, np.ndarray]]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    trim = ctypes.CDLL(None).malloc_trim  # freed heap would otherwise hide later growth
    trim(0)
    start = _mib("VmRSS")
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    trim(0)
    loaded = _mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    seconds = []
    for _ in range(3):
        began = time.process_time()
        session.run(None, feeds[0])
        seconds.append(time.process_time() - began)
    working = _mib("VmHWM") - loaded
    names = [output.name for output in session.get_outputs()]
    outputs = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    return loaded - start, working, min(seconds), outputs


if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]
    original = measure(chosen, chosen.path())
    print(f"original:  {original}")
    for other in sys.argv[2:]:
        optimized = measure(chosen, Path(other))
        print(f"optimized: {optimized}, error {error(original, optimized):.1e}")
