"""Runs eopt or one of its peers on a workload, as a whole process. The peers need the `bench` extra."""

from __future__ import annotations

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Workload

SCRIPTS = {
    "onnxslim": "import onnxslim; onnxslim.slim(source, target)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(source)[0], target)",
    "onnxscript": "import onnx_ir as ir, onnxscript.optimizer as o; "
    "ir.save(o.optimize(ir.load(source)), target)",
    "ort_basic": "import onnxruntime as r; o = r.SessionOptions(); o.optimized_model_filepath = target; "
    "o.graph_optimization_level = r.GraphOptimizationLevel.ORT_ENABLE_BASIC; "
    "r.InferenceSession(source, o)",
}
PACKAGES = "onnxslim", "onnxsim", "onnxscript"
# A small launcher, so that the peak it reports is the tool's and not inherited from this process.
# The tight limit is on CPU time, so that a busy machine fails no tool.
_LAUNCHER = """import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
status = subprocess.call(sys.argv[1:], stdout=sys.stderr, timeout=1800)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(f"exit status {status}" if status else 0)"""


@dataclass(frozen=True)
class Invocation:
    """A tool with its flags. `weights` are lines of a cost file for eopt."""

    tool: str = "eopt"
    flags: tuple[str, ...] = ()
    with_dims: bool = True
    weights: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.tool, *self.flags, *self.weights, *([] if self.with_dims else ["(no --dim)"])])


ORIGINAL, EOPT = Invocation("original"), Invocation()
PEERS = tuple(map(Invocation, SCRIPTS))


def optimize(workload: Workload, how: Invocation, target: Path, *more_flags: str) -> tuple[float, float]:
    """The wall time, and the peak MiB of the largest single process."""
    source = str(workload.path())
    if how.tool == EOPT.tool:
        dims = workload.flags() if how.with_dims else ()
        arguments = ["-P", "-m", "eopt", "extract", source, "-o", str(target), *dims, *how.flags, *more_flags]
    else:
        script = f"import sys; source, target = sys.argv[1:]; {SCRIPTS[how.tool]}"
        arguments = ["-c", script, source, str(target)]
    began = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return time.perf_counter() - began, float(done.stdout)
