"""The command line."""

from __future__ import annotations

import gc
import io
import signal
import sys

from eopt.cli.commands import app
from eopt.cli.display import say
from eopt.ir.errors import EoptError


def main() -> None:
    """Exits with 0 when done, 1 when a check or a budget failed, 2 on bad input and 130 on Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="eopt")
    except EoptError as problem:
        say(f"error: {problem}", sys.stderr)
        sys.exit(problem.exit_code)
