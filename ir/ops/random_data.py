"""Random tensors, from the ordinary to the awkward."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array
from eopt.ir.elements import numpy_dtype, onnx_dtype
from eopt.ir.graph import TensorType

FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16
DTYPES = (
    *FLOATS,
    *(TensorProto.INT64, TensorProto.INT32, TensorProto.INT16, TensorProto.INT8),
    *(TensorProto.UINT64, TensorProto.UINT32, TensorProto.UINT16, TensorProto.UINT8),
    TensorProto.BOOL,
)
# Most rules are about floats, and most kernels exist for float32.
USUAL_DTYPES = (
    *[TensorProto.FLOAT] * 10,
    *[TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.INT32] * 2,
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.BOOL),
)


class Data(Enum):
    PLAIN = "plain"
    POSITIVE = "positive"  # so that Sqrt and Log give numbers
    TIES = "ties"  # zeros of both signs, and ones
    SPECIAL = "special"  # also NaN and infinities
    EXTREME = "extreme"  # the ends of the type's range


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.name


def dtype_of(array: Array) -> int:
    return onnx_dtype(array.dtype)


def type_of(array: Array) -> TensorType:
    return TensorType(dtype_of(array), array.shape)


def converted(values: object, dtype: int) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(numpy_dtype(dtype))


def draw(random: np.random.Generator, dtype: int, shape: Sequence[int], data: Data) -> Array:
    like = converted(0, dtype)
    if like.dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    signs = 1 if data is Data.POSITIVE or "uint" in like.dtype.name else random.choice([-1, 1], shape)
    if not is_float(like):
        plain = converted(random.integers(data not in (Data.TIES, Data.SPECIAL), 6, shape) * signs, dtype)
        if data is not Data.EXTREME or like.dtype.kind not in "iu":
            return plain
        low, high = np.iinfo(like.dtype).min, np.iinfo(like.dtype).max
        ends = random.choice(np.array([low, high, high - 1, high // 2 + 2], like.dtype), shape)
        anywhere = random.integers(low, high, shape, like.dtype, endpoint=True)
        return _mixed(random, plain, _mixed(random, ends, anywhere))
    plain = random.uniform(0.2, 3, shape) * signs
    if data is Data.TIES:
        plain = random.choice([0.0, -0.0, 0.0, -0.0, 1.0, -1.0], shape)
    elif data is Data.SPECIAL:
        plain = _mixed(random, plain, random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape))
    elif data is Data.EXTREME:
        limits = np.finfo(like.dtype if like.dtype.kind == "f" else np.float32)
        edges = random.choice(np.array([limits.max, limits.tiny, limits.smallest_subnormal], float), shape)
        spread = float(limits.max) ** (random.uniform(-1, 1, shape) ** 3)
        plain = _mixed(random, plain, _mixed(random, edges, spread) * signs)
    return converted(plain, dtype)


def _mixed(random: np.random.Generator, first: Array, second: Array) -> Array:
    return np.where(random.random(np.shape(first)) < 0.5, first, second)
