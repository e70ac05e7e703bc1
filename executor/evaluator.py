"""Computes constants with ONNX Runtime, so that a folded value is the one the model would give."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from eopt.ir.constants import Array, Constant
from eopt.ir.elements import NATIVE, byte_size, onnx_dtype
from eopt.ir.graph import Op
from eopt.ir.onnx import forms
from eopt.ir.onnx.operand_types import fits_schema
from eopt.ir.targets.ort.kernels import PROVIDER, has_kernel

MAX_SESSIONS = 64

_IR_VERSION = 10
_FATAL_ONLY = 4


class RuntimeEvaluator:
    """Runs single operators at one model's opsets. See `eopt.ir.graph.Evaluator`."""

    def __init__(self, opsets: Mapping[str, int], threads: int = 1) -> None:
        self._opsets = dict(opsets)
        self._session = lru_cache(MAX_SESSIONS)(partial(open_session, threads=threads))
        self._supported: dict[tuple[Op, tuple[int, ...], tuple[int, ...]], bool] = {}

    def on_threads(self, threads: int) -> RuntimeEvaluator:
        return RuntimeEvaluator(self._opsets, threads)

    def supports(self, op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        key = op, tuple(inputs), tuple(outputs)
        if key not in self._supported:
            self._supported[key] = self._can_run(op, inputs, outputs)
        return self._supported[key]

    def run(
        self, op: Op, inputs: Sequence[Array | None], outputs: Sequence[bool]
    ) -> list[Array | None] | None:
        if op.graphs or _traps(op, inputs):
            return None
        try:
            arrays = [None if array is None else np.asarray(array, order="C") for array in inputs]
            dtypes = [0 if array is None else onnx_dtype(array.dtype) for array in arrays]
            # The runtime's values cannot be made from strings, so those go into the model.
            fixed = forms.attribute_operands(op, self._opsets)
            constants = {
                f"x{position}": Constant.of(array)
                for position, array in enumerate(arrays)
                if array is not None and (position in fixed or dtypes[position] == TensorProto.STRING)
            }
            session = self._session(self._model(op, dtypes, outputs, constants))
            feeds = {
                name: _to_runtime(array)
                for position, array in enumerate(arrays)
                if array is not None and (name := f"x{position}") not in constants
            }
            return [_from_runtime(value) for value in session.run_with_ort_values(None, feeds)]
        except Exception:  # the runtime's errors share no narrower base
            return None

    def widens(self, op: Op, inputs: Sequence[int]) -> bool:
        if TensorProto.FLOAT16 not in inputs:
            return False
        opsets = self._opsets
        return not has_kernel(op, inputs, (), opsets) and has_kernel(op, _widened(inputs), (), opsets)

    def _can_run(self, op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        opsets = self._opsets
        if (schema := forms.schema_of(op, opsets)) is None:
            return self._loads(op, inputs, outputs)
        if not fits_schema(op, inputs, outputs, opsets):
            return False
        if has_kernel(op, inputs, outputs, opsets) or has_kernel(
            op, _widened(inputs), _widened(outputs), opsets
        ):
            return True
        is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        return bool(is_function) and self._loads(op, inputs, outputs)

    def _loads(self, op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        try:
            open_session(self._model(op, inputs, [bool(dtype) for dtype in outputs], {}))
        except Exception:  # as in `run`
            return False
        return True

    def _model(
        self, op: Op, dtypes: Sequence[int], outputs: Sequence[bool], constants: Mapping[str, Constant]
    ) -> bytes:
        operands = [f"x{position}" if dtype else "" for position, dtype in enumerate(dtypes)]
        results = [f"y{position}" if wanted else "" for position, wanted in enumerate(outputs)]
        node = forms.lower(op, operands, results, self._opsets, constants.get)
        model = onnx.ModelProto(ir_version=_IR_VERSION, graph=onnx.GraphProto(name="constant", node=[node]))
        for domain, version in self._opsets.items():
            if domain in ("", op.domain):
                model.opset_import.add(domain=domain, version=version)
        for name, dtype in zip(operands, dtypes, strict=True):
            if name and name not in constants:
                model.graph.input.add(name=name).type.tensor_type.elem_type = dtype
        model.graph.initializer.extend(
            constants[name].proto(name) for name in node.input if name in constants
        )
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
        return model.SerializeToString()


def open_session(model: bytes, threads: int = 1) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = _FATAL_ONLY
    return ort.InferenceSession(model, options, providers=[PROVIDER], enable_fallback=False)


def _traps(op: Op, inputs: Sequence[Array | None]) -> bool:
    """Whether an integer division could stop the process, which no exception would report."""
    if op.kind in ("Einsum", "GatherND"):
        return any(array is not None and array.size == 0 for array in inputs)
    first, second = [*inputs, None, None][:2]
    if first is None or first.dtype.kind not in "iu":
        return False
    if op.kind in ("Div", "Mod") and second is not None:
        overflows = first.dtype.kind == "i" and (second == -1).any() and np.iinfo(first.dtype).min in first
        return bool(overflows or not second.all())
    return op.kind == "ReduceMean" and first.size == 0


def _widened(dtypes: Sequence[int]) -> list[int]:
    return [TensorProto.FLOAT if dtype == TensorProto.FLOAT16 else dtype for dtype in dtypes]


def _to_runtime(array: Array) -> Any:
    from onnxruntime import OrtValue

    dtype = onnx_dtype(array.dtype)
    if dtype in NATIVE:
        return OrtValue.ortvalue_from_numpy(array)
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, dtype)
    raw = b"".join(Constant.of(array).chunks())
    assert len(raw) == value.tensor_size_in_bytes()
    ctypes.memmove(value.data_ptr(), raw, len(raw))
    return value


def _from_runtime(value: Any) -> Array:
    if not value.has_value() or not value.is_tensor():
        raise TypeError("only tensors can be constants")
    dtype, shape = value.element_type(), tuple(value.shape())
    if dtype in NATIVE or dtype == TensorProto.STRING:
        return np.asarray(value.numpy())
    raw = ctypes.string_at(value.data_ptr(), byte_size(dtype, int(np.prod(shape))))
    return Constant(dtype, shape, raw).array()
