"""The objectives: each turns what a plan uses into one number, and lower is better."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator

from eopt.cost_models.back_end import NodeInfo, OperatorName, OperatorPrice, is_named
from eopt.cost_models.operators import Load
from eopt.ir.errors import OptionError


@dataclass(frozen=True)
class Usage:
    """What one plan uses at the sizes being costed."""

    peak_bytes: int
    """The most bytes of computed tensors that are live at once. Weights and inputs are not counted."""
    working_bytes: int
    """What the runtime holds for them. ONNX Runtime's arena takes more than the intermediates."""
    stored_bytes: int
    """Weights in the file."""
    loaded_bytes: int
    """Weights in memory, with what the runtime folds at load."""
    node_bytes: int
    """The runtime's own records of the nodes."""
    flops: int
    work: float
    """Estimated nanoseconds, on one thread unless `threads` says otherwise."""
    nodes: int
    input_work: float | None = None
    """The work of the model as it was given, where this is a plan for it."""
    process_bytes: int = 0
    """What a process holds for the runtime itself, before any model."""
    folding_bytes: int = 0
    """What the runtime holds only while it loads: the tensors on the way to those that it folds."""
    range_work: tuple[float, ...] = ()
    """The work at each size and count of threads at which speed counts. The first is `work`."""
    input_range_work: tuple[float, ...] = ()
    """The same for the model as it was given, where this is a plan for it."""
    mapped_bytes: int = 0
    """The part of `loaded_bytes` that takes no private memory, as the runtime maps it from external data."""
    copied_bytes: int = 0
    """The runtime's further copies of weights, and those that it freed but the process keeps."""
    spike_bytes: int = 0
    """What loading takes at its highest, beyond the weights and copies that stay."""
    session_bytes: int = 0
    """What a session takes whatever its model."""
    paged_bytes: int = 0
    """The pages of files that are in memory at its highest: mapped weights, and the runtime's code."""
    private_bytes: int = 0
    """The most memory that the model adds to its process and the system cannot drop: `private_parts`."""
    resident_bytes: int = 0
    """The same with `paged_bytes`: the process's peak, as `top` shows it."""
    overlaps: bool = False
    """Whether some of its tiles overlap, or compute what others have computed before."""
    forbidden_nodes: int = 0
    """The nodes whose operators the cost model does not allow."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "private_bytes", sum(self.private_parts.values()))
        object.__setattr__(self, "resident_bytes", self.private_bytes + self.paged_bytes)

    @property
    def private_parts(self) -> dict[str, int]:
        """They add up to `private_bytes`. Loading and running take turns, so only the larger counts."""
        return {
            "session and nodes": self.session_bytes + self.node_bytes,
            "weights": self.loaded_bytes - self.mapped_bytes,
            "copies of weights": self.copied_bytes,
            "arena": self.working_bytes,
            "spike while loading": max(max(self.folding_bytes, self.spike_bytes) - self.working_bytes, 0),
        }

    @property
    def slowdown(self) -> float:
        """The share of work that this plan adds to the input's."""
        return self.work / self.input_work - 1 if self.input_work else 0


class CostModel(BaseModel):
    """Subclass this and define `score`. The fields here describe the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    flops_per_ns: float = Field(default=120, gt=0, description="Speed of a large matrix product")
    bytes_per_ns: float = Field(default=18, gt=0, description="Memory bandwidth")
    cached_traffic_bytes: float = Field(
        default=8 << 20, ge=0, description="How much of one node's memory traffic the cache serves"
    )
    uncached_traffic_charge: float = Field(
        default=1, ge=0, description="Extra time for each byte beyond that, in the times of a cached byte"
    )
    ns_per_node: float = Field(default=1200, ge=0, description="Time to dispatch one node")
    ns_per_fork: float = Field(default=4000, ge=0, description="Time to share one node out among threads")
    shortest_run_ns: float = Field(
        default=1e6, gt=0, description="A slowdown is relative to a run of at least this long"
    )
    file_bytes_per_node: float = Field(
        default=100, ge=0, description="What a node and its names take in the file"
    )
    forbidden_operators: tuple[OperatorName, ...] = Field(default=(), description="What the back end lacks")
    supported_operators: tuple[OperatorName, ...] | None = Field(default=None, description="All that it has")
    operator_prices: tuple[OperatorPrice, ...] = Field(default=(), description="The first that fits counts")

    @field_validator("forbidden_operators", "supported_operators", "operator_prices")
    @classmethod
    def _as_declared_here(cls, value: object, info: ValidationInfo) -> object:
        """A subclass that gives one of these another default must give it a type too, which may be looser."""
        declared: Any = CostModel.model_fields[info.field_name or ""].annotation
        return value and TypeAdapter(declared).validate_python(value)

    def score(self, usage: Usage) -> float:
        raise NotImplementedError

    def allows_operator(self, operator: str) -> bool:
        """Whether a result may have nodes of it. It is named as `Relu` or `com.example.Swirl`."""
        listed = (operator,) if self.supported_operators is None else self.supported_operators
        is_listed = any(is_named(operator, name) for name in listed)
        return is_listed and not any(is_named(operator, name) for name in self.forbidden_operators)

    def node_time(self, node: NodeInfo, estimate: float) -> float:
        """Its nanoseconds on one thread, without `ns_per_node`. `estimate` is eopt's own figure for that."""
        price = next((price for price in self.operator_prices if price.covers(node)), None)
        return price.time(node, estimate) if price else estimate

    def work(self, load: Load) -> float:
        return float(self.times(float(load.effort), float(load.bytes_moved), 1))

    def times(self, effort: ArrayLike, bytes_moved: ArrayLike, threads: ArrayLike) -> NDArray[np.float64]:
        """Nanoseconds for single nodes: a roofline with a rounded corner, and the wait for cache misses.

        Threads share a node's arithmetic where that pays. A node without any runs on one.
        """
        effort, moved = np.asarray(effort), np.asarray(bytes_moved)
        missed = self.uncached_traffic_charge * np.maximum(moved - self.cached_traffic_bytes, 0)
        alone = np.hypot(effort / self.flops_per_ns, moved / self.bytes_per_ns) + missed / self.bytes_per_ns
        shared = np.minimum(alone, alone / threads + self.ns_per_fork)
        return np.asarray(np.where(effort > 0, shared, alone) + self.ns_per_node)

    def slowdowns(self, usage: Usage) -> list[float]:
        """The share of work that a plan adds to the input's, at each size and count of threads."""
        pairs = zip(usage.range_work, usage.input_range_work, strict=False)
        return [(new - old) / max(old, self.shortest_run_ns) for new, old in pairs] or [usage.slowdown]

    def file_bytes(self, usage: Usage) -> float:
        return usage.stored_bytes + self.file_bytes_per_node * usage.nodes


