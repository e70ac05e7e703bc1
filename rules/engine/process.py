"""The parent's end of the egglog process: starting it, calling it, and killing it at a limit."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from eopt.ir.host import children

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 1  # for the end of a pipe, which a fork of this process may hold open
_ENDED = object()
# As in worker.py, which cannot be imported without loading egglog.
_GREETING = b"eopt's replies follow\n"
_RESTING = "resting"
# A process that holds more is not kept for the next e-graph, whose memory it would count against.
_MAX_IDLE_BYTES = 128 << 20


class Killed(Exception):
    """The process must go. `reason` is "time", "memory", "nodes" or "crash"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class EgglogProcess:
    def __init__(self) -> None:
        self.deadline = self.memory_limit = self._ceiling = math.inf
        self.peak_bytes = self._bytes = 0
        self.owner = os.getpid()
        self._child = children.start(
            Path(__file__).with_name("worker.py"), ("egglog",), RAYON_NUM_THREADS="1"
        )
        self._usage = psutil.Process(self._child.pid)
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._awaited: deque[Callable[[Any], None]] = deque()
        self._listener: threading.Thread | None = None
        self._has_greeted = False

    def wake(self) -> None:
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def rest(self) -> None:
        """An idle process costs the caller no thread."""
        assert self._listener
        self.deadline = self.memory_limit = math.inf
        self.call("rest")
        self._listener.join()
        self.peak_bytes = 0

    def _listen(self) -> None:
        replies = self._child.stdout
        assert replies
        self._has_greeted = self._has_greeted or any(line.endswith(_GREETING) for line in replies)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while (reply := pickle.load(replies)) != _RESTING:
                self._replies.put(reply)
            return self._replies.put(None)
        return self._replies.put(_ENDED)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def post(self, on_reply: Callable[[Any], None], method: str, *arguments: object) -> None:
        """A call that runs beside this process. `on_reply` gets its result during the next one that waits."""
        self._send(method, arguments)
        self._awaited.append(on_reply)

    def catch_up(self) -> None:
        while self._awaited:
            self._awaited.popleft()(self._receive())

    def call(self, method: str, *arguments: object) -> Any:
        self._send(method, arguments)
        self.catch_up()
        reply = self._receive()
        self._watch()
        return reply

    def stream(self, method: str, *arguments: object) -> Iterator[Any]:
        """The items of a generator method as they come. It must be read to its end."""
        self.catch_up()
        self._send(method, arguments)
        while (item := self._receive()) is not None:
            yield item
        self._watch()

    @contextlib.contextmanager
    def growing_at_most(self, size: int) -> Iterator[None]:
        """Growth by more bytes than this counts as too many nodes."""
        self._ceiling = self._bytes + size
        try:
            yield
        finally:
            self._ceiling = math.inf

    def require_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise Killed("time")

    def _send(self, method: str, arguments: object) -> None:
        assert self._child.stdin
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
        except OSError:
            raise Killed("crash") from None

    def _receive(self) -> Any:
        while True:
            with contextlib.suppress(Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is _ENDED:
                    raise Killed("crash")
                return reply
            self._watch()

    def _watch(self) -> None:
        try:
            self._bytes = self._usage.memory_info().rss
        except psutil.Error:
            raise Killed("crash") from None
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        if self._bytes > min(self.memory_limit, self._ceiling):
            raise Killed("memory" if self._bytes > self.memory_limit else "nodes")
        self.require_time()

    def kill(self) -> None:
        assert self._child.stdin and self._child.stdout
        self._child.kill()
        self._child.wait()
        if self._listener:
            self._listener.join(_PATIENCE_SECONDS)
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        if not (self._listener and self._listener.is_alive()):
            self._child.stdout.close()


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
        process.wake()
        yield process
        process.catch_up()
        if is_kept := process.peak_bytes <= _MAX_IDLE_BYTES:
            process.rest()
    except BaseException:
        process.kill()
        raise
    if is_kept:
        _idle.append(process)
    else:
        process.kill()


@atexit.register
def shut_down() -> None:
    while _idle:
        if (process := _idle.pop()).owner == os.getpid():
            process.kill()
