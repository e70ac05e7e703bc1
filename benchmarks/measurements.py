"""Takes each kind of record. Every function here runs in a process of its own, and gets names, not models."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import onnx

from benchmarks import footprint, prediction, threshold, work_model
from benchmarks.peers import EOPT, ORIGINAL, PACKAGES, PEERS, Invocation, optimize
from benchmarks.records import FAILURE, Record, digest_of
from benchmarks.workloads import WITH_PEERS, WORKLOADS

Models = Mapping[Invocation, Path]
_RACES = 3


def count_nodes(graph: onnx.GraphProto) -> int:
    """Counts the nodes of a graph and its subgraphs, Constant aside."""
    own = sum(node.op_type != "Constant" for node in graph.node)
    return own + sum(count_nodes(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))


def write(name: str, how: Invocation, target: Path) -> list[Record]:
    """Describes the model that `how` writes to `target`, in a new folder. The original is there already."""
    files, record = [target], dict[str, object](digest=ORIGINAL.tool)
    if how != ORIGINAL:
        target.parent.mkdir()
        stats, cost = target.parent.with_suffix(".json"), target.parent.with_suffix(".toml")
        cost.write_text("\n".join(["format_version = 1", *how.weights]), encoding="utf-8")
        cost_flags = ("--cost", str(cost)) if how.weights else ()
        optimize(WORKLOADS[name], how, target, "--stats", str(stats), *cost_flags)
        _copy_missing_data(WORKLOADS[name].path(), target)
        files = sorted(target.parent.iterdir())
        record["digest"] = digest_of(files)
        if how.tool == EOPT.tool:
            predicted = json.loads(stats.read_text(encoding="utf-8"))
            record |= {side: predicted[side] for side in ("before", "after")}
    nodes = count_nodes(onnx.load(target, load_external_data=False).graph)
    return [record | {"nodes": nodes, "bytes": sum(file.stat().st_size for file in files)}]


def _copy_missing_data(source: Path, target: Path) -> None:
    """Some peers write a model that still names the original's data file, to be kept beside it."""
    weights = onnx.load(target, load_external_data=False).graph.initializer
    for file in {entry.value for w in weights for entry in w.external_data if entry.key == "location"}:
        if not (target.parent / file).exists():
            shutil.copyfile(source.parent / file, target.parent / file)


def _memory(name: str, models: Models) -> list[Record]:
    return [asdict(footprint.footprint(WORKLOADS[name], path)) for path in models.values()]


def _errors(name: str, models: Models) -> list[Record]:
    wanted, records = footprint.outputs(WORKLOADS[name], WORKLOADS[name].path()), list[Record]()
    for how, path in models.items():
        try:
            got = footprint.outputs(WORKLOADS[name], path)
        except Exception as problem:  # the runtime's errors share no narrower base
            records.append({FAILURE: str(problem)})
        else:
            records.append({"error": footprint.error(wanted, got, last_token="--slice" in how.flags)})
    return records


def _times(name: str, models: Models, threads: int) -> list[Record]:
    before, *others = footprint.best_seconds(WORKLOADS[name], list(models.values()), threads)
    return [{"ratios": footprint.slower(before, after), "original_seconds": before[0]} for after in others]


def _uncached(name: str, models: Models) -> list[Record]:
    """Seconds added to the smallest run. A new session has mapped its data, but read only what it packs."""
    workload, (path,) = WORKLOADS[name], models.values()
    smallest = min((workload.dims, *workload.everyday), key=lambda dims: math.prod(dims.values()))
    fresh, feeds = footprint.session(path), workload.feeds(smallest)
    for data in path.parent.glob("*.data"):
        with data.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    first, *later = (footprint.seconds(fresh, feeds) for _ in range(3))
    return [{"seconds": first - min(later)}]


def _race(name: str) -> list[Record]:
    """eopt and the peers that come near it take turns, so that a busy spell slows all alike."""

    def run(how: Invocation) -> Record:
        with tempfile.TemporaryDirectory() as folder:
            try:
                seconds, mib = optimize(WORKLOADS[name], how, Path(folder, "optimized.onnx"))
            except RuntimeError as problem:
                return {FAILURE: str(problem)}
        return {"seconds": seconds, "mib": mib}

    def seconds(record: Record) -> float:
        return float(record.get("seconds", math.inf))

    best = {how.tool: run(how) for how in (EOPT, *(PEERS if name in WITH_PEERS else ()))}
    near = [tool for tool in PACKAGES if seconds(best.get(tool, {})) < 2 * seconds(best[EOPT.tool])]
    for tool in [EOPT.tool, *near] * (_RACES - 1) if near else ():
        best[tool] = min(best[tool], run(Invocation(tool)), key=seconds)
    return [best]


def _prediction(name: str) -> list[Record]:
    return [{"rows": [prediction.row(WORKLOADS[name])]}]


def _threshold(_: str) -> list[Record]:
    return [{"rows": list(threshold.rows())}]


def _work_model(_: str) -> list[Record]:
    return [{"rows": list(work_model.rows())}]


MEMORY: Sequence[str] = "memory", "second_memory", "third_memory"  # each from a process of its own
TIMES: Sequence[str] = "one_thread", "two_threads"
OF_MODELS: Mapping[str, Callable[[str, Models], list[Record]]] = {
    "error": _errors,
    **dict.fromkeys(MEMORY, _memory),
    **{kind: partial(_times, threads=n) for kind, n in zip(TIMES, footprint.THREADS, strict=True)},
    "uncached": _uncached,
}
OF_SOURCE: Mapping[str, Callable[[str], list[Record]]] = {
    "race": _race,
    "prediction": _prediction,
    "threshold": _threshold,
    "work_model": _work_model,
}
TOGETHER = "error", *TIMES  # these run the original too, once for all the models
TIMED = *TIMES, "uncached", "race", "threshold", "work_model"
