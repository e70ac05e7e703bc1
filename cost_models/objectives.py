"""The objectives: each turns what a plan uses into one number, and lower is better."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, Field

from eopt.cost_models.operators import Load


@dataclass(frozen=True)
class Usage:
    """What one plan uses at the sizes being costed."""

    peak_bytes: int
    """The most bytes of computed tensors that are live at once. Weights and inputs are not counted."""
    working_bytes: int
    """What the runtime holds for them. ONNX Runtime's arena takes several times the intermediates."""
    stored_bytes: int
    """Weights in the file."""
    loaded_bytes: int
    """Weights in memory, with what the runtime folds at load."""
    node_bytes: int
    """The runtime's own records of the nodes."""
    flops: int
    work: float
    """Estimated nanoseconds on one core."""
    nodes: int
    input_work: float | None = None
    """The work of the model as it was given, where this is a plan for it."""

    @property
    def slowdown(self) -> float:
        """The share of work that this plan adds to the input's."""
        return self.work / self.input_work - 1 if self.input_work else 0


class CostModel(BaseModel):
    """Subclass this and define `score`. The fields here describe the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    flops_per_ns: float = Field(default=70, gt=0, description="Speed of a large matrix product")
    bytes_per_ns: float = Field(default=18, gt=0, description="Memory bandwidth")
    cached_traffic_bytes: float = Field(
        default=8 << 20, ge=0, description="How much of one node's memory traffic the cache serves"
    )
    uncached_traffic_charge: float = Field(
        default=1.5, ge=0, description="Extra time for each byte beyond that, in the times of a cached byte"
    )
    ns_per_node: float = Field(default=1200, ge=0, description="Time to dispatch one node")
    file_bytes_per_node: float = Field(
        default=100, ge=0, description="What a node and its names take in the file"
    )

    def score(self, usage: Usage) -> float:
        raise NotImplementedError

    def work(self, load: Load) -> float:
        """Nanoseconds for one node: a roofline with a rounded corner, and the wait for cache misses."""
        roofline = math.hypot(load.effort / self.flops_per_ns, load.bytes_moved / self.bytes_per_ns)
        missed = max(load.bytes_moved - self.cached_traffic_bytes, 0)
        return self.ns_per_node + roofline + self.uncached_traffic_charge * missed / self.bytes_per_ns

    def file_bytes(self, usage: Usage) -> float:
        return usage.stored_bytes + self.file_bytes_per_node * usage.nodes


class MemoryCost(CostModel):
    """`memory_weight · log(memory) + work_weight · (log(work) + a charge for a slowdown that shows)`.

    Running faster than the input counts for less. No term has a unit, so it decides alike at every scale.
    """

    memory_weight: float = Field(default=1, ge=0, description="Weight of memory")
    work_weight: float = Field(
        default=0.6, ge=0, description="Weight of work: 10% of it is worth 6% of memory"
    )
    file_weight: float = Field(
        default=0.25, ge=0, description="Extra charge for a byte that is also downloaded"
    )
    unnoticed_slowdown: float = Field(default=0.04, gt=0, description="Slowdown at which the charge begins")
    slowdown_charge: float = Field(
        default=0.5, ge=0, description="The charge at three times that, and beyond"
    )
    speedup_share: float = Field(
        default=0.25, ge=0, le=1, description="How much work below the input's counts"
    )

    def score(self, usage: Usage) -> float:
        held = usage.loaded_bytes + usage.node_bytes + usage.working_bytes
        memory = held + self.file_weight * self.file_bytes(usage)
        noticed = min(max((usage.slowdown / self.unnoticed_slowdown - 1) / 2, 0), 1)
        work = math.log1p(usage.work)
        speedup = max(math.log1p(usage.input_work or 0) - work, 0)
        work += self.slowdown_charge * noticed + (1 - self.speedup_share) * speedup
        return self.memory_weight * math.log1p(memory) + self.work_weight * work


class FlopsCost(CostModel):
    """The least work, whatever the memory."""

    def score(self, usage: Usage) -> float:
        return math.log1p(usage.work)


class SizeCost(CostModel):
    """The smallest file, nodes included."""

    def score(self, usage: Usage) -> float:
        return math.log1p(self.file_bytes(usage))
