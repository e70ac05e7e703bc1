"""Which element types ONNX Runtime's CPU kernels take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from eopt.ir.graph import Op
from eopt.ir.onnx import forms
from eopt.ir.onnx.operand_types import Uses, uses_of
from eopt.ir.onnx.schemas import NEWEST
from eopt.ir.ops import traits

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


@cache
def lacks_float16(domain: str, name: str) -> bool:
    """Going by the newest kernels. An operator without any is spelled out, mostly in ones that lack it."""
    kernels = _kernels().get((domain, name), ())
    if name in traits.RANDOM:  # some read float16, and none gives it
        return True
    latest = max((last for (_, last), _ in kernels), default=0)
    newest = (allowed for (_, last), allowed in kernels if last == latest)
    is_known = bool(kernels) or (not domain and name != "CastLike")
    return is_known and not any(
        "tensor(float16)" in types for allowed in newest for types in allowed.values()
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
