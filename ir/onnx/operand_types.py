"""Which element types the ONNX standard lets an operator take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnx import TensorProto, defs

from eopt.ir.graph import Op
from eopt.ir.onnx import forms

Uses: TypeAlias = Sequence[tuple[defs.OpSchema.FormalParameter, str]]


def fits_schema(op: Op, inputs: Sequence[int], outputs: Sequence[int], opsets: Mapping[str, int]) -> bool:
    bound: dict[str, str] = {}
    return all(
        name in formal.types
        and (not formal.is_homogeneous or bound.setdefault(formal.type_str, name) == name)
        for formal, name in uses_of(op, inputs, outputs, opsets)
    )


def uses_of(op: Op, inputs: Sequence[int], outputs: Sequence[int], opsets: Mapping[str, int]) -> Uses:
    if (schema := forms.schema_of(op, opsets)) is None:
        return []
    written = forms.written_operands(op, inputs, opsets)
    return [*_paired(schema.inputs, written), *_paired(schema.outputs, outputs)]


def _paired(formals: Sequence[defs.OpSchema.FormalParameter], dtypes: Sequence[int]) -> Uses:
    """Each given operand's parameter, of which the last may be variadic, and the name of its type."""
    return [
        (formals[min(position, len(formals) - 1)], f"tensor({TensorProto.DataType.Name(dtype).lower()})")
        for position, dtype in enumerate(dtypes)
        if dtype and formals
    ]
