"""The forms in which callers give sizes and real inputs."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from eopt.ir.errors import OptionError

# One size, or a range: its lowest and highest size, or a `range`.
GivenDims: TypeAlias = Mapping[str, int | tuple[int, int] | range]
# The lowest and the highest size of each axis. One that was given a single size has no lowest.
Bounds: TypeAlias = Mapping[str, tuple[int | None, int]]
# Arrays by name, or an .npz file of them.
GivenFeeds: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


def whole_number(value: Any, what: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 1 << 63:
        raise OptionError(f"{what} must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return operator.index(value)


def size_bounds(dims: GivenDims | None) -> Bounds:
    return {name: _bounds(name, given) for name, given in (dims or {}).items()}


def _bounds(name: str, given: Any) -> tuple[int | None, int]:
    ends = (given[0], given[-1]) if isinstance(given, range) and given else given
    if not (isinstance(ends, tuple | list) and len(ends) == 2):
        return None, whole_number(given, f"the size of {name!r}")
    low, high = (whole_number(end, f"the size of {name!r}") for end in ends)
    if low > high:
        raise OptionError(f"the range of {name!r} starts at {low}, which is above its end, {high}")
    return low, high


def several_feeds(inputs: GivenFeeds | Sequence[GivenFeeds] | None) -> tuple[GivenFeeds, ...]:
    some = () if inputs is None else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    if not all(isinstance(one, Mapping | str | os.PathLike) for one in some):
        raise OptionError("inputs takes an .npz file or a dictionary of arrays by name, or a list of those")
    return some
