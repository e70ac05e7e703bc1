"""The parts of outputs that a user asks for, in NumPy's spelling."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from eopt.ir.errors import OptionError

IndexItem: TypeAlias = int | slice | EllipsisType | None
Index: TypeAlias = tuple[IndexItem, ...]
# Texts such as "logits[:, -1:]", or for each output's name what `numpy.s_` gives.
GivenSlices: TypeAlias = str | Iterable[str] | Mapping[str, Any]

_EXAMPLE = "as in 'logits[:, -1:]'"
_NUMBER = r"\s*([-+]?[0-9]{1,19})?\s*"
_WORDS: dict[str, IndexItem] = {"...": ..., "None": None}
# Far beyond any size, and still safe to add one to.
_FARTHEST = 1 << 62


def indices_of(given: GivenSlices | None) -> dict[str, Index]:
    if isinstance(given, Mapping):
        return {str(name): _checked(name, index) for name, index in given.items()}
    indices: dict[str, Index] = {}
    is_single = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    for text in () if given is None else [given] if is_single else given:
        if not (match := re.fullmatch(r"\s*(.+?)\s*(\[[^\[\]]*\])\s*", str(text), re.DOTALL)):
            raise OptionError(f"a slice is an output's name and an index, {_EXAMPLE}, not {text!r}")
        if indices.setdefault(match[1], index := _checked(match[1], match[2])) != index:
            raise OptionError(f"{match[1]!r} is given two different slices")
    return indices


def _checked(name: str, given: Any) -> Index:
    if isinstance(given, str):
        text = given.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",")
        given = tuple(map(_parsed, text.split(",")))
    try:
        index = tuple(map(_plain, given if isinstance(given, tuple) else (given,)))
    except TypeError as problem:
        raise OptionError(
            f"the slice of {name!r} has {problem}; it takes whole numbers, start:stop:step, ... and None"
        ) from None
    if index.count(...) > 1:
        raise OptionError(f"the slice of {name!r} has ... more than once")
    if any(isinstance(item, slice) and item.step == 0 for item in index):
        raise OptionError(f"the slice of {name!r} has a step of 0")
    return index


def _parsed(text: str) -> IndexItem | str:
    """What is no item stays text."""
    if match := re.fullmatch(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?", text):
        return slice(*(number and int(number) for number in match.groups()))
    match = re.fullmatch(_NUMBER, text)
    return int(match[1]) if match and match[1] else _WORDS.get(text.strip(), text.strip())


def _plain(item: Any) -> IndexItem:
    def number(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise TypeError(repr(value))
        return max(min(int(value), _FARTHEST), -_FARTHEST)

    if isinstance(item, slice):
        start, stop, step = (
            part if part is None else number(part) for part in (item.start, item.stop, item.step)
        )
        return slice(start, stop, None if step == 1 else step)
    return item if item is None or item is ... else number(item)


def by_axis(name: str, index: Index, rank: int) -> list[tuple[int, int | slice | None]]:
    """Each item with the axis that it indexes, or for None the one that it goes before."""
    taken = sum(isinstance(item, int | slice) for item in index)
    if taken > rank:
        raise OptionError(f"the slice of {name!r} indexes {taken} axes, but that has {rank}")
    placed, axis = [], 0
    for item in index:
        if not isinstance(item, EllipsisType):
            placed.append((axis, item))
        axis += rank - taken if item is ... else item is not None
    return placed
