"""ONNX Runtime sessions. One on a `Source` runs the model as its user has it, not as eopt reads it."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
import onnxruntime as ort

from eopt.ir.constants import Constant, FileRange
from eopt.ir.errors import ModelError
from eopt.ir.graph import Model
from eopt.ir.host.interrupts import interruptibly
from eopt.ir.indices import Index
from eopt.ir.onnx import wire
from eopt.ir.onnx.formats import is_text, open_model
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.messages import parts_of
from eopt.ir.onnx.save import to_proto

SessionMode: TypeAlias = Literal["default", "plain"]
Feeds: TypeAlias = Mapping[str, Any]  # arrays, or lists of them for sequence inputs

_NAME_A_FILE = "location", wire.IN_MODEL_FILE
_STATUS_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ")


class RuntimeFailure(ModelError):
    """ONNX Runtime cannot load a model, or cannot run it on some inputs."""


@dataclass(frozen=True)
class Port:
    """An input or output as the runtime sees it. An axis is a size, a name, or None."""

    type: str
    shape: tuple[int | str | None, ...]


class Session:
    """A model loaded on the CPU. `probes` holds nodes and outputs to add to its main graph.

    A run gives only the `slices` of the outputs that have one.
    """

    def __init__(
        self,
        source: Source | Model,
        settings: SessionMode,
        probes: onnx.GraphProto | None = None,
        slices: Mapping[str, Index] | None = None,
    ) -> None:
        self._slices = slices or {}
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.enable_mem_pattern = False  # it changes no value, and doubles the memory
        if settings == "plain":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_mem_reuse = False
        if probes is not None and probes.node:
            # The default order would run added Shape nodes last, and keep all their operands until then.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        model = _with_probes(source, probes, options)
        try:
            self._session = interruptibly(
                ort.InferenceSession, model, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # the runtime's exceptions have no common base
            raise RuntimeFailure(f"ONNX Runtime cannot load the model: {cause_of(error)}") from error
        self.inputs = _ports(self._session.get_inputs())
        self.outputs = _ports(self._session.get_outputs())
        self.overridable = _ports(self._session.get_overridable_initializers())

    def run(self, feeds: Feeds, outputs: Sequence[str], seconds: float | None = None) -> dict[str, Any]:
        """Feeds that the model has no input for are left out. After `seconds` it raises TimeoutError."""
        known = {
            name: value for name, value in feeds.items() if name in self.inputs or name in self.overridable
        }
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        timer = threading.Timer(
            min(seconds or 0, threading.TIMEOUT_MAX), setattr, (options, "terminate", True)
        )
        try:
            if seconds is not None:
                timer.start()
            values = interruptibly(self._session.run, list(outputs), known, options)
        except Exception as error:
            if options.terminate:
                raise TimeoutError from None
            raise RuntimeFailure(f"ONNX Runtime cannot run the model: {cause_of(error)}") from error
        finally:
            options.terminate = True  # ends a run that Ctrl-C left behind
            timer.cancel()
            if timer.is_alive():
                timer.join()
        return {name: self._part(name, value) for name, value in zip(outputs, values, strict=True)}

    def _part(self, name: str, value: Any) -> Any:
        if name not in self._slices:
            return value
        try:
            return np.array(value[self._slices[name]])
        except (IndexError, TypeError) as error:
            raise RuntimeFailure(f"the output {name!r} has no such slice: {error}") from error


def exposing(names: Sequence[str]) -> onnx.GraphProto:
    """Probes that make outputs of the named tensors. The runtime infers their types."""
    return onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names])


def _with_probes(source: Source | Model, probes: onnx.GraphProto | None, options: Any) -> str | bytes:
    """Protobuf merges messages that follow each other, so probes are simply appended."""
    patch = onnx.ModelProto(graph=probes).SerializeToString() if probes and probes.output else b""
    if not isinstance(source, onnx.ModelProto):
        if not (patch or isinstance(source, Model) or is_text(Path(source))):
            return os.fspath(source)
        source, folder = _by_reference(source) if isinstance(source, Model) else _skeleton(Path(source))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return bytes(source.SerializeToString() + patch)


def _skeleton(path: Path) -> tuple[onnx.ModelProto, str]:
    """The model with all its weights as external data, its own file included, and their folder."""
    model, _ = open_model(path)
    entries = (entry for tensor in parts_of(model, onnx.TensorProto) for entry in tensor.external_data)
    files = [(e, path.parent / e.value if e.value else path) for e in entries if e.key in _NAME_A_FILE]
    locations, folder = _in_one_folder([path, *(file for _, file in files)])
    for entry, file in files:
        entry.key, entry.value = "location", locations[file]
    return model, folder


def _by_reference(model: Model) -> tuple[onnx.ModelProto, str]:
    """The same for a model that eopt has loaded."""
    locations, folder = _in_one_folder([file.path for file in model.files] or [Path("absent")])

    def place(constant: Constant) -> tuple[str, int] | None:
        stored = constant.source
        return (locations[stored.file.path], stored.offset) if isinstance(stored, FileRange) else None

    return to_proto(model, place), folder


def _in_one_folder(paths: Iterable[Path]) -> tuple[dict[Path, str], str]:
    """The runtime follows no link out of the folder, and a model in a download cache is all links."""
    real = {path: path.resolve() for path in set(paths)}
    folder = os.path.commonpath([file.parent for file in real.values()])
    return {path: file.relative_to(folder).as_posix() for path, file in real.items()}, folder


def _ports(arguments: Sequence[Any]) -> dict[str, Port]:
    return {argument.name: Port(argument.type, tuple(argument.shape or ())) for argument in arguments}


def cause_of(error: Exception) -> str:
    return _STATUS_PREFIX.sub("", " ".join(str(error).split()))
