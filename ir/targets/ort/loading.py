"""What ONNX Runtime makes of a graph at load: it folds constants, merges equal nodes and copies some."""

from __future__ import annotations

from collections.abc import Hashable
from copy import deepcopy
from dataclasses import replace
from typing import NoReturn

from onnx import helper

from eopt.ir.constants import Constant
from eopt.ir.graph import Graph, Model, Node
from eopt.ir.onnx.forms import is_pure
from eopt.ir.targets.quantized import DEQUANTIZE


def folded_tensors(graph: Graph) -> set[str]:
    known = set(graph.constants)
    for node in graph.nodes:
        if node.op.name == "Shape":
            folds = graph.type_of(node.inputs[0]).static_shape is not None
        else:
            folds = known.issuperset(node.reads) and is_pure(node.op, node.inputs, node.outputs)
        if folds and not node.pinned and node.op.name != DEQUANTIZE:
            known.update(node.writes)
    return known.difference(graph.constants)


def merged_and_folded(graph: Graph) -> Graph:
    folded, constants = folded_tensors(graph), dict(graph.constants)
    same: dict[str, str] = {}
    first: dict[Hashable, Node] = {}
    nodes = []
    for written in graph.nodes:
        node = written if same.keys().isdisjoint(written.reads) else written.reading(same)
        twin = first.setdefault((node.op, node.inputs, len(node.outputs)), node)
        if twin is not node and "" not in twin.outputs and _merges(node, graph):
            same.update(zip(node.outputs, twin.outputs, strict=True))
            same.pop("", None)
        elif folded.issuperset(node.writes):
            for name, tensor in zip(node.writes, graph.types_of(node.writes), strict=True):
                constants[name] = Constant(tensor.dtype or 1, (tensor.elements,), _never_read)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes, constants=constants).pruned()


def has_only_a_size(constant: Constant) -> bool:
    return constant.source is _never_read


def _never_read() -> NoReturn:
    raise AssertionError("a tensor that the runtime folds has only a size here")


def _merges(node: Node, graph: Graph) -> bool:
    return is_pure(node.op, node.inputs, node.outputs) and not any(
        name in graph.outputs for name in node.writes
    )


def with_own_dequantizations(graph: Graph) -> Graph:
    """ONNX Runtime always gives each reader of a DequantizeLinear a copy, listed after every other node."""
    copies: list[Node] = []
    renamed: dict[Node, dict[str, str]] = {}
    types = dict(graph.types)
    for node in graph.nodes:
        if node.op.name == DEQUANTIZE:
            for reader in graph.consumers.get(node.outputs[0], [])[1:]:
                copy = renamed.setdefault(reader, {})[node.outputs[0]] = (
                    f"{node.outputs[0]} (copy {len(copies)})"
                )
                types[copy] = graph.type_of(node.outputs[0])
                copies.append(replace(node, outputs=(copy,)))
    if not copies:
        return graph
    nodes = [node.reading(renamed[node]) if node in renamed else node for node in graph.nodes + copies]  # type: ignore[operator]
    return replace(graph, nodes=nodes, types=types)


def with_a_function_left(model: Model) -> Model:
    """Keeps an unused function in place of those that were inlined.

    Only in a model that has one does the runtime spell out operators without a kernel before it fuses.
    """
    if model.functions or not model.had_functions:
        return model
    shell = deepcopy(model.shell)
    shell.functions.add(
        domain="eopt", name="Unused", opset_import=[helper.make_opsetid("", model.opsets.get("", 1))]
    )
    return replace(model, shell=shell)
