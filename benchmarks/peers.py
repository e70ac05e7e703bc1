"""Runs optimizers as whole processes, at their default settings, and measures what they write.

    python -m benchmarks.peers WORKLOAD... [--tools eopt,onnxslim]

Needs the `bench` extra.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.yardstick import error, measure

SECONDS, ADDRESS_SPACE = 120, 12 << 30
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
LAUNCHER = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status != 0)"""


@dataclass(frozen=True)
class Run:
    ok: bool
    seconds: float
    mib: float  # peak resident set of the largest single process
    log: str


def run(command: list[str]) -> Run:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, "timeout", "-k", "5", str(SECONDS), *command],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE)),
    )
    return Run(done.returncode == 0, time.perf_counter() - began, float(done.stdout or "nan"), done.stderr)


def optimize(tool: str, workload: Workload, target: Path, *options: str, with_dims: bool = True) -> Run:
    source = str(workload.path())
    if tool == "eopt":
        command = [sys.executable, "-P", "-m", "eopt", "extract", source, "-o", str(target)]
        return run([*command, *(workload.flags() if with_dims else ()), *options])
    script = f"import sys; source, target = sys.argv[1:]; {SCRIPTS[tool]}"
    return run([sys.executable, "-c", script, source, str(target)])


def compare(workload: Workload, tools: list[str]) -> None:
    original = measure(workload, workload.path())
    print(f"{workload.name}: {original}, file {workload.path().stat().st_size / 1e6:.0f} MB", flush=True)
    for tool in tools:
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch) / "optimized.onnx"
            done = optimize(tool, workload, target)
            result = "failed"
            if done.ok:
                figures = measure(workload, target)
                stored = sum(file.stat().st_size for file in Path(scratch).iterdir())
                result = f"{figures}, file {stored / 1e6:.0f} MB, error {error(original, figures):.0e}"
            print(f"  {tool:13} {done.seconds:5.1f} s {done.mib:5.0f} MiB -> {result}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--tools", default=",".join(["eopt", *SCRIPTS]))
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(WORKLOADS[name], arguments.tools.split(","))
