"""One form for each operator, whatever the opset: the newest.

`lift` reads a node into that form and `lower` writes it back. Defaults are filled in, attributes
that later became operands are constant operands, and attributes added later have the value that
means the old behaviour. A Split without sizes has `num_outputs`; before opset 18 it must be even.

An operator that the newest form cannot describe has the attribute `legacy=1`, and must not be
taken for the operator of that name: see `meaning_since` in its record. So has one that refers
to an attribute of its function, or that its opset does not have yet; those two stay as written.
A node in a form that the standard does not define has `odd=1`: see `eopt.ir.onnx.attribute_values`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs

from eopt.ir.constants import Constant, ints
from eopt.ir.errors import OutputError
from eopt.ir.graph import Attribute, Graph, Op, TensorType, domain_of
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.attribute_values import are_odd, plainly_spelled
from eopt.ir.onnx.attributes import check_text, has_reference, read_attribute, shared, write_attribute
from eopt.ir.onnx.schemas import LEGACY, NEWEST, ODD, canonical, defaults_of, prototypes, schema_at
from eopt.ir.ops import traits
from eopt.ir.ops.records import Operator, record_of

T = TypeVar("T")


_PURE_DOMAINS = "", "ai.onnx.ml"


@dataclass(frozen=True)
class OpsetForm:
    """An operator at one opset, set against its newest form.

    `implied` gives attributes that it does not have yet the values that describe it. `moved` maps
    operand positions of the newest form to the attributes that hold those operands here.
    """

    record: Operator
    schema: defs.OpSchema
    defaults: Mapping[str, Attribute]
    implied: Mapping[str, Attribute]
    moved: Mapping[int, AttributeProto]
    has_old_meaning: bool


@memoized
def form_at(domain: str, name: str, version: int) -> OpsetForm | None:
    if (schema := schema_at(domain, name, version)) is None:
        return None
    known, protos = record_of(Op(name, domain=domain).kind), prototypes(domain, name, schema.since_version)
    newest = defaults_of(domain, name, NEWEST) | known.former_defaults
    moved = {position: protos[key] for position, key in enumerate(known.became_operands, 1) if key in protos}
    implied = {key: value for key, value in newest.items() if key not in protos}
    defaults = defaults_of(domain, name, schema.since_version)
    return OpsetForm(known, schema, defaults, implied, moved, version < known.meaning_since)


def lift(
    node: NodeProto, opsets: Mapping[str, int], graphs: Mapping[str, Graph] | None = None
) -> tuple[Op, list[str | Constant]]:
    """The node's operator and operands. `graphs` holds the values of its graph attributes."""
    domain = domain_of(node.domain)
    written = tuple([a.SerializeToString() for a in node.attribute[:] if not graphs or a.name not in graphs])
    operands: list[str | Constant] = [*node.input[:]]
    version = opsets.get(domain, 0)
    op, moved = _lift(domain, node.op_type, node.overload, version, written, len(node.output))
    for position, constant in moved:
        operands += [""] * (position + 1 - len(operands))
        operands[position] = constant
    if slot := _lacking_slot(op, version):
        operands.insert(slot, "")
    # A variadic or unknown operator may count its operands, omitted ones included.
    while operands and operands[-1] == "" and _may_end_at(op, version, len(operands) - 1):
        operands.pop()
    if (counter := record_of(op.kind).count_attribute) and len(operands) == 1 and not op.get(LEGACY):
        op = op.with_attributes(**{counter: op.get(counter, len(node.output))})
    return (op.with_attributes(**graphs) if graphs else op), operands


def modernized(op: Op, inputs: Sequence[TensorType]) -> Op:
    """The operator without its `legacy` mark, if these operand types give it the newest meaning."""
    if op.domain or not op.get(LEGACY) or not inputs or has_reference(op):
        return op
    modern = replace(op, attributes=tuple(item for item in op.attributes if item[0] != LEGACY))
    return record_of(op.kind).modernized(modern, inputs[0]) or op


def is_pure(op: Op, inputs: Sequence[object] = (), outputs: Sequence[object] = ()) -> bool:
    """Whether equal operands are known to give equal results. Omitted ones are falsy."""
    if op.domain not in _PURE_DOMAINS or op.graphs or op.kind in traits.RANDOM or op.get("training_mode"):
        return False
    if (op.kind == "Dropout" and any(inputs[2:])) or (op.kind == "BatchNormalization" and any(outputs[1:])):
        return False
    return _form(op, NEWEST) is not None and not (op.get(LEGACY) and has_reference(op))


