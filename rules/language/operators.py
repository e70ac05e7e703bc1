"""The signatures by which rules name operators: operands, then attributes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property

from onnx import defs

from eopt.ir.graph import Attribute, Op
from eopt.ir.onnx.schemas import canonical

# Arguments are positional as they stood at this opset. Later ones take a keyword, so that a rule
# file means the same under every version of the onnx package.
POSITIONAL_OPSET = 23
NO_INT = -(1 << 62) + 1


class Kind(Enum):
    """What a parameter holds. Integer lists and tensors are constant tensors to a rule."""

    OPERAND = "operand"
    OPERANDS = "list of operands"
    INT = "int"
    FLOAT = "float"
    STRING = "string"
    INTS = "ints"
    TENSOR = "tensor"

    @property
    def sort(self) -> str:
        return {Kind.INT: "i64", Kind.STRING: "i64", Kind.FLOAT: "f64"}.get(self, "Tensor")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    required: bool = False
    default: Attribute | None = None

    @property
    def is_operand(self) -> bool:
        return self.kind in (Kind.OPERAND, Kind.OPERANDS)


@dataclass(frozen=True)
class Signature:
    """`bundles` marks an operator with several results. `like` is the operand whose type the result
    of a user's operator has, and `version` that of its domain."""

    name: str
    domain: str
    parameters: tuple[Parameter, ...]
    positional: tuple[str, ...]
    bundles: bool = False
    like: int | None = None
    version: int = 1

    @cached_property
    def kind(self) -> str:
        return Op(self.name, domain=self.domain).kind

    @cached_property
    def table(self) -> str:
        return f"op.{self.kind}"

    def __str__(self) -> str:
        lists = {parameter.name for parameter in self.parameters if parameter.kind is Kind.OPERANDS}
        names = [f"(list {name}...)" if name in lists else name for name in self.positional]
        return f"({' '.join([self.kind, *names])})"


def string_code(text: str) -> int:
    """Strings enter the e-graph as numbers, so no text is ever parsed there."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


@cache
def standard_names() -> frozenset[str]:
    return frozenset(schema.name for schema in defs.get_all_schemas() if not schema.domain)


@cache
def standard_signature(name: str) -> Signature | None:
    if not defs.has(name):
        return None
    newest = defs.get_schema(name)
    versions = range(POSITIONAL_OPSET, max(newest.since_version, POSITIONAL_OPSET) + 1)
    fixed = next(defs.get_schema(name, version) for version in versions if defs.has(name, version))
    option = defs.OpSchema.FormalParameterOption
    operands = [
        Parameter(
            formal.name,
            Kind.OPERANDS if formal.option == option.Variadic else Kind.OPERAND,
            formal.option != option.Optional,
        )
        for formal in newest.inputs
    ]
    defaults = dict(canonical(Op(name)).attributes)
    attributes = [
        Parameter(key, Kind[kind], attribute.required, defaults.get(key))
        for key, attribute in sorted(newest.attributes.items())
        if (kind := str(attribute.type).removeprefix("AttrType.")) in Kind.__members__
    ]
    kept = [a for a in attributes if a.name in fixed.attributes]
    positional = [*operands[: len(fixed.inputs)], *sorted(kept, key=lambda a: not a.required)]
    bundles = newest.min_output > 1 or newest.outputs[0].option == option.Variadic
    return Signature(name, "", (*operands, *attributes), tuple(p.name for p in positional), bundles)
