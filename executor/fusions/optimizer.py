"""Asks ONNX Runtime what it makes of a model at load, in a child process and without the weights."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import psutil
from onnx import NodeProto, TensorProto, numpy_helper

from eopt.ir.constants import Constant
from eopt.ir.errors import OutputError
from eopt.ir.graph import Model
from eopt.ir.host import children
from eopt.ir.onnx.formats import open_model
from eopt.ir.onnx.messages import parts_of
from eopt.ir.onnx.save import to_proto

_POLL_SECONDS = 0.003


class Loading(IntEnum):
    """From the worst to the best. A `PLAIN` model loads only with the runtime's optimizations off."""

    REFUSED = 0
    PLAIN = 1
    OPTIMIZED = 2


@dataclass(frozen=True)
class Loaded:
    """`nodes` are those that would run, in subgraphs too. `integers` has the short lists that they read."""

    loading: Loading
    nodes: list[NodeProto]
    integers: Mapping[str, list[int]] = field(default_factory=dict)


class UnansweredError(Exception):
    """The message is the limit that was reached: "time" or "memory"."""


class RuntimeOptimizer:
    def __init__(self, folder: Path, deadline: float, memory_bytes: int) -> None:
        self._folder, self._deadline, self._memory_bytes = folder, deadline, memory_bytes
        self._serials = itertools.count()
        self._start()

    def _start(self) -> None:
        script = Path(__file__).with_name("child.py")
        self._child = children.start(script, children.RUNTIME_PACKAGES, ORT_DISABLE_TELEMETRY="1")

    def close(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()

    def submit(self, model: Model) -> Path:
        """The child works on it while this process goes on. Large weights are zeros, which take no disk."""
        path, sizes = self._folder / f"probe{next(self._serials)}.onnx", [0]
        zeros = path.with_suffix(".zeros")

        def place(constant: Constant) -> tuple[str, int]:
            sizes.append(constant.nbytes)
            return zeros.name, 0

        try:
            path.write_bytes(to_proto(model, place).SerializeToString())
            with zeros.open("wb") as file:
                file.truncate(max(sizes))
        except OSError as problem:
            raise OutputError(
                f"cannot write to the temporary folder {self._folder}: {problem.strerror}"
            ) from None
        if self._child.poll() is not None:
            self.close()
            self._start()
        assert self._child.stdin
        with suppress(OSError):  # it has crashed, which `answer` finds
            self._child.stdin.write(f"{json.dumps(str(path))}\n".encode())
            self._child.stdin.flush()
        return path

    def answer(self, path: Path) -> Loaded:
        """A model that crashes the runtime counts as refused."""
        while True:
            is_alive = self._child.poll() is None
            found = [kind for kind in Loading if path.with_suffix(f".{kind.name.lower()}").exists()]
            if found or not is_alive:
                break
            self._require_room()
            time.sleep(_POLL_SECONDS)
        if not any(found):
            return Loaded(Loading.REFUSED, [])
        model, file = open_model(path.with_suffix(".loaded.onnx"))
        file.path.unlink()
        integers = {
            tensor.name: numpy_helper.to_array(tensor).ravel().tolist()
            for tensor in parts_of(model.graph, TensorProto)
            if tensor.data_type == TensorProto.INT64 and (tensor.raw_data or tensor.int64_data)
        }
        return Loaded(found[0], list(parts_of(model.graph, NodeProto)), integers)

    def _require_room(self) -> None:
        with suppress(psutil.Error):
            if psutil.Process(self._child.pid).memory_info().rss > self._memory_bytes:
                raise UnansweredError("memory")
        if time.monotonic() > self._deadline:
            raise UnansweredError("time")


@contextmanager
def runtime_optimizer(folder: Path, deadline: float, memory_bytes: int) -> Iterator[RuntimeOptimizer]:
    optimizer = RuntimeOptimizer(folder, deadline, memory_bytes)
    try:
        yield optimizer
    finally:
        optimizer.close()
