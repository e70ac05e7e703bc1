"""Exact relations between stored tensors. Each check reads a piece at a time, and stops at a difference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import CHUNK_BYTES, Array, Constant, FileRange, Pieces
from eopt.ir.elements import BITS, numpy_dtype
from eopt.ir.host.memo import memoized

# The columns of a block are read one by one, so larger blocks take fewer reads.
_BLOCK_BYTES = 4 * CHUNK_BYTES


@memoized
def narrowed(wide: Constant) -> Constant | None:
    """A float32 tensor in float16, or else in bfloat16, if widening it gives every bit back."""
    if wide.dtype != TensorProto.FLOAT or not isinstance(wide.source, bytes | FileRange):
        return None

    def pieces() -> Iterator[Array]:
        for start in range(0, wide.nbytes, CHUNK_BYTES):
            yield np.frombuffer(wide.read(start, CHUNK_BYTES), np.float32)

    head = np.frombuffer(wide.head(), np.float32)
    for dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        if _survives(head, dtype) and all(_survives(piece, dtype) for piece in pieces()):
            break
    else:
        return None
    return Constant(dtype, wide.shape, Pieces(lambda: (_as(piece, dtype).tobytes() for piece in pieces())))


def _as(values: Array, dtype: int) -> Array:
    with np.errstate(all="ignore"):
        return values.astype(numpy_dtype(dtype))


def _survives(values: Array, dtype: int) -> bool:
    """A NaN equals nothing, so none does: a Cast need not keep its bits. A zero keeps its sign."""
    return np.array_equal(_as(values, dtype).astype(np.float32), values)


def transposed_twins(constants: Mapping[str, Constant]) -> Iterator[tuple[str, str]]:
    """Each matrix that is the transpose of an earlier one, and that one."""
    matrices: dict[Hashable, list[str]] = defaultdict(list)
    for name, value in constants.items():
        is_at_hand = isinstance(value.source, bytes | FileRange) and BITS[value.dtype] >= 8
        if is_at_hand and len(value.shape) == 2 and min(value.shape) > 1 and not value.is_small:
            matrices[value.dtype, *sorted(value.shape)].append(name)
    for names in (names for names in matrices.values() if len(names) > 1):
        first: dict[Hashable, str] = {}
        for name in names:
            value = constants[name]
            diagonal = _of_the_diagonal(value)
            if (table := first.get((diagonal, value.shape[::-1]))) and _is_transposed(
                value, constants[table]
            ):
                yield name, table
            first.setdefault((diagonal, value.shape), name)


def _of_the_diagonal(matrix: Constant) -> tuple[bytes, ...]:
    """A few elements that transposing leaves where they are."""
    width, last = BITS[matrix.dtype] // 8, min(matrix.shape) - 1
    return tuple(matrix.read(index * (matrix.shape[1] + 1) * width, width) for index in (0, last // 2, last))


def _is_transposed(first: Constant, second: Constant) -> bool:
    tall, flat = sorted((first, second), key=lambda matrix: -matrix.shape[0])
    (rows, columns), width = tall.shape, BITS[tall.dtype] // 8
    bits = np.dtype((np.void, width)) if width > 8 else np.dtype(f"u{width}")
    if tall.read(0, 2 * width) != flat.read(0, width) + flat.read(rows * width, width):
        return False
    step = max(_BLOCK_BYTES // (columns * width), 1)
    for start in range(0, rows, step):
        block = np.frombuffer(tall.read(start * columns * width, step * columns * width), bits)
        for index, column in enumerate(block.reshape(-1, columns).T):
            if column.tobytes() != flat.read((index * rows + start) * width, column.nbytes):
                return False
    return True
