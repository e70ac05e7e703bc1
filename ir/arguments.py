"""The forms in which callers give sizes and real inputs."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from eopt.ir.errors import OptionError

# One size, or a range: its lowest and highest size, or a `range`.
GivenDims: TypeAlias = Mapping[str, int | tuple[int, int] | range]
# Arrays by name, or an .npz file of them.
GivenFeeds: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


def whole_number(value: Any, what: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 1 << 63:
        raise OptionError(f"{what} must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return operator.index(value)


def size_bounds(dims: GivenDims | None) -> dict[str, tuple[int, int]]:
    """The lowest and the highest size of each axis."""
    bounds = {}
    for name, given in (dims or {}).items():
        ends: Any = (given[0], given[-1]) if isinstance(given, range) and given else given
        pair = ends if isinstance(ends, tuple | list) and len(ends) == 2 else (ends, ends)
        low, high = bounds[name] = tuple(whole_number(end, f"the size of {name!r}") for end in pair)
        if low > high:
            raise OptionError(f"the range of {name!r} starts at {low}, which is above its end, {high}")
    return bounds  # type: ignore[return-value]


def several_feeds(inputs: GivenFeeds | Sequence[GivenFeeds] | None) -> tuple[GivenFeeds, ...]:
    some = () if inputs is None else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    if not all(isinstance(one, Mapping | str | os.PathLike) for one in some):
        raise OptionError("inputs takes an .npz file or a dictionary of arrays by name, or a list of those")
    return some