def schema_of(op: Op, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    form = _form(op, opsets.get(op.domain, 0))
    return form.schema if form else None


def attribute_operands(op: Op, opsets: Mapping[str, int]) -> tuple[int, ...]:
    """Positions of the operands that are written as attributes, and so must be constants."""
    form = _rewritten_form(op, opsets.get(op.domain, 0))
    if form is None or not form.moved:
        return ()
    return (*form.moved, form.record.ones_slot) if form.record.ones_slot else tuple(form.moved)


def written_operands(op: Op, operands: Sequence[T], opsets: Mapping[str, int]) -> list[T]:
    """The entries of `operands` that are still operands at these opsets."""
    gone = (slot,) if (slot := _lacking_slot(op, opsets.get("", 0))) else attribute_operands(op, opsets)
    return [operand for position, operand in enumerate(operands) if position not in gone]


def can_lower(
    op: Op, constants: Sequence[Constant | None], present: Sequence[bool], opsets: Mapping[str, int]
) -> bool:
    """Whether the ONNX standard has this node at these opsets, element types aside.

    `present` says which operands are given, and `constants` has the values of the constant ones.
    """
    version = opsets.get(op.domain, 0)
    form = _form(op, version)
    if form is None or form.schema.deprecated:
        return False
    names = [str(position) if given else "" for position, given in enumerate(present)]
    try:
        node = lower(op, names, ["result"], opsets, lambda name: constants[int(name)])
    except OutputError:
        return False
    schema, operands = form.schema, node.input[:]
    written = {a.name for a in node.attribute} | {k for k, v in op.attributes if isinstance(v, Graph)}
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    needed = defs.OpSchema.FormalParameterOption.Single
    counts_from_end = any(min([a.i, *a.ints]) < 0 for a in node.attribute if a.name in ("axis", "axes"))
    return (
        required <= written <= schema.attributes.keys()
        and schema.min_input <= len(operands) <= schema.max_input
        and all(name or f.option != needed for name, f in zip(operands, schema.inputs, strict=False))
        and not (counts_from_end and version < form.record.negative_axes_since)
    )


def lower(
    op: Op,
    inputs: Sequence[str],
    outputs: Sequence[str],
    opsets: Mapping[str, int],
    constant_of: Callable[[str], Constant | None],
) -> NodeProto:
    """The node at these opsets, without default attributes. The caller adds any subgraphs."""
    version = opsets.get(op.domain, 0)
    if op.graphs:
        op = replace(op, attributes=tuple(item for item in op.attributes if not isinstance(item[1], Graph)))
    # To Python 1 equals 1.0, so the key says which values are floats.
    template, form = _template(op, version, tuple([isinstance(v, float) for _, v in op.attributes]))
    node = NodeProto.FromString(template)
    if form and form.moved:
        for position in attribute_operands(op, opsets):
            if position < len(inputs) and inputs[position]:
                node.attribute.extend(_as_attributes(op, form, position, constant_of(inputs[position])))
    if (
        form
        and (counter := form.record.count_attribute)
        and counter in form.schema.attributes
        and not any(inputs[1:])
    ):
        node.ClearField("attribute")
        counted = op.with_attributes(**{counter: op.get(counter, len(outputs))})
        node.attribute.extend(_lowered_attributes(counted, version))
    differs = form and (form.moved or form.has_old_meaning)
    operands = written_operands(op, inputs, opsets) if differs else list(inputs)
    while operands and not operands[-1] and _may_end_at(op, version, len(operands) - 1):
        operands.pop()
    node.input.extend(operands)
    node.output.extend(outputs)
    return node


def _form(op: Op, version: int) -> OpsetForm | None:
    return None if op.overload else form_at(op.domain, op.name, version)


def _rewritten_form(op: Op, version: int) -> OpsetForm | None:
    """None for an operator that stays as written."""
    form = _form(op, version)
    return None if form is None or (op.get(LEGACY) and not op.graphs and has_reference(op)) else form


def _lacking_slot(op: Op, version: int) -> int | None:
    form = _rewritten_form(op, version) if record_of(op.kind).gained_slot else None
    return form.record.gained_slot if form and form.has_old_meaning else None


def _may_end_at(op: Op, version: int, count: int) -> bool:
    form = _form(op, version)
    return form is not None and count >= form.schema.min_input


@memoized
def _lift(
    domain: str, name: str, overload: str, version: int, written: tuple[bytes, ...], results: int
) -> tuple[Op, tuple[tuple[int, Constant], ...]]:
    protos = {proto.name: proto for proto in map(AttributeProto.FromString, written)}
    check_text(domain, name, overload, *protos)
    given = {key: read_attribute(proto) for key, proto in protos.items()}
    op = Op(name, tuple(sorted(given.items())), domain, overload)
    form = _form(op, version)
    if form is None or any(proto.ref_attr_name for proto in protos.values()):
        return (op.with_attributes(legacy=1) if _form(op, NEWEST) else op), ()
    values = {**form.implied, **form.defaults, **given}
    moved = []
    for position, prototype in form.moved.items():
        value = values.pop(prototype.name, None)
        if value is not None and (
            value != form.defaults.get(prototype.name) or form.record.operand_default_changed
        ):
            moved.append((position, shared(_as_operand(protos.get(prototype.name, prototype)))))
    if not domain:
        values = form.record.read(plainly_spelled(values))
        values |= {ODD: 1} if are_odd(name, values) else {}
    if form.has_old_meaning and not form.record.is_unchanged(values, len(moved), results):
        values[LEGACY] = 1
    return replace(op, attributes=tuple(sorted(values.items()))), tuple(moved)


def _as_operand(proto: AttributeProto) -> Constant:
    match proto.type:
        case AttributeProto.INT:
            return ints([proto.i] if proto.name == "k" else proto.i)
        case AttributeProto.FLOAT:
            return Constant.of(np.array(proto.f, np.float32))
        case AttributeProto.FLOATS:
            return Constant.of(np.array(proto.floats, np.float32))
    return ints(proto.ints)


def _as_attributes(op: Op, form: OpsetForm, position: int, constant: Constant | None) -> list[AttributeProto]:
    if constant is not None:
        values, prototype = constant.array().ravel().tolist(), form.moved.get(position)
        if prototype is None and set(values) <= {1}:
            return []
        proto = AttributeProto(name=prototype.name, type=prototype.type) if prototype else AttributeProto()
        match proto.type:
            case AttributeProto.INTS:
                proto.ints.extend(values)
            case AttributeProto.FLOATS:
                proto.floats.extend(values)
            case AttributeProto.INT if len(values) == 1:
                proto.i = values[0]
            case AttributeProto.FLOAT if len(values) == 1 and constant.dtype == TensorProto.FLOAT:
                proto.f = values[0]
            case _:
                proto.Clear()
        if proto.type:
            return [] if read_attribute(proto) == form.defaults.get(proto.name) else [proto]
    raise OutputError(f"operand {position} of {op.kind} cannot be written as this opset's attribute")


@memoized
def _template(op: Op, version: int, _floats: tuple[bool, ...]) -> tuple[bytes, OpsetForm | None]:
    node = NodeProto(op_type=op.name, domain=op.domain or None, overload=op.overload or None)
    node.attribute.extend(_lowered_attributes(op, version))
    return node.SerializeToString(), _rewritten_form(op, version)


def _lowered_attributes(op: Op, version: int) -> list[AttributeProto]:
    form = _rewritten_form(op, version)
    values = dict(canonical(op).attributes if form else op.attributes)
    is_known = _form(op, NEWEST) is not None
    legacy, _ = (is_known and values.pop(mark, 0) for mark in (LEGACY, ODD))
    if form is None:
        return [write_attribute(name, value) for name, value in values.items()]
    if form.has_old_meaning and not legacy and not form.record.has_old_equal(values):
        raise OutputError(f"{op.kind} means something else at opset {version}")
    if legacy and not form.has_old_meaning:
        raise OutputError(f"the old {op.kind} means something else at opset {version}")
    values = form.record.written(values, version)
    if (counter := form.record.count_attribute) and counter not in form.schema.attributes:
        values.pop(counter, None)
    unsaid = {**form.implied, **form.defaults}
    return [write_attribute(name, value) for name, value in values.items() if value != unsaid.get(name)]
