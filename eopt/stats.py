"""The statistics of one run. They are current at every moment, so an interrupted run has some too."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import psutil

from eopt.rules.engine.trace import Trace

if TYPE_CHECKING:  # statistics must exist before the slow imports, which Ctrl-C may interrupt
    from eopt.cost_models import Usage
    from eopt.extract.decisions import Decision, Step

FORMAT_VERSION = 1


@dataclass
class Stage:
    """`peak_memory_bytes` is the most that the process had held when the stage ended."""

    seconds: float = 0.0
    peak_memory_bytes: int = 0


@dataclass(frozen=True)
class Measured:
    """In ONNX Runtime at default settings; the live bytes are with its arena and optimizations off."""

    loaded_bytes: int
    working_bytes: int
    seconds: float
    live_bytes: int
    predicted_live_bytes: int
    private_bytes: int = 0
    resident_bytes: int = 0


@dataclass(frozen=True)
class Fit:
    """The size that the process was fitted into, and what the result took, if it could be run."""

    size_bytes: int
    measured_bytes: int | None


@dataclass(frozen=True)
class LargeOutput:
    """An output that is most of the result's peak, and a slice of it as an example."""

    name: str
    size_bytes: int
    example: str


@dataclass(frozen=True)
class AtSizes:
    """The input and the result at one choice of sizes. Work has an entry for each count of threads.

    The figures are `guessed` if they rest on a size that the inputs' shapes do not determine.
    """

    dims: dict[str, int]
    peak_bytes_before: int
    peak_bytes_after: int
    work_before: list[float]
    work_after: list[float]
    guessed: bool

    @property
    def time_ratios(self) -> list[float]:
        return [new / old if old else 1 for old, new in zip(self.work_before, self.work_after, strict=True)]


@dataclass(frozen=True)
class Obstacle:
    """What blocked one of the planner's moves, and what might remove it."""

    move: str
    cause: str
    detail: str
    tensor: str | None = None
    operator: str | None = None
    advice: str = ""


@dataclass(frozen=True)
class Diagnosis:
    """Why little was saved."""

    holders: str
    obstacles: list[Obstacle]
    next_step: str | None


# A rule with several forms has the first of these that any of them has.
RULE_OUTCOMES = (
    "used",
    "lost",
    "dropped",
    "superseded",
    "guarded",
    "unknown",
    "unmatched",
    "absent",
    "stated",
    "off",
)


@dataclass(frozen=True)
class RuleOutcome:
    """What became of a user's rule. `detail` goes on from its name, and `tensor` is where to look."""

    rule: str
    outcome: str
    detail: str
    tensor: str | None = None


@dataclass
class Stats:
    """docs/formats.md describes each field."""

    stop_reason: str = "running"
    error: str | None = None
    before: Usage | None = None
    after: Usage | None = None
    peak_lower_bound_bytes: int | None = None
    dims: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)
    egraph: Trace = field(default_factory=Trace)
    verified: str | None = None
    measured: dict[str, Measured] = field(default_factory=dict)
    guessed: list[str] = field(default_factory=list)
    ranges: dict[str, list[int]] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)
    threads: list[int] = field(default_factory=list)
    over_range: list[AtSizes] = field(default_factory=list)
    external_data: bool = False
    fit: Fit | None = None
    private_bytes_with: dict[str, int] = field(default_factory=dict)
    large_output: LargeOutput | None = None
    diagnosis: Diagnosis | None = None
    rule_outcomes: list[RuleOutcome] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


class Progress:
    """Records stages and warnings in `stats`, and passes them on to whoever is watching."""

    def __init__(
        self, on_warning: Callable[[str], None], on_stage: Callable[[str], None] | None = None
    ) -> None:
        self.stats, self._on_warning, self._on_stage = Stats(), on_warning, on_stage

    def warn(self, message: str) -> None:
        if message not in self.stats.warnings:
            self.stats.warnings.append(message)
            self._on_warning(message)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if self._on_stage and name not in self.stats.stages:
            self._on_stage(name)
        stage, began = self.stats.stages.setdefault(name, Stage()), time.perf_counter()
        try:
            yield
        finally:
            stage.seconds += time.perf_counter() - began
            stage.peak_memory_bytes = _peak_memory()


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
