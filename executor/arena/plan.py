"""The arena plan as users read it: JSON from which a model can be run without parsing ONNX."""

from __future__ import annotations

import base64
import json
import math
import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

from onnx import AttributeProto, NodeProto, TensorProto, helper

from eopt.executor.arena.layout import ALIGNMENT, Layout, is_view
from eopt.executor.arena.values import weights_of
from eopt.ir.constants import Constant, FileRange
from eopt.ir.graph import Graph, Model, Node, TensorType
from eopt.ir.onnx import forms
from eopt.ir.onnx.save import to_proto
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Atom, Dim

FORMAT_VERSION = 1

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class ArenaPlan:
    """The layout of a whole model, and the input sizes that it was made for.

    The layout may take sizes from a sample run. `model` has only what is proven at those input sizes.
    """

    main: Layout
    model: Model
    dims: Mapping[str, int]
    input_shapes: Mapping[str, tuple[int, ...]]

    def to_dict(self) -> Json:
        return {
            "format_version": FORMAT_VERSION,
            "opsets": dict(self.model.opsets),
            "dims": dict(self.dims),
            "input_shapes": {name: [*shape] for name, shape in self.input_shapes.items()},
            "arena_bytes": self.main.height,
            "peak_bytes": self.main.bound,
            "workspace_bytes": max(
                (size for part in self.main.walk() for size in part.workspaces), default=0
            ),
            "alignment": ALIGNMENT,
            **self._graph(self.main, ChainMap()),
            "tensors": self._tensors(),
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def _graph(self, layout: Layout, outer: ChainMap[str, Constant]) -> Json:
        graph, order = layout.graph, list[Json]()
        constants = outer.new_child(dict(graph.constants))
        for step, node in enumerate(graph.nodes):
            bodies = layout.bodies.get(step, {})
            written = self._written(node, constants, with_graphs=not bodies)
            order.append(
                {
                    "name": node.name,
                    "op": node.op.kind,
                    "inputs": [*node.inputs],
                    "outputs": [*node.outputs],
                    "operands": [*written.input],
                    "attributes": {own.name: self._attribute(own) for own in written.attribute},
                    "workspace_bytes": layout.workspaces[step],
                }
            )
            if node.op.graphs:
                order[-1]["captures"] = [*node.captures]
            if bodies:
                order[-1]["subgraphs"] = {key: self._graph(body, constants) for key, body in bodies.items()}
        return {
            "inputs": [*graph.inputs],
            "outputs": [*graph.outputs],
            "order": order,
            "buffers": list(map(asdict, layout.slots)),
            "beside": layout.beside,
        }

    def _written(self, node: Node, constants: Mapping[str, Constant], with_graphs: bool) -> NodeProto:
        """The node as the standard defines it at the model's opsets."""
        if not (with_graphs and node.op.graphs):
            return forms.lower(node.op, node.inputs, node.outputs, self.model.opsets, constants.get)
        alone = Graph((), (), [node], {name: constants[name] for name in node.captures if name in constants})
        return to_proto(replace(self.model, graph=alone, functions=())).graph.node[0]

    def _attribute(self, attribute: AttributeProto) -> Json:
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        value = helper.get_attribute_value(attribute)
        if kind == "tensor":
            value = self._weight(Constant.from_proto(value))
        elif kind in ("int", "float", "string"):
            value = _scalar(value)
        elif kind in ("ints", "floats", "strings"):
            value = list(map(_scalar, value))
        else:
            return {"type": kind, "proto": _base64(attribute.SerializeToString())}
        return {"type": kind, "value": value}

    def _tensors(self) -> dict[str, Json]:
        parts = list(self.main.walk())
        types = {name: tensor for graph in self.model.graph.walk() for name, tensor in graph.types.items()}
        offsets = {name: slot.offset for part in parts for slot in part.slots for name in slot.tensors}
        tensors: dict[str, Json] = {}
        for part in parts:
            graph, beside = part.graph, set(part.beside)
            tensors |= {
                name: self._weight(own) | {"place": "weight"} for name, own in weights_of(graph).items()
            }
            for name in (*graph.inputs, *graph.producers):
                place: Json = {"place": "beside" if name in beside or name in graph.producers else "input"}
                if name in graph.producers and is_view(node := graph.producers[name], graph):
                    source = node.inputs[0]
                    place = {"place": "alias", "alias_of": tensors[source].get("alias_of", source)}
                elif name in offsets:
                    place = {"place": "arena", "offset": offsets[name]}
                tensors[name] = _type(types.get(name, TensorType())) | place
                if name in graph.defaults:
                    tensors[name]["default"] = self._weight(graph.defaults[name])
        return tensors

    def _weight(self, weight: Constant) -> Json:
        data: Json
        if isinstance(source := weight.source, FileRange):
            file = os.path.relpath(source.file.path.resolve(), self.model.files[0].path.parent.resolve())
            data = {"file": file, "offset": source.offset, "size": source.length}
        elif weight.dtype == TensorProto.STRING:
            data = {"strings": list(map(_scalar, weight.proto().string_data))}
        else:
            data = {"base64": _base64(b"".join(weight.chunks()))}
        return _type(TensorType(weight.dtype, weight.shape)) | {"data": data}


def _type(tensor: TensorType) -> Json:
    described = {
        "dtype": TensorProto.DataType.Name(tensor.dtype).lower() if tensor.dtype else None,
        "shape": None if tensor.shape is None else list(map(_formula, tensor.shape)),
    }
    return described | ({"items": list(map(_formula, tensor.items))} if tensor.items else {})


def _formula(dim: Dim) -> Any:
    """A number, the name of a size, or a list of a function and its operands."""

    def of_atom(atom: Atom) -> Any:
        if isinstance(atom, dims.Symbol):
            return atom.name
        return [atom.function, _formula(atom.left), _formula(atom.right)]

    def joined(function: str, parts: list[Any]) -> Any:
        return parts[0] if len(parts) == 1 else [function, *parts]

    if isinstance(dim, int):
        return int(dim)
    terms = ([factor] * (factor != 1 or not atoms) + [*map(of_atom, atoms)] for atoms, factor in dim.terms)
    return joined("add", [joined("mul", factors) for factors in terms])


def _scalar(value: int | float | bytes) -> int | float | str:
    """JSON has no bytes, infinity or NaN."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if math.isfinite(value) else str(value)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
