"""Between an operator with its attributes and the arguments of its constructor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnx import TensorProto

from eopt.ir.constants import Constant, ints
from eopt.ir.egraph import OMITTED
from eopt.ir.graph import UNKNOWN, Attribute, Node, Op, TensorType
from eopt.ir.onnx.forms import can_lower, schema_of
from eopt.ir.onnx.schemas import NEWEST
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of
from eopt.rules.language.operators import NO_INT, Kind, Parameter, Signature

_VALUE_TYPES = {Kind.INT: int, Kind.FLOAT: float, Kind.STRING: str, Kind.INTS: tuple, Kind.TENSOR: Constant}


def explicit(op: Op, inputs: Sequence[TensorType]) -> Op:
    """With the defaults that depend on a rank filled in, so that no rule needs a case for them."""
    if not inputs or inputs[0].shape is None:
        return op
    implied = record_of(op.kind).implied(op, len(inputs[0].shape), inputs)
    return op.with_attributes(**(implied | dict(op.attributes))) if implied else op


def attribute_values(op: Op, signature: Signature) -> list[int | float | str | Constant | None] | None:
    """One value for each attribute of the signature, or None if the signature cannot express `op`."""
    given = dict(op.attributes)
    values: list[int | float | str | Constant | None] = []
    for parameter in signature.parameters:
        if not parameter.is_operand:
            value = given.pop(parameter.name, parameter.default)
            if value is not None and not isinstance(value, _VALUE_TYPES[parameter.kind]):
                return None
            if isinstance(value, tuple):
                values.append(ints(value))
            else:
                values.append(value if isinstance(value, int | float | str | Constant) else None)
    return None if given or op.overload else values


def result_count(op: Op, inputs: Sequence[TensorType]) -> int | None:
    """How many results a bundling operator has."""
    if not (counter := record_of(op.kind).count_attribute):
        schema = schema_of(op, {"": NEWEST})
        return schema.min_output if schema else None
    sizes = inputs[1].static_shape if len(inputs) > 1 else None
    return sizes[0] if sizes else op.get(counter)


def results_of_term(signature: Signature, op: Op, inputs: Sequence[TensorType | None]) -> int | None:
    if not signature.bundles:
        return 1
    return signature.results if signature.results > 1 else result_count(op, [t or UNKNOWN for t in inputs])


def is_writable(op: Op, inputs: Sequence[TensorType | None], opsets: Mapping[str, int]) -> bool:
    """Whether these opsets have the node, element types aside. Only the standard domain is checked."""
    constants, present = [t.constant if t else None for t in inputs], [t is not None for t in inputs]
    return bool(op.domain) or op.kind in traits.CONTRIBUTED or can_lower(op, constants, present, opsets)


def decode(
    signature: Signature,
    arguments: Sequence[int | float],
    operands_of: Callable[[Kind, int], Sequence[int] | None],
    attribute_of: Callable[[Parameter, int], Attribute | None],
    absent: int,
) -> tuple[Op, tuple[int, ...]] | None:
    """The operator and operand classes of a row, unless an attribute is not known yet."""
    operands: list[int] = []
    attributes: dict[str, Attribute] = {}
    for parameter, argument in zip(signature.parameters, arguments, strict=True):
        if parameter.is_operand:
            if (found := operands_of(parameter.kind, int(argument))) is None:
                return None
            operands += [OMITTED if operand == absent else operand for operand in found]
        elif argument == (absent if parameter.kind.sort == "Tensor" else type(argument)(NO_INT)):
            continue
        elif parameter.kind in (Kind.INT, Kind.FLOAT):
            attributes[parameter.name] = argument
        elif (value := attribute_of(parameter, int(argument))) is not None:
            attributes[parameter.name] = value
        else:
            return None
    while operands and operands[-1] == OMITTED:
        operands.pop()
    if signature.kind in traits.CONTRIBUTED and not signature.is_declared:  # older runtimes may lack some
        defaults = {parameter.name: parameter.default for parameter in signature.parameters}
        attributes = {name: value for name, value in attributes.items() if value != defaults[name]}
    op = Op(signature.name, tuple(sorted(attributes.items())), signature.domain, "", signature.declaration)
    return op, tuple(operands)


def as_int_list(tensor: TensorType) -> tuple[int, ...] | None:
    if tensor.constant is None or tensor.dtype != TensorProto.INT64 or len(tensor.constant.shape) != 1:
        return None
    return tuple(tensor.constant.array().tolist())


def misfit(node: Node, signature: Signature) -> str | None:
    """What a node has that the declaration of its operator cannot express."""
    operands = sum(parameter.is_operand for parameter in signature.parameters)
    if len(node.inputs) > operands:
        return f"has {len(node.inputs)} operands, but {operands} are declared"
    kinds = {p.name: p.kind for p in signature.parameters if not p.is_operand}
    for name, value in node.op.attributes:
        if name not in kinds:
            return f"has the attribute {name!r}, which is not declared"
        if not isinstance(value, _VALUE_TYPES[kinds[name]]):
            return f"has the attribute {name!r}, but not as the declared {kinds[name].value}"
    return None
