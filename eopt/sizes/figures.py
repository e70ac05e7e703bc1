"""Memory and time over the range of sizes, for the summary, the statistics and the report."""

from __future__ import annotations

from collections.abc import Mapping

from eopt.cost_models import Usage
from eopt.ir.graph import Graph
from eopt.ir.liveness import Liveness, runs_of
from eopt.ir.shapes import dims
from eopt.job import Job
from eopt.stats import AtSizes


def over_range(job: Job, before: Usage, result: Graph, after: Usage) -> list[AtSizes]:
    """From the least work to the most. A model of fixed sizes has one entry."""
    ranges, meter = job.ranges, job.meter
    runs = [runs_of(graph, meter.target) for graph in (job.whole, result) if ranges.shown]
    count, rows = 1 + len(meter.points), []
    for index, sizes in enumerate([job.progress.stats.dims, *ranges.shown]):
        if index:
            old, new = (run_at(meter.points[index - 1]) for run_at in runs)
            peaks, is_guessed = (old.peak, new.peak), _is_guessed(old, job.whole, sizes)
        else:
            peaks, is_guessed = (before.peak_bytes, after.peak_bytes), bool(job.progress.stats.guessed)
        works = [list(usage.range_work[index::count]) for usage in (before, after)]
        named = {name: sizes[axis.symbols[0]] for name, axis in ranges.axes.items()}
        rows.append(AtSizes(named, peaks[0], peaks[1], works[0], works[1], is_guessed))
    return sorted(rows, key=lambda row: row.work_before)


def _is_guessed(run: Liveness, symbolic: Graph, sizes: Mapping[str, int]) -> bool:
    """Whether a tensor at the peak has a size that does not follow from these."""
    shapes = [symbolic.types[buffer.name].shape for buffer in run.at_peak() if buffer.name in symbolic.types]
    names = {symbol.name for shape in shapes for dim in shape or () for symbol in dims.symbols(dim)}
    return None in shapes or not names <= sizes.keys()
