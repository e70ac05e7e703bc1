"""What a record has at hand when it moves a node to another opset."""

from __future__ import annotations

from dataclasses import dataclass, replace

from eopt.ir.builder import Builder
from eopt.ir.constants import Constant
from eopt.ir.graph import UNKNOWN, Attribute, Node, Op, Shape, TensorType


class NoEqualError(Exception):
    """The message completes a sentence whose subject is the node."""


@dataclass(frozen=True)
class Crossing:
    """Nodes that must come first go into `builder`. Containers are sequences and optionals."""

    source: int
    target: int
    builder: Builder
    has_containers: bool
    keeps_bits: bool

    def rises_to(self, opset: int) -> bool:
        return self.source < opset <= self.target

    def falls_below(self, opset: int) -> bool:
        return self.target < opset <= self.source

    def crosses(self, opset: int) -> bool:
        return self.rises_to(opset) or self.falls_below(opset)

    def operand(self, node: Node, slot: int) -> TensorType:
        return self.builder.types.get(node.inputs[slot], UNKNOWN) if slot < len(node.inputs) else UNKNOWN

    def shape(self, name: str) -> Shape:
        if (shape := self.builder.types.get(name, UNKNOWN).shape) is None:
            raise NoEqualError(f"can only be converted if the rank of {name!r} is known")
        return shape

    def with_operand(self, node: Node, slot: int, value: Constant | None) -> Node:
        inputs = [*node.inputs, *[""] * (slot + 1 - len(node.inputs))]
        inputs[slot] = self.builder.constant(value, f"{node.op.name}_operand") if value else ""
        return replace(node, inputs=tuple(inputs))


def refuse_unless(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoEqualError(otherwise)


def changed(node: Node, name: str = "", /, **changes: Attribute | None) -> Node:
    """With these attributes, and perhaps as another operator. None removes one."""
    attributes = {k: v for k, v in (dict(node.op.attributes) | changes).items() if v is not None}
    return replace(node, op=Op.of(name or node.op.name, **attributes))
