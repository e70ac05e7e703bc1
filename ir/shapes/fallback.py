"""Asks the onnx package about operators whose records give no shapes."""

from __future__ import annotations

from onnx import TypeProto, checker, helper, shape_inference

from eopt.ir.graph import Shape
from eopt.ir.onnx.attributes import write_attribute
from eopt.ir.onnx.schemas import NEWEST, schema_at
from eopt.ir.ops.opaque import MISLEADING
from eopt.ir.ops.records import record_of
from eopt.ir.ops.site import UNKNOWN_LENGTH, Site, UnprovenError
from eopt.ir.shapes.dims import Dim


def ask_onnx(site: Site) -> list[tuple[int, Shape | None]]:
    """The element type and shape of each result. Symbolic sizes go in by name and come back by name."""
    op = site.op
    schema = schema_at(op.domain, op.name, NEWEST)
    operands = {f"x{slot}": operand for slot, operand in enumerate(site.inputs) if operand is not None}
    if schema is None or op.get("legacy") or not all(operand.dtype for operand in operands.values()):
        raise UnprovenError
    sizes = {str(dim): dim for operand in operands.values() for dim in operand.shape or ()}
    types = {
        name: helper.make_tensor_type_proto(
            operand.dtype,
            None if operand.shape is None else [d if isinstance(d, int) else str(d) for d in operand.shape],
        )
        for name, operand in operands.items()
    }
    values = {name: operand.constant.proto(name) for name, operand in operands.items() if operand.constant}
    inputs = [f"x{slot}" if site.has(slot) else "" for slot in range(len(site.inputs))]
    outputs = [f"y{slot}" if wanted else "" for slot, wanted in enumerate(site.outputs)]
    node = helper.make_node(op.name, inputs, outputs, domain=op.domain)
    node.attribute.extend(write_attribute(name, value) for name, value in op.attributes)
    try:
        found = shape_inference.infer_node_outputs(schema, node, types, values)
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise UnprovenError from error
    longest = max((size for operand in operands.values() for size in operand.sizes), default=UNKNOWN_LENGTH)

    def read(tensor: TypeProto.Tensor) -> tuple[int, Shape | None]:
        if not tensor.HasField("shape") or op.domain or record_of(op.kind).opaque == MISLEADING:
            return tensor.elem_type, None
        shape: list[Dim] = [
            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) or site.guess(longest)
            for dim in tensor.shape.dim
        ]
        return tensor.elem_type, tuple(shape)

    return [read(found.get(name, TypeProto()).tensor_type) for name in outputs]
