"""Types at other sizes than those that inference estimated them at."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from eopt.ir.graph import Graph, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


@dataclass(frozen=True, eq=False)
class SizePoint:
    """A size for each symbol. Those that it leaves out stay at their estimates."""

    sizes: Mapping[str, int]
    _values: dict[Dim, int] = field(default_factory=dict, repr=False)
    _types: dict[TensorType, TensorType] = field(default_factory=dict, repr=False)

    def value(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._values:
            self._values[dim] = dims.evaluate(dim, self.sizes)
        return self._values[dim]

    def typed(self, tensor: TensorType) -> TensorType:
        if (known := self._types.get(tensor)) is None:
            shape = tensor.shape and tuple([max(self.value(dim), 0) for dim in tensor.shape])
            items = tensor.items and tuple(map(self.value, tensor.items))
            is_static = shape == tensor.shape and items == tensor.items
            known = self._types[tensor] = tensor if is_static else replace(tensor, shape=shape, items=items)
        return known

    def types(self, tensors: Iterable[TensorType]) -> tuple[TensorType, ...]:
        return tuple(map(self.typed, tensors))

    def graph(self, graph: Graph) -> Graph:
        """Fit for measuring only: its types hold at no other size."""
        types = {name: self.typed(tensor) for name, tensor in graph.types.items()}
        return replace(graph, nodes=[node.with_graphs(self.graph) for node in graph.nodes], types=types)