def is_allowed(cost: CostModel, operator: str) -> bool:
    """By the lists, and by a subclass's own method too."""
    if (answer := cost.allows_operator(operator)) not in (True, False):
        raise OptionError(f"allows_operator gave {answer!r} for {operator}; return True or False")
    return answer and CostModel.allows_operator(cost, operator)


class MemoryCost(CostModel):
    """`memory_weight · log(memory) + work_weight · (log(work) + a charge for a slowdown that shows)`.

    Memory is the whole process's. A slowdown counts by its mean over the range of sizes, and the charge
    by its worst.
    """

    memory_weight: float = Field(default=1, ge=0, description="Weight of memory")
    work_weight: float = Field(
        default=0.6, ge=0, description="Weight of work: 10% of it is worth 6% of memory"
    )
    process_weight: float = Field(
        default=1, ge=0, description="How much the runtime's own memory counts; at 0 any saving matters"
    )
    file_weight: float = Field(
        default=0.25, ge=0, description="Extra charge for a byte that is also downloaded"
    )
    arena_weight: float = Field(
        default=1.33, ge=0, description="How much a byte of the arena counts, which grows with a larger input"
    )
    mapped_weight: float = Field(
        default=0.5, ge=0, description="How much a byte counts that is mapped from a file, not private"
    )
    unnoticed_slowdown: float = Field(default=0.09, gt=0, description="Slowdown at which the charge begins")
    slowdown_charge: float = Field(
        default=1.5, ge=0, description="The charge at three times that, and beyond"
    )
    overlap_allowance: float = Field(
        default=0.06,
        ge=0,
        description="How much later the charge begins for overlapping tiles on large inputs",
    )
    speedup_share: float = Field(
        default=0.15, ge=0, le=1, description="How much work below the input's counts"
    )

    def score(self, usage: Usage) -> float:
        weights = usage.loaded_bytes + usage.copied_bytes - (1 - self.mapped_weight) * usage.mapped_bytes
        passing = max(self.arena_weight * usage.working_bytes, usage.folding_bytes, usage.spike_bytes)
        held = max(weights + usage.node_bytes + passing, 0)
        memory = 1 + held + self.file_weight * self.file_bytes(usage)
        work, before = math.log1p(usage.work), math.log1p(usage.input_work or usage.work)
        speedup = self.speedup_share * max(before - work, 0)
        if usage.input_work:
            slowdowns = [max(slowdown, 0) for slowdown in self.slowdowns(usage)]
            worst, mean = max(slowdowns), sum(slowdowns) / len(slowdowns)
            over_range = before + math.log(max(1 + mean, (1 + worst) / (1 + self.unnoticed_slowdown)))
            noticed = min(max((self._charged(usage, slowdowns) / self.unnoticed_slowdown - 1) / 2, 0), 1)
            work += (1 - self.speedup_share) * (over_range - work) + self.slowdown_charge * noticed
        # The runtime's own memory makes a small saving worth little time. It must not make bytes cheap to
        # spend on speed, so a speed-up counts as a discount on the model's own bytes instead.
        if self.memory_weight:
            memory, work = memory * math.exp(-speedup * self.work_weight / self.memory_weight), work + speedup
        process = max(memory + self.process_weight * usage.process_bytes, sys.float_info.min)
        return self.memory_weight * math.log(process) + self.work_weight * work

    def _charged(self, usage: Usage, slowdowns: list[float]) -> float:
        """An input is large if it takes a good part of the planned one's work."""
        works = usage.input_range_work or (math.inf,)
        are_large = (usage.overlaps and work >= (usage.input_work or 0) / 3 for work in works)
        return max(
            own - self.overlap_allowance * large for own, large in zip(slowdowns, are_large, strict=False)
        )


class FlopsCost(CostModel):
    """The least work, whatever the memory."""

    def score(self, usage: Usage) -> float:
        return math.log1p(usage.work)


class SizeCost(CostModel):
    """The smallest file, nodes included."""

    def score(self, usage: Usage) -> float:
        return math.log1p(self.file_bytes(usage))
