"""Two plans for one graph as the branches of an If that tests the sizes of the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from onnx import TensorProto

from eopt.ir.builder import Builder, Computed, declaration
from eopt.ir.graph import Graph, Names, Node, Op, TensorType
from eopt.ir.renaming import renamed
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.targets.tools import GraphTools
from eopt.ir.tiles import TILE_SHELL


@dataclass(frozen=True, kw_only=True)
class Condition(Computed):
    """1 where the sizes of each pair are equal and `volume` is above `small`, and otherwise 0."""

    pairs: tuple[tuple[Dim, Dim], ...]
    volume: Dim
    small: int

    @staticmethod
    def of(pairs: Sequence[tuple[Dim, Dim]], volume: Dim, small: int) -> Dim:
        """A `volume` that is a number tells no inputs apart."""
        volume, small = (1, 0) if isinstance(volume, int) else (volume, small)
        condition = Condition("is_special", 0, pairs=tuple(pairs), volume=volume, small=small)
        return dims.from_atom(replace(condition, estimate=condition.at({})))

    @property
    def operands(self) -> tuple[Dim, ...]:
        return self.volume, *(size for pair in self.pairs for size in pair)

    def at(self, sizes: Mapping[str, int]) -> int:
        are_equal = all(dims.evaluate(left - right, sizes) == 0 for left, right in self.pairs)
        return int(are_equal and dims.evaluate(self.volume, sizes) > self.small)

    def write(self, builder: Builder) -> str:
        """As a bool."""
        is_large = builder.arithmetic("Less", builder.ints(self.small), builder.size(self.volume))
        tests = (builder.arithmetic("Equal", *map(builder.size, pair)) for pair in self.pairs)
        return reduce(lambda a, b: builder.add("And", [a, b], builder.types[a]), tests, is_large)


def can_version(graph: Graph, tools: GraphTools) -> bool:
    return tools.can_branch(graph) and not any(node.op.graphs for node in graph.nodes)


def versioned(
    condition: Dim, inputs: Mapping[str, TensorType], special: Graph, general: Graph, tools: GraphTools
) -> Graph:
    """`inputs` has the types from which the condition takes its sizes."""
    names = tools.names_beside(special)
    names.reserve(general)
    held = {name: value for part in special.walk() for name, value in part.constants.items()}
    shared = {
        name for part in general.walk() for name, own in part.constants.items() if held.get(name) is own
    }
    own = {name for part in general.walk() for name in part.defined} - shared - {*general.inputs}
    branches = {
        "then_branch": _branch(special, {name: names.fresh(f"{name}_special") for name in special.outputs}),
        "else_branch": _branch(general, _fresh(own, names)),
    }
    ends = {
        name: info for name, info in general.declared.items() if name in (*general.inputs, *general.outputs)
    }
    builder = Builder(replace(general, constants={}, declared=ends), names, tools.opset)
    builder.ask(inputs)
    builder.types[test := builder.size(condition)] = TensorType(TensorProto.BOOL, (1,), (condition,))
    builder.nodes.append(Node(Op.of("If", **branches), (test,), general.outputs))
    return builder.graph()


def _fresh(taken: set[str], names: Names) -> dict[str, str]:
    return {name: names.fresh(f"{name}_general") for name in sorted(taken)}


def _branch(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The runtime would hold an output to the shape that the file declares for it, which may be stale."""
    inner = {name: info for name, info in graph.declared.items() if name not in graph.inputs}
    ends = {name: declaration(name, graph.type_of(name)) for name in graph.outputs}
    return renamed(names, replace(graph, inputs=(), defaults={}, declared=inner | ends, shell=TILE_SHELL))
