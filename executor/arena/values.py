"""What flows between the kernels of a run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, TypeProto, helper, numpy_helper

from eopt.ir.constants import Array, Constant, FileRange
from eopt.ir.elements import BITS, numpy_dtype, onnx_dtype
from eopt.ir.graph import Graph

Bytes: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class RuntimeTensor:
    """Numbers as the runtime lays them out, so that types narrower than a byte stay packed."""

    dtype: int
    shape: tuple[int, ...]
    data: Bytes

    def array(self) -> Array:
        """Shares `data`, unless the type is packed."""
        if BITS[self.dtype] < 8:
            return Constant(self.dtype, self.shape, self.data.tobytes()).array()
        return self.data.view(numpy_dtype(self.dtype)).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class Boxed:
    """Strings, a sequence, a map or an optional, as Python objects. No arena can hold these."""

    type: TypeProto
    content: Any


Value: TypeAlias = RuntimeTensor | Boxed


def detached(value: Value) -> Value:
    """The value in memory of its own, which no later step overwrites."""
    return value if isinstance(value, Boxed) else RuntimeTensor(value.dtype, value.shape, value.data.copy())


def is_boxed(declared: TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    return kind not in (None, "tensor_type") or declared.tensor_type.elem_type == TensorProto.STRING


def from_python(content: Any, declared: TypeProto) -> Value:
    return Boxed(declared, content) if is_boxed(declared) else from_array(content)


def to_python(value: Value) -> Any:
    return value.content if isinstance(value, Boxed) else value.array()


def from_array(array: Array) -> Value:
    array = np.asarray(array, order="C")
    if array.dtype.kind in "OSU":
        return Boxed(helper.make_tensor_type_proto(TensorProto.STRING, None), array)
    dtype = onnx_dtype(array.dtype)
    if BITS[dtype] < 8:
        return from_constant(Constant.of(array))
    return RuntimeTensor(dtype, array.shape, array.reshape(-1).view(np.uint8))


def from_constant(constant: Constant) -> Value:
    source = constant.source
    if isinstance(source, FileRange):
        return RuntimeTensor(constant.dtype, constant.shape, source.read())
    if isinstance(source, bytes):
        return RuntimeTensor(constant.dtype, constant.shape, np.frombuffer(source, np.uint8))
    return from_array(constant.array())


def weights_of(graph: Graph) -> dict[str, Constant]:
    """Its constants, the sparse ones included."""
    sparse = {tensor.values.name: _from_sparse(tensor) for tensor in graph.shell.sparse_initializer}
    return sparse | dict(graph.constants)


def _from_sparse(sparse: SparseTensorProto) -> Constant:
    def dense() -> Array:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        flat = np.full(math.prod(shape), "" if values.dtype == object else 0, values.dtype)
        flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        return flat.reshape(shape)

    shape = tuple(sparse.dims)
    return Constant(sparse.values.data_type, shape, dense)
