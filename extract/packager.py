"""Chooses how a finished plan goes into its files, and prices what else would save memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from eopt.cost_models import Usage
from eopt.cost_models.meter import Meter
from eopt.extract.decisions import Candidate, Step
from eopt.extract.goals import Doubt, Goal
from eopt.extract.tuning import SURE_OF_WRAPPING, WORTH_MENTIONING, WORTH_WRAPPING
from eopt.ir.graph import Graph
from eopt.ir.onnx.wire import MAX_MESSAGE_BYTES
from eopt.ir.packaging import Packaging

EXTERNAL_DATA = "--external-data"


@dataclass(frozen=True)
class Packager:
    """Plans come priced by `meter`. `external` says that the user asked for a data file."""

    meter: Meter
    external: bool
    may_wrap: Callable[[Graph], bool]

    def plain(self, plan: Candidate) -> Candidate:
        return self._packaged(plan, Packaging(self._needs_data_file(plan)))

    def best(self, plan: Candidate, goal: Goal) -> Candidate:
        plain = self.plain(plan)
        wrapped = self._wrapped(plain)
        pays = goal.rank(wrapped.usage) < goal.rank(plain.usage) - WORTH_WRAPPING
        at_worst = Doubt(plain.usage.working_bytes, SURE_OF_WRAPPING).at_worst(wrapped.usage)
        is_safe = goal.rank(at_worst) < goal.rank(plain.usage)
        return wrapped if pays and is_safe and self._can_wrap(plan.graph) else plain

    def forms(self, plan: Candidate) -> list[Candidate]:
        """From the plainest to the leanest."""
        plain = [self._packaged(plan, Packaging(e)) for e in sorted({self._needs_data_file(plan), True})]
        may_wrap = self._can_wrap(plan.graph)
        return [each for form in plain for each in ([form, self._wrapped(form)] if may_wrap else [form])]

    def savings(self, plan: Candidate) -> dict[str, int]:
        """The private bytes under each session option or flag that would save a good part of them."""
        meter = self.meter.packaged(plan.packaging)
        others = {
            name: replace(meter, target=target) for name, target in meter.target.session_options.items()
        }
        if meter.target.optimizes and not plan.packaging.external:
            others[EXTERNAL_DATA] = meter.packaged(replace(plan.packaging, external=True))
        sizes = {
            name: other.repriced(plan.usage, plan.graph, meter).private_bytes
            for name, other in others.items()
        }
        whole = plan.usage.private_bytes + plan.usage.process_bytes
        return {
            n: size for n, size in sizes.items() if plan.usage.private_bytes - size > WORTH_MENTIONING * whole
        }

    def steps(self, plan: Candidate, before: Usage, given: Packaging) -> list[Step]:
        """The plan's own, and one for its packaging, so that they add up from the input as it was `given`."""
        if plan.packaging == given == self.meter.packaging:
            return list(plan.steps)
        summary = "put the weights in a data file" if plan.packaging.external else "kept to one file"
        summary += ", and wrapped the graph in an If that spares the arena a block" * plan.packaging.wrapped
        explained = before.private_bytes + sum(step.private_change_bytes for step in plan.steps)
        return [*plan.steps, Step("packaged", summary, 0, 0, 0, plan.usage.private_bytes - explained)]

    def _can_wrap(self, graph: Graph) -> bool:
        return not self.meter.unrolls and self.may_wrap(graph)

    def _needs_data_file(self, plan: Candidate) -> bool:
        return self.external or plan.usage.stored_bytes > MAX_MESSAGE_BYTES

    def _packaged(self, plan: Candidate, packaging: Packaging) -> Candidate:
        if packaging == self.meter.packaging:
            return replace(plan, packaging=packaging)
        usage = self.meter.packaged(packaging).repriced(plan.usage, plan.graph, self.meter)
        return replace(plan, usage=usage, packaging=packaging)

    def _wrapped(self, plain: Candidate) -> Candidate:
        packaging = replace(plain.packaging, wrapped=True)
        usage = self.meter.packaged(packaging).repriced(
            plain.usage, plain.graph, self.meter.packaged(plain.packaging)
        )
        return replace(plain, usage=usage, packaging=packaging)
