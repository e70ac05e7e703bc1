"""The limits that protect the optimizer itself. None of them decides what is worth doing."""

from __future__ import annotations

from dataclasses import dataclass, fields

from eopt.ir.errors import OptionError

_MOST = 10**15


@dataclass(frozen=True)
class Caps:
    """`seconds` and `memory_bytes` are emergency stops; the counts keep results repeatable."""

    nodes: int
    iterations: int
    seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class Limits:
    """The caps that a user set."""

    nodes: int | None = None
    iterations: int | None = None
    time: float | None = None
    memory: int | None = None

    def __post_init__(self) -> None:
        for limit in fields(self):
            value, is_time = getattr(self, limit.name), limit.name == "time"
            is_number = hasattr(value, "__index__") or (is_time and isinstance(value, float))
            if value is not None and not (is_number and 0 < value < _MOST):
                wanted = "a number of seconds" if is_time else "a whole number"
                raise OptionError(
                    f"the limit on {limit.name} must be {wanted} above 0 and below {_MOST:.0e}, not {value!r}"
                )

    def for_model(self, size: int) -> Caps:
        """With the defaults for a model of `size` nodes where none is set."""
        return Caps(
            self.nodes or 20_000 + 20 * size,
            self.iterations or 100,
            self.time or 50 + size / 100,
            self.memory or (3 << 29) + 40_000 * size,
        )
