"""Which signals stop a command, and until when."""

from __future__ import annotations

import math
import signal
import time

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# A closing terminal sends SIGHUP twice, and the second must not cut the cleaning short.
_SECONDS_TO_CLEAN_UP = 1


def interrupt_on_termination() -> None:
    """Makes them all clean up as Ctrl-C does. One that is ignored, as under nohup, stays so."""
    latest = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal latest
        if time.monotonic() > latest + _SECONDS_TO_CLEAN_UP:
            latest = time.monotonic()
            raise KeyboardInterrupt

    for number in STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def ignore() -> None:
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
