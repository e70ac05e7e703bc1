"""The benchmark's results, one file each, under a key that holds all that the result depends on.

What a tool wrote is keyed by the tool's version, which for eopt is a digest of its source. What a model
measures is keyed by a digest of the model, so tools, flags and commits that write the same file share it.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.peers import EOPT, PACKAGES, Invocation
from benchmarks.workloads import Workload

RESULTS = Path("build/bench")
WRITTEN, FAILURE = "written", "failure"
_SOURCE = "eopt", "eopt.ir", "eopt.rules", "eopt.extract", "eopt.cost_models", "eopt.executor"

Record = dict[str, Any]  # empty if it is not measured yet, and only a FAILURE if that was tried in vain
Request = tuple[str, Invocation | None]  # a kind of record, and the invocation whose model it is about


def digest_of(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]


def source_digest() -> str:
    folders = [Path(spec.origin).parent for name in _SOURCE if (spec := find_spec(name)) and spec.origin]
    return digest_of(
        f for folder in folders for f in sorted(folder.rglob("*")) if f.suffix in (".py", ".egg")
    )


@cache
def machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnx", "egglog"))
    return f"{os.cpu_count()} cores of {processor[0]}, Python {platform.python_version()}, {packages}"


def read_record(path: Path) -> Record:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def save_record(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")  # so that an interruption leaves no half of a record
    draft.write_text(json.dumps(record), encoding="utf-8")
    draft.replace(path)


@dataclass
class WorkloadRecords:
    """Those of one workload, or of none, for one state of eopt's source.

    It notes what it is asked for. So the tables that read it also tell the suite what to measure.
    """

    folder: Path
    source: str
    workload: Workload | None = None
    requests: list[Request] = field(default_factory=list)

    def get(self, kind: str, how: Invocation | None = None) -> Record:
        """A model that could not be written has that failure for every kind."""
        if (kind, how) not in self.requests:
            self.requests.append((kind, how))
        if how and FAILURE in (written := read_record(self.path(WRITTEN, how))):
            return written
        return read_record(self.path(kind, how))

    def path(self, kind: str, how: Invocation | None = None) -> Path:
        if how is None:
            subject = self.source
        elif kind != WRITTEN:
            subject = read_record(self.path(WRITTEN, how)).get("digest", f"unwritten by {how}")
        elif how.tool == EOPT.tool:
            subject = f"{how} {self.source}"
        else:
            package = how.tool if how.tool in PACKAGES else "onnxruntime"
            subject = f"{how} {find_spec(package) and version(package)}"
        key = hashlib.sha256(repr((subject, machine(), self._model_and_sizes())).encode()).hexdigest()[:16]
        return self.folder / (self.workload.name if self.workload else "") / f"{kind}-{key}.json"

    def _model_and_sizes(self) -> object:
        if not self.workload or not self.workload.is_built():
            return None
        built = self.workload.path().stat().st_mtime_ns
        return built, self.workload.dims, self.workload.other_dims, self.workload.everyday
