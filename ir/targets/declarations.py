"""Mends the shapes that ONNX Runtime would read or infer for inner tensors.

It gives a freed buffer to the next tensor of the same declared or inferred shape. A false equality
may do no harm in the order of the input, and fail the run in another.
"""

from __future__ import annotations

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace

from onnx import ValueInfoProto

from eopt.ir.builder import declaration
from eopt.ir.constants import ints
from eopt.ir.graph import Graph, Names, TensorType
from eopt.ir.onnx.schemas import NEGATIVE_AXES_SINCE
from eopt.ir.shapes.dims import Dim, Symbol, estimate, symbols, terms
from eopt.ir.shapes.dims.calls import evaluate

# At this opset, onnx infers that a sliced axis keeps its symbolic size.
_OPSET_OF_FALSE_SLICES = 10


def size_names(graph: Graph) -> Names:
    infos = (info for part in graph.walk() for info in part.declared.values())
    return Names(dim.dim_param for info in infos for dim in info.type.tensor_type.shape.dim)


def corrected(graph: Graph, input_dims: Collection[str]) -> Graph:
    """Without the declarations that inference refutes, and with one name for one size."""
    return _Corrector(size_names(graph), input_dims).graph(graph)


class _Corrector:
    def __init__(self, taken: Names, input_dims: Collection[str]) -> None:
        self._taken, self._input_dims = taken, input_dims
        self._spare = {name: 256 * (index + 3) for index, name in enumerate(input_dims)}
        self._names: dict[str, dict[int, str]] = {}  # for each name in the file, a name for each size

    def graph(self, graph: Graph) -> Graph:
        ends, declared = {*graph.inputs, *graph.outputs}, dict(graph.declared)
        for name in filter(declared.__contains__, graph.inputs):
            self._renamed(declared[name], graph.type_of(name))  # inputs have the first claim to a name
        for name, info in graph.declared.items():
            if name in ends:
                continue
            if self._is_stale(info, graph.type_of(name)):
                del declared[name]
            else:
                declared[name] = self._renamed(info, graph.type_of(name))
        return replace(graph, nodes=[node.with_graphs(self.graph) for node in graph.nodes], declared=declared)

    def _is_stale(self, info: ValueInfoProto, proven: TensorType) -> bool:
        if proven.shape is None or not info.type.tensor_type.HasField("shape"):
            return False
        said = info.type.tensor_type.shape.dim
        return len(said) != len(proven.shape) or any(
            dim.HasField("dim_value") and self._can_differ(size, dim.dim_value)
            for dim, size in zip(said, proven.shape, strict=True)
        )

    def _can_differ(self, size: Dim, said: int) -> bool:
        is_polynomial = all(isinstance(atom, Symbol) for atoms in terms(size) for atom in atoms)
        return self._follows_inputs(size) and (size if is_polynomial else estimate(size)) != said

    def _follows_inputs(self, size: Dim) -> bool:
        return all(symbol.name in self._input_dims for symbol in symbols(size))

    def _renamed(self, info: ValueInfoProto, proven: TensorType) -> ValueInfoProto:
        """Dropping a false name would not do, as the runtime may infer it again."""
        for axis, (dim, size) in enumerate(
            zip(info.type.tensor_type.shape.dim, proven.shape or (), strict=False)
        ):
            if (said := dim.dim_param) and self._follows_inputs(size):
                # At sizes of 0 and 1 too many are alike.
                apart = {s.name: self._spare[s.name] for s in symbols(size) if s.estimate < 2}
                names = self._names.setdefault(said, {(value := evaluate(size, apart)): said})
                if value not in names:
                    names[value] = self._taken.fresh(said)
                if names[value] != said:
                    info = deepcopy(info)
                    info.type.tensor_type.shape.dim[axis].dim_param = names[value]
        return info


def with_slices_declared(graph: Graph, opset: int) -> Graph:
    """Declares the slices that the runtime would take for their operands."""
    if opset != _OPSET_OF_FALSE_SLICES:
        return graph
    pairs = ((node.inputs[0], node.outputs[0]) for node in graph.nodes if node.op.kind == "Slice")
    slices = {
        part: declaration(part, tensor)
        for whole, part in pairs
        if (tensor := graph.type_of(part)).shape and graph.type_of(whole).static_shape is None
    }
    nodes = [node.with_graphs(lambda body: with_slices_declared(body, opset)) for node in graph.nodes]
    return replace(graph, nodes=nodes, declared=slices | dict(graph.declared))


def with_axes_from_front(graph: Graph, opset: int, names: Names) -> Graph:
    """In early opsets the runtime accepts negative and unsorted axes, but infers false shapes from them."""
    if opset >= NEGATIVE_AXES_SINCE:
        return graph
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        if node.op.kind in ("Squeeze", "Unsqueeze") and any(node.inputs[1:]):
            longer = graph.type_of(node.inputs[0] if node.op.kind == "Squeeze" else node.outputs[0]).shape
            axes = [axis for axis in graph.type_of(node.inputs[1]).items or () if isinstance(axis, int)]
            if longer and axes != (plain := sorted(axis % len(longer) for axis in axes)):
                constants[name := names.fresh("axes")] = ints(plain)
                node = replace(node, inputs=(node.inputs[0], name))
        nodes.append(node.with_graphs(lambda body: with_axes_from_front(body, opset, names)))
    return replace(graph, nodes=nodes, constants=constants).pruned()
