"""Which element types ONNX Runtime's CPU kernels take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from eopt.ir.graph import Op
from eopt.ir.onnx import forms
from eopt.ir.onnx.operand_types import Uses, uses_of
from eopt.ir.onnx.schemas import NEWEST

PROVIDER = "CPUExecutionProvider"


def has_kernel(op: Op, inputs: Sequence[int], outputs: Sequence[int], opsets: Mapping[str, int]) -> bool:
    if (schema := forms.schema_of(op, opsets)) is None:
        return False
    uses, version = uses_of(op, inputs, outputs, opsets), schema.since_version
    # A kernel with no last opset serves only the version of the operator that it was written for.
    return any(
        (first == version or first < version <= last < NEWEST) and _fits_kernel(uses, allowed)
        for (first, last), allowed in _kernels().get((op.domain, op.name), ())
    )


def _fits_kernel(uses: Uses, allowed: Mapping[str, Sequence[str]]) -> bool:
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
