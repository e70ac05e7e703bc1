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


class CostModel(BaseModel):
    """Subclass this and define `score`. The fields here describe the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    flops_per_ns: float = Field(default=100, gt=0, description="Speed of a large matrix product")
    bytes_per_ns: float = Field(default=35, gt=0, description="Memory bandwidth")
    ns_per_node: float = Field(default=700, ge=0, description="Time to dispatch one node")
    file_bytes_per_node: float = Field(
        default=100, ge=0, description="What a node and its names take in the file"
    )

    def score(self, usage: Usage) -> float:
        raise NotImplementedError

    def work(self, load: Load) -> float:
        """Nanoseconds for one node: a roofline with a rounded corner."""
        return self.ns_per_node + math.hypot(
            load.effort / self.flops_per_ns, load.bytes_moved / self.bytes_per_ns
        )

    def file_bytes(self, usage: Usage) -> float:
        return usage.stored_bytes + self.file_bytes_per_node * usage.nodes


class MemoryCost(CostModel):
    """`memory_weight · log(memory) + work_weight · log(work)`, which decides alike at every scale."""

    memory_weight: float = Field(default=1, ge=0, description="Weight of memory")
    work_weight: float = Field(
        default=0.8, ge=0, description="Weight of work: 8% of memory is worth 10% of it"
    )
    file_weight: float = Field(
        default=0.25, ge=0, description="Extra charge for a byte that is also downloaded"
    )

    def score(self, usage: Usage) -> float:
        held = usage.loaded_bytes + usage.node_bytes + usage.working_bytes
        memory = held + self.file_weight * self.file_bytes(usage)
        return self.memory_weight * math.log1p(memory) + self.work_weight * math.log1p(usage.work)


class FlopsCost(CostModel):
    """The least work, whatever the memory."""

    def score(self, usage: Usage) -> float:
        return math.log1p(usage.work)


class SizeCost(CostModel):
    """The smallest file, nodes included."""

    def score(self, usage: Usage) -> float:
        return math.log1p(self.file_bytes(usage))
