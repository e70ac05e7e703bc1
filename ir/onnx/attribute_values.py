"""The values that the standard gives an attribute, and what to make of a node that has others.

ONNX Runtime accepts many of those, each in a way of its own: `keepdims=2` drops the axes, while
`count_include_pad=2` counts the pads. So such a node is *odd*, and eopt assumes nothing about it.
"""

from __future__ import annotations

from collections.abc import Mapping

from eopt.ir.graph import Attribute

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
_POOLS = "AveragePool", "LpPool", "MaxPool"


def _always(words: str) -> dict[str, range]:
    return dict.fromkeys(words.split(), _since(0))


def _since(opset: int) -> range:
    return range(opset, 1 << 31)


_REDUCTIONS = _always("none add mul") | {"max": _since(18), "min": _since(18), "mean": _since(29)}
# The words of string attributes, with the opsets that have each. The key is an attribute, or else an
# operator and its attribute.
_WORDS: dict[str, Mapping[str, range]] = {
    "approximate": _always("none tanh"),
    "auto_pad": _always("NOTSET SAME_UPPER SAME_LOWER VALID"),
    "keep_aspect_ratio_policy": _always("stretch not_larger not_smaller"),
    "nearest_mode": _always("round_prefer_floor round_prefer_ceil floor ceil"),
    "padding_mode": _always("zeros border reflection"),
    "round_mode": _always("up down nearest"),
    "BitShift direction": _always("LEFT RIGHT"),
    "DepthToSpace mode": _always("DCR CRD"),
    "GridSample mode": _always("linear nearest cubic"),
    "Pad mode": _always("constant reflect edge") | {"wrap": _since(19)},
    "Resize coordinate_transformation_mode": {
        **_always("half_pixel pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"),
        "half_pixel_symmetric": _since(19),
        "tf_half_pixel_for_nn": range(11, 13),
    },
    "Resize mode": _always("nearest linear") | {"cubic": _since(11)},
    "ScatterElements reduction": _REDUCTIONS,
    "ScatterND reduction": _REDUCTIONS,
    "SpaceToDepth mode": _always("DCR CRD"),
    "Upsample mode": _always("nearest linear"),
}


def words_of(kind: str, attribute: str) -> Mapping[str, range]:
    """Empty where they are not listed here."""
    return _WORDS.get(f"{kind} {attribute}") or _WORDS.get(attribute, {})


def plainly_spelled(kind: str, values: Mapping[str, Attribute]) -> dict[str, Attribute]:
    """The attributes without the odd forms that have a plain equal in ONNX Runtime."""
    plain = {**values, **{name: 0 for name in _SET_ONLY_BY_ONE if values.get(name, 1) != 1}}
    if "auto_pad" not in plain:
        return plain
    plain = {name: value for name, value in plain.items() if not (name in _WINDOW_LISTS and value == ())}
    plain["auto_pad"] = plain["auto_pad"] or "NOTSET"
    if kind in _POOLS and plain["auto_pad"] != "NOTSET":
        plain.pop("pads", None)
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
