"""Holds a plan to what ONNX Runtime does with the input, by asking the runtime about both.

The result must load if the input does, which is in doubt only around odd nodes. And where bits are
kept it must neither gain nor lose a fusion. Those depend on which shapes the runtime can infer, so
a change far away can bring one about, and no model of the runtime would foresee them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from eopt.executor.fusions.optimizer import Loaded, Loading, RuntimeOptimizer, runtime_optimizer
from eopt.extract.context import PlanningContext
from eopt.extract.decisions import Candidate
from eopt.ir.graph import Graph, Model
from eopt.ir.onnx.schemas import ODD
from eopt.ir.targets.ort import fates
from eopt.ir.targets.ort.fates import Probe
from eopt.ir.targets.ort.fences import with_fences
from eopt.ir.targets.ort.target import ONNXRUNTIME
from eopt.job import Job

# The runtime holds a repacked weight a few times over while it loads.
_COPIES_IN_REPACKING = 8
# A fence may bring another fusion to light.
_ROUNDS_OF_FENCES = 4


@dataclass(frozen=True)
class Deviation:
    """How the runtime treats a result otherwise than the input. The sets hold the origins of nodes.

    In a fusion that it gained, the `absorbed` nodes are gone, and the `replaced` one gives the result.
    """

    is_refused: bool = False
    absorbed: frozenset[str] = frozenset()
    replaced: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.is_refused or self.absorbed or self.replaced or self.lost)

    def __str__(self) -> str:
        if self.is_refused:
            return "ONNX Runtime would not load the result"
        return f"ONNX Runtime would fuse {min(self.absorbed | self.replaced | self.lost)!r} in another way"


class Fidelity:
    def __init__(self, job: Job, optimizer: RuntimeOptimizer, watched: set[str]) -> None:
        self._job, self._optimizer, self._watched = job, optimizer, watched
        self._types = {name: tensor for graph in job.whole.walk() for name, tensor in graph.types.items()}
        quantized = sum(weight.nbytes for weight in fates.quantized_matrices(job.whole).values())
        self._hides_quantized = quantized * _COPIES_IN_REPACKING > job.watchdog.limits.memory_bytes
        self._probe = Probe.of(job.given, self._types, self._hides_quantized)
        self._ticket = optimizer.submit(self._probe.model)

    @cached_property
    def _before(self) -> Loaded:
        return self._optimizer.answer(self._ticket)

    def deviation(self, result: Model) -> Deviation:
        """May raise UnansweredError."""
        if (before := self._before).loading is Loading.REFUSED:
            return Deviation()
        probe = Probe.of(result, self._types, self._hides_quantized)
        after = self._optimizer.answer(self._optimizer.submit(probe.model))
        if after.loading < before.loading or before.loading is Loading.PLAIN:
            return Deviation(is_refused=after.loading < before.loading)
        old, new = self._probe.fates(before.nodes, before.integers), probe.fates(after.nodes, after.integers)
        made = fates.rounding_nodes(result.graph, self._job.settings.exact).difference(self._types)
        gained, lost = fates.gained_and_lost(
            old, new, probe.homes, self._watched | made, fates.twins(self._job.whole)
        )
        absorbed = frozenset(node.origin for node, fate in gained.items() if fate == fates.ABSORBED)
        replaced = frozenset(node.origin for node in gained) - absorbed
        return Deviation(False, absorbed, replaced, frozenset(node.origin for node in lost))

    def fenced(
        self, plan: Candidate, context: PlanningContext, written: Callable[[Graph], Model]
    ) -> tuple[Candidate, Deviation]:
        """The plan with fences against the fusions that it gained, and what still deviates."""
        graph, behind, ahead = plan.graph, frozenset[str](), frozenset[str]()
        found = self.deviation(written(graph))
        for _ in range(_ROUNDS_OF_FENCES):
            gained = found.absorbed | found.replaced
            if not gained or gained <= behind & ahead:
                break
            if found.absorbed - behind:
                behind |= found.absorbed
            else:
                behind, ahead = behind | (gained & ahead), ahead | gained
            graph = with_fences(plan.graph, behind, ahead, ONNXRUNTIME, context)
            if (fenced := self.deviation(written(graph))).is_refused:
                break
            found = fenced
        if graph is not plan.graph:
            plan = replace(plan, graph=graph, usage=self._job.meter.usage(graph))
        return plan, found


@contextmanager
def fidelity_check(job: Job, scratch: Path) -> Iterator[Fidelity | None]:
    """None where there is nothing to ask."""
    watched = fates.rounding_nodes(job.whole, job.settings.exact)
    has_odd_node = any(node.op.get(ODD) for graph in job.model.walk() for node in graph.nodes)
    if not job.settings.target.optimizes or not (has_odd_node or watched):
        yield None
        return
    with runtime_optimizer(scratch, job.watchdog.deadline, job.watchdog.limits.memory_bytes) as optimizer:
        yield Fidelity(job, optimizer, watched)
