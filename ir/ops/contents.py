"""What a record has at hand to work out the contents of a small result, such as a computed shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array
from eopt.ir.elements import BITS
from eopt.ir.ops.site import LONGEST_EXPRESSION, Site, UnprovenError, complexity, is_exact
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim

# Sizes are taken to fit these types, and no narrower one.
SIZE_TYPES = TensorProto.INT64, TensorProto.INT32

ITEM_RANGES: dict[int, range] = {
    TensorProto.BOOL: range(2),
    **{
        dtype: range(2 ** BITS[dtype]) if name[0] == "U" else range(-(half := 2 ** (BITS[dtype] - 1)), half)
        for name, dtype in TensorProto.DataType.items()
        if "INT" in name and BITS[dtype] >= 8
    },
}

SIZE_LIMIT = 2**31


@dataclass(frozen=True)
class SmallResult:
    """Result number `index` of a node. `read` gives the contents of an operand, or raises UnprovenError."""

    site: Site
    read: Callable[[int], Array]
    index: int
    dtype: int
    shape: tuple[int, ...]

    def known(self, slot: int) -> list[int]:
        if (values := self.site.ints(slot)) is None:
            raise UnprovenError
        return values

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """For each element, the items of the operands that broadcast to it."""
        if self.site.op.get("broadcast") or None in self.site.inputs:
            raise UnprovenError
        columns = (np.broadcast_to(self.read(slot), self.shape) for slot in range(len(self.site.inputs)))
        return zip(*(column.ravel().tolist() for column in columns), strict=True)


def is_usable(item: Dim | None) -> bool:
    return item is not None and is_exact(item)


def cast(item: Dim | None, source: int, target: int) -> Dim | None:
    if item is None or source == target:
        return item
    if not is_exact(item):
        return item if (source, target) == (TensorProto.INT32, TensorProto.INT64) else None
    if target == TensorProto.BOOL:
        return negated(equal(item, 0))
    return item if target in SIZE_TYPES or isinstance(item, int) else None


def negated(truth: int | None) -> int | None:
    return None if truth is None else 1 - truth


def at_most(left: Dim, right: Dim) -> int | None:
    return 1 if dims.at_most(left, right) else 0 if dims.at_most(right + 1, left) else None


def equal(left: Dim, right: Dim) -> int | None:
    return 1 if left == right else 0 if 0 in (at_most(left, right), at_most(right, left)) else None


def _sign(item: Dim) -> int | None:
    return 1 if dims.at_most(0, item) else -1 if dims.at_most(item, 0) else None


def truncated_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    if (exact := dims.divide(dividend, divisor)) is not None:
        return exact
    above, below = _sign(dividend), _sign(divisor)
    if above and below:
        return dims.floordiv(dividend * above, divisor * below) * (above * below)
    if below:
        positive, negative = dims.maximum(dividend, 0), dims.maximum(-dividend, 0)
        return (dims.floordiv(positive, divisor * below) - dims.floordiv(negative, divisor * below)) * below
    return None


def truncated_remainder(dividend: Dim, divisor: Dim) -> Dim | None:
    # The runtime takes this remainder in floating point.
    if isinstance(dividend, int) and abs(dividend) >= SIZE_LIMIT:
        return None
    quotient = truncated_quotient(dividend, divisor)
    return None if quotient is None else dividend - quotient * divisor


def floored_remainder(dividend: Dim, divisor: Dim) -> Dim | None:
    return None if divisor == 0 else dividend - dims.floordiv(dividend, divisor) * divisor


def clip(item: Dim, low: Dim | None = None, high: Dim | None = None) -> Dim:
    item = item if low is None else dims.maximum(item, low)
    return item if high is None else dims.minimum(item, high)


def _extreme(choose: Callable[[Dim, Dim], Dim], best: Dim, *items: Dim) -> Dim | None:
    for item in items:
        if complexity(best := choose(best, item)) > LONGEST_EXPRESSION:
            return None
    return best


greatest, least = partial(_extreme, dims.maximum), partial(_extreme, dims.minimum)
