"""The program that `IsolatedProcess` starts: calls the functions that it is sent."""

from __future__ import annotations

import os
import pickle
import signal
import sys

GREETING = b"eopt's outcomes follow\n"  # whatever a site's start-up prints comes before it


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # some kernels print
    replies.write(GREETING)
    sys.path[:] = pickle.load(sys.stdin.buffer)  # so that a function's name means what it does to the parent
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:  # the parent is gone
            return
        try:
            outcome: tuple[object, Exception | None] = function(*arguments), None
        except Exception as error:  # the parent raises it
            outcome = None, error
        pickle.dump(outcome, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
