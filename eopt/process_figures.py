"""The figures for a whole process, as the summary and the report list them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from eopt.ir.host.units import format_bytes

if TYPE_CHECKING:
    from eopt.stats import Stats


class OfProcess(Protocol):
    @property
    def private_bytes(self) -> int: ...
    @property
    def resident_bytes(self) -> int: ...
    @property
    def private_parts(self) -> Mapping[str, int]: ...


def process_rows(states: Sequence[OfProcess]) -> Iterator[tuple[str, list[int]]]:
    """Each label has a size for each state. Parts are indented, and left out where all are 0."""
    yield "private memory", [state.private_bytes for state in states]
    for part in states[0].private_parts:
        if any(sizes := [state.private_parts[part] for state in states]):
            yield f"  {part}", sizes
    yield "peak memory", [state.resident_bytes for state in states]
    if any(paged := [state.resident_bytes - state.private_bytes for state in states]):
        yield "  pages of files", paged


def process_notes(stats: Stats) -> Iterator[str]:
    """What a fit promises, and what would save more."""
    if fit := stats.fit:
        sizes = ", ".join(
            f"{name}={size}{' (assumed)' * (name in stats.assumed)}" for name, size in stats.dims.items()
        )
        checked = "That is a prediction with a wide margin, as the result could not be run here."
        if fit.measured_bytes is not None:
            checked = f"It took {format_bytes(fit.measured_bytes)} when run on one thread."
        where = f" at {sizes}" if sizes else ""
        yield f"The result fits in {format_bytes(fit.size_bytes)} of private memory{where}. {checked}"
        yield "That leaves out the host program, the imported runtime and the inputs."
    if fit and stats.after and stats.after.mapped_bytes:
        yield (
            f"{format_bytes(stats.after.mapped_bytes)} of weights are mapped from the data file. "
            "Where there is no room to cache them, a run goes at the disk's speed."
        )
    if output := stats.large_output:
        yield (
            f"The output {output.name} takes {format_bytes(output.size_bytes)}, which is most of the peak. "
            f"If you need only a part of it, say which, as in --slice {shlex.quote(output.example)}."
        )
    for name, size in stats.private_bytes_with.items():
        setting = name if name.startswith("--") else f"the session option {name}"
        yield f"With {setting}, private memory would be about {format_bytes(size)}."
