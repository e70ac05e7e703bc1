"""What a model really takes in ONNX Runtime: memory, time, and the shapes of its tensors."""

from __future__ import annotations

import json
import os
import pickle
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import onnx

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
    plain = settings == "plain"
    script, variables = Path(__file__).with_name("child.py"), EAGER_RELEASE if plain else {}
    with children.start(script, children.RUNTIME_PACKAGES, stderr=subprocess.PIPE, **variables) as child:
        try:
            printed, errors = child.communicate(pickle.dumps((os.fspath(path), dict(feeds), plain)))
        finally:
            child.kill()
    if child.returncode:
        said = errors.decode(errors="replace").strip().splitlines()
        killed = f"the process ended with status {child.returncode}, perhaps for lack of memory"
        raise RuntimeFailure(
            f"cannot measure {path}: {said[-1] if said and child.returncode == 1 else killed}"
        )
    # A site's start-up script may print as well.
    return Measurement(*json.loads(re.findall(rb"^measured (.*)$", printed, re.MULTILINE)[-1]))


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
