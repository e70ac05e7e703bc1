"""The record of what extraction did, and of what it gained."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field

from eopt.cost_models import Usage
from eopt.cost_models.meter import Works
from eopt.extract.select.choose import Selection
from eopt.ir.graph import Graph
from eopt.ir.packaging import Packaging


@dataclass(frozen=True)
class Decision:
    """One change to a plan. `bytes_saved` is at the steps that it affects; `work_added` is in nanoseconds."""

    kind: str
    tensors: tuple[str, ...]
    detail: str
    bytes_saved: int
    work_added: float


@dataclass(frozen=True)
class Step:
    """All decisions of one move, with their effect on the whole plan."""

    kind: str
    summary: str
    peak_change_bytes: int
    loaded_change_bytes: int
    work_change: float
    private_change_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Candidate:
    """A plan. `planned` lists its nodes in order, with marks where `graph`, to be written, has pins.

    It started from these `selections`, or without any from the input.
    """

    graph: Graph
    usage: Usage
    planned: Graph
    steps: tuple[Step, ...] = ()
    decisions: tuple[Decision, ...] = ()
    packaging: Packaging = field(default_factory=Packaging)
    selections: tuple[Selection, ...] = ()


@dataclass(frozen=True)
class Proposal:
    """Estimates of a plan, and the way to its graph. Only the most promising proposals are built.

    Without `works_added`, the work is taken to grow by the same share at every size. Tiles that
    `overlap` repeat work, and the more the smaller they are.
    """

    reached: float
    work_added: float
    nodes_added: int
    build: Callable[[], tuple[Graph, list[Decision]]]
    loaded_added: int = 0
    works_added: Works | None = field(default=None, compare=False)
    copied_added: int = 0
    overlap: bool = False


def step_between(kind: str, summary: str, before: Usage, after: Usage) -> Step:
    peak, loaded = after.peak_bytes - before.peak_bytes, after.loaded_bytes - before.loaded_bytes
    return Step(
        kind, summary, peak, loaded, after.work - before.work, after.private_bytes - before.private_bytes
    )


def preceded_by(first: Step, steps: Sequence[Step]) -> tuple[Step, ...]:
    """A later step of the same kind takes `first` in, as the two are one change to a reader."""
    if (later := next((step for step in steps if step.kind == first.kind), None)) is None:
        return first, *steps
    changes = (own + more for own, more in zip(astuple(later)[2:], astuple(first)[2:], strict=True))
    both = Step(later.kind, later.summary, *changes)
    return tuple(both if step is later else step for step in steps)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def summary_of(decisions: Sequence[Decision]) -> str:
    """For instance "delayed 3 tensors, recomputed 52 tensors"."""
    counts = Counter(decision.kind for decision in decisions)
    nouns = {"tiled": "region", "reordered": "graph", "specialized": "graph"}
    return ", ".join(f"{kind} {counted(count, nouns.get(kind, 'tensor'))}" for kind, count in counts.items())
