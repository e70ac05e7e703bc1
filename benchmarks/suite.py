"""Measures what the tables of docs/benchmarks.md still lack, the most important first.

Each result is saved at once, so a run can be stopped and continued. A run of everything ends by
rewriting the page; `python -m benchmarks.page` does that from whatever is there.
"""

from __future__ import annotations

import argparse
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path

from benchmarks import measurements, page
from benchmarks.measurements import OF_MODELS, OF_SOURCE, TIMED, TOGETHER
from benchmarks.peers import ORIGINAL, PEERS, Invocation
from benchmarks.records import (
    FAILURE,
    RESULTS,
    WRITTEN,
    Record,
    Request,
    WorkloadRecords,
    save_record,
    source_digest,
)
from benchmarks.tables import TABLES
from benchmarks.workloads import HELD_OUT, TOO_LARGE_TO_RUN_AS_GIVEN, WORKLOADS

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([measurements.__name__])


@dataclass(frozen=True)
class SuitePart:
    """Tables that are filled together, so that their models take turns with one run of the original."""

    tables: Sequence[str]
    only: Sequence[str] = ()  # the workloads, if not all of the tables'
    of_peers: bool = False  # a part measures either the peers' models or all else

    def workloads(self) -> Sequence[str]:
        return self.only or list(dict.fromkeys(name for t in self.tables for name in TABLES[t].workloads))

    def requests(self, name: str, records: WorkloadRecords) -> list[Request]:
        for table in map(TABLES.__getitem__, self.tables):
            if name in table.workloads:
                list(table.rows(name, records))
        return [(kind, how) for kind, how in records.requests if (how in PEERS) == self.of_peers]


PARTS = {
    "process": SuitePart(("whole_process", "fit", "shipped"), TABLES["whole_process"].workloads),
    "peers": SuitePart(("whole_process", "synthetic"), of_peers=True),
    "held-out": SuitePart(("held_out", "fit"), [*HELD_OUT]),
    "size": SuitePart(("size",)),
    "models": SuitePart(("threshold", "work_model", "prediction")),
    "ablations": SuitePart(("ablation", "slowdown_weights")),
    "synthetic": SuitePart(("synthetic",)),
    "optimizer": SuitePart(("optimizer",)),
}


@dataclass(frozen=True)
class Errand:
    """A call that gives one record for each of `paths`."""

    label: str
    call: Callable[[], list[Record]]
    paths: Sequence[Path]

    def run(self) -> tuple[list[Record], float]:
        """In a process of its own, so that a crash is one failure and memory is given back."""
        began = time.perf_counter()
        try:
            with ProcessPoolExecutor(1, _PROCESSES) as process:
                found = process.submit(self.call).result()
        except Exception as problem:
            found = [{FAILURE: f"{type(problem).__name__}: {problem}"}] * len(self.paths)
        return found, time.perf_counter() - began


