"""Finds the fastest plan whose process stays within a size, and runs it to be sure.

The planner aims by prediction. A plan that then takes more than that lowers the aim for the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eopt.cost_models import Usage
from eopt.extract.decisions import Candidate
from eopt.extract.goals import holding_the_peak
from eopt.extract.packager import Packager
from eopt.extract.tuning import STEEP_WORK
from eopt.guesses import depends_on_data
from eopt.ir.errors import BudgetError
from eopt.ir.host.units import format_bytes
from eopt.stats import Fit

# A process varies between runs by so many bytes and a share. The share is small only without a second block
# in the arena, and with no weights that pass through the heap.
_VARIATION_BYTES, _STEADY_SHARE, _UNSTEADY_SHARE = 1 << 20, 0.05, 0.25
# What a prediction may miss by, in a plan that could not be run.
_DOUBT_BYTES, _DOUBT_SHARE = 8 << 20, 0.35
# Where sizes or branches depend on the data, a run that takes less than this share of the prediction missed
# the peak.
_TELLING_SHARE = 0.5
# Each aim is a whole search, and a run of its plan.
_AIMS = 4
# A plan that is predicted at this share above the aim is worth a run, if the one within it is slow.
_LEEWAY = 0.1
# The floor that an error names is this much higher, so that it holds when it is measured again.
_FLOOR_SLACK = 1.02


@dataclass(frozen=True)
class _Attempt:
    """`measured` is None if the plan was not run."""

    plan: Candidate
    measured: int | None

    @property
    def bound(self) -> int:
        """What the process takes at most, in any run."""
        predicted = self.plan.usage.private_bytes
        if self.measured is not None and not depends_on_data(self.plan.graph):
            return _varied(self.plan, self.measured)
        if self.measured is None or self.measured < _TELLING_SHARE * predicted:
            return _varied(self.plan, predicted * (1 + _DOUBT_SHARE) + _DOUBT_BYTES)
        return _varied(self.plan, max(predicted, self.measured))


def _varied(plan: Candidate, size: float) -> int:
    is_steady = plan.packaging.wrapped and plan.packaging.external
    return int(size * (1 + (_STEADY_SHARE if is_steady else _UNSTEADY_SHARE)) + _VARIATION_BYTES)


class Fitter:
    def __init__(
        self,
        size: int,
        plan_within: Callable[[int], Candidate],
        packager: Packager,
        measure: Callable[[Candidate], int | None],
        input_work: float,
    ) -> None:
        self._input_work = input_work
        self._size, self._plan_within, self._packager, self._measure = size, plan_within, packager, measure
        self._attempts: dict[Usage, _Attempt] = {}

    def best(self) -> tuple[Candidate, Fit]:
        aim = max(int((self._size - _VARIATION_BYTES) / (1 + _STEADY_SHARE)), 0)
        for misses in range(1, _AIMS + 2):
            attempt = self._attempt(self._packager.forms(plan := self._plan_within(aim)))
            if attempt.bound <= self._size:
                attempt = self._quicker(attempt, aim)
                return attempt.plan, Fit(self._size, attempt.measured)
            if not aim:
                break
            is_last = plan.usage.private_bytes > aim or misses == _AIMS
            aim = 0 if is_last else int(plan.usage.private_bytes * (self._size / attempt.bound) ** misses)
        raise self._refusal(min(self._attempts.values(), key=lambda attempt: attempt.bound))

    def _quicker(self, attempt: _Attempt, aim: int) -> _Attempt:
        """The last bytes of a prediction may cost far more time than all the others, and not be needed."""
        if attempt.plan.usage.work <= STEEP_WORK * self._input_work or not aim:
            return attempt
        plan = self._plan_within(int(aim * (1 + _LEEWAY)))
        other = (
            self._attempt(self._packager.forms(plan))
            if plan.usage.work < attempt.plan.usage.work
            else attempt
        )
        return other if other.bound <= self._size else attempt

    def _attempt(self, forms: Sequence[Candidate]) -> _Attempt:
        """Of the plainest form that fits, or else of the leanest."""
        likely = [form for form in forms if _Attempt(form, None).bound <= self._size]
        for form in (*likely[:1], min(forms, key=lambda form: _varied(form, form.usage.private_bytes))):
            if form.usage not in self._attempts:
                self._attempts[form.usage] = _Attempt(form, self._measure(form))
            if (attempt := self._attempts[form.usage]).bound <= self._size:
                break
        return attempt

    def _refusal(self, leanest: _Attempt) -> BudgetError:
        usage, floor = leanest.plan.usage, -(-int(leanest.bound * _FLOOR_SLACK) // (1 << 20))
        parts = sorted(usage.private_parts.items(), key=lambda part: -part[1])
        held = [
            f"{label} ({format_bytes(size)})" for label, size in parts if size * 100 >= usage.private_bytes
        ]
        found = f"is predicted at {format_bytes(usage.private_bytes)}"
        if leanest.measured is not None:
            found += f" and took {format_bytes(leanest.measured)}"
        live = holding_the_peak(leanest.plan, self._packager.meter.target)
        return BudgetError(
            f"no plan fits in {format_bytes(self._size)}. The floor is --fit {floor}MiB, with its margin. "
            f"The leanest plan {found}, held up by {', '.join(held)}."
            + f" Live at its peak: {', '.join(live)}"
            * bool(live)
        )
