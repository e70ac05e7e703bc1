"""How operators changed from opset to opset: the facts that `eopt.ir.onnx.forms` works from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from onnx import AttributeProto, defs

from eopt.ir.graph import Attribute
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.attributes import read_attribute, single

NEWEST = 2**31 - 1

_REDUCED_BY = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"
REDUCTIONS = tuple(f"Reduce{name}" for name in _REDUCED_BY)

# Attributes that became operands, in order from the second operand on.
_BECAME_OPERANDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(REDUCTIONS, ("axes",)),
    "Clip": ("min", "max"),
    "DFT": ("", "axis"),
    "Dropout": ("ratio",),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
    "Upsample": ("scales",),
}

# What an operator did before it had an attribute, where the attribute's default says otherwise.
_FORMER_BEHAVIOUR: dict[str, dict[str, Attribute]] = {
    "HammingWindow": {"alpha": single(25 / 46), "beta": single(21 / 46)},
    "Resize": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "RoiAlign": {"coordinate_transformation_mode": "output_half_pixel"},
}

FLATTENING = frozenset({"Hardmax", "LogSoftmax", "Softmax"})

# The opset that gave an operator its present meaning, and how it differed until then.
MEANING_SINCE = {
    **dict.fromkeys(FLATTENING, 13),  # worked on all the axes from `axis` on, as one
    "BatchNormalization": 9,  # had statistics for each position if `spatial` was 0
    "Clip": 11,  # had float32 bounds for data of any type
    "Dropout": 12,  # left the mask unspecified
    "GroupNormalization": 21,  # had a scale and a bias for each group, not each channel
    "Pad": 11,  # had a float32 value for data of any type
    "Resize": 11,  # left rounding unspecified
    "Scan": 9,  # had a batch axis, and sequence lengths as the first operand
}

# GridSample's modes were renamed at this opset.
GRID_MODES_SINCE = 20
GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}

# These count no axis from the end before this opset.
NEGATIVE_AXES_SINCE = 11
POSITIVE_AXES = frozenset({"Flatten", "Slice", "Squeeze", "Unsqueeze"})


@dataclass(frozen=True)
class OpsetForm:
    """An operator at one opset, set against its newest form.

    `implied` gives attributes that it does not have yet the values that describe it. `moved` maps
    operand positions of the newest form to the attributes that hold those operands here.
    """

    schema: defs.OpSchema
    types: Mapping[str, int]
    defaults: Mapping[str, Attribute]
    implied: Mapping[str, Attribute]
    moved: Mapping[int, AttributeProto]
    has_old_meaning: bool


@memoized
def form_at(domain: str, name: str, version: int) -> OpsetForm | None:
    """None for an operator that the onnx package does not know at this version."""
    try:
        schema = defs.get_schema(name, min(max(version, 0), NEWEST), domain)
    except defs.SchemaError:
        return None
    types: dict[str, int] = {key: _prototype(schema, key).type for key in schema.attributes}
    defaults = _defaults(name, schema.since_version, domain)
    newest = _defaults(name, NEWEST, domain) | _FORMER_BEHAVIOUR.get(name, {})
    moved = {
        position: _prototype(schema, key)
        for position, key in enumerate(_BECAME_OPERANDS.get(name, ()), 1)
        if key in types
    }
    implied = {key: value for key, value in newest.items() if key not in types}
    return OpsetForm(schema, types, defaults, implied, moved, version < MEANING_SINCE.get(name, 0))


@cache
def _defaults(name: str, version: int, domain: str) -> dict[str, Attribute]:
    schema = defs.get_schema(name, version, domain)
    given = (key for key, attribute in schema.attributes.items() if attribute.default_value.type)
    return {key: read_attribute(_prototype(schema, key)) for key in given}


def _prototype(schema: defs.OpSchema, key: str) -> AttributeProto:
    """The attribute with its name, its type and any default."""
    proto = AttributeProto(name=key, type=schema.attributes[key].type.name)  # type: ignore[attr-defined]
    proto.MergeFrom(schema.attributes[key].default_value)
    return proto
