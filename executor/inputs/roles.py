"""What each input of a model is for, read from the operators that its values reach."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from eopt.ir.graph import Model, Node, RawAttribute
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of

# Operators whose result mostly has the shape of their first operand, as on the way from a stored table.
_SHAPE_KEEPERS = frozenset({"Add", "Cast", "DequantizeLinear", "Div", "Identity", "Mul", "Sub"})
_LOGIC = frozenset({"And", "Equal", "Not", "Or", "Where"})
_VOCABULARIES = ("cats_", "classes_", "keys_", "pool_")  # how the attributes of mappers begin
_ANGLE_STEPS = 6  # from positions to their sine: a product, and some reshaping


@dataclass
class Role:
    """An input may have several roles, or none that the graph reveals."""

    # The axes that it indexes, each as a size or as the name of an input's axis.
    indexes: list[int | str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    is_length: bool = False
    is_mask: bool = False
    is_position: bool = False
    is_setting: bool = False  # a vector that is only ever taken apart into single numbers
    # Products of noise and one of its elements, with that element's index.
    noise_gates: dict[str, int] = field(default_factory=dict)
    # Sizes that a weight demands of its axes, though the file may call them dynamic.
    demanded: dict[int, int] = field(default_factory=dict)


def find_roles(model: Model) -> dict[str, Role]:
    flow = _Flow(model)
    return {name: flow.role(name) for name in model.graph.inputs if name not in model.graph.defaults}


class _Flow:
    """The data flow of a whole model, through subgraphs and calls."""

    def __init__(self, model: Model) -> None:
        graphs = list(model.walk())
        self._model, self._main = model, model.graph
        self._constants = {
            name: value for g in graphs for name, value in {**g.constants, **g.defaults}.items()
        }
        self._producers = {name: node for graph in graphs for name, node in graph.producers.items()}
        self._uses: dict[str, list[tuple[Node, int]]] = {}
        self._arguments: dict[str, str] = {}
        for node in (node for graph in graphs for node in graph.nodes):
            for slot, name in enumerate(node.inputs):
                self._uses.setdefault(name, []).append((node, slot))
            self._arguments.update(zip(self._parameters(node), node.inputs, strict=False))

    def role(self, name: str) -> Role:
        role = Role()
        for node, slot in self._reached(name):
            self._note(role, node, slot)
        direct = [(node, slot) for node, slot in self._uses.get(name, ()) if node.op.kind != "Shape"]
        elements = {node.outputs[0]: self._element(node) for node, slot in direct if slot == 0}
        role.is_setting = bool(direct) and len(elements) == len(direct) and None not in elements.values()
        for scalar, index in (elements if role.is_setting else {name: 0}).items():
            role.noise_gates |= dict.fromkeys(self._noisy_products(scalar), index or 0)
        for node, slot in direct:
            role.demanded |= self._demands(node) if slot == 0 else {}
        return role

    def _note(self, role: Role, node: Node, slot: int) -> None:
        kind = node.op.kind
        other = node.inputs[1 - slot] if len(node.inputs) == 2 else ""
        if kind in traits.LOOKUP and slot == 1:
            role.indexes += self._extent(node.inputs[0], node.op.get("axis", node.op.get("gather_axis", 0)))
        elif table := record_of(kind).tables_by_slot.get(slot):
            role.indexes += self._extent(node.inputs[table], 0) if table < len(node.inputs) else []
        elif slot == record_of(kind).length_slot or (
            kind in traits.ORDER_TEST and self._origin(other) == "Range"
        ):
            role.is_length = True
        elif (
            (kind in _LOGIC and slot == 0)
            or (kind == "Sub" and slot == 1 and self._number(other) == 1)
            or (kind == "Cast" and node.op.get("to") == TensorProto.BOOL)
        ):
            role.is_mask = True
        elif kind in ("MatMul", "Mul", "Einsum"):
            role.is_position |= self._becomes_angle(node)
        elif node.op.name == "RotaryEmbedding" and slot == (1 if node.op.domain else 3):
            role.is_position = True
        for key, value in node.op.attributes:
            if key.startswith(_VOCABULARIES) and isinstance(value, RawAttribute):
                listed = value.proto()
                role.words += [word.decode(errors="replace") for word in listed.strings]
                role.keys += listed.ints
            elif key.startswith(_VOCABULARIES) and isinstance(value, tuple):
                role.keys += value

    def _parameters(self, node: Node) -> tuple[str, ...]:
        function = self._model.called_by(node.op)
        return function.body.inputs if function else ()

    def _reached(self, name: str) -> Iterator[tuple[Node, int]]:
        """Each operand that holds elements of the tensor, however they were rearranged."""
        queue, seen = [name], {name}
        for current in queue:
            for node, slot in self._uses.get(current, ()):
                yield node, slot
                kind = node.op.kind
                carries = (
                    (kind in traits.KEEPS_ELEMENTS and slot == 0)
                    or kind == "Concat"
                    or (kind == "Where" and slot > 0)
                )
                onward = node.writes if carries else self._parameters(node)[slot : slot + 1]
                queue += [following for following in onward if following not in seen]
                seen.update(onward)

    def _source(self, name: str, through: Collection[str]) -> str:
        """Where a tensor comes from, going back by first operands through operators of some kinds."""
        seen = set()
        while name not in seen:
            seen.add(name)
            node = self._producers.get(name)
            name = node.inputs[0] if node and node.op.kind in through else self._arguments.get(name, name)
        return name

    def _origin(self, name: str, through: Collection[str] = traits.KEEPS_ELEMENTS) -> str:
        node = self._producers.get(self._source(name, through))
        return node.op.kind if node else ""

    def _number(self, name: str) -> float | None:
        value = self._constants.get(name)
        if value is None or value.size != 1 or value.dtype == TensorProto.STRING:
            return None
        return float(np.ravel(value.array())[0])

    def _element(self, node: Node) -> int | None:
        """Which single element a node picks from its first operand."""
        picks = node.op.kind == "Gather" and node.op.get("axis", 0) == 0
        index = self._number(node.inputs[1]) if picks else None
        return None if index is None else int(index)

    def _extent(self, table: str, axis: int) -> list[int | str]:
        source = self._source(table, _SHAPE_KEEPERS)
        shape: list[int | str] = []
        if source in self._constants:
            shape += self._constants[source].shape
        elif (view := self._producers.get(source)) and view.op.kind == "Reshape":
            target = self._constants.get(view.inputs[-1])
            shape += [max(size, 0) for size in target.array().ravel().tolist()] if target else []
        if not shape and source in self._main.declared:
            shape += [
                d.dim_param or d.dim_value for d in self._main.declared[source].type.tensor_type.shape.dim
            ]
        return [shape[axis]] if -len(shape) <= axis < len(shape) and shape[axis] else []

    def _becomes_angle(self, node: Node) -> bool:
        for _ in range(_ANGLE_STEPS):
            readers = [reader for reader, _ in self._uses.get(node.outputs[0], ())]
            if any(reader.op.kind in ("Cos", "Sin") for reader in readers):
                return True
            if not (carriers := [reader for reader in readers if reader.op.kind in traits.KEEPS_ELEMENTS]):
                break
            node = carriers[0]
        return False

    def _noisy_products(self, scalar: str) -> Iterator[str]:
        for node, slot in self._uses.get(scalar, ()):
            if (
                node.op.kind == "Mul"
                and self._origin(node.inputs[1 - slot], traits.KEEPS_ELEMENTS | {"Mul"}) in traits.RANDOM
            ):
                yield node.outputs[0]

    def _demands(self, node: Node) -> dict[int, int]:
        if node.op.kind not in ("Conv", "MatMul"):
            return {}
        weight = self._constants.get(self._source(node.inputs[1], frozenset({"Cast", "DequantizeLinear"})))
        if weight is None or len(weight.shape) < 2:
            return {}
        if node.op.kind == "MatMul":
            return {-1: weight.shape[-2]}
        return {1: weight.shape[1] * node.op.get("group", 1)}
