"""Element types of results, from the operator's schema or from its attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto, defs

from eopt.ir.host.memo import memoized
from eopt.ir.onnx.schemas import NEWEST, schema_at
from eopt.ir.ops.records import record_of
from eopt.ir.ops.site import Site, require

_DTYPES = {f"tensor({name.lower()})": dtype for name, dtype in TensorProto.DataType.items()}


class _TypeConstraint(NamedTuple):
    """Parameters with one `variable` have one type; it is empty where each may have its own."""

    variable: str
    allowed: frozenset[int]
    required: bool


class _TypedSchema(NamedTuple):
    inputs: tuple[_TypeConstraint, ...]
    outputs: tuple[_TypeConstraint, ...]
    schema: defs.OpSchema


@memoized
def _signature(domain: str, name: str) -> _TypedSchema | None:
    def parameters(formals: Sequence[defs.OpSchema.FormalParameter]) -> tuple[_TypeConstraint, ...]:
        return tuple(
            _TypeConstraint(
                formal.type_str if formal.is_homogeneous else "",
                frozenset(_DTYPES.get(text, 0) for text in formal.types),
                formal.option != defs.OpSchema.FormalParameterOption.Optional,
            )
            for formal in formals
        )

    schema = schema_at(domain, name, NEWEST)
    return _TypedSchema(parameters(schema.inputs), parameters(schema.outputs), schema) if schema else None


def result_dtypes(site: Site) -> list[int]:
    """One type for each result, 0 where it is unknown. Raises if the operands break the schema."""
    op, count, known = site.op, len(site.outputs), record_of(site.op.kind)
    if signature := _signature(op.domain, op.name):
        dtypes = _from_signature(site, signature)
    else:
        dtypes = [0 if known.opaque else site.dtype(0)] * count
    if known.dtypes:
        given = known.dtypes(site)
        dtypes[: len(given)] = given[:count]
    return dtypes


def _from_signature(site: Site, signature: _TypedSchema) -> list[int]:
    inputs, outputs, schema = signature
    # An old operator keeps operands of its own: Pad has a float32 value for data of any type.
    legacy = site.op.get("legacy")
    require(legacy or schema.min_input <= len(site.inputs) <= schema.max_input)
    require(legacy or len(site.outputs) <= schema.max_output or site.op.name == "BatchNormalization")
    bound: dict[str, int] = {}
    for slot, operand in enumerate(site.inputs[:1] if legacy else site.inputs):
        variable, allowed, required = inputs[min(slot, len(inputs) - 1)]
        require(operand is not None or not required)
        if operand is not None and operand.dtype:
            require(operand.dtype in allowed)
            require(not variable or bound.setdefault(variable, operand.dtype) == operand.dtype)
    results = [outputs[min(slot, len(outputs) - 1)] for slot in range(len(site.outputs))]
    return [bound.get(variable, min(allowed) if len(allowed) == 1 else 0) for variable, allowed, _ in results]
