"""What saturation did, as the statistics show it."""

from __future__ import annotations

from dataclasses import dataclass, field

_FLAGS = {
    "nodes": "--max-nodes",
    "iterations": "--max-iterations",
    "time": "--time-limit",
    "memory": "--memory-limit",
}


@dataclass
class RuleRecord:
    matches: int = 0
    seconds: float = 0.0
    nodes_added: int = 0


@dataclass(frozen=True)
class Stop:
    """A limit that was reached: "nodes", "iterations", "time", "memory", or a "crash" of egglog.

    With no `rules` to blame, the limit left no room for the graph itself.
    """

    limit: str
    rules: tuple[str, ...]

    def __str__(self) -> str:
        flag = _FLAGS.get(self.limit)
        cause = f"the limit on {self.limit} ({flag}) was reached" if flag else "egglog crashed"
        rules = ", ".join(map(repr, self.rules))
        return f"{cause} by the rule{'s' * (len(self.rules) > 1)} {rules}" if rules else cause


@dataclass
class Trace:
    """It covers all of a model's graphs, and is current at every moment."""

    sizes: list[int] = field(default_factory=list)
    rules: dict[str, RuleRecord] = field(default_factory=dict)
    stops: list[Stop] = field(default_factory=list)
    peak_bytes: int = 0
