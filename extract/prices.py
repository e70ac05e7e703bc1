"""The objective as a price for each thing that a plan uses, so that choices can be added up."""

from __future__ import annotations

from dataclasses import dataclass, replace

from eopt.cost_models import Usage
from eopt.cost_models.meter import Meter
from eopt.extract.tuning import TIE_BREAK


@dataclass(frozen=True)
class Prices:
    """The objective's slope: what one more nanosecond, stored byte or node costs.

    A `loaded_byte` is one that the runtime computes at load and keeps.
    """

    work: float
    stored_byte: float
    node: float
    loaded_byte: float

    @staticmethod
    def around(usage: Usage, meter: Meter, peak: int = 0) -> Prices:
        """Planning may remove most of the working memory, so bytes are priced as if only `peak` were left."""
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
                    node_bytes=base.node_bytes + nodes * meter.target.bytes_per_node,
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
        return Prices(per_work + scale / work, per_byte + tie_byte, per_node + tie_node, per_loaded_byte)
