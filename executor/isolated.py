"""ONNX Runtime in a child process, for unvetted nodes, on which a kernel may abort, or never end."""

from __future__ import annotations

import contextlib
import math
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil

from eopt.executor import isolated_child
from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir.constants import Array, Constant
from eopt.ir.errors import LimitError
from eopt.ir.graph import Op
from eopt.ir.host import children

T = TypeVar("T")

# Limits that protect the caller. One small node takes a fraction of a second.
_NODE_SECONDS = 10.0
_START_SECONDS = 120.0
_MAX_BYTES = 3 << 30
_POLL_SECONDS = 0.1


class ChildLost(Exception):
    """`was_killed` tells a call that went past a limit from one that crashed."""

    def __init__(self, problem: str, was_killed: bool) -> None:
        super().__init__(problem)
        self.was_killed = was_killed


class IsolatedProcess:
    """Calls functions in a child, and starts another when one is lost. Use it in a `with`."""

    _is_ready: bool

    def __enter__(self) -> IsolatedProcess:
        self._start()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._watcher.join()
        self._stop()

    def call(self, seconds: float, function: Callable[..., T], *arguments: object) -> T:
        """The function, its arguments and its result must pickle. Raises `ChildLost`."""
        try:
            if not self._is_ready:
                self._exchange(_START_SECONDS, _load_runtime, ())
            result, error = self._exchange(seconds, function, arguments)
        except (OSError, EOFError, pickle.UnpicklingError):
            limit = self._limit
            if not self._is_ready:
                raise LimitError("the process that runs ONNX Runtime could not start") from None
            self._stop()
            self._start()
            raise ChildLost(limit or "crashed", bool(limit)) from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _exchange(self, seconds: float, function: Callable[..., object], arguments: object) -> Any:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests and replies
        self._deadline = time.monotonic() + seconds
        if not self._is_ready:
            pickle.dump(sys.path, requests)
        pickle.dump((function, arguments), requests)
        requests.flush()
        if not self._is_ready:
            any(line.endswith(isolated_child.GREETING) for line in replies)
        outcome = pickle.load(replies)
        self._deadline, self._is_ready = math.inf, True
        return outcome

    def _start(self) -> None:
        self._deadline, self._limit, self._is_ready = math.inf, "", False
        self._child: subprocess.Popen[bytes] = children.start(Path(isolated_child.__file__), ())

    def _stop(self) -> None:
        self._child.kill()
        with contextlib.suppress(OSError), self._child:  # closes the pipes, and waits
            pass

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            child = self._child
            with contextlib.suppress(psutil.Error):
                is_late = time.monotonic() > self._deadline
                if is_late or psutil.Process(child.pid).memory_info().rss > _MAX_BYTES:
                    self._limit = "did not end" if is_late else "took too much memory"
                    child.kill()


class IsolatedEvaluator:
    """An `Evaluator` to which a node that takes the child down is one more that does not run."""

    def __init__(self, process: IsolatedProcess, opsets: Mapping[str, int], threads: int = 1) -> None:
        self._process, self._opsets, self._threads = process, tuple(opsets.items()), threads
        self._answers: dict[Hashable, bool] = {}
        self._fatal: set[Hashable] = set()

    def on_threads(self, threads: int) -> IsolatedEvaluator:
        return IsolatedEvaluator(self._process, dict(self._opsets), threads)

    def supports(self, op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        return self._remembered("supports", op, tuple(inputs), tuple(outputs))

    def widens(self, op: Op, inputs: Sequence[int]) -> bool:
        return self._remembered("widens", op, tuple(inputs))

    def run(
        self, op: Op, inputs: Sequence[Array | None], outputs: Sequence[bool]
    ) -> list[Array | None] | None:
        if op.graphs:
            return None
        form = op, tuple(None if array is None else (array.dtype, array.shape) for array in inputs)
        return self._asked(form, "run", _portable(op), inputs, outputs)  # type: ignore[no-any-return]

    def _remembered(self, method: str, op: Op, *dtypes: tuple[int, ...]) -> bool:
        if (key := (method, op, dtypes)) not in self._answers:
            self._answers[key] = bool(self._asked(key, method, _portable(op), *dtypes))
        return self._answers[key]

    def _asked(self, form: Hashable, method: str, *arguments: object) -> Any:
        """A crash gets a second try, as an earlier node may have spoiled the heap."""
        for _ in range(0 if form in self._fatal else 2):
            try:
                return self._process.call(
                    _NODE_SECONDS, _evaluate, self._opsets, self._threads, method, arguments
                )
            except ChildLost as lost:
                if lost.was_killed:
                    break
        self._fatal.add(form)
        return None


def _portable(op: Op) -> Op:
    """With tensors that pickle, which those read from a file may not."""
    tensors = {
        name: Constant.of(value.array()) for name, value in op.attributes if isinstance(value, Constant)
    }
    return op.with_attributes(**tensors) if tensors else op


def _load_runtime() -> None:
    import onnxruntime  # noqa: F401


@cache
def _evaluator(opsets: tuple[tuple[str, int], ...], threads: int) -> RuntimeEvaluator:
    return RuntimeEvaluator(dict(opsets), threads)


def _evaluate(
    opsets: tuple[tuple[str, int], ...], threads: int, method: str, arguments: Sequence[object]
) -> object:
    return getattr(_evaluator(opsets, threads), method)(*arguments)
