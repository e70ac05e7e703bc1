"""The range of each input axis: one size at which memory counts, and several at which speed does."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import geometric_mean

from eopt.cost_models.meter import Meter
from eopt.ir.arguments import Bounds
from eopt.ir.graph import Graph, Model
from eopt.ir.liveness import runs_of
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Symbol
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.facts import SizeFacts
from eopt.ir.shapes.points import SizePoint
from eopt.sizes.axis_roles import AxisRole, axis_roles, caches_of
from eopt.sizes.derived import derived_axes
from eopt.sizes.positions import position_limits

# An unset axis grows until the model's tensors take this many times the rest of its process.
_OUTWEIGH = 2.25
# Past this many axes, those of one role change together, which bounds the sizes to price.
_MOST_AXES = 4
# The order in which unset axes grow. Lengths come first, as attention grows with their square.
_GROWTH = (
    (AxisRole.SEQUENCE, AxisRole.SIGNAL, AxisRole.IMAGE_SIDE, AxisRole.SET),
    (AxisRole.CACHE,),
    (AxisRole.BATCH,),
)


@dataclass(frozen=True)
class AxisRange:
    """`symbols` are those that one name stands for. The `planned` size `is_assumed` if nobody gave it."""

    symbols: tuple[str, ...]
    role: AxisRole
    low: int
    planned: int
    high: int
    is_assumed: bool

    @property
    def between(self) -> int:
        """Halfway from `low` to `planned`, by ratio. For a batch, a power of two, as most batches are."""
        size = math.isqrt(max(self.low, 1) * self.planned)
        return max(1 << size.bit_length() >> 1, self.low) if self.role is AxisRole.BATCH else size


@dataclass(frozen=True)
class SizeRanges:
    """`axes` go by the names that a user gives them. `samples` have sizes by symbol, from real inputs."""

    graph: Graph
    axes: Mapping[str, AxisRange]
    derived: Mapping[str, Dim]
    samples: Sequence[Mapping[str, int]] = ()

    @staticmethod
    def of(
        model: Model,
        inference: Inference,
        given: Bounds,
        observed: Sequence[Mapping[str, tuple[int, ...]]],
    ) -> SizeRanges:
        """Each axis is planned at the size that inference took. `observed` has the shapes in sample runs."""
        samples = [_sizes_in(shapes, model.graph) for shapes in observed] if len(observed) > 1 else []
        graph, inputs, axes = model.graph, inference.inputs, dict[str, AxisRange]()
        names = {symbol: symbol if symbol in given else flag for symbol, flag in inputs.flags.items()}
        lows = {s: low for s, name in names.items() if name in given and (low := given[name][0]) is not None}
        caches = caches_of(graph, names)
        derived, unset = derived_axes(model, inference, caches, lows), set(inputs.unset)
        roles = axis_roles(graph, {s: flag for s, flag in inputs.flags.items() if s not in derived}, caches)
        limits = position_limits(graph, roles)
        for symbol, role in roles.items():
            name, planned = names[symbol], inputs.estimates[symbol]
            if symbol in lows:
                low, high = lows[symbol], planned
            elif seen := [sample[symbol] for sample in samples if symbol in sample and name not in given]:
                low, high = min(seen), max(seen)
            else:
                (low, high), least = role.value or (planned, planned), inference.learned.least.get(symbol, 0)
                high = limits.get(symbol, high) - (role is AxisRole.CACHE)  # it leaves room for a new token
                low, high = max(low, least), max(high, least)
            if is_assumed := symbol in unset:
                planned = min(planned, high)
            symbols = (*axes[name].symbols, symbol) if name in axes else (symbol,)
            axes[name] = AxisRange(symbols, role, min(low, planned), planned, max(high, planned), is_assumed)
        return SizeRanges(graph, axes, derived, samples)

    @property
    def planned(self) -> dict[str, int]:
        return {name: axis.planned for name, axis in self.axes.items()}

    def by_symbol(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """For every input axis, from a size for each of `axes`."""
        free = {symbol: sizes[name] for name, axis in self.axes.items() for symbol in axis.symbols}
        return free | {symbol: max(dims.evaluate(size, free), 0) for symbol, size in self.derived.items()}

    def grown(self, meter: Meter) -> SizeRanges:
        """With the unset axes large enough for half a batch's tensors to outweigh the rest of the process.

        Below that there is little to save, and above it a Loop's tiles keep their level by themselves. With
        half, a plan that only splits the batch falls short wherever a single item is large.
        """
        unset = {name: axis for name, axis in self.axes.items() if axis.is_assumed and axis.role.value}
        if not unset:
            return self
        weights = sum(value.nbytes for part in self.graph.walk() for value in part.constants.values())
        enough = _OUTWEIGH * (weights + meter.target.process_bytes)
        # Tiles along an axis can only be planned where it has two units.
        sizes = self.planned | {n: max(a.low, min(a.high, 2 * bool(a.low))) for n, a in unset.items()}
        batches = {name: axis for name, axis in unset.items() if axis.role is AxisRole.BATCH}
        sizes |= {name: axis.low for name, axis in batches.items()}
        has_tokens = any(axis.role is AxisRole.SEQUENCE for axis in self.axes.values())

        run_at = runs_of(self.graph, meter.target)

        def working(sizes: Mapping[str, int]) -> int:
            run = run_at(self.point(self.by_symbol(sizes)))
            fed = sum(tensor.nbytes for tensor in run.graph.types_of(run.graph.inputs))
            return fed + meter.working_in(run)

        # What is made from weights does not grow. If that is most of it at any size, small sizes will do.
        least = working(sizes)
        fixed, tops = least + meter.folding_bytes(self.graph), {name: a.high for name, a in unset.items()}
        if fixed >= enough > working(sizes | tops) - least:
            enough = 0

        def is_enough(sizes: Mapping[str, int]) -> bool:
            return working(sizes) - least >= enough

        for roles in _GROWTH:
            # A decoder needs the most for a long prompt, when its cache is empty.
            if roles != (AxisRole.CACHE,) or not has_tokens:
                sizes = _doubled(sizes, {n: a.high for n, a in unset.items() if a.role in roles}, is_enough)
        sizes |= {name: min(2 * sizes[name], axis.high) for name, axis in batches.items()}
        return replace(self, axes={n: replace(axis, planned=sizes[n]) for n, axis in self.axes.items()})

    @cached_property
    def shown(self) -> list[dict[str, int]]:
        """Sizes by symbol besides the planned: the smallest, each axis alone at its top, and the samples."""
        lows = {name: axis.low for name, axis in self.axes.items()}
        ends = (lows | {name: self.axes[name].high for name in group} for group in self._groups)
        return self._distinct([*map(self.by_symbol, (lows, *ends)), *self.samples])

    @cached_property
    def priced(self) -> list[dict[str, int]]:
        """Those that are shown, and then more around the planned sizes."""
        return self._distinct([*self.shown, *map(self.by_symbol, self._around_planned())])

    def _around_planned(self) -> Iterator[dict[str, int]]:
        axes = self.axes
        yield {name: axis.between for name, axis in axes.items()}
        # Overheads show most where a run is long enough to count, and still fits into the cache.
        yield {name: math.isqrt(axis.between * axis.planned) for name, axis in axes.items()}
        # One row has a kernel of its own, so what a product does once for each weight shows most with two.
        for name in [name for name, axis in axes.items() if axis.low == 1 < axis.high][:1]:
            yield {other: axis.low for other, axis in axes.items()} | {name: 2}
        for group in self._groups if not self.samples else ():
            yield self.planned | {name: axes[name].low for name in group}
            yield self.planned | {name: axes[name].high for name in group}

    @cached_property
    def _groups(self) -> list[list[str]]:
        """The axes that change together."""
        groups: dict[object, list[str]] = {}
        for name, axis in self.axes.items():
            # Unnamed batch axes that nothing ties together are most likely one.
            is_joint = len(self.axes) > _MOST_AXES or axis.role in (AxisRole.BATCH, AxisRole.IMAGE_SIDE)
            groups.setdefault(axis.role if is_joint else name, []).append(name)
        return list(groups.values())

    def _distinct(self, choices: Sequence[Mapping[str, int]]) -> list[dict[str, int]]:
        planned = self.by_symbol(self.planned)
        distinct = {tuple(sizes.get(name, 0) for name in planned): planned | dict(sizes) for sizes in choices}
        return [sizes for key, sizes in distinct.items() if key != tuple(planned.values())]

    def point(self, sizes: Mapping[str, int]) -> SizePoint:
        """A size that is unproven, and not among these, is taken to change as the inputs' lengths do."""
        inputs, unproven = self._symbols
        known = {name: symbol.estimate for name, symbol in inputs.items() if symbol.estimate and sizes[name]}
        free = [(axis.role, name) for axis in self.axes.values() for name in axis.symbols if name in known]
        lengths = [n for role, n in free if role not in (AxisRole.BATCH, AxisRole.CACHE)] or [
            n for _, n in free
        ]
        scale = geometric_mean([sizes[name] / known[name] for name in lengths] or [1])
        scaled = {s.name: math.ceil(s.estimate * scale) for s in unproven if s.estimate > 1}
        return SizePoint(scaled | dict(sizes))

    @cached_property
    def _symbols(self) -> tuple[dict[str, Symbol], list[Symbol]]:
        tensors = {tensor for part in self.graph.walk() for tensor in part.types.values()}
        found = {symbol for tensor in tensors for dim in tensor.shape or () for symbol in dims.symbols(dim)}
        names = self.by_symbol(self.planned)
        return {s.name: s for s in found if s.name in names}, [s for s in found if s.name not in names]


def _doubled(
    sizes: Mapping[str, int], highs: Mapping[str, int], is_enough: Callable[[Mapping[str, int]], bool]
) -> dict[str, int]:
    """The first sizes that are enough, as the axes in `highs` go up through the powers of two."""

    def at(power: int) -> dict[str, int]:
        return dict(sizes) | {name: max(sizes[name], min(1 << power, high)) for name, high in highs.items()}

    powers = range(max(highs.values(), default=0).bit_length())
    return at(bisect.bisect_left(powers, True, key=lambda power: is_enough(at(power))))


def _sizes_in(shapes: Mapping[str, tuple[int, ...]], graph: Graph) -> dict[str, int]:
    facts = SizeFacts()
    facts.learn_estimates(graph.types, shapes, {})
    return facts.estimates
