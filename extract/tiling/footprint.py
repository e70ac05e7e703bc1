"""The memory that a region's nodes take, as a formula in the sizes that the graph can evaluate."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from eopt.extract.tiling.cuts import Piece
from eopt.extract.tiling.region import Region
from eopt.extract.tuning import SIZE_TERMS
from eopt.ir.builder import Sources, resized
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.liveness import Liveness
from eopt.ir.ops.records import workspace_of
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.targets.target import Target
from eopt.ir.targets.widening import Widening, widening_of

# The symbolic sizes that some bytes are proportional to.
Factors: TypeAlias = tuple[Dim, ...]


def unit_bytes(region: Region, liveness: Liveness, target: Target) -> Dim:
    """For one unit of the tiled axis, and at least 1. `liveness` is that of the region's nodes, untiled.

    Which step is the peak depends on the sizes. So tensors that grow alike count at the peak of their own.
    """
    pieces = {name: (name, cut) for name, cut in region.steps}
    sources, steps = Sources(region.sources), len(liveness.graph.nodes)
    live: dict[Factors, NDArray[np.float64]] = defaultdict(lambda: np.zeros(steps))

    def spellable(factors: Iterable[Dim]) -> Factors:
        symbolic = (dim for dim in factors if not isinstance(dim, int) and dims.estimate(dim) > 0)
        return tuple(sorted(filter(sources.can_compute_with, symbolic), key=str))

    by_shape: dict[tuple[object, ...], Factors] = {}
    for buffer in (buffer for buffer in liveness.buffers if buffer.name in pieces):
        if (key := (region.graph.type_of(buffer.name), pieces[buffer.name][1])) not in by_shape:
            by_shape[key] = spellable(_one_unit(region, pieces[buffer.name]).shape or ())
        live[by_shape[key]][buffer.start : buffer.end] += float(buffer.size)
    widening = widening_of(liveness.graph, target)
    for step, size in liveness.inside.items():
        live[spellable(_workspace_factors(region, liveness.graph.nodes[step], widening))][step] += float(size)
    peaks = {factors: profile.max() / dims.estimate(region.units) for factors, profile in live.items()}
    largest = [dims.product(f) * _ratio(peaks[f], f) for f in sorted(peaks, key=lambda f: -peaks[f])]
    return dims.total(largest[:SIZE_TERMS]) + 1


def _ratio(size: float, factors: Factors) -> int:
    return math.ceil(size / math.prod(map(dims.estimate, factors)))


def _one_unit(region: Region, piece: Piece) -> TensorType:
    name, cut = piece
    return resized(region.graph.type_of(name), cut.axis, region.steps[piece] * cut.outer)


def _workspace_factors(region: Region, node: Node, widening: Widening) -> list[Dim]:
    """A record gives a workspace only as a number, so this doubles each size and sees how that grows."""
    slicing = region.members[node]
    names, count = (*node.inputs, *node.outputs), len(node.inputs)
    cuts = *slicing.operands[:count], *slicing.results
    types = [
        _one_unit(region, (name, cut)) if cut and (name, cut) in region.steps else region.graph.type_of(name)
        for name, cut in zip(names, cuts, strict=True)
    ]

    def workspace(doubled: Dim | None) -> int:
        grown = [
            replace(t, shape=t.shape and tuple(d * (1 + (d == doubled)) for d in t.shape)) for t in types
        ]
        if node in widening.nodes:
            return max(
                widening.workspace(node, Graph((), (), (), types=dict(zip(names, grown, strict=True)))), 1
            )
        return max(workspace_of(node.op, tuple(grown[:count]), tuple(grown[count:])), 1)

    plain = workspace(None)
    symbolic = dict.fromkeys(dim for t in types for dim in t.shape or () if not isinstance(dim, int))
    return [dim for dim in symbolic for _ in range(round(math.log2(workspace(dim) / plain)))]
