"""Answers that are remembered for one call of eopt and no longer, as they hold parts of the model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# A limit that protects the optimizer: the answers that one function remembers.
_ENTRIES = 1 << 14

_clearers: list[Callable[[], None]] = []
_calls: list[object] = []
_lock = threading.Lock()


def memoized(function: F) -> F:
    cached = lru_cache(_ENTRIES)(function)
    _clearers.append(cached.cache_clear)
    return cast(F, cached)


@contextmanager
def forgetting() -> Iterator[None]:
    """For the public functions. Calls may nest or run side by side, so the last to end forgets."""
    with _lock:
        _calls.append(call := object())
    try:
        yield
    finally:
        with _lock:
            _calls.remove(call)
            for clear in () if _calls else _clearers:
                clear()
