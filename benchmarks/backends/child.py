"""Runs one model in one back end, as a script, so that the process imports only what a user's would.

    python child.py BACK_END MODEL FOLDER

FOLDER has the inputs, and gets the outputs. It prints what `footprint.watched` reads.
"""

from __future__ import annotations

import ctypes
import json
import re
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

RUNS = 2  # an arena may grow in the second

Arrays = list[np.ndarray]
Run = Callable[[Arrays], Arrays]


def in_openvino(openvino: Any, path: str) -> Run:
    """Left to itself, it computes in bfloat16 on a processor that has it."""
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


def in_tract(tract: Any, path: str) -> Run:
    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda inputs: [output.to_numpy() for output in model.run(inputs)]


def in_iree(runtime: Any, path: str) -> Run:
    module = runtime.load_vm_flatbuffer_file(path, driver="local-sync")
    [entry] = (name for name in module.vm_module.function_names if name != "__init" and "$" not in name)

    def run(inputs: Arrays) -> Arrays:
        found = module[entry](*inputs)
        return [output.to_host() for output in (found if isinstance(found, tuple | list) else [found])]

    return run


LOADERS = {"openvino": in_openvino, "tract": in_tract, "iree.runtime": in_iree}


def mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(name: str, model: str, folder: Path) -> None:
    # Importing OpenVINO reports to its maker, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    package, described = import_module(name), json.loads((folder / "inputs.json").read_bytes())
    inputs = [np.fromfile(folder / own["file"], own["type"]).reshape(own["shape"]) for own in described]
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = mib("VmRSS")
    print(mib("RssAnon"), flush=True)
    run, seconds = LOADERS[name](package, model), []
    for _ in range(RUNS):
        outputs, began = [], time.process_time()
        outputs = run(inputs)
        seconds.append(time.process_time() - began)
    print(mib("VmHWM") - start, mib("RssAnon"))
    for index, output in enumerate(outputs):
        output.tofile(folder / f"output_{index}")
    shapes = [output.shape for output in outputs]
    (folder / "result.json").write_text(json.dumps({"seconds": min(seconds), "shapes": shapes}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
