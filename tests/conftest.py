import gc
import os
import signal
import sys
from dataclasses import dataclass

import pytest

from eopt.cli import main, signals

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def process_state():
    """A command that runs in this process turns the collector off, and ends by ignoring signals."""
    handlers = {number: signal.getsignal(number) for number in signals.STOPPING}
    yield
    gc.enable()
    for number, handler in handlers.items():
        signal.signal(number, handler)


@dataclass
class Done:
    code: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["eopt", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return Done(stop.value.code, *capsys.readouterr())

    return run
