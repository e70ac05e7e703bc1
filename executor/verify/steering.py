"""Inputs that may reach a loop or a branch which the usual ones miss."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from eopt.executor.inputs.axes import MAX_GUESSES, Sizes
from eopt.executor.inputs.samples import Sample, Sampler
from eopt.executor.room import largest_step, room_bytes
from eopt.executor.verify.coverage import Subgraph
from eopt.executor.verify.trips import DEARER, LARGEST_TRIED, Trips
from eopt.ir.errors import OptionError
from eopt.ir.graph import Model
from eopt.ir.ops import traits
from eopt.ir.tiles import tile_graphs

_NODES_TRACED = 200
_VARIANTS_TRIED = 3

_USUAL_VALUES = 0, 1, -1, 5, 100, -100
_SMALL_SIZES = 1, 32


def towards(
    goal: Subgraph, trips: Trips, sampler: Sampler, base: Sample, seed: int, original: Model
) -> Iterator[Sample]:
    """Variants of `base`, which the original accepts."""

    def fits(sizes: Sizes) -> bool:
        """Whether this machine can run the model at these sizes."""
        return 2 * largest_step(original.graph, sizes) < room_bytes()

    def resized(changed: Sizes) -> Iterator[Sample]:
        most = DEARER * math.prod(max(size, 1) for size in (base.sizes | changed).values())
        choices = [
            c for c in sampler.axes.around(base.sizes, changed) if math.prod(c.values()) <= most and fits(c)
        ]
        # Switches and rates stay as they are, since they may have led into the graph around the goal.
        lone = {name: value for name, value in base.feeds.items() if sampler.is_fixed_number(name)}
        with suppress(OptionError):  # an input that cannot be made up
            for sample in itertools.islice(sampler.candidates(choices, seed), _VARIANTS_TRIED):
                yield Sample({**sample.feeds, **lone}, sample.sizes)

    if trips.count(goal.node, goal.holder) is not None:
        for sizes in trips.several(goal.node, goal.holder, base.sizes):
            yield from resized(sizes)
        return
    if tile_graphs(goal.node):  # the branch for inputs that are too small to tile
        for size in _SMALL_SIZES:
            yield from resized({axis: min(size, now) for axis, now in base.sizes.items()})
        return
    by_value, by_shape, numbers = _deciders(goal, trips.model)
    near = [number + step for number in numbers for step in (0, 1, -1)]
    fed = [name for name in sorted(by_value) if isinstance(base.feeds.get(name), np.ndarray)]
    fed = [name for name in fed if base.feeds[name].dtype.kind in "biuf"][:MAX_GUESSES]
    for value in dict.fromkeys([*near[:MAX_GUESSES], *_USUAL_VALUES]):
        for names in dict.fromkeys([*((name,) for name in fed), tuple(fed)]) if fed else ():
            with np.errstate(all="ignore"):
                filled = {n: np.full(base.feeds[n].shape, value).astype(base.feeds[n].dtype) for n in names}
            yield Sample({**base.feeds, **filled}, base.sizes)
    lengths = [int(number) for number in near if 0 <= number < LARGEST_TRIED][:MAX_GUESSES]
    largest = max(base.sizes.values(), default=1)
    for size in dict.fromkeys([*lengths, 2 * largest + 1, 4 * largest + 3]):
        for axis in sampler.axes.of(by_shape | by_value)[:MAX_GUESSES]:
            yield from resized({axis: size})


def _deciders(goal: Subgraph, model: Model) -> tuple[set[str], set[str], list[float]]:
    """The inputs whose values and whose shapes a node's course depends on, and the numbers on the way."""
    graphs = list(model.graph.walk())
    producers = {name: node for graph in graphs for name, node in graph.producers.items()}
    constants = {name: value for graph in graphs for name, value in graph.constants.items()}
    owners = {
        n: node for graph in graphs for node in graph.nodes for body in node.op.graphs for n in body.inputs
    }
    start = [*goal.node.inputs, *goal.body.outputs[:1]] if goal.node.op.kind != "If" else goal.node.inputs
    reached = [(name, True) for name in start]
    numbers: list[float] = []
    for name, is_value in reached:  # it grows as it is read, so the nearest numbers come first
        if (value := constants.get(name)) and value.size == 1 and value.array().dtype.kind in "iuf":
            numbers += [number] if np.isfinite(number := value.array().item()) else []
        if (node := producers.get(name) or owners.get(name)) and len(reached) < _NODES_TRACED:
            onward = ((read, is_value and node.op.kind not in traits.READS_SHAPE) for read in node.reads)
            reached += [entry for entry in onward if entry not in reached]
    inputs = set(model.graph.inputs)
    by_value, by_shape = (
        {n for n, is_value in reached if is_value == kind} & inputs for kind in (True, False)
    )
    return by_value, by_shape, numbers
