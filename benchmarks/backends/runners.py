"""Installs each back end on first use, and measures a model in it."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks.exporters import CACHE, installed
from benchmarks.feeds import Feeds
from benchmarks.footprint import error, watched

HERE = Path(__file__).parent
WEB, OPENVINO, TRACT = ["onnxruntime-web@1.30.0"], ["openvino==2026.5.1"], ["tract==0.23.9"]
IREE = ["iree-base-compiler==3.14.0", "iree-base-runtime==3.14.0"]
COMPILE_SECONDS = 300
_IREE_OPSET = 17  # it lacks the older forms of operators, which its importer can convert
_IREE_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--mlir-disable-threading",
)

# Runs a model on the inputs in a folder, and gives the MiB that it took by each measure.
Runner = Callable[[Path, Path], list[float]]


@dataclass(frozen=True)
class BackEndRun:
    mib: list[float]
    seconds: float
    error: float


def _python(packages: Sequence[str], *arguments: str | Path) -> list[str | Path]:
    """The packages come without their dependencies, and so OpenVINO without its telemetry."""
    return ["env", "RUST_BACKTRACE=0", f"PYTHONPATH={installed(*packages)}", sys.executable, "-P", *arguments]


def _in_python(packages: Sequence[str], module: str, model: Path, folder: Path) -> list[float]:
    memory = watched(_python(packages, HERE / "child.py", module, model, folder), model)
    return [memory.private, memory.peak]


def in_openvino(model: Path, folder: Path) -> list[float]:
    return _in_python(OPENVINO, "openvino", model, folder)


def in_tract(model: Path, folder: Path) -> list[float]:
    return _in_python(TRACT, "tract", model, folder)


def in_iree(model: Path, folder: Path) -> list[float]:
    """It compiles ahead of time, which is no part of the measured process."""
    source, compiled = folder / "model.mlir", folder / "model.vmfb"
    opsets = {own.domain: own.version for own in onnx.load(model, load_external_data=False).opset_import}
    upgrade = [f"--opset-version={_IREE_OPSET}"] * (opsets[""] < _IREE_OPSET)
    importer = _python(IREE, "-m", "iree.compiler.tools.import_onnx", model, "-o", source, *upgrade)
    subprocess.run(importer, check=True)
    compiler = installed(*IREE) / "iree" / "compiler" / "_mlir_libs" / "iree-compile"
    command: list[str | Path] = [compiler, source, "-o", compiled, *_IREE_FLAGS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=COMPILE_SECONDS, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[:300])  # the rest is whole subgraphs
    return _in_python(IREE, "iree.runtime", compiled, folder)


def in_web(model: Path, folder: Path) -> list[float]:
    if not ((packages := CACHE / WEB[0]) / "node_modules" / "onnxruntime-web").exists():
        quietly = "--silent", "--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"
        subprocess.run(["npm", "install", *quietly, "--prefix", packages, *WEB], check=True)
    return [float(subprocess.check_output(["node", HERE / "child.mjs", packages, model, folder]))]


def measure(runner: Runner, model: Path, feeds: Feeds, wanted: Feeds) -> BackEndRun:
    """`feeds` and `wanted` are in the order of the model's inputs and outputs."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, described = Path(scratch), []
        for index, (name, array) in enumerate(feeds.items()):
            array.tofile(folder / (file := f"input_{index}"))
            described.append({"name": name, "file": file, "type": array.dtype.name, "shape": array.shape})
        (folder / "inputs.json").write_text(json.dumps(described))
        mib = runner(model, folder)
        result = json.loads((folder / "result.json").read_bytes())
        got = {
            name: np.fromfile(folder / f"output_{index}", array.dtype).reshape(shape)
            for index, ((name, array), shape) in enumerate(zip(wanted.items(), result["shapes"], strict=True))
        }
    return BackEndRun(mib, result["seconds"], error([wanted], [got]))
