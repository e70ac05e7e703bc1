"""Copies of subgraphs under other names, as tensor names are unique across a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from eopt.ir.graph import Graph, Names


def with_fresh_names(graph: Graph, names: Names) -> Graph:
    own = sorted(name for part in graph.walk() for name in part.defined)
    return renamed({name: names.fresh(name) for name in own}, graph)


def renamed(names: Mapping[str, str], graph: Graph) -> Graph:
    def new(name: str) -> str:
        return names.get(name, name)

    declared = {
        new(name): type(info)(name=new(name), type=info.type) for name, info in graph.declared.items()
    }
    nodes = [
        replace(
            node.with_graphs(partial(renamed, names)),
            inputs=tuple(map(new, node.inputs)),
            outputs=tuple(map(new, node.outputs)),
        )
        for node in graph.nodes
    ]
    return replace(
        graph,
        inputs=tuple(map(new, graph.inputs)),
        outputs=tuple(map(new, graph.outputs)),
        nodes=nodes,
        constants={new(name): value for name, value in graph.constants.items()},
        types={**graph.types, **{new(name): tensor for name, tensor in graph.types.items()}},
        declared=declared,
    )
