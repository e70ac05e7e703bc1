"""The command line."""

from __future__ import annotations

import gc
import io
import signal
import sys

from eopt.cli.deferred import defer
from eopt.ir.errors import EoptError


def main() -> None:
    """Exits with 0 when done, 1 when a check or a budget failed, 2 on bad input and 130 on Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    # Only arrays of the types that numpy lacks need these, and they can take a second to load.
    defer("ml_dtypes", "onnx._mapping")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from eopt.cli.commands import app

        app(prog_name="eopt")
    except KeyboardInterrupt:
        sys.exit(130)
    except EoptError as problem:
        from eopt.cli.display import say

        say(f"error: {problem}", sys.stderr)
        sys.exit(problem.exit_code)
    finally:
        gc.freeze()  # spares a last search for garbage
