"""The command line."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys

from eopt.cli.deferred import defer
from eopt.ir.errors import EoptError

_INTERRUPTED = 130


def main() -> None:
    """Exits with 0 when done, 1 when a check or a budget failed, 2 on bad input and 130 on Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # spares a last search for garbage
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtime reports each session to its maker
    # Only arrays of the types that numpy lacks need these, and they can take a second to load.
    defer("ml_dtypes", "onnx._mapping")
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
    except EoptError as problem:
        from eopt.cli.display import say

        say(f"error: {problem}", sys.stderr)
        sys.exit(problem.exit_code)
