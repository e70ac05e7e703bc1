"""The result of comparing two models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    """`sizes` has the input sizes of each run, and `largest_error` is relative to an output's magnitude.

    `not_compared` names outputs that random operators made differ, and of which only types and
    shapes were checked. `first_divergence` is the original's first tensor with another value. `noise`
    tells of each output that is past its tolerance, yet within the original's own noise. `unreached`
    has the loops and branches that no input led to.
    """

    differences: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    not_compared: tuple[str, ...] = ()
    sizes: tuple[dict[str, int], ...] = ()
    largest_error: float = 0.0
    first_divergence: str | None = None
    noise: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def kind(self) -> Literal["equal", "within noise", "different"]:
        return "different" if self.differences else "within noise" if self.noise else "equal"

    def __str__(self) -> str:
        if self.ok:
            inputs = "1 set of inputs" if len(self.sizes) == 1 else f"{len(self.sizes)} sets of inputs"
            scope = " in what could be compared" if self.not_compared else ""
            degree = " within the original's own noise" if self.noise else ""
            lines = [f"The models agree{degree}{scope} on {inputs} (largest error {self.largest_error:.1e})."]
            shown = (", ".join(f"{name}={size}" for name, size in sizes.items()) for sizes in self.sizes)
            lines += [f"  {line}" for line in (*dict.fromkeys(shown), *self.noise) if line]
        else:
            lines = ["The models differ.", *(f"  {difference}" for difference in self.differences)]
        if self.first_divergence is not None:
            lines.append(f"The first tensor that diverges is {self.first_divergence!r}.")
        if self.not_compared:
            names = ", ".join(map(repr, self.not_compared))
            lines.append(f"Not compared, because random operators decide their values: {names}.")
        lines += [f"Not reached: {goal}." for goal in self.unreached]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])
