"""Lets an input that fits under the level skip the Loop, with its slices and joins: an If runs it untiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx import TensorProto

from eopt.extract.tiling.region import Region
from eopt.ir.builder import Builder
from eopt.ir.graph import Graph, Node, Op, TensorType
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def write_skipping(
    builder: Builder,
    region: Region,
    unit_bytes: Dim,
    level: int,
    write_loop: Callable[[Builder, Sequence[str]], None],
    shares_sizes: bool,
) -> None:
    """`write_loop` gets the builder of its branch, and the names to give the region's outputs there.

    Sizes that a Loop shares with others take fewer nodes, but are computed even if it is skipped.
    """
    results = region.results
    is_larger = dims.maximum(dims.minimum(region.units * unit_bytes - level, 1), 0)
    sides = builder.ints(level), builder.scaled(builder.size(region.units), unit_bytes)
    condition = builder.add("Less", sides, TensorType(TensorProto.BOOL, (1,), (is_larger,)))

    tiled, inner = (
        _branch(builder, region, shares_sizes),
        [builder.names.fresh(f"{n}_tiled") for n in results],
    )
    write_loop(tiled, inner)
    branches = {"then_branch": _finished(tiled, inner), "else_branch": _untiled(builder, region)}
    builder.nodes.append(Node(Op.of("If", **branches), (condition,), tuple(results)))
    for name in results:
        if name not in builder.declared:
            builder.declare(name)


def _untiled(outer: Builder, region: Region) -> Graph:
    branch, copies = _branch(outer, region), dict[str, str]()
    for node in (*region.companions, *region.members):
        branch.nodes.append(replace(branch.copy_of(node, copies, "whole"), notes=b""))
    results = [copies[name] for name in region.results]
    for name, copy in copies.items():
        if name in region.graph.declared or copy in results:
            branch.declare(copy)
    return _finished(branch, results)


def _branch(outer: Builder, region: Region, shares_sizes: bool = True) -> Builder:
    branch = Builder(region.empty_subgraph(), outer.names, outer.opset, outer if shares_sizes else None)
    branch.ask(region.sources)
    return branch


def _finished(branch: Builder, results: Sequence[str]) -> Graph:
    return replace(branch.graph(), outputs=tuple(results)).pruned()
