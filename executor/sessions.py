"""ONNX Runtime sessions on a model as its user has it, so that no check rests on what eopt writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import onnx
import onnxruntime as ort

from eopt.ir import wire
from eopt.ir.errors import ModelError
from eopt.ir.interrupts import interruptibly
from eopt.ir.load import Source

Settings: TypeAlias = Literal["default", "plain"]
Feeds: TypeAlias = Mapping[str, Any]  # arrays, or lists of them for sequence inputs

_STATUS_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ")


class RuntimeFailure(ModelError):
    """ONNX Runtime cannot load a model, or cannot run it on some inputs."""


@dataclass(frozen=True)
class Port:
    """An input or output as the runtime sees it. An axis is a size, a name, or None."""

    type: str
    shape: tuple[int | str | None, ...]


class Session:
    """A model loaded on the CPU. `probes` holds nodes and outputs to add to its main graph."""

    def __init__(self, source: Source, settings: Settings, probes: onnx.GraphProto | None = None) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.enable_mem_pattern = False  # it changes no value, and doubles the memory
        if settings == "plain":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_mem_reuse = False
        if probes is not None and probes.node:
            # The default order would run added Shape nodes last, and keep all their operands until then.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        try:
            model = _with_probes(source, probes, options)
            self._session = interruptibly(
                ort.InferenceSession, model, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # the runtime's exceptions have no common base
            raise RuntimeFailure(f"ONNX Runtime cannot load the model: {cause_of(error)}") from error
        self.inputs = _ports(self._session.get_inputs())
        self.outputs = _ports(self._session.get_outputs())
        self.overridable = _ports(self._session.get_overridable_initializers())

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> dict[str, Any]:
        """Feeds that the model has no input for are left out."""
        known = {
            name: value for name, value in feeds.items() if name in self.inputs or name in self.overridable
        }
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        try:
            return dict(
                zip(outputs, interruptibly(self._session.run, list(outputs), known, options), strict=True)
            )
        except Exception as error:
            raise RuntimeFailure(f"ONNX Runtime cannot run the model: {cause_of(error)}") from error
        finally:
            options.terminate = True  # ends a run that Ctrl-C left behind


def exposing(names: Sequence[str]) -> onnx.GraphProto:
    """Probes that make outputs of the named tensors. The runtime infers their types."""
    return onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names])


def _with_probes(source: Source, probes: onnx.GraphProto | None, options: Any) -> str | bytes:
    """Protobuf merges messages that follow each other, so probes are simply appended."""
    patch = onnx.ModelProto(graph=probes).SerializeToString() if probes and probes.output else b""
    if not isinstance(source, onnx.ModelProto):
        if not patch:
            return os.fspath(source)
        source, folder = _skeleton(Path(source))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return bytes(source.SerializeToString() + patch)


def _skeleton(path: Path) -> tuple[onnx.ModelProto, str]:
    """The model with all its weights as external data, its own file included, and their folder."""
    with path.open("rb") as file:
        model = wire.read_model(file)
    entries = [entry for entry in _data_entries(model) if entry.key in ("location", wire.IN_MODEL_FILE)]
    # The runtime follows no link out of the folder, and a model in a download cache is all links.
    real = {value: (path.parent / value if value else path).resolve() for value in {e.value for e in entries}}
    folder = os.path.commonpath([file.parent for file in real.values()] or [path.absolute().parent])
    for entry in entries:
        entry.key, entry.value = "location", real[entry.value].relative_to(folder).as_posix()
    return model, folder


def _data_entries(model: onnx.ModelProto) -> Iterator[onnx.StringStringEntryProto]:
    """The `external_data` of every tensor."""
    sparse = (part for tensor in model.graph.sparse_initializer for part in (tensor.values, tensor.indices))
    tensors = [*model.graph.initializer, *sparse]
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.tensors, *attribute.g.initializer]
            nodes += attribute.g.node
    return (entry for tensor in tensors for entry in tensor.external_data)


def _ports(arguments: Sequence[Any]) -> dict[str, Port]:
    return {argument.name: Port(argument.type, tuple(argument.shape or ())) for argument in arguments}


def cause_of(error: Exception) -> str:
    return _STATUS_PREFIX.sub("", " ".join(str(error).split()))
