"""Lets Ctrl-C through while the runtime loads or runs something large."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def interruptibly(function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Python handles no signal during a native call, so that runs on a thread which can be left behind."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function(*arguments, **keywords))
        except BaseException as problem:
            outcome.set_exception(problem)

    (thread := threading.Thread(target=call, daemon=True)).start()
    thread.join()
    return outcome.result()
