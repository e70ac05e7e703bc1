"""The command line."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys

from eopt.cli import signals
from eopt.ir.errors import EoptError

_INTERRUPTED = 130


def main() -> None:
    """Exits with 0 when done, 1 when a check or a budget failed, 2 on bad input and 130 on Ctrl-C."""
    signals.interrupt_on_termination()
    gc.disable()  # the stages make millions of objects and few cycles; scans would take a third of the time
    atexit.register(gc.freeze)  # spares a last search for garbage
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtime reports each session to its maker
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from eopt.cli.commands import app

        app(prog_name="eopt")
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != _INTERRUPTED:
            raise
        from eopt.rules.engine.process import shut_down

        shut_down()
        os._exit(_INTERRUPTED)  # an orderly exit would pull the runtime from under a call that goes on
    except (EoptError, MemoryError) as problem:
        from eopt.cli.display import say

        is_ours = isinstance(problem, EoptError)
        say(f"error: {problem if is_ours else f'out of memory. {problem}'}", sys.stderr)
        sys.exit(getattr(problem, "exit_code", EoptError.exit_code))
