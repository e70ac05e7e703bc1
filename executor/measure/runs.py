"""What a model really takes in ONNX Runtime: memory, time, and the shapes of its tensors."""

from __future__ import annotations

import json
import math
import os
import pickle
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import onnx
import psutil

from eopt.executor.measure import child as child_program
from eopt.executor.sessions import Feeds, RuntimeFailure, Session, SessionMode, exposing
from eopt.ir.errors import OptionError
from eopt.ir.graph import Model
from eopt.ir.host import children
from eopt.ir.onnx.load import Source

# Make the allocators of glibc and macOS return large blocks to the system as soon as they are freed.
EAGER_RELEASE = {"MALLOC_MMAP_THRESHOLD_": "65536", "MallocLargeCache": "0"}

# The element types that numpy has; the runtime hands no others to Python.
_NUMPY_TENSOR = re.compile(r"tensor\((bool|string|float16|float|double|u?int(8|16|32|64))\)")


@dataclass(frozen=True)
class Measurement:
    """Resident bytes once the model is loaded, the further peak while it runs, and a run's CPU time."""

    loaded_bytes: int
    working_bytes: int
    seconds: float


def measure(path: str | os.PathLike[str], feeds: Feeds, *, settings: SessionMode = "default") -> Measurement:
    """Runs a model on one thread of a fresh process.

    "default" is the runtime as it comes. "plain" turns off whatever stands between the graph and
    the memory it takes, so that the working bytes are the live tensors, less the inputs.
    """
    if settings not in get_args(SessionMode):
        raise OptionError(f"settings must be 'default' or 'plain', not {settings!r}")
    return Measurement(*_in_child(settings, path, feeds, math.inf)[0])


class ProcessBytes(NamedTuple):
    """The most that a model adds to its process, while it loads and in three runs."""

    private_bytes: int
    resident_bytes: int


def measure_process(path: str | os.PathLike[str], feeds: Feeds, seconds: float = math.inf) -> ProcessBytes:
    """At default settings, on one thread of a fresh process. After `seconds` it raises TimeoutError."""
    (before, after, resident), watched = _in_child("whole", path, feeds, time.monotonic() + seconds)
    return ProcessBytes(max(before, after, watched) - before, resident)


def _in_child(
    mode: str, path: str | os.PathLike[str], feeds: Feeds, deadline: float
) -> tuple[list[Any], int]:
    """What the child measured, and the most private bytes that it was seen to hold after its start."""
    script, variables = Path(child_program.__file__), EAGER_RELEASE if mode == "plain" else {}
    with (
        tempfile.TemporaryFile() as errors,
        children.start(script, children.RUNTIME_PACKAGES, stderr=errors, **variables) as child,
    ):
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump((mode, os.fspath(path), dict(feeds)), child.stdin)
            # A site's start-up script may print as well.
            printed = next(
                (line for line in child.stdout if line.startswith((b"started", b"measured "))), b""
            )
            watched = _watched(child, deadline) if mode == "whole" else 0
            printed += child.stdout.read()
            child.wait()
        finally:
            child.kill()
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip().splitlines()
    if child.returncode:
        killed = f"the process ended with status {child.returncode}, perhaps for lack of memory"
        raise RuntimeFailure(
            f"cannot measure {path}: {said[-1] if said and child.returncode == 1 else killed}"
        )
    return json.loads(re.findall(rb"^measured (.*)$", printed, re.MULTILINE)[-1]), watched


def _watched(child: subprocess.Popen[bytes], deadline: float) -> int:
    """No system keeps a high-water mark of private memory, and the runtime blocks the child's own threads."""
    highest = 0
    with suppress(psutil.Error):
        process = psutil.Process(child.pid)
        while child.poll() is None:
            if time.monotonic() > deadline:
                raise TimeoutError
            highest = max(highest, child_program.private(process))
            time.sleep(child_program.SAMPLE_SECONDS)
    return highest


def observe_shapes(model: Model, feeds: Feeds, seconds: float | None = None) -> dict[str, tuple[int, ...]]:
    """The shapes of the main graph's tensors in one run, which keeps no tensor past its last use.

    Sequences, maps, optionals and computed tensors of a type that numpy lacks are left out.
    """
    graph, names = model.graph, model.names()
    shapes = {name: value.shape for name, value in (*graph.constants.items(), *graph.defaults.items())}
    shapes |= {name: tuple(value.shape) for name, value in feeds.items() if hasattr(value, "shape")}
    tensors = readable_tensors(model, list(graph.producers), graph.outputs)
    probed = {names.fresh("observed_shape"): name for name in tensors}
    probes = exposing(list(probed))
    probes.node.extend(onnx.helper.make_node("Shape", [name], [probe]) for probe, name in probed.items())
    found = Session(model, "plain", probes).run(feeds, list(probed), seconds) if probed else {}
    return shapes | {probed[probe]: tuple(shape.tolist()) for probe, shape in found.items()}


def readable_tensors(model: Source | Model, names: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Those of `names` that the runtime can return as arrays, given the model's own `outputs`."""
    exposed = set(outputs)
    ports = Session(model, "plain", exposing([name for name in names if name not in exposed])).outputs
    return [name for name in names if _NUMPY_TENSOR.fullmatch(ports[name].type)]
