"""The objective as a price for each thing that a plan uses, so that choices can be added up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from eopt.cost_models import Usage
from eopt.cost_models.meter import Meter, Works, with_more_work
from eopt.extract.tuning import TIE_BREAK


@dataclass(frozen=True, eq=False)
class Prices:
    """The objective's slope: what one more nanosecond, stored byte or node costs.

    A `loaded_byte` is one that the runtime computes at load and keeps. Of the price of work,
    `range_share` is for that at other sizes, where a nanosecond counts `range_weights` times.
    """

    work: float
    stored_byte: float
    node: float
    loaded_byte: float
    range_share: float
    range_weights: Works

    def for_work(self, works: Works, over_sizes: Callable[[Works], float]) -> float:
        """`over_sizes` makes one figure of those at all sizes, such as their mean or their maximum."""
        elsewhere = over_sizes(works * self.range_weights) if self.range_share else 0
        return self.work * float(works[0] + self.range_share * (elsewhere - works[0]))

    @staticmethod
    def around(usage: Usage, meter: Meter, peak: int = 0) -> Prices:
        """Planning may remove most of the working memory, so bytes are priced as if only `peak` were left.

        Prices also say what to spend on speed, so they leave out what would make bytes look cheap.
        """
        usage = replace(
            usage, folding_bytes=0, process_bytes=0, mapped_bytes=0, copied_bytes=0, spike_bytes=0
        )
        base = replace(usage, peak_bytes=peak, working_bytes=meter.working_bytes(peak, peak))
        score = meter.cost.score
        file = int(meter.cost.file_bytes(usage))
        work, size, nodes = usage.work / 100 + 1, file // 100 + 1, usage.nodes // 100 + 1
        steps = (
            (work, replace(base, work=base.work + work, flops=int(base.flops * 1.01))),
            (
                size,
                replace(base, stored_bytes=base.stored_bytes + size, loaded_bytes=base.loaded_bytes + size),
            ),
            (
                nodes,
                replace(
                    base,
                    nodes=base.nodes + nodes,
                    node_bytes=base.node_bytes + nodes * meter.bytes_per_node,
                ),
            ),
            (size, replace(base, loaded_bytes=base.loaded_bytes + size)),
        )
        per_work, per_byte, per_node, per_loaded_byte = (
            max(score(moved) - score(base), 0) / step for step, moved in steps
        )
        scale = TIE_BREAK * (per_work * work + per_byte * size + per_node * nodes or 1)
        tie_byte = scale / size
        tie_node = tie_byte * meter.cost.file_bytes_per_node
        runs = np.maximum(usage.range_work, meter.cost.shortest_run_ns)
        return Prices(
            per_work + scale / work,
            per_byte + tie_byte,
            per_node + tie_node,
            per_loaded_byte,
            _range_share(base, runs / 100, score),
            runs[0] / runs,
        )


def _range_share(usage: Usage, step: Works, score: Callable[[Usage], float]) -> float:
    """What the score makes of a slowdown at the other sizes alone, over one at all sizes."""
    base = replace(usage, input_work=usage.work, input_range_work=usage.range_work)
    step[0] = usage.work / 100
    slower = with_more_work(base, step)
    elsewhere, everywhere = (score(u) - score(base) for u in (replace(slower, work=usage.work), slower))
    return min(max(elsewhere / everywhere, 0), 1) if everywhere > 0 else 0
