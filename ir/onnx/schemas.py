"""What the onnx package says of each operator, and operators with their defaults filled in."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from onnx import AttributeProto, defs

from eopt.ir.constants import Constant
from eopt.ir.graph import Attribute, Op
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.attributes import read_attribute, shared, single, write_attribute

NEWEST = 2**31 - 1
NEGATIVE_AXES_SINCE = 11
# Marks among an operator's attributes: see `eopt.ir.onnx.forms`.
LEGACY, ODD = "legacy", "odd"


@memoized
def schema_at(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, min(max(opset, 0), NEWEST), domain)
    except defs.SchemaError:
        return None


@cache
def runtime_schemas() -> dict[str, Any]:
    """ONNX Runtime's newest schema of each operator, by kind. They are of a class of its own."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {Op(schema.name, domain=schema.domain).kind: schema for schema in schemas}


@cache
def prototypes(domain: str, name: str, opset: int) -> dict[str, AttributeProto]:
    """Each attribute with its name, its type and any default."""
    found = {}
    for key, attribute in defs.get_schema(name, opset, domain).attributes.items():
        found[key] = AttributeProto(name=key, type=attribute.type.name)  # type: ignore[attr-defined]
        found[key].MergeFrom(attribute.default_value)
    return found


@cache
def defaults_of(domain: str, name: str, opset: int) -> dict[str, Attribute]:
    attributes, protos = defs.get_schema(name, opset, domain).attributes, prototypes(domain, name, opset)
    return {key: read_attribute(protos[key]) for key in attributes if attributes[key].default_value.type}


def canonical(op: Op) -> Op:
    """An operator made by hand, with the defaults and value types that it would have if read from a file."""
    if op.overload or op.get(LEGACY) or schema_at(op.domain, op.name, NEWEST) is None:
        return op
    protos = prototypes(op.domain, op.name, NEWEST)
    given = {name: _as_read(name, value, protos.get(name)) for name, value in op.attributes}
    return replace(op, attributes=tuple(sorted((defaults_of(op.domain, op.name, NEWEST) | given).items())))


def _as_read(name: str, value: Attribute, prototype: AttributeProto | None) -> Attribute:
    if isinstance(value, int | float) and prototype and prototype.type == AttributeProto.FLOAT:
        return read_attribute(write_attribute(name, single(value)))
    if isinstance(value, bool | tuple):
        return read_attribute(write_attribute(name, value))
    return shared(value) if isinstance(value, Constant) else value
