"""Optional results: how many an operator has, and which of them a node can do without."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.schemas import NEWEST, runtime_schemas, schema_at
from eopt.ir.ops import traits
from eopt.ir.ops.records import UNFIT_OPERANDS, record_of
from eopt.ir.ops.site import Site


@memoized
def optional_results(op: Op) -> tuple[bool, ...]:
    """For each result in the operator's schema, whether a node may leave it out. Empty if none may be."""
    is_contributed = op.kind in traits.CONTRIBUTED
    schema: Any = runtime_schemas().get(op.kind) if is_contributed else schema_at(op.domain, op.name, NEWEST)
    optional = tuple(formal.option.name == "Optional" for formal in schema.outputs) if schema else ()
    return optional if any(optional) and not op.overload else ()


def kept_results(op: Op, operands: Sequence[object], wanted: Sequence[bool]) -> tuple[bool, ...]:
    """The results that a node must have to give the `wanted` ones. Omitted operands are falsy."""
    if not (optional := optional_results(op)) or len(wanted) > len(optional):
        return (True,) * len(wanted)
    needed = {index for index, is_wanted in enumerate(wanted) if is_wanted}
    needed.update(index for index, is_optional in enumerate(optional) if not is_optional)
    needed.update(record_of(op.kind).needs_results(list(map(bool, operands)), wanted))
    return tuple(index in needed for index in range(max(needed, default=0) + 1))


def result_type(node: Node, graph: Graph, index: int) -> TensorType:
    """Also of a result that the node leaves out, which is taken to have the elements of its first operand."""
    if any(node.outputs[index : index + 1]) and node.outputs[index] in graph.types:
        return graph.types[node.outputs[index]]
    operands, shape = [graph.type_of(name) if name else None for name in node.inputs], None
    with suppress(*UNFIT_OPERANDS):
        shapes = record_of(node.op.kind).shape(Site(node.op, operands, (True,) * (index + 1)))
        shape = shapes[index] if isinstance(shapes, list) else shapes
    return TensorType(graph.type_of(node.inputs[0]).dtype, shape)


def without_unread_results(node: Node, is_read: Sequence[bool]) -> Node:
    if len(node.outputs) == 1 or all(is_read) or not any(is_read):
        return node
    kept = kept_results(node.op, node.inputs, is_read)
    outputs = tuple(name if is_kept else "" for name, is_kept in zip(node.outputs, kept, strict=False))
    return node if outputs == node.outputs else replace(node, outputs=outputs)
