"""One plan on the frontier between memory and work, as it is shown to people."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class FrontierRow:
    flag: str
    """What to pass on the command line to get this plan."""
    need_bytes: int
    """What a budget must cover: the peak plus any growth in stored bytes."""
    peak_bytes: int
    stored_growth_bytes: int
    work: float
    """Estimated nanoseconds on one core."""
    relative_work: float
    """`work` over that of the input model."""
    nodes: int
    summary: str
    private_bytes: int = 0
    """This and the next two are for the whole process, as in `Usage`."""
    resident_bytes: int = 0
    private_parts: dict[str, int] = field(default_factory=dict, hash=False)
