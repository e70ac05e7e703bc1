"""Packages whose requirements conflict, each installed on first use in a folder of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

CACHE = Path.home() / ".cache" / "eopt-exporters"


def installed(*packages: str) -> Path:
    """The folder that holds these packages, without their dependencies."""
    folder = CACHE / packages[0]
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "-q", "install", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, *packages], check=True)
    return folder


def run_python(packages: Sequence[str], *arguments: str | Path, folder: str | None = None) -> None:
    """Runs Python with these packages ahead of the environment's own."""
    environment = os.environ | {"PYTHONPATH": str(installed(*packages))}
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=False, env=environment, cwd=folder
    )
    if done.returncode:
        raise RuntimeError(f"{packages[0]} failed:\n{done.stderr[-2000:]}")
