"""Element types: their widths and their numpy types."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from onnx import TensorProto, helper

# Those that numpy has itself.
NATIVE: dict[int, np.dtype[Any]] = {
    dtype: np.dtype("float32" if name == "FLOAT" else name.lower())
    for name, dtype in TensorProto.DataType.items()
    if 0 < dtype < TensorProto.BFLOAT16 and dtype != TensorProto.STRING
}
_STRING_BITS = 32 * 8  # a std::string, which holds short text inline


def _bits(name: str, dtype: int) -> int:
    if width := re.search("[0-9]+", name):
        return int(width[0])
    return _STRING_BITS if dtype == TensorProto.STRING else NATIVE[dtype].itemsize * 8


BITS = {dtype: _bits(name, dtype) for name, dtype in TensorProto.DataType.items() if dtype}


def byte_size(dtype: int, elements: int) -> int:
    """Bytes that so many elements take; an unknown type counts as float32."""
    return (elements * BITS.get(dtype, 32) + 7) // 8


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


def onnx_dtype(native: np.dtype[Any]) -> int:
    return TensorProto.STRING if native.kind in "OSU" else helper.np_dtype_to_tensor_dtype(native)
