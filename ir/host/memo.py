"""What one call of eopt keeps of a model, and lets go of when it ends: remembered answers, and weights."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# A limit that protects the optimizer: the answers that one function remembers.
_ENTRIES = 1 << 14

# Plans refer to each other, so the weights in them wait for the collector. A collection takes a while
# in a large program, and is only worth it for this many bytes.
_WORTH_COLLECTING = 1 << 20

_copied_bytes = 0
_clearers: list[Callable[[], None]] = []
_calls: list[object] = []


def memoized(function: F) -> F:
    cached = lru_cache(_ENTRIES)(function)
    _clearers.append(cached.cache_clear)
    return cast(F, cached)


def note_copy(size: int) -> None:
    """Tells of weights that were copied out of a model in memory."""
    global _copied_bytes
    _copied_bytes += size


@contextmanager
def forgetting() -> Iterator[None]:
    """For the public functions. Calls may nest or run side by side, so the last to end forgets."""
    global _copied_bytes
    _calls.append(call := object())
    try:
        yield
    finally:
        _calls.remove(call)
        for clear in () if _calls else _clearers:
            clear()
        if _copied_bytes > _WORTH_COLLECTING:
            _copied_bytes = 0
            gc.collect()
