"""The predicted peak against the measured one: `python -m benchmarks.prediction [WORKLOAD...]`.

Both are in MiB, for ONNX Runtime with its arena and optimizations off. After optimization there are
two predictions: from the planner's own graph, and from the saved file loaded again. `arena` is the
size of the arena that `eopt run` would use, over its live-bytes bound.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.workloads import REFERENCE, WORKLOADS, Workload
from eopt.commands.run import prepare
from eopt.executor.measure.runs import measure
from eopt.ir.graph import Graph
from eopt.ir.liveness import as_run
from eopt.ir.onnx.save import save
from eopt.ir.targets.ort.target import UNOPTIMIZED_ONNXRUNTIME
from eopt.job import open_job
from eopt.options import Settings
from eopt.pipeline import extraction
from eopt.rules.language.reader import read_rulebook
from eopt.stats import Progress

MIB = 1 << 20
COLUMNS = "workload", "before", "predicted", "arena", "after", "planned", "reloaded", "arena"
RUNNABLE = [name for name in REFERENCE if name not in ("int4_external", "chain_10k", "chain_100k")]


def predicted(graph: Graph) -> int:
    return as_run(graph, UNOPTIMIZED_ONNXRUNTIME).peak


def figures(path: Path, settings: Settings, *others: Graph) -> list[str]:
    """The measured peak, each prediction with its error, and the arena over its bound."""
    _, plan, feeds = prepare(path, settings, warnings.warn)
    model = open_job(path, settings, read_rulebook(), Progress(warnings.warn)).model
    measured = measure(path, feeds, settings="plain").working_bytes
    peaks = [predicted(graph) for graph in (*others, model.graph)]
    return [
        f"{measured / MIB:.1f}",
        *(f"{peak / MIB:.1f} ({peak / max(measured, 1) - 1:+.0%})" for peak in peaks),
        f"{plan.main.height / max(plan.main.bound, 1):.3f}",
    ]


def row(workload: Workload) -> list[str]:
    settings = Settings.of({"inputs": workload.feeds(workload.dims)})
    before = figures(workload.path(), settings)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimized.onnx")
        with extraction(workload.path(), settings, Progress(warnings.warn)) as extracted:
            best = extracted.best()
            save(extracted.model(best), path)
        return [workload.name, *before, *figures(path, settings, best.graph)]


if __name__ == "__main__":
    print(*COLUMNS, sep=" | ")
    for name in sys.argv[1:] or RUNNABLE:
        print(*row(WORKLOADS[name]), sep=" | ", flush=True)
