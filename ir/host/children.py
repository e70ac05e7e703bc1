"""Starts one of eopt's own scripts in a fresh Python, for work that may have to be killed."""

from __future__ import annotations

import os
import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import IO

RUNTIME_PACKAGES = "onnxruntime", "numpy", "psutil"


def start(
    script: Path, packages: tuple[str, ...], *, stderr: int | IO[bytes] = subprocess.DEVNULL, **variables: str
) -> subprocess.Popen[bytes]:
    """The child finds `packages` where this process does. The rest of `sys.path` is the caller's affair."""
    specs = filter(None, map(find_spec, packages))
    folders = [str(Path(spec.origin).parent.parent) for spec in specs if spec.origin]
    unusual = [folder for folder in dict.fromkeys(folders) if folder not in site.getsitepackages()]
    path = os.pathsep.join(filter(None, [*unusual, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-P", str(script)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, **variables, "PYTHONPATH": path},
    )
