"""Changes to what a model takes and gives, which a user asks for by name."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from eopt.ir.errors import OptionError, unknown_name
from eopt.ir.graph import Graph, Model


def with_outputs(graph: Graph, outputs: Sequence[str]) -> Graph:
    """Only what these tensors need. Inputs stay, apart from weights that were listed as inputs."""
    if not outputs:
        raise OptionError("no output is named; a model needs at least one")
    known = dict.fromkeys([*graph.outputs, *graph.inputs, *graph.producers, *graph.constants])
    for name in outputs:
        if name not in known:
            raise unknown_name("tensor", name, known)
        if name not in graph.declared and not graph.type_of(name).dtype:
            raise OptionError(f"{name!r} cannot be an output, as its type is unknown")
    cut = replace(graph, outputs=tuple(outputs)).pruned()
    dead = {name for name in graph.defaults if name not in cut.consumers and name not in outputs}
    defaults = {name: value for name, value in graph.defaults.items() if name not in dead}
    return replace(cut, inputs=tuple(name for name in graph.inputs if name not in dead), defaults=defaults)


def with_input_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    graph, declared = model.graph, dict(model.graph.declared)
    for name, shape in shapes.items():
        if name not in graph.inputs:
            raise unknown_name("input", name, graph.inputs)
        info = declared[name] = copy.deepcopy(declared[name])
        tensor = info.type.tensor_type
        if not info.type.HasField("tensor_type"):
            raise OptionError(f"the input {name!r} is no tensor, so it has no shape to fix")
        if tensor.HasField("shape") and len(tensor.shape.dim) != len(shape):
            raise OptionError(f"the input {name!r} has {len(tensor.shape.dim)} axes, not {len(shape)}")
        for axis, (dim, size) in enumerate(zip(tensor.shape.dim, shape, strict=False)):
            if dim.dim_value > 0 and dim.dim_value != size:
                raise OptionError(
                    f"axis {axis} of the input {name!r} is fixed at {dim.dim_value}, not {size}"
                )
        tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=[{"dim_value": size} for size in shape]))
    return replace(model, graph=replace(graph, declared=declared))


def with_static_outputs(graph: Graph) -> Graph:
    """Declares the output sizes that became static when inputs were fixed."""
    declared = dict(graph.declared)
    for name in graph.outputs:
        if name in declared and (shape := graph.type_of(name).shape):
            info = declared[name] = copy.deepcopy(declared[name])
            if len(info.type.tensor_type.shape.dim) == len(shape):
                for dim, size in zip(info.type.tensor_type.shape.dim, shape, strict=True):
                    if isinstance(size, int):
                        dim.dim_value = size
    return replace(graph, declared=declared)
