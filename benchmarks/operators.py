"""Holds each operator's record against ONNX Runtime: `python -m benchmarks.operators [OPERATOR...]`.

A few large nodes of each operator run alone. Memory is measured with the runtime's arena and optimizations
off, and time at its default settings on one thread. The exit code is 1 if a peak misses its goal.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import onnx
from onnx import TensorProto

from benchmarks.nodes import Sample, samples
from eopt.cost_models import FlopsCost
from eopt.cost_models.meter import Meter
from eopt.executor.evaluator import open_session
from eopt.executor.measure.child import take
from eopt.executor.measure.runs import EAGER_RELEASE, Measurement
from eopt.ir.liveness import as_run
from eopt.ir.ops import traits
from eopt.ir.ops.records import RECORDS, record_of
from eopt.ir.targets.ort.target import ONNXRUNTIME, UNOPTIMIZED_ONNXRUNTIME
from eopt.job import open_job
from eopt.options import Settings
from eopt.rules.language.reader import read_rulebook
from eopt.stats import Progress

MIB = 1 << 20
SHARE_ALLOWED, BYTES_ALLOWED = 0.15, 4 * MIB
DRAWS: Mapping[int, int] = {TensorProto.FLOAT: 4, TensorProto.FLOAT16: 1}
_ON_STRINGS = "RegexFullMatch", "StringConcat", "ai.onnx.ml.CategoryMapper"
_BYTES = 24 * MIB, 96 * MIB
_MOST_PREDICTED = 1024 * MIB
_MOST_REFUSALS = 12


@dataclass(frozen=True)
class Reading:
    label: str
    predicted_bytes: int
    measured_bytes: int
    predicted_seconds: float
    measured_seconds: float

    @property
    def holds(self) -> bool:
        allowed = SHARE_ALLOWED * self.measured_bytes + BYTES_ALLOWED
        return abs(self.predicted_bytes - self.measured_bytes) <= allowed

    def __str__(self) -> str:
        memory = f"{self.predicted_bytes / MIB:6.1f} {self.measured_bytes / MIB:6.1f} MiB"
        time = f"{self.predicted_seconds * 1e3:7.1f} {self.measured_seconds * 1e3:7.1f} ms"
        return f"{'ok  ' if self.holds else 'MISS'} {memory} {time}  {self.label}"


def why_unmeasured(kind: str) -> str:
    """Empty for an operator that can run alone."""
    if kind in traits.CONTROL_FLOW or kind in traits.ON_CONTAINERS:
        return "it takes subgraphs or sequences; benchmarks.prediction measures them in whole models"
    return record_of(kind).opaque or (
        "Python's copies of strings hide the runtime's" if kind in _ON_STRINGS else ""
    )


@cache
def _worker(plain: bool) -> ProcessPoolExecutor:
    """One process serves many nodes, as starting one takes longer than measuring."""
    with patch.dict(os.environ, EAGER_RELEASE if plain else {}):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()
    return pool


def _measured(path: Path, sample: Sample, plain: bool) -> Measurement:
    try:
        return Measurement(*_worker(plain).submit(take, str(path), sample.feeds, plain).result())
    except BrokenExecutor:
        _worker.cache_clear()
        raise


def read(sample: Sample, timed: bool = True) -> Reading:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(sample.model, path := Path(folder, "node.onnx"))
        measured, graph = _measured(path, sample, plain=True).working_bytes, sample.graph
        seconds = _measured(path, sample, plain=False).seconds if timed else 0
        if any(tensor.is_guessed for tensor in graph.types_of(graph.outputs)):
            graph = open_job(
                path, Settings.of({"inputs": sample.feeds}), read_rulebook(), Progress(print)
            ).whole
    work = Meter(FlopsCost(), ONNXRUNTIME).usage(graph).work
    return Reading(str(sample), as_run(graph, UNOPTIMIZED_ONNXRUNTIME).peak, measured, work / 1e9, seconds)


def readings(kind: str, draws: Mapping[int, int] = DRAWS, timed: bool = True) -> Iterator[Reading]:
    """Nodes that the runtime refuses are passed over."""
    for dtype, wanted in draws.items():
        refusals = 0
        for sample in samples(kind, dtype, *_BYTES):
            is_repeat = dtype != TensorProto.FLOAT and all(
                t.dtype != dtype for t in sample.graph.types.values()
            )
            if not wanted or refusals == _MOST_REFUSALS or is_repeat:
                break
            if as_run(sample.graph, UNOPTIMIZED_ONNXRUNTIME).peak <= _MOST_PREDICTED:
                try:
                    open_session(sample.model.SerializeToString())
                    yield read(sample, timed)
                    wanted -= 1
                except Exception:  # the runtime's errors share no narrower base
                    refusals += 1


def main(kinds: Sequence[str]) -> int:
    found: dict[str, list[Reading]] = {}
    print("     predicted and measured")
    for kind in kinds or sorted(kind for kind in RECORDS if not why_unmeasured(kind)):
        found[kind] = list(readings(kind))
        print(
            *[*map(str, found[kind])] or [f"none {kind}: the runtime ran no node of it"], sep="\n", flush=True
        )
    every = [reading for some in found.values() for reading in some]
    misses = [kind for kind, some in found.items() if not all(reading.holds for reading in some)]
    print(
        f"{len(every)} nodes of {sum(map(bool, found.values()))} operators; peaks missed:",
        *misses or ["none"],
    )
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
