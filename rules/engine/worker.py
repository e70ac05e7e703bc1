"""The child process that holds the egglog e-graph.

egglog cannot be interrupted and aborts when memory runs out, so it lives where it can be killed.
This file runs as a script and imports nothing of eopt. Classes are known to the parent by the
numbers in the `V` table; a class that has several goes by the lowest.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

# Only the bindings are used. The package's own start-up would take ten times as long as theirs.
if package := importlib.util.find_spec("egglog"):
    sys.modules.setdefault("egglog", importlib.util.module_from_spec(package))
from egglog import bindings

Row = tuple[str, int, tuple[int | float, ...]]

# These two stand in process.py as well.
GREETING = b"eopt's replies follow\n"
RESTING = "resting"


class Worker:
    def reset(self, folder: str) -> None:
        self.egraph = bindings.EGraph(fact_directory=folder)
        self.parsed: dict[str, list[Any]] = {}

    def rest(self) -> str:
        return RESTING

    def execute(self, forms: Sequence[str]) -> tuple[int, str] | None:
        """Runs one form at a time, as egglog 13 parses in quadratic memory. Returns the first error."""
        for index, form in enumerate(forms):
            try:
                self.egraph.run_program(*self.egraph.parse_program(form))
            except bindings.EggSmolError as problem:
                return index, str(problem)
        return None

    def _run(self, command: str) -> Any:
        if command not in self.parsed:
            self.parsed[command] = self.egraph.parse_program(command)
        return self.egraph.run_program(*self.parsed[command])[0]

    def sizes(self) -> dict[str, int]:
        return dict(self._run("(print-size)").sizes)

    def iterate(
        self, rulesets: Sequence[str], constructors: Sequence[str], max_nodes: int, max_rows: int
    ) -> Iterator[tuple[int, float, tuple[int, int] | None]]:
        """Runs each ruleset once, until the e-graph is too large.

        Gives its matches, its seconds, and the e-nodes and rows after it if it changed anything.
        """
        for ruleset in rulesets:
            began = time.perf_counter()
            report = self._run(f"(run {ruleset} 1)").report
            seconds, sizes = time.perf_counter() - began, self.sizes() if report.updated else None
            after = (sum(sizes[table] for table in constructors), sum(sizes.values())) if sizes else None
            yield sum(report.num_matches_per_rule.values()), seconds, after
            if after and (after[0] > max_nodes or after[1] > max_rows):
                return

    def _freeze(self) -> tuple[dict[str, Any], dict[Any, int], list[tuple[int, Any]]]:
        tables = self.egraph.freeze().functions
        number = self.egraph.value_to_i64
        numbered = sorted([(number(row.inputs[0]), row.output) for row in tables["V"].rows], reverse=True)
        return tables, {value: index for index, value in numbered}, numbered

    def _readers(self, table: Any, classes: Mapping[Any, int]) -> list[Any]:
        by_sort = {"i64": self.egraph.value_to_i64, "f64": self.egraph.value_to_f64, "Tensor": classes.get}
        return [by_sort[sort] for sort in table.input_sorts]

    def new_classes(self, constructors: Sequence[str], next_number: int) -> list[Row]:
        """Numbers the classes that rules made, operands first, and gives one e-node of each."""
        tables, classes, _ = self._freeze()
        waiting = [
            (name, self._readers(tables[name], classes), row)
            for name in constructors
            for row in tables[name].rows
            if row.output not in classes
        ]
        rows: list[Row] = []
        while waiting:
            read = [
                (name, tuple(r(v) for r, v in zip(rs, row.inputs, strict=True))) for name, rs, row in waiting
            ]
            ready = sorted((key, index) for index, key in enumerate(read) if None not in key[1])
            if not ready:
                break
            for (name, arguments), index in ready:
                if (value := waiting[index][2].output) not in classes:
                    classes[value] = next_number + len(rows)
                    rows.append((name, classes[value], arguments))
            waiting = [entry for entry in waiting if entry[2].output not in classes]
        return rows

    def dump(self, names: Sequence[str]) -> tuple[dict[int, int], dict[str, list[tuple[Any, ...]]]]:
        """Each number that is not its class's lowest, and the rows of some tables, class first."""
        tables, classes, numbered = self._freeze()
        merged = {index: classes[value] for index, value in numbered if classes[value] != index}
        dumped = {}
        for name in names:
            readers, is_constructor = self._readers(tables[name], classes), not name.startswith("t.")
            rows = [
                (
                    classes.get(row.output) if is_constructor else 0,
                    *[read(value) for read, value in zip(readers, row.inputs, strict=True)],
                )
                for row in tables[name].rows
                if not row.subsumed
            ]
            dumped[name] = sorted(row for row in rows if None not in row)
        return merged, dumped


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when this process ends
    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the parent is gone, perhaps in the middle of a runaway rule

    # Whatever else prints in this process, such as a site's start-up script, stays out of the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    replies.write(GREETING)

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker()
    while True:
        method, arguments = requests.get()
        result = getattr(worker, method)(*arguments)
        if isinstance(result, Iterator):
            for item in result:
                reply(item)
            result = None
        reply(result)


if __name__ == "__main__":
    serve()