@dataclass
class SuiteRun:
    folder: Path
    jobs: int = 1
    untimed: bool = False
    retry: bool = False
    source: str = field(default_factory=source_digest)
    began: float = field(default_factory=time.perf_counter)

    def say(self, text: str) -> None:
        print(timedelta(seconds=int(time.perf_counter() - self.began)), text, flush=True)

    def records(self, name: str) -> WorkloadRecords:
        return WorkloadRecords(self.folder, self.source, WORKLOADS.get(name))

    def measure_part(self, part: SuitePart, names: Iterable[str]) -> None:
        for name in filter(self._can_build, names):
            if name in WORKLOADS and name != TOO_LARGE_TO_RUN_AS_GIVEN:  # a size to fit may follow from it
                self.measure(name, [("memory", ORIGINAL)])
            self.measure(name, part.requests(name, self.records(name)))

    def measure(self, name: str, requests: Sequence[Request]) -> None:
        """Writes the models that lack a record, and measures each distinct one. Timings run alone."""
        records = self.records(name)
        requests = [request for request in requests if not (self.untimed and request[0] in TIMED)]
        lacking = dict.fromkeys(how for kind, how in requests if how and self._lacks(records, kind, how))
        with tempfile.TemporaryDirectory() as scratch:
            models = {
                how: WORKLOADS[name].path() if how == ORIGINAL else Path(scratch, str(i), "optimized.onnx")
                for i, how in enumerate(lacking)
            }
            writes = [
                Errand(
                    f"{name}: {how}",
                    partial(measurements.write, name, how, path),
                    [records.path(WRITTEN, how)],
                )
                for how, path in models.items()
            ]
            self._run(writes, self.jobs)
            models = {how: path for how, path in models.items() if FAILURE not in records.get(WRITTEN, how)}
            for timed in (False, True):
                todo = [r for r in requests if (r[0] in TIMED) == timed and self._lacks(records, *r)]
                self._run(list(_errands(name, records, todo, models)), 1 if timed else self.jobs)

    def _can_build(self, name: str) -> bool:
        try:
            return name not in WORKLOADS or WORKLOADS[name].path().exists()
        except Exception as problem:  # exporters and downloads fail in many ways
            self.say(f"FAILED {name} cannot be built: {type(problem).__name__}: {problem}")
            return False

    def _lacks(self, records: WorkloadRecords, kind: str, how: Invocation | None) -> bool:
        record = records.get(kind, how)
        return not record or (self.retry and FAILURE in record)

    def _run(self, errands: Sequence[Errand], jobs: int) -> None:
        """Saves from this thread alone, so that an interruption is not recorded as a failure."""
        pool = ThreadPoolExecutor(jobs)
        try:
            running = {pool.submit(errand.run): errand for errand in errands}
            for future in as_completed(running):
                errand, (found, seconds) = running[future], future.result()
                if source_digest() != self.source:
                    sys.exit("eopt's source changed during the run; start it again to continue")
                self.say(f"{seconds:5.1f} s  {errand.label}")
                for path, record in zip(errand.paths, found, strict=True):
                    save_record(path, record)
                    if FAILURE in record:
                        self.say(f"FAILED {errand.label}: {record[FAILURE][-300:]!r}")
        finally:
            pool.shutdown(cancel_futures=True)


def _errands(
    name: str, records: WorkloadRecords, requests: Sequence[Request], models: measurements.Models
) -> Iterator[Errand]:
    for kind, take in OF_MODELS.items():
        distinct = {
            records.path(kind, how): how for k, how in requests if k == kind and how and how in models
        }
        if kind in TIMED:  # a model that does not run would take the others' turns down with it
            distinct = {
                path: how for path, how in distinct.items() if FAILURE not in records.get("error", how)
            }
        for group in filter(None, [[*distinct]] if kind in TOGETHER else [[path] for path in distinct]):
            chosen = {distinct[path]: models[distinct[path]] for path in group}
            yield Errand(
                f"{name}: {kind} of {'; '.join(map(str, chosen))}", partial(take, name, chosen), group
            )
    for kind, call in OF_SOURCE.items():
        if (kind, None) in requests:
            yield Errand(f"{name or 'alone'}: {kind}", partial(call, name), [records.path(kind)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="only these, in this order")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="only these")
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: %(default)s")
    parser.add_argument("--jobs", type=int, default=2, choices=range(1, 5), help="untimed work at once")
    parser.add_argument("--untimed", action="store_true", help="leave out what needs a quiet machine")
    parser.add_argument("--retry", action="store_true", help="try again what has failed")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch models are removed
    run = SuiteRun(given.results, given.jobs, given.untimed, given.retry)
    commit = subprocess.check_output(["git", "log", "-1", "--format=%h"], cwd=page.ROOT, text=True).strip()
    save_record(given.results / page.LAST_RUN, {"source": run.source, "commit": commit})
    try:
        for title in given.parts or PARTS:
            run.say(f"== {title}")
            names = PARTS[title].workloads()
            run.measure_part(PARTS[title], [name for name in names if name in (given.workloads or names)])
    except KeyboardInterrupt:
        sys.exit("stopped; the same command continues")
    run.say("== done")
    if not (given.parts or given.workloads or given.untimed):
        page.write(given.results)


if __name__ == "__main__":
    main()
