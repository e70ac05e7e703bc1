"""The values that the standard gives an attribute, and what to make of a node that has others.

ONNX Runtime accepts many of those, each in a way of its own: `keepdims=2` drops the axes, while
`count_include_pad=2` counts the pads. So such a node is *odd*, and eopt assumes nothing about it.
"""

from __future__ import annotations

from collections.abc import Mapping

from eopt.ir.graph import Attribute
from eopt.ir.ops.records import record_of, since

# Those that are 0 or 1.
FLAGS = frozenset(
    {"align_corners", "allowzero", "antialias", "ceil_mode", "count_include_pad", "detect_negative"}
    | {"detect_positive", "exclude_outside", "exclusive", "fmod", "interleaved", "is_causal", "keepdims"}
    | {"largest", "new_axis", "noop_with_empty_axes", "onesided", "reverse", "saturate", "select_last_index"}
    | {"sorted", "storage_order", "training_mode", "upper"}
)
# The runtime's shape inference takes 2 for true and its kernels do not, so it would misplace buffers.
_SET_ONLY_BY_ONE = "ceil_mode", "noop_with_empty_axes"
_POSITIVE_LISTS = "dilations", "kernel_shape", "strides"
_WINDOW_LISTS = *_POSITIVE_LISTS, "output_padding", "output_shape", "pads"


# The words of string attributes that mean the same for every operator.
_WORDS = {
    "auto_pad": since(0, "NOTSET SAME_UPPER SAME_LOWER VALID"),
    "round_mode": since(0, "up down nearest"),
}


def words_of(kind: str, attribute: str) -> Mapping[str, range]:
    """With the opsets that have each. Empty where they are not listed."""
    return record_of(kind).words.get(attribute) or _WORDS.get(attribute, {})


def plainly_spelled(values: Mapping[str, Attribute]) -> dict[str, Attribute]:
    """The attributes without the odd forms that have a plain equal in ONNX Runtime."""
    plain = {**values, **{name: 0 for name in _SET_ONLY_BY_ONE if values.get(name, 1) != 1}}
    if "auto_pad" not in plain:
        return plain
    plain = {name: value for name, value in plain.items() if not (name in _WINDOW_LISTS and value == ())}
    plain["auto_pad"] = plain["auto_pad"] or "NOTSET"
    return plain


def are_odd(kind: str, values: Mapping[str, Attribute]) -> bool:
    def is_odd(name: str, value: Attribute) -> bool:
        if name in _WINDOW_LISTS and isinstance(value, tuple):
            return min(value, default=1) < (name in _POSITIVE_LISTS)
        if words := words_of(kind, name):
            return value not in words
        return name in FLAGS and value not in (0, 1)

    is_padded_twice = "pads" in values and values.get("auto_pad", "NOTSET") != "NOTSET"
    return is_padded_twice or any(is_odd(name, value) for name, value in values.items())
