"""eopt makes ONNX models run in far less memory. `__all__` is its whole public surface."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `eopt --help` does not wait for onnx.
_HOMES = {
    "optimize": "eopt.api",
    "optimize_with_stats": "eopt.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eopt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
