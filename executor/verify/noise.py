"""How far the original's own results move under changes that should not matter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from eopt.executor.sessions import Feeds, RuntimeFailure, Session

# A change in one place moves a result less than other rounding at every node does.
_MARGIN, _MARGIN_ON_DRIFT = 4, 2
_NUDGES = 3
# A model whose rows move by more than this when they are run apart mixes them on purpose.
_MOST_FROM_BATCHING = 1e-2
_ROWS_TRIED = 4


@dataclass(frozen=True)
class Noise:
    """The original moves by `error` when the `cause` holds. Another model may be `margin` times as far."""

    error: float
    cause: str
    margin: int

    def covers(self, error: float) -> bool:
        return error <= self.margin * self.error

    def __str__(self) -> str:
        return f"the original itself moves by {self.error:.1e} when {self.cause}"


def noise_of(
    session: Session,
    feeds: Feeds,
    output: str,
    wanted: Any,
    unoptimized: Mapping[str, Any],
    distance: Callable[[Any, Any], float],
) -> Iterator[Noise]:
    """Measures of the noise in one output, the cheapest first. `wanted` is what `session` gave."""

    def measured(other: Any, cause: str, margin: int = _MARGIN, most: float = math.inf) -> list[Noise]:
        return [Noise(error, cause, margin)] if (error := distance(wanted, other)) < most else []

    if output in unoptimized:
        yield from measured(
            unoptimized[output], "the runtime's optimizations are turned off", _MARGIN_ON_DRIFT
        )
    if any(map(_is_float, feeds.values())):
        for seed in range(_NUDGES):
            with suppress(RuntimeFailure):
                nudged = session.run(_nudged(feeds, np.random.default_rng(seed)), [output])[output]
                yield from measured(nudged, "the last bit of each input changes")
    rows = len(wanted) if isinstance(wanted, np.ndarray) and wanted.ndim else 0
    batched = {name for name, value in feeds.items() if getattr(value, "shape", ())[:1] == (rows,)}
    for count in (1, 2) if batched and rows else ():
        other = wanted.copy()
        with suppress(RuntimeFailure, ValueError):
            for row in np.unique(np.linspace(0, rows - 1, _ROWS_TRIED).astype(int)):
                part = {n: np.take(v, [row] * count, 0) if n in batched else v for n, v in feeds.items()}
                other[row] = session.run(part, [output])[output][0]
            yield from measured(other, "its rows run in a batch of another size", most=_MOST_FROM_BATCHING)


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _nudged(feeds: Feeds, random: np.random.Generator) -> dict[str, Any]:
    """Whole numbers stay, as they may be masks, counts or switches."""

    def nudge(array: Any) -> Any:
        ends = np.array([-np.inf, np.inf], array.dtype)[random.integers(0, 2, array.shape)]
        return np.where(array == np.round(array), array, np.nextafter(array, ends))

    return {name: nudge(value) if _is_float(value) else value for name, value in feeds.items()}
