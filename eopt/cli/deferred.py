"""Puts off the imports of other packages until they use what they imported."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


def defer(*names: str) -> None:
    """importlib's LazyLoader would not do, as a second import statement loads its module."""
    for name in names:
        sys.modules.setdefault(name, _StandIn(name))


class _StandIn(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # what tools ask of every module
            raise AttributeError(attribute)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), attribute)
