"""Chooses the inputs on which two models are compared, and runs the original on them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eopt.executor.evaluator import RuntimeEvaluator
from eopt.executor.inputs.samples import Sample, Sampler
from eopt.executor.room import largest_step, require_room
from eopt.executor.sessions import RuntimeFailure, Session
from eopt.executor.verify import steering
from eopt.executor.verify.coverage import Coverage
from eopt.executor.verify.divergence import Subject
from eopt.ir.constants import Pool
from eopt.ir.errors import OptionError
from eopt.ir.graph import Model
from eopt.ir.limits import Limits
from eopt.ir.onnx.load import load
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import Sizes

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

    def trials(self, dims: Mapping[str, int], given: Sample | None) -> Iterator[OriginalRun]:
        original, samples = _typed(self._subjects[0]), []
        for trial in self._made_up(original, dims) if given is None else [self._given(given)]:
            samples.append(trial.sample)
            yield trial
        models = [original, *(_typed(b) for b in self._subjects[1:] if _has_subgraphs(b.model))]
        yield from self._steered([model for model in models if _has_subgraphs(model)], samples, original)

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

    def _made_up(self, original: Model, dims: Mapping[str, int]) -> Iterator[OriginalRun]:
        axes, found = self._sampler.axes, False
        require_room(largest_step(original.graph, axes.at(dims)[0]), "one step of the model")
        for seed, choices in enumerate(axes.survey(), self._seed):
            if trial := self.first_accepted(self._sampler.candidates(choices, seed)):
                found = True
                yield trial
        if dims:
            self._failures.clear()
            if trial := self.first_accepted(self._sampler.candidates(axes.at(dims), self._seed)):
                found = True
                yield trial
            else:
                self.warnings["dims"] = f"the original fails at the given sizes. {self._failures[0]}"
        if not found:
            raise OptionError(
                f"the original accepts no made-up inputs; give sizes or real inputs. {self._failures[0]}"
            )

    def _steered(
        self, models: Sequence[Model], samples: list[Sample], original: Model
    ) -> Iterator[OriginalRun]:
        """Trials for the loops and branches that the `samples` have not reached."""
        coverages, tries = [Coverage(model) for model in models], itertools.count()
        for coverage, sample in itertools.product(coverages, samples):
            coverage.record(sample)
        base = next((sample for sample in samples if 1 not in sample.sizes.values()), samples[-1])
        for coverage, model in zip(coverages, models, strict=True):
            for goal in coverage.unmet:
                # The way into an inner subgraph starts from the inputs that reached the one around it.
                start = coverage.entrances.get(goal.holder, base)
                candidates = steering.towards(goal, model, self._sampler, start, self._seed, original)
                for sample in itertools.islice(candidates, _TRIES_PER_GOAL):
                    if goal not in coverage.unmet or next(tries) >= _TRIES:
                        break
                    trial = self.first_accepted([sample], max(_PATIENCE * self._slowest, _LEAST_SECONDS))
                    if trial and [other for other in coverages if other.record(sample)]:
                        yield trial
        self.unreached = list(dict.fromkeys(str(goal) for coverage in coverages for goal in coverage.unmet))


def _has_subgraphs(model: Model) -> bool:
    return any(node.op.graphs for root in model.roots for node in root.nodes)


def _typed(subject: Subject) -> Model:
    model = load(subject.source, inline_all_but=()) if subject.model.functions else subject.model
    seconds = Limits().for_model(len(model.graph.nodes)).seconds
    return Inference(model, RuntimeEvaluator(model.opsets), Pool(), Sizes()).annotate(
        time.monotonic() + seconds
    )
