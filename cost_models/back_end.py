"""What a cost model can say about a back end's operators: which it has, and what a node of one takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated

from onnx import TensorProto, defs
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from eopt.ir.graph import Op, TensorType
from eopt.ir.onnx.schemas import LEGACY, ODD
from eopt.ir.ops.records import RECORDS

_TYPE_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items() if number}


@dataclass(frozen=True)
class TensorInfo:
    """`dtype` is ONNX's name in lower case, and `shape` is at the sizes being priced. Unknown is None."""

    dtype: str | None
    shape: tuple[int, ...] | None
    elements: int
    bytes: int


@dataclass(frozen=True)
class NodeInfo:
    """One node, or one tile of it, in its operator's newest form. What it omits is a tensor of no bytes."""

    operator: str
    attributes: Mapping[str, int | float | str | tuple[int, ...]]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    flops: float

    @staticmethod
    def of(op: Op, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...], flops: float) -> NodeInfo:
        def described(t: TensorType) -> TensorInfo:
            return TensorInfo(
                _TYPE_NAMES.get(t.dtype), None if t.shape is None else t.sizes, t.elements, t.nbytes
            )

        plain = {
            name: value
            for name, value in op.attributes
            if isinstance(value, int | float | str | tuple) and name not in (LEGACY, ODD)
        }
        return NodeInfo(op.kind, plain, tuple(map(described, inputs)), tuple(map(described, outputs)), flops)


def _checked_operator(name: str) -> str:
    """A misspelled name would have no effect, and say nothing."""
    name = name.removeprefix("ai.onnx.") if name.count(".") == 2 else name
    if "::" in name:
        raise ValueError(f"write {name.replace('::', '.')} for {name}")
    if f"{name}." in {kind[: kind.rfind(".") + 1] for kind in RECORDS}:
        raise ValueError(f"{name} is a domain; write {name}.* for all its operators")
    if "." not in name and name != "*" and name not in RECORDS and not (name.isascii() and defs.has(name)):
        known = {kind.rpartition(".")[2].lower(): kind for kind in sorted(RECORDS, key=len, reverse=True)}
        close = get_close_matches(name.lower(), known, n=1)
        advice = f"did you mean {known[close[0]]}?" if close else "name your own with its domain"
        raise ValueError(f"ONNX has no operator {name!r}; {advice}")
    return name


def _checked_dtype(name: str) -> str:
    name = {"float32": "float", "float64": "double"}.get(name.lower(), name.lower())
    if name not in _TYPE_NAMES.values():
        raise ValueError(f"ONNX has no element type {name!r}; write float, float16, int8 and so on")
    return name


OperatorName = Annotated[str, AfterValidator(_checked_operator)]


def is_named(kind: str, name: str) -> bool:
    """`com.example.*` stands for all of a domain, and `*` for all of the standard one."""
    return name in (kind, "".join([*kind.rpartition(".")[:2], "*"]))


class OperatorPrice(BaseModel):
    """A node takes `factor` times eopt's estimate, and the extras. `dtype` is that of its first operand."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    operator: OperatorName
    dtype: Annotated[str, AfterValidator(_checked_dtype)] | None = None
    factor: float = Field(default=1, ge=0, strict=True)
    extra_ns: float = Field(default=0, ge=0, strict=True)
    extra_ns_per_element: float = Field(default=0, ge=0, strict=True)

    def covers(self, node: NodeInfo) -> bool:
        dtypes = [None, *(tensor.dtype for tensor in node.inputs[:1])]
        return is_named(node.operator, self.operator) and self.dtype in dtypes

    def time(self, node: NodeInfo, estimate: float) -> float:
        elements = sum(tensor.elements for tensor in node.outputs[:1])
        return self.factor * estimate + self.extra_ns + self.extra_ns_per_element * elements
