"""Cuts a stored weight into pieces without holding more than one of them."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from eopt.ir.constants import CHUNK_BYTES, Constant, FileRange
from eopt.ir.elements import BITS


def piece_of(weight: Constant, axis: int, start: int, end: int) -> Constant:
    shape = (*weight.shape[:axis], end - start, *weight.shape[axis + 1 :])
    inner_bits = math.prod(weight.shape[axis + 1 :]) * BITS[weight.dtype]
    bounds = [extent * inner_bits for extent in (start, end, weight.shape[axis])]
    if isinstance(weight.source, FileRange | bytes) and weight.size and not any(bits % 8 for bits in bounds):
        return Constant(weight.dtype, shape, partial(_columns, weight, *(bits // 8 for bits in bounds)))
    return Constant(weight.dtype, shape, lambda: weight.array().take(range(start, end), axis))


def _columns(weight: Constant, start: int, end: int, row_bytes: int) -> bytes:
    """The same bytes of every row, so packed types are never unpacked."""
    if not isinstance(source := weight.source, FileRange):
        return (
            np.frombuffer(b"".join(weight.chunks()), np.uint8).reshape(-1, row_bytes)[:, start:end].tobytes()
        )
    rows, at_once = source.length // row_bytes, max(CHUNK_BYTES // row_bytes, 1)
    with source.file.open() as file:
        blocks = (
            np.memmap(
                file, np.uint8, "r", source.offset + row * row_bytes, (min(at_once, rows - row), row_bytes)
            )
            for row in range(0, rows, at_once)
        )
        return b"".join(block[:, start:end].tobytes() for block in blocks)
