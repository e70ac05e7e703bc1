"""Constant tensors whose bytes stay where they are until somebody asks for them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from eopt.ir.elements import BITS, NATIVE, byte_size, numpy_dtype, onnx_dtype
from eopt.ir.host.files import InputFile

Array: TypeAlias = NDArray[Any]

# Limits that protect the optimizer: it reads and computes values up to this many elements while it
# reasons, and moves larger ones in pieces of this many bytes.
KNOWN_ELEMENTS = 64
CHUNK_BYTES = 1 << 22

# Where a message lists its numbers, for the types that are not stored as bit patterns or in pairs.
_LISTED_IN: dict[int, str] = {
    TensorProto.FLOAT: "float_data",
    TensorProto.INT64: "int64_data",
    **dict.fromkeys((TensorProto.INT32, TensorProto.INT8, TensorProto.UINT8, TensorProto.BOOL), "int32_data"),
}


@dataclass(frozen=True)
class FileRange:
    file: InputFile
    offset: int
    length: int

    def read(self, start: int = 0, length: int | None = None) -> NDArray[np.uint8]:
        count = self.length - start if length is None else min(length, self.length - start)
        with self.file.open() as file:
            return np.fromfile(file, np.uint8, count, offset=self.offset + start)


@dataclass(frozen=True)
class Pieces:
    """Computes a tensor's bytes, whole or `each` piece in turn."""

    each: Callable[[], Iterator[bytes]]

    def __call__(self) -> bytes:
        return b"".join(self.each())


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor's type and the way to its value. Two are equal only if they are one object.

    The source is raw little-endian bytes, in memory or in a file; a message, for strings; or a
    function that computes the value or its bytes anew on each call.
    """

    dtype: int
    shape: tuple[int, ...]
    source: bytes | FileRange | TensorProto | Callable[[], Array | bytes]

    @staticmethod
    def of(array: Array) -> Constant:
        if (dtype := onnx_dtype(array.dtype)) == TensorProto.STRING:
            return Constant.from_proto(numpy_helper.from_array(array))
        return Constant(dtype, array.shape, _raw(array))

    @staticmethod
    def from_proto(tensor: TensorProto) -> Constant:
        """From a message that holds its own data."""
        shape = tuple(tensor.dims)
        if tensor.data_type == TensorProto.STRING:
            return Constant(tensor.data_type, shape, tensor)
        if tensor.HasField("raw_data"):
            return Constant(tensor.data_type, shape, tensor.raw_data)
        if listed := _LISTED_IN.get(tensor.data_type):
            return Constant.of(
                np.array(getattr(tensor, listed)).astype(NATIVE[tensor.data_type]).reshape(shape)
            )
        return Constant(tensor.data_type, shape, _raw(numpy_helper.to_array(tensor)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        if isinstance(self.source, TensorProto):
            return sum(len(text) + 2 for text in self.source.string_data)
        return byte_size(self.dtype, self.size)

    @property
    def is_small(self) -> bool:
        return self.size <= KNOWN_ELEMENTS

    def array(self) -> Array:
        if callable(self.source):
            value = self.source()
            return replace(self, source=value).array() if isinstance(value, bytes) else value
        if isinstance(self.source, TensorProto) or BITS[self.dtype] < 8:
            return numpy_helper.to_array(self.proto())
        dtype = numpy_dtype(self.dtype)
        if isinstance(self.source, FileRange):
            return self.source.read().view(dtype).reshape(self.shape)
        return np.frombuffer(self.source, dtype).reshape(self.shape)

    def chunks(self) -> Iterator[bytes]:
        """The raw bytes, a piece at a time. Not for strings."""
        if isinstance(self.source, FileRange):
            for start in range(0, self.source.length, CHUNK_BYTES):
                yield self.read(start, CHUNK_BYTES)
        elif isinstance(self.source, Pieces):
            yield from self.source.each()
        else:
            value = self.source() if callable(self.source) else self.source
            yield (
                value
                if isinstance(value, bytes)
                else _raw(self.array() if isinstance(value, TensorProto) else value)
            )

    def proto(self, name: str = "") -> TensorProto:
        tensor = TensorProto(name=name or None, data_type=self.dtype, dims=self.shape)
        if isinstance(self.source, TensorProto):
            tensor.string_data.extend(self.source.string_data)
        elif self.dtype == TensorProto.STRING:
            tensor.string_data.extend(numpy_helper.from_array(self.array()).string_data)
        else:
            tensor.raw_data = b"".join(self.chunks())
        return tensor

    @cached_property
    def digest(self) -> bytes:
        """Equal for two constants of one type and shape exactly when their bits are."""
        total = hashlib.sha256()
        pieces = [self.proto().SerializeToString()] if self.dtype == TensorProto.STRING else self.chunks()
        for piece in pieces:
            total.update(piece)
        return total.digest()

    def head(self, length: int = 256) -> bytes:
        """The first bytes, which tell most unequal weights apart without reading them."""
        return self.read(0, length)

    def read(self, start: int, length: int) -> bytes:
        """Some of the raw bytes, or none if they would have to be computed."""
        if isinstance(self.source, FileRange):
            return self.source.read(start, length).tobytes()
        return self.source[start : start + length] if isinstance(self.source, bytes) else b""


def _raw(array: Array) -> bytes:
    if BITS[onnx_dtype(array.dtype)] < 8:
        return numpy_helper.from_array(array).raw_data
    return array.tobytes()


def ints(values: Sequence[int] | int) -> Constant:
    """An int64 vector, or a scalar."""
    array = np.array(values, np.int64)
    return Constant(TensorProto.INT64, array.shape, array.tobytes())


class Pool:
    """Maps constants with the same type, shape and bits to one object."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, tuple[int, ...], bytes], Constant] = {}
        self._by_digest: dict[tuple[int, tuple[int, ...], bytes], Constant] = {}

    def intern(self, constant: Constant) -> Constant:
        if callable(constant.source):
            return constant
        head = constant.head()
        first = self._first.setdefault((constant.dtype, constant.shape, head), constant)
        if first is constant or len(head) == constant.nbytes:
            return first
        self._by_digest.setdefault((first.dtype, first.shape, first.digest), first)
        return self._by_digest.setdefault((constant.dtype, constant.shape, constant.digest), constant)
