"""Chooses the inputs on which two models are compared, and runs the original on them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eopt.executor.inputs.samples import Sample, Sampler
from eopt.executor.room import largest_step, require_room
from eopt.executor.sessions import RuntimeFailure, Session
from eopt.executor.verify import steering
from eopt.executor.verify.coverage import Coverage
from eopt.executor.verify.divergence import Subject
from eopt.executor.verify.trips import Trips
from eopt.ir.errors import OptionError
from eopt.ir.graph import Model
from eopt.ir.onnx.load import load
from eopt.ir.packaging import unwrapped

# Limits that keep a check affordable: the inputs tried for one loop or branch, and for all of them.
_TRIES_PER_GOAL, _TRIES = 40, 160
# Made-up values may keep a loop from ending. A run on them may take so much longer than any before it.
_PATIENCE, _LEAST_SECONDS = 100, 10


@dataclass(frozen=True)
class OriginalRun:
    """A sample that the original accepts, and what it gave."""

    sample: Sample
    wanted: dict[str, Any]


class Survey:
    """`session` is the original's. `warnings` and `unreached` are complete once the trials have ended."""

    def __init__(
        self, a: Subject, b: Subject, session: Session, outputs: Sequence[str], sampler: Sampler, seed: int
    ) -> None:
        self._subjects, self._session, self._outputs = (a, b), session, outputs
        self._sampler, self._seed = sampler, seed
        self._failures: list[str] = []
        self._slowest = 0.0
        self.warnings: dict[str, str] = {}
        self.unreached: list[str] = []

    def trials(self, dims: Sequence[Mapping[str, int]], given: Sequence[Sample]) -> Iterator[OriginalRun]:
        first, samples = _trips(self._subjects[0]), []
        original = first.model
        for trial in map(self._given, given) if given else self._made_up(original, dims):
            samples.append(trial.sample)
            yield trial
        both = [first, *(_trips(b) for b in self._subjects[1:] if _has_subgraphs(b.model))]
        coverages = [Coverage(trips) for trips in both if _has_subgraphs(trips.model)]
        yield from self._steered(coverages, samples, original)

    def first_accepted(
        self, candidates: Iterable[Sample], seconds: float | None = None
    ) -> OriginalRun | None:
        for sample in candidates:
            began = time.monotonic()
            try:
                wanted = self._session.run(sample.feeds, self._outputs, seconds)
            except (RuntimeFailure, TimeoutError) as failure:
                self._failures.append(f"At {sample}: {failure}")
            else:
                self._slowest = max(self._slowest, time.monotonic() - began)
                return OriginalRun(sample, wanted)
        return None

    def _given(self, sample: Sample) -> OriginalRun:
        if trial := self.first_accepted([sample]):
            return trial
        raise OptionError(f"the original fails on the given inputs. {self._failures[0]}")

    def _made_up(self, original: Model, dims: Sequence[Mapping[str, int]]) -> Iterator[OriginalRun]:
        """`dims` has sizes to include, the largest last."""
        axes, found = self._sampler.axes, False
        require_room(largest_step(original.graph, axes.at(dims[-1])[0]), "one step of the model")
        for seed, choices in enumerate(axes.survey(), self._seed):
            if trial := self.first_accepted(self._sampler.candidates(choices, seed)):
                found = True
                yield trial
        for sizes in filter(None, dims):
            self._failures.clear()
            if trial := self.first_accepted(self._sampler.candidates(axes.at(sizes), self._seed)):
                found = True
                yield trial
            else:
                self.warnings["dims"] = f"the original fails at the given sizes. {self._failures[0]}"
        if not found:
            raise OptionError(
                f"the original accepts no made-up inputs; give sizes or real inputs. {self._failures[0]}"
            )

    def _steered(
        self, coverages: Sequence[Coverage], samples: list[Sample], original: Model
    ) -> Iterator[OriginalRun]:
        """Trials for the loops and branches that the `samples` have not reached."""
        tries = itertools.count()
        for coverage, sample in itertools.product(coverages, samples):
            coverage.record(sample)
        base = next((sample for sample in samples if 1 not in sample.sizes.values()), samples[-1])
        for coverage in coverages:
            for goal in coverage.unmet:
                # The way into an inner subgraph starts from the inputs that reached the one around it.
                start = coverage.entrances.get(goal.holder, base)
                candidates = steering.towards(
                    goal, coverage.trips, self._sampler, start, self._seed, original
                )
                for sample in itertools.islice(candidates, _TRIES_PER_GOAL):
                    if goal not in coverage.unmet or next(tries) >= _TRIES:
                        break
                    trial = self.first_accepted([sample], max(_PATIENCE * self._slowest, _LEAST_SECONDS))
                    if trial and [other for other in coverages if other.record(sample)]:
                        yield trial
        self.unreached = list(dict.fromkeys(str(goal) for coverage in coverages for goal in coverage.unmet))


def _has_subgraphs(model: Model) -> bool:
    return any(node.op.graphs for root in model.roots for node in root.nodes)


def _trips(subject: Subject) -> Trips:
    return Trips(
        unwrapped(load(subject.source, inline_all_but=())) if subject.model.functions else subject.model
    )
