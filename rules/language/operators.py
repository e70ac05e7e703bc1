"""The signatures by which rules name operators: operands, then attributes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, cached_property

from onnx import AttributeProto, defs

from eopt.ir.declared import Declaration
from eopt.ir.graph import Attribute, Op
from eopt.ir.onnx.attributes import read_attribute
from eopt.ir.onnx.schemas import canonical, runtime_schemas
from eopt.ir.ops import traits
from eopt.ir.ops.results import optional_results

# Arguments are positional as they stood at this opset. Later ones take a keyword, so that a rule
# file means the same under every version of the onnx package.
POSITIONAL_OPSET = 23
NO_INT = -(1 << 62) + 1
# Ends the table of an operator that is taken with all its optional results. No name can have it.
ALL_RESULTS = "*"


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
    """A term of an operator that `bundles` stands for all its results, and any other for the first.

    A user's operator has a `declaration`, and the `version` of its domain.
    `results` counts the optional ones too.
    """

    name: str
    domain: str
    parameters: tuple[Parameter, ...]
    positional: tuple[str, ...]
    bundles: bool = False
    version: int = 1
    results: int = 1
    declaration: Declaration | None = None

    @property
    def is_declared(self) -> bool:
        return self.declaration is not None

    @property
    def needs_all_results(self) -> bool:
        """A new node of a user's operator gets every declared result, as its kernel may write them all."""
        return self.is_declared and self.results > 1

    @cached_property
    def kind(self) -> str:
        return Op(self.name, domain=self.domain).kind

    @cached_property
    def table(self) -> str:
        return f"op.{self.kind}{ALL_RESULTS * (self.bundles and self.results > 1)}"

    @cached_property
    def with_all_results(self) -> Signature | None:
        """What `Out` takes apart, for an operator whose later results are optional."""
        return replace(self, bundles=True) if self.results > 1 else None

    def __str__(self) -> str:
        lists = {parameter.name for parameter in self.parameters if parameter.kind is Kind.OPERANDS}
        names = [f"(list {name}...)" if name in lists else name for name in self.positional]
        return f"({' '.join([self.kind, *names])})"


def kinds_in(tables: Iterable[str]) -> list[str]:
    return [table[3:].removesuffix(ALL_RESULTS) for table in tables if table.startswith("op.")]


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
    results = 1 if bundles else len(optional_results(Op(name))) or 1
    names = tuple(parameter.name for parameter in positional)
    return Signature(name, "", (*operands, *attributes), names, bundles, results=results)


@cache
def contributed_signature(kind: str) -> Signature | None:
    """From ONNX Runtime's schema. Its versions add attributes, so those always take a keyword."""
    if kind not in traits.CONTRIBUTED or (schema := runtime_schemas().get(kind)) is None:
        return None
    operands = [Parameter(f.name, Kind.OPERAND, f.option.name != "Optional") for f in schema.inputs]
    attributes = [
        Parameter(key, Kind[attribute.type.name], attribute.required, _default(attribute._default_value))
        for key, attribute in sorted(schema.attributes.items())
        if attribute.type.name in Kind.__members__
    ]
    results = len(optional_results(Op(schema.name, domain=schema.domain))) or 1
    names = tuple(parameter.name for parameter in operands)
    return Signature(schema.name, schema.domain, (*operands, *attributes), names, results=results)


def _default(serialized: bytes) -> Attribute | None:
    return read_attribute(AttributeProto.FromString(serialized)) if serialized else None
