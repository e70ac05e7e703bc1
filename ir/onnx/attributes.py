"""Attribute values to and from their messages."""

from __future__ import annotations

import math

import numpy as np
from onnx import AttributeProto

from eopt.ir.constants import KNOWN_ELEMENTS, Constant
from eopt.ir.errors import ModelError
from eopt.ir.graph import Attribute, Graph, Op, RawAttribute
from eopt.ir.host.memo import memoized


def check_text(*fields: str | bytes) -> None:
    """Protobuf hands over a text field as bytes when it cannot decode it."""
    for field in fields:
        if isinstance(field, bytes):
            raise ModelError(f"the model is damaged: {field[:80]!r} is not UTF-8 text")


def read_attribute(proto: AttributeProto) -> Attribute:
    """The value of an attribute that holds no graph. Equal values mean equal bits."""
    match AttributeProto.UNDEFINED if proto.ref_attr_name else proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.FLOAT if _compares_by_bits(proto.f):
            return proto.f
        case AttributeProto.STRING if proto.s.decode(errors="ignore").encode() == proto.s:
            return proto.s.decode()
        case AttributeProto.INTS if len(proto.ints) <= KNOWN_ELEMENTS:
            return tuple(proto.ints)
        case AttributeProto.TENSOR:
            return shared(Constant.from_proto(proto.t))
    return RawAttribute(proto.SerializeToString())


def write_attribute(name: str, value: Attribute) -> AttributeProto:
    assert not isinstance(value, Graph), "subgraphs are streamed by eopt.ir.onnx.save"
    match value:
        case RawAttribute():
            proto = value.proto()
            proto.name = name
            return proto
        case Constant():
            return AttributeProto(name=name, type=AttributeProto.TENSOR, t=value.proto())
        case str():
            return AttributeProto(name=name, type=AttributeProto.STRING, s=value.encode())
        case tuple():
            return AttributeProto(name=name, type=AttributeProto.INTS, ints=value)
        case float():
            return AttributeProto(name=name, type=AttributeProto.FLOAT, f=value)
    return AttributeProto(name=name, type=AttributeProto.INT, i=int(value))


@memoized
def has_reference(op: Op) -> bool:
    """Whether one of its values stands for an attribute of the enclosing function."""
    return any(isinstance(value, RawAttribute) and value.proto().ref_attr_name for _, value in op.attributes)


def single(value: float) -> float:
    """The nearest float32, which is all that an attribute holds."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def shared(constant: Constant) -> Constant:
    """One object for all equal small constants, so that the operators that hold them are equal."""
    if constant.is_small and isinstance(constant.source, bytes):
        return _constant(constant.dtype, constant.shape, constant.source)
    return constant


_constant = memoized(Constant)


def _compares_by_bits(value: float) -> bool:
    return not math.isnan(value) and (value != 0 or math.copysign(1, value) > 0)
