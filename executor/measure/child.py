"""The program that `measure` starts: loads one model, runs it, and prints what that took as JSON.

It imports nothing of eopt, so the process holds little but the runtime. Its job comes pickled on
standard input.
"""

from __future__ import annotations

import ctypes
import json
import pickle
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

import onnxruntime as ort
import psutil

RUNS = 3  # the runtime lays out its memory pattern in the second
SAMPLE_SECONDS = 0.0005

_PROCESS = psutil.Process()


def resident() -> int:
    return int(_PROCESS.memory_info().rss)


def private(process: psutil.Process) -> int:
    """Resident, and no page of a file. Only Linux tells them apart, so elsewhere this is too high."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


if sys.platform == "linux":

    def high_water() -> int:
        status = Path("/proc/self/status").read_bytes()
        return max((int(kib) * 1024 for kib in re.findall(rb"VmHWM:\s+(\d+)", status)), default=0)

elif sys.platform == "win32":

    def high_water() -> int:
        return int(_PROCESS.memory_info().peak_wset)

else:
    import resource

    def high_water() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_high_water() -> bool:
    """Whether the system lets the mark start again from here, as only Linux does."""
    try:
        with Path("/proc/self/clear_refs").open("r+b", buffering=0) as control:
            control.write(b"5")
    except OSError:
        return False
    return True


def settled() -> int:
    """The resident bytes once glibc has returned its free heap, which would hide later growth."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return resident()


class Peak:
    """The most bytes resident inside a `with` block.

    The system's high-water mark is exact if it rises in the block. Where it cannot be reset, loading
    may have left it too high for that, so a thread takes samples as well.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Peak:
        if not reset_high_water():
            self._sampler.start()
        self._mark = high_water()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._sampler.is_alive():
            self._sampler.join()
        mark = high_water()
        self.bytes = mark if mark > self._mark else max(self.bytes, resident())

    def _sample(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            self.bytes = max(self.bytes, resident())


def session_options(plain: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if plain:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.enable_mem_reuse = False  # it keeps a dead buffer for the next tensor of that shape
        options.add_session_config_entry("session.disable_prepacking", "1")  # packed copies of weights
    return options


def take(path: str, feeds: dict[str, Any], plain: bool) -> tuple[int, int, float]:
    start = settled()
    session = ort.InferenceSession(path, session_options(plain), providers=["CPUExecutionProvider"])
    if plain:
        session.run(None, feeds)  # pages in code and mapped weights, which are no live tensors
    loaded = settled()
    seconds = []
    with Peak() as peak:
        for _ in range(1 if plain else RUNS):
            began = time.thread_time()
            session.run(None, feeds)
            seconds.append(time.thread_time() - began)
    return max(loaded - start, 0), max(peak.bytes - loaded, 0), min(seconds)


def take_whole(path: str, feeds: dict[str, Any]) -> tuple[int, int, int]:
    """The private bytes before and after, and the rise in resident ones. The parent watches in between.

    Nothing is trimmed after loading here, as nothing is in a user's process.
    """
    start, before = settled(), private(_PROCESS)
    print("\nstarted", flush=True)
    with Peak() as peak:
        session = ort.InferenceSession(path, session_options(False), providers=["CPUExecutionProvider"])
        for _ in range(RUNS):
            session.run(None, feeds)
    return before, private(_PROCESS), max(peak.bytes - start, 0)


if __name__ == "__main__":
    mode, *job = pickle.load(sys.stdin.buffer)
    try:
        figures = take_whole(*job) if mode == "whole" else take(job[0], job[1], mode == "plain")
        print(f"\nmeasured {json.dumps(figures)}")
    except Exception as error:  # the runtime's exceptions have no common base
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
