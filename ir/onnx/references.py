"""Keeps true the parts of a model that name its tensors, or drops them with a warning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial

from onnx import NodeProto, TensorAnnotation

from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Model, Node


def with_true_references(result: Model, original: Model, warn: Callable[[str], None]) -> Model:
    """A tensor that keeps its name keeps its value, so a reference is true for as long as its name lasts."""
    mend = partial(_Mender(result, original).graph, outer=frozenset())
    functions = [replace(function, body=mend(function.body)) for function in result.functions]
    mended = replace(result, graph=mend(result.graph), functions=functions)
    for what, named in (("quantization annotation", _annotated), ("sharding spec", _sharded)):
        if lost := sorted({*named(original)} - {*named(mended)}):
            more = f" and of {len(lost) - 1} more" * (len(lost) > 1)
            warn(f"the {what} of {lost[0]!r}{more} was dropped, as what it described was optimized away")
    if result.shell.training_info:
        warn("training_info was dropped: the weights that it updates are constants to eopt")
        mended = replace(mended, shell=deepcopy(result.shell))
        del mended.shell.training_info[:]
    return mended


class _Mender:
    def __init__(self, result: Model, original: Model) -> None:
        self._result, self._original = result, original

    @cached_property
    def _spare(self) -> dict[str, Constant]:
        """The constants that were pruned, as the scale of an annotation is: no node reads it."""
        in_use = {name for graph in self._result.walk() for name in graph.defined}
        return {
            n: c for graph in self._original.walk() for n, c in graph.constants.items() if n not in in_use
        }

    def graph(self, graph: Graph, outer: frozenset[str]) -> Graph:
        if not any(
            part.shell.quantization_annotation or any(map(_specs, part.nodes)) for part in graph.walk()
        ):
            return graph
        visible, spare = outer.union(graph.defined), self._spare

        def holds(annotation: TensorAnnotation) -> bool:
            names = _parameters(annotation)
            return annotation.tensor_name in visible and all(
                name in visible or name in spare for name in names
            )

        shell, kept = deepcopy(graph.shell), list(filter(holds, graph.shell.quantization_annotation))
        del shell.quantization_annotation[:]
        shell.quantization_annotation.extend(kept)
        restored = {name: spare[name] for one in kept for name in _parameters(one) if name not in visible}
        visible = visible.union(restored)
        nodes = [
            _with_own_specs(node).with_graphs(lambda body: self.graph(body, visible)) for node in graph.nodes
        ]
        return replace(graph, nodes=nodes, constants={**graph.constants, **restored}, shell=shell)


def _parameters(annotation: TensorAnnotation) -> list[str]:
    return [entry.value for entry in annotation.quant_parameter_tensor_names]


def _specs(node: Node) -> list[str]:
    configurations = NodeProto.FromString(node.notes).device_configurations if node.notes else ()
    return [spec.tensor_name for configuration in configurations for spec in configuration.sharding_spec]


def _with_own_specs(node: Node) -> Node:
    own = {*node.inputs, *node.outputs}
    if own.issuperset(_specs(node)):
        return node
    notes = NodeProto.FromString(node.notes)
    for configuration in notes.device_configurations:
        kept = [deepcopy(spec) for spec in configuration.sharding_spec if spec.tensor_name in own]
        del configuration.sharding_spec[:]
        configuration.sharding_spec.extend(kept)
    return replace(node, notes=notes.SerializeToString())


def _annotated(model: Model) -> Iterator[str]:
    return (one.tensor_name for graph in model.walk() for one in graph.shell.quantization_annotation)


def _sharded(model: Model) -> Iterator[str]:
    return (name for graph in model.walk() for node in graph.nodes for name in _specs(node))
