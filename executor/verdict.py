"""The result of comparing two models."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """`sizes` has the input sizes of each run, and `largest_error` is relative to an output's magnitude.

    `not_compared` names outputs that random operators made differ, and of which only types and
    shapes were checked. `first_divergence` is the original's first tensor with another value.
    """

    differences: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    not_compared: tuple[str, ...] = ()
    sizes: tuple[dict[str, int], ...] = ()
    largest_error: float = 0.0
    first_divergence: str | None = None

    @property
    def ok(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        if self.ok:
            inputs = "1 set of inputs" if len(self.sizes) == 1 else f"{len(self.sizes)} sets of inputs"
            scope = " in what could be compared" if self.not_compared else ""
            lines = [f"The models agree{scope} on {inputs} (largest error {self.largest_error:.1e})."]
            shown = (", ".join(f"{name}={size}" for name, size in sizes.items()) for sizes in self.sizes)
            lines += [f"  {sizes}" for sizes in dict.fromkeys(shown) if sizes]
        else:
            lines = ["The models differ.", *(f"  {difference}" for difference in self.differences)]
        if self.first_divergence is not None:
            lines.append(f"The first tensor that diverges is {self.first_divergence!r}.")
        if self.not_compared:
            names = ", ".join(map(repr, self.not_compared))
            lines.append(f"Not compared, because random operators decide their values: {names}.")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])
