"""The parent's end of the egglog process: starting it, calling it, and killing it at a limit."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

_POLL_SECONDS = 0.02
_ENDED = object()


class Killed(Exception):
    """The process is gone. `reason` is "time", "memory" or "crash"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class EgglogProcess:
    def __init__(self) -> None:
        self.deadline = self.memory_limit = math.inf
        self.peak_bytes = 0
        self.owner = os.getpid()
        self._child = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ
            | {"RAYON_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._replies: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout as replies, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(_ENDED)

    def limit(self, seconds: float, memory_bytes: float) -> None:
        self.deadline, self.memory_limit = time.monotonic() + seconds, memory_bytes

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def call(self, method: str, *arguments: object) -> Any:
        assert self._child.stdin
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            while True:
                with contextlib.suppress(Empty):
                    if (reply := self._replies.get(timeout=_POLL_SECONDS)) is _ENDED:
                        raise Killed("crash")
                    return reply
                self._watch()
        except (OSError, psutil.Error):
            raise Killed("crash") from None

    def _watch(self) -> None:
        used = psutil.Process(self._child.pid).memory_info().rss
        self.peak_bytes = max(self.peak_bytes, used)
        if used > self.memory_limit or time.monotonic() > self.deadline:
            raise Killed("memory" if used > self.memory_limit else "time")

    def kill(self) -> None:
        assert self._child.stdin
        self._child.kill()
        self._child.wait()
        with contextlib.suppress(OSError):
            self._child.stdin.close()


# Starting one takes longer than optimizing a small model, so an idle one is kept for the next.
_idle: list[EgglogProcess] = []


def warm_up() -> None:
    """Starts a process early, so that it loads egglog while this one loads the model."""
    if not _idle:
        _idle.append(EgglogProcess())


@contextlib.contextmanager
def borrowed() -> Iterator[EgglogProcess]:
    try:
        process = _idle.pop()
    except IndexError:
        process = EgglogProcess()
    if process.owner != os.getpid() or not process.alive:
        process = EgglogProcess()
    try:
        yield process
    except BaseException:
        process.kill()
        raise
    process.limit(math.inf, math.inf)
    process.peak_bytes = 0
    _idle.append(process)


@atexit.register
def shut_down() -> None:
    while _idle:
        if (process := _idle.pop()).owner == os.getpid():
            process.kill()
