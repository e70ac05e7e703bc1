"""Makes an output a slice of itself. The planner then drops the work that fed only the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx import TensorShapeProto, ValueInfoProto

from eopt.ir.builder import Builder, declaration
from eopt.ir.constants import ints
from eopt.ir.errors import OptionError, unknown_name
from eopt.ir.graph import UNKNOWN, Attribute, Graph, Model, Names, Node, Op, TensorType
from eopt.ir.indices import Index, by_axis
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.site import LARGEST_SIZE
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import declared_shape
from eopt.ir.targets.declarations import size_names

_STEPS_SINCE = 10
_Items = Sequence[tuple[int, int | slice | None]]


def with_slices(model: Model, slices: Mapping[str, Index], inference: Inference) -> Graph:
    graph, slicer = model.graph, _Slicer(model.names(), model.opsets.get("", 0), inference)
    for name, index in slices.items():
        if name not in graph.outputs:
            raise unknown_name("output", name, graph.outputs)
        if name not in graph.producers:
            raise OptionError(f"the output {name!r} is an input or a constant, so it cannot be sliced")
        shape: Sequence[object] | None = graph.type_of(name).shape
        if (shape := declared_shape(graph.declared.get(name)) if shape is None else shape) is None:
            raise OptionError(f"the output {name!r} cannot be sliced, as its number of axes is unknown")
        items = [(axis, item) for axis, item in by_axis(name, index, len(shape)) if not _takes_all(item)]
        for axis, item in items:
            if isinstance(item, int) and isinstance(size := shape[axis], int) and not -size <= item < size:
                raise OptionError(
                    f"axis {axis} of the output {name!r} has {size} elements, so no number {item}"
                )
            if isinstance(item, slice) and item.step and slicer.opset < _STEPS_SINCE:
                raise OptionError(f"a slice with a step needs --opset {_STEPS_SINCE} or newer")
        if items:
            sliced = slicer.sliced(graph, name, items)
            declared = _declared(name, graph, sliced.type_of(name), items, len(shape))
            graph = replace(sliced, declared={**sliced.declared, name: declared})
    return graph


def _takes_all(item: int | slice | None) -> bool:
    return item in (slice(None), slice(0, None))


def _has_one_rank(choice: Node, result: str) -> bool:
    """Otherwise a branch may lack the sliced axis, and the runtime would not load the model."""
    position = choice.outputs.index(result)
    shapes = [branch.type_of(branch.outputs[position]).shape for branch in choice.op.graphs]
    return None not in shapes and len({len(shape or ()) for shape in shapes}) == 1


class _Slicer:
    def __init__(self, names: Names, opset: int, inference: Inference) -> None:
        self._names, self.opset, self._inference = names, opset, inference

    def sliced(self, graph: Graph, name: str, items: _Items) -> Graph:
        """The slice keeps the tensor's name. Behind an If it goes into the branches, where the work is."""
        builder, source = Builder(graph, self._names, self.opset), graph.producers[name]
        builder.types[whole := self._names.fresh(f"{name}_whole")] = graph.type_of(name)
        builder.declared.pop(name, None)
        part = self._append(builder, whole, items)
        builder.types[name] = builder.types[part]
        if source.op.kind == "If" and name not in graph.consumers and _has_one_rank(source, name):
            inside = partial(self._sliced_result, position=source.outputs.index(name), items=items)
            builder.nodes = [node.with_graphs(inside) if node is source else node for node in graph.nodes]
        else:
            added = [node.renamed({part: name}) for node in builder.nodes]
            builder.nodes = [*(node.renamed({name: whole}) for node in graph.nodes), *added]
        return builder.graph().pruned()

    def _sliced_result(self, branch: Graph, position: int, items: _Items) -> Graph:
        builder, outputs = Builder(branch, self._names, self.opset), list(branch.outputs)
        builder.nodes += branch.nodes
        outputs[position] = self._append(builder, outputs[position], items)
        builder.declare(outputs[position])
        return replace(builder.graph(), outputs=tuple(outputs))

    def _append(self, builder: Builder, name: str, items: _Items) -> str:
        """From the last axis to the first, so that the others keep their numbers."""
        for axis, item in reversed(items):
            if item is None:
                name = self._node(builder, "Unsqueeze", name, [axis])
            elif isinstance(item, int):
                name = self._node(builder, "Gather", name, item, axis=axis)
            else:
                for start, end, step in _bounds(item):
                    steps = [[step]] * (step != 1)
                    name = self._node(builder, "Slice", name, [start], [end], [axis], *steps)
        return name

    def _node(
        self, builder: Builder, kind: str, data: str, *values: int | list[int], **given: Attribute
    ) -> str:
        operands, result = [data], self._names.fresh(kind.lower())
        for value in map(ints, values):
            operands.append(builder.constant(value, "index"))
            builder.types[operands[-1]] = self._inference.constant(value)
        op, types = canonical(Op.of(kind, **given)), [builder.types.get(name, UNKNOWN) for name in operands]
        [builder.types[result]] = self._inference.node(op, types, [True]) or [TensorType(types[0].dtype)]
        builder.nodes.append(Node(op, tuple(operands), (result,)))
        return result


def _bounds(item: slice) -> list[tuple[int, int, int]]:
    """The start, end and step of each Slice node."""
    start, stop, step = item.start, item.stop, item.step or 1
    if step > 0:
        return [(start or 0, LARGEST_SIZE if stop is None else stop, step)]
    if start is None or start >= -1:
        return [(-1 if start is None else start, -LARGEST_SIZE if stop is None else stop, step)]
    # From before the front, NumPy takes nothing and Slice the first element. On the reversed axis they agree.
    return [(-1, -LARGEST_SIZE, -1), (~start, LARGEST_SIZE if stop is None else ~stop, -step)]


def _declared(name: str, graph: Graph, result: TensorType, items: _Items, rank: int) -> ValueInfoProto:
    """The first or last element is declared as 1. Clients go by that, and only an empty axis has none."""
    info = ValueInfoProto()
    info.CopyFrom(graph.declared.get(name) or declaration(name, graph.type_of(name)))
    said, taken = info.type.tensor_type.shape.dim, size_names(graph)
    sizes = list(said) if len(said) == rank else [TensorShapeProto.Dimension()] * rank
    for axis, item in reversed(items):
        is_single = item is None or item in (slice(-1, None), slice(1), slice(0, 1))
        size = {"dim_value": 1} if is_single else {"dim_param": taken.fresh(f"{name}_slice")}
        sizes[axis : axis + (item is not None)] = [TensorShapeProto.Dimension(**size)] * (
            not isinstance(item, int)
        )
    proven = result.shape or [None] * len(sizes)
    dims = [
        {"dim_value": new} if isinstance(new, int) else old for old, new in zip(sizes, proven, strict=True)
    ]
    info.type.tensor_type.shape.CopyFrom(TensorShapeProto(dim=dims))
    return info
