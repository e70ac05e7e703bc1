"""Element types of results, from the operator's schema or from its attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx import TensorProto, defs

from eopt.ir.graph import Op
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.versions import NEWEST, form_at
from eopt.ir.ops.site import Site, require

_DTYPES = {f"tensor({name.lower()})": dtype for name, dtype in TensorProto.DataType.items()}
_LABELS = {
    "values_floats": TensorProto.FLOAT,
    "values_int64s": TensorProto.INT64,
    "values_strings": TensorProto.STRING,
}


class _Parameter(NamedTuple):
    """Parameters with one `variable` have one type; it is empty where each may have its own."""

    variable: str
    allowed: frozenset[int]
    required: bool


class _Signature(NamedTuple):
    inputs: tuple[_Parameter, ...]
    outputs: tuple[_Parameter, ...]
    schema: defs.OpSchema


@memoized
def _signature(domain: str, name: str) -> _Signature | None:
    def parameters(formals: Sequence[defs.OpSchema.FormalParameter]) -> tuple[_Parameter, ...]:
        return tuple(
            _Parameter(
                formal.type_str if formal.is_homogeneous else "",
                frozenset(_DTYPES.get(text, 0) for text in formal.types),
                formal.option != defs.OpSchema.FormalParameterOption.Optional,
            )
            for formal in formals
        )

    form = form_at(domain, name, NEWEST)
    if form is None:
        return None
    return _Signature(parameters(form.schema.inputs), parameters(form.schema.outputs), form.schema)


def result_dtypes(site: Site, has_shape_function: bool) -> list[int]:
    """One type for each result, 0 where it is unknown. Raises if the operands break the schema."""
    op, count = site.op, len(site.outputs)
    if signature := _signature(op.domain, op.name):
        dtypes = _from_signature(site, signature)
    else:
        dtypes = [_dtype(site, 0) if has_shape_function else 0] * count
    if (special := _SPECIAL.get(op.kind)) is not None:
        given = special(site)
        dtypes[: len(given)] = given[:count]
    return dtypes


def _from_signature(site: Site, signature: _Signature) -> list[int]:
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


def _dtype(site: Site, slot: int, absent: int = 0) -> int:
    return site.operand(slot).dtype if site.has(slot) else absent


def _labels(op: Op) -> int:
    if (tensor := op.get("values_tensor")) is not None:
        return int(tensor.dtype)
    return next((dtype for name, dtype in _LABELS.items() if op.get(name) is not None), 0)


def _like_input(site: Site) -> list[int]:
    return [site.op.get("dtype") or _dtype(site, 0)]


def _like_operand(slot: int, absent: int = 0) -> Callable[[Site], list[int]]:
    return lambda site: [_dtype(site, slot, absent)]


_CATEGORIES: dict[int, int] = {TensorProto.STRING: TensorProto.INT64, TensorProto.INT64: TensorProto.STRING}

_SPECIAL: dict[str, Callable[[Site], list[int]]] = {
    **dict.fromkeys(("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"), _like_input),
    **dict.fromkeys(("RandomNormal", "RandomUniform"), lambda s: [s.op.get("dtype", TensorProto.FLOAT)]),
    "Cast": lambda s: [TensorProto.DataType.Value(TensorProto.DataType.Name(s.op.get("to")))],
    "ConstantOfShape": lambda s: [s.op.get("value").dtype if s.op.get("value") else TensorProto.FLOAT],
    "DequantizeLinear": lambda s: [s.op.get("output_dtype") or _dtype(s, 1)],
    "LayerNormalization": lambda s: [_dtype(s, 0), *[s.op.get("stash_type", TensorProto.FLOAT)] * 2],
    "QuantizeLinear": lambda s: [_dtype(s, 2, s.op.get("output_dtype") or TensorProto.UINT8)],
    "SimplifiedLayerNormalization": lambda s: [_dtype(s, 1), s.op.get("stash_type", TensorProto.FLOAT)],
    "ai.onnx.ml.CategoryMapper": lambda s: [_CATEGORIES.get(_dtype(s, 0), 0)],
    "ai.onnx.ml.LabelEncoder": lambda s: [_labels(s.op)],
    "com.microsoft.DequantizeLinear": _like_operand(1),
    "com.microsoft.EmbedLayerNormalization": lambda s: [_dtype(s, 2), TensorProto.INT32, _dtype(s, 2)],
    "com.microsoft.GatherBlockQuantized": _like_operand(2),
    "com.microsoft.GroupQueryAttention": lambda s: [_dtype(s, 0), *[_dtype(s, 3, _dtype(s, 0))] * 2],
    "com.microsoft.MatMulIntegerToFloat": _like_operand(2),
    "com.microsoft.QAttention": _like_operand(2),
    "com.microsoft.QGemm": _like_operand(8, TensorProto.FLOAT),
    "com.microsoft.QuantizeLinear": _like_operand(2, TensorProto.UINT8),
    "com.microsoft.SkipLayerNormalization": lambda s: [_dtype(s, 0), 0, 0],
    "com.microsoft.SkipSimplifiedLayerNormalization": lambda s: [_dtype(s, 0), 0, 0],
}
