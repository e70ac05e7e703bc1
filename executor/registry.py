"""Which element types an operator takes: by the ONNX standard, and in ONNX Runtime's CPU kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from onnx import TensorProto, defs

from eopt.ir import forms
from eopt.ir.graph import Op
from eopt.ir.versions import NEWEST

PROVIDER = "CPUExecutionProvider"

_Uses = Sequence[tuple[defs.OpSchema.FormalParameter, str]]


def fits_schema(op: Op, inputs: Sequence[int], outputs: Sequence[int], opsets: Mapping[str, int]) -> bool:
    bound: dict[str, str] = {}
    return all(
        name in formal.types
        and (not formal.is_homogeneous or bound.setdefault(formal.type_str, name) == name)
        for formal, name in _uses(op, inputs, outputs, opsets)
    )


def has_kernel(op: Op, inputs: Sequence[int], outputs: Sequence[int], opsets: Mapping[str, int]) -> bool:
    if (schema := forms.schema_of(op, opsets)) is None:
        return False
    uses, version = _uses(op, inputs, outputs, opsets), schema.since_version
    # A kernel with no last opset serves only the version of the operator that it was written for.
    return any(
        (first == version or first < version <= last < NEWEST) and _fits_kernel(uses, allowed)
        for (first, last), allowed in _kernels().get((op.domain, op.name), ())
    )


def _uses(op: Op, inputs: Sequence[int], outputs: Sequence[int], opsets: Mapping[str, int]) -> _Uses:
    if (schema := forms.schema_of(op, opsets)) is None:
        return []
    written = forms.written_operands(op, inputs, opsets)
    return [*_paired(schema.inputs, written), *_paired(schema.outputs, outputs)]


def _paired(formals: Sequence[defs.OpSchema.FormalParameter], dtypes: Sequence[int]) -> _Uses:
    """Each given operand's parameter, of which the last may be variadic, and the name of its type."""
    return [
        (formals[min(position, len(formals) - 1)], f"tensor({TensorProto.DataType.Name(dtype).lower()})")
        for position, dtype in enumerate(dtypes)
        if dtype and formals
    ]


def _fits_kernel(uses: _Uses, allowed: Mapping[str, Sequence[str]]) -> bool:
    return all(
        name in allowed.get(formal.type_str, allowed.get(formal.name, [name])) for formal, name in uses
    )


@cache
def _kernels() -> dict[tuple[str, str], list[tuple[tuple[int, int], dict[str, list[str]]]]]:
    """The opset range and the types of each CPU kernel, by domain and operator."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    table: dict[tuple[str, str], list[tuple[tuple[int, int], dict[str, list[str]]]]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == PROVIDER:
            entry = kernel.version_range, kernel.type_constraints
            table.setdefault((kernel.domain, kernel.op_name), []).append(entry)
    return table
