"""The contents of small tensors: symbolic for integers and bools, and by numpy where that is exact."""

from __future__ import annotations

import numpy as np

from eopt.ir.constants import KNOWN_ELEMENTS, Array
from eopt.ir.ops.contents import ITEM_RANGES, SIZE_LIMIT, SIZE_TYPES, SmallResult
from eopt.ir.ops.records import record_of
from eopt.ir.ops.site import Site, UnprovenError, is_exact
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def result_items(site: Site, index: int, dtype: int, shape: tuple[int, ...]) -> tuple[Dim, ...] | None:
    """The contents of a small integer or bool result, with a guess for each that is unknown."""

    def read(slot: int) -> Array:
        operand = site.operand(slot)
        if operand.static_shape is None or operand.elements > KNOWN_ELEMENTS:
            raise UnprovenError
        items = (None,) * operand.elements if operand.items is None else operand.items
        return np.array(items, object).reshape(operand.sizes)

    known, result = record_of(site.op.kind), SmallResult(site, read, index, dtype, shape)
    try:
        found = known.items(result) if (moved := known.moved(result)) is None else moved.ravel().tolist()
    except UnprovenError:
        return None
    kept = [item if item is not None and _fits(item, dtype) else None for item in found]
    if kept and all(item is None for item in kept):
        return None
    return tuple(site.guess(1) if item is None else item for item in kept)


def result_array(site: Site, index: int, dtype: int, shape: tuple[int, ...]) -> Array | None:
    def read(slot: int) -> Array:
        if (array := site.array(slot)) is None:
            raise UnprovenError
        return array

    known, result = record_of(site.op.kind), SmallResult(site, read, index, dtype, shape)
    try:
        return known.array(result) if (moved := known.moved(result)) is None else moved
    except UnprovenError:
        return None


def _fits(item: Dim, dtype: int) -> bool:
    if isinstance(item, int):
        return item in ITEM_RANGES[dtype]
    if dims.as_atom(item) and not is_exact(item):
        return True
    return dtype in SIZE_TYPES and all(abs(factor) < SIZE_LIMIT for _, factor in item.terms)
