"""Checks in ONNX Runtime that one model computes what another does."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from eopt.executor.closeness import TOLERANCES, Depth, Gap, gap
from eopt.executor.divergence import Subject, first_divergence
from eopt.executor.feeds import fit_feeds, given_feeds
from eopt.executor.precision import through_half_precision
from eopt.executor.randomness import Randomness, find_randomness
from eopt.executor.samples import Sample, Sampler
from eopt.executor.sessions import Feeds, Port, RuntimeFailure, Session, Settings
from eopt.executor.verdict import Verdict
from eopt.ir.errors import OptionError, unknown_name
from eopt.ir.load import Source

# The runtime's fusions round differently. Two optimized runs may be this many times further apart
# than the original is from itself with and without them.
DRIFT_FACTOR = 2

_STATE = {"plain": "optimizations off", "default": "optimizations on"}


def verify(
    a: Source,
    b: Source,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Feeds | str | os.PathLike[str] | None = None,
    outputs: Sequence[str] | None = None,
    fixed_shapes: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
) -> Verdict:
    """Compares `b` with the original `a`, with the runtime's optimizations off and on.

    Both run on `inputs` if given, and otherwise on made-up inputs at several sizes, `dims` among
    them. `outputs` names the tensors of `a` that `b` was cut down to. `fixed_shapes` lets `b` have
    static axes where `a` has dynamic ones. `tolerance` replaces the error allowed in floats.
    Raises an error if the original runs on none of the inputs.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise OptionError(f"the tolerance must be a number of at least 0, not {tolerance}")
    comparison = _Comparison(Subject.of(a), Subject.of(b), outputs, tolerance, seed)
    comparison.run(dims or {}, given_feeds(inputs), fixed_shapes)
    return comparison.verdict()


@dataclass(frozen=True)
class _Trial:
    """A sample that the original accepts, and what it gave."""

    sample: Sample
    wanted: dict[str, Any]


class _Comparison:
    def __init__(
        self, a: Subject, b: Subject, outputs: Sequence[str] | None, tolerance: float | None, seed: int
    ) -> None:
        graph = a.model.graph
        tensors = dict.fromkeys([*graph.outputs, *graph.producers, *graph.inputs, *graph.constants])
        for name in outputs or ():
            if name not in tensors:
                raise unknown_name("tensor", name, tensors)
        self._a, self._b, self._tolerance, self._seed = a, b, tolerance, seed
        self._is_cut = bool(outputs)
        self._outputs = list(dict.fromkeys(outputs or graph.outputs))
        self._sampler, self._halved = Sampler(a.model), through_half_precision(a.model)
        self._differences: list[str] = []
        self._warnings: dict[str, str] = {}  # one for each subject
        self._not_compared: dict[str, None] = {}
        self._sizes: list[dict[str, int]] = []
        self._largest_error = 0.0
        self._divergence: str | None = None

    def verdict(self) -> Verdict:
        return Verdict(
            tuple(self._differences),
            tuple(self._warnings.values()),
            tuple(self._not_compared),
            tuple(self._sizes),
            self._largest_error,
            self._divergence,
        )

    def run(self, dims: Mapping[str, int], inputs: Feeds | None, fixed_shapes: bool) -> None:
        self._sampler.axes.check(dims)
        given = None if inputs is None else self._sampler.given(fit_feeds(self._a.model.graph, inputs))
        sessions = self._open("plain", self._a.session("plain", self._outputs))
        if sessions is None:
            return
        self._differences += self._interface_differences(*sessions, fixed_shapes)
        if self._differences:
            return
        for name, port in sessions[1].inputs.items():
            self._sampler.axes.pin(
                name, {i: size for i, size in enumerate(port.shape) if isinstance(size, int)}
            )
        trials = self._run_plain(*sessions, dims, given)
        del sessions  # two copies of the weights are enough
        if not self._differences:
            self._run_optimized(trials)

    def _open(self, settings: Settings, original: Session) -> tuple[Session, Session] | None:
        try:
            return original, self._b.session(settings)
        except RuntimeFailure as failure:
            self._differences.append(f"only the original loads ({_STATE[settings]}): {failure}")
            return None

    def _interface_differences(self, a: Session, b: Session, fixed_shapes: bool) -> Iterator[str]:
        needed = [name for name in a.inputs if name in b.inputs] if self._is_cut else list(a.inputs)
        yield from _port_differences(
            "input", {name: a.inputs[name] for name in needed}, b.inputs, ordered=True
        )
        wanted = {name: a.outputs[name] for name in self._outputs}
        yield from _port_differences("output", wanted, b.outputs, ordered=not self._is_cut)
        for name, port in b.inputs.items():
            if name in a.inputs and not _takes_same_shapes(a.inputs[name], port, fixed_shapes):
                yield f"input {name!r} has shape {list(port.shape)} instead of {list(a.inputs[name].shape)}"
        if not self._is_cut and (frozen := [name for name in a.overridable if name not in b.overridable]):
            self._warnings["frozen"] = (
                f"{len(frozen)} of the original's defaults, such as {frozen[0]!r}, cannot be overridden"
            )

    def _run_plain(
        self, a: Session, b: Session, dims: Mapping[str, int], given: Sample | None
    ) -> list[_Trial]:
        trials = []
        for trial in self._trials(a, dims) if given is None else [self._given_trial(a, given)]:
            trials.append(trial)
            self._sizes.append(trial.sample.sizes)
            if not self._check(b, trial, "plain", {}):
                return trials
        if given is None:
            # Axes of size one hide a mix-up, so start from the smallest trial that has none.
            samples = [trial.sample for trial in trials]
            self._try_unequal_axes(a, b, next((s for s in samples if 1 not in s.sizes.values()), samples[0]))
        return trials

    def _given_trial(self, a: Session, sample: Sample) -> _Trial:
        try:
            return _Trial(sample, a.run(sample.feeds, self._outputs))
        except RuntimeFailure as failure:
            raise OptionError(f"the original fails on the given inputs. {failure}") from failure

    def _trials(self, a: Session, dims: Mapping[str, int]) -> Iterator[_Trial]:
        failures: list[str] = []
        found = False
        for seed, choices in enumerate(self._sampler.axes.survey(), self._seed):
            if trial := self._first_accepted(a, self._sampler.candidates(choices, seed), failures):
                found = True
                yield trial
        if dims:
            failures.clear()
            candidates = self._sampler.candidates(self._sampler.axes.at(dims), self._seed)
            if trial := self._first_accepted(a, candidates, failures):
                found = True
                yield trial
            else:
                self._warnings["dims"] = f"the original fails at the given sizes. {failures[0]}"
        if not found:
            raise OptionError(
                f"the original accepts no made-up inputs; give sizes or real inputs. {failures[0]}"
            )

    def _first_accepted(self, a: Session, candidates: Iterable[Sample], failures: list[str]) -> _Trial | None:
        for sample in candidates:
            try:
                return _Trial(sample, a.run(sample.feeds, self._outputs))
            except RuntimeFailure as failure:
                failures.append(f"At {sample}: {failure}")
        return None

    def _try_unequal_axes(self, a: Session, b: Session, base: Sample) -> None:
        for axis, name, shapes in self._sampler.axes.unequal(base.sizes):
            sample = self._sampler.draw(shapes, base.sizes, self._seed)
            if f"axis {axis}" in self._warnings or not (trial := self._first_accepted(a, [sample], [])):
                continue
            with suppress(RuntimeFailure):
                if not any(found.problem for found, _ in self._gaps(b, trial).values()):
                    continue
            self._warnings[f"axis {axis}"] = (
                f"the original also runs when the axes named {axis!r} are unequal (in {name!r}), "
                "and then the models differ; if they can be unequal, optimize with --no-trust-dim-names"
            )

    def _run_optimized(self, trials: Sequence[_Trial]) -> None:
        try:
            sessions = self._open("default", self._a.session("default", self._outputs))
        except RuntimeFailure as failure:
            self._warnings["default"] = f"the original loads only with optimizations off. {failure}"
            return
        if sessions is None:
            return
        for plain in trials:
            failures: list[str] = []
            if (trial := self._first_accepted(sessions[0], [plain.sample], failures)) is None:
                self._warnings["default"] = f"the original fails with optimizations on. {failures[0]}"
            elif not self._check(sessions[1], trial, "default", plain.wanted):
                return

    def _check(self, b: Session, trial: _Trial, settings: Settings, unoptimized: Mapping[str, Any]) -> bool:
        """Records how `b` does on one trial, and returns whether it agrees."""
        where = f"at {trial.sample}, {_STATE[settings]}"
        try:
            gaps = self._gaps(b, trial)
        except RuntimeFailure as failure:
            self._differences.append(f"only the original runs {where}: {failure}")
            return False
        differing = []
        for name, (found, is_random) in gaps.items():
            if is_random:
                self._not_compared[name] = None
            self._largest_error = max(self._largest_error, found.error)
            if not found.problem:
                continue
            drift = gap(unoptimized[name], trial.wanted[name]).error if unoptimized else 0.0
            if found.error <= DRIFT_FACTOR * drift < math.inf and self._tolerance is None:
                self._warnings[f"drift {name}"] = (
                    f"output {name!r} is off by {found.error:.1e} with the runtime's optimizations on, "
                    f"but they move the original by {drift:.1e} too"
                )
            else:
                differing.append(name)
                self._differences.append(f"output {name!r} {found.problem} {where}")
        if differing:
            self._locate(differing, trial.sample, settings)
        return not differing

    def _gaps(self, b: Session, trial: _Trial) -> dict[str, tuple[Gap, bool]]:
        """For each output, how far it is off, and whether randomness kept its values from counting."""
        got = b.run(trial.sample.feeds, self._outputs)
        gaps = {
            name: (gap(wanted, got[name], self._tolerance_of(name)), False)
            for name, wanted in trial.wanted.items()
        }
        if differing := [name for name, (found, _) in gaps.items() if found.problem]:
            random = self._randomness(trial.sample)
            for name in differing:
                if name in random.values:
                    depth: Depth = "types" if name in random.shapes else "shapes"
                    gaps[name] = gap(trial.wanted[name], got[name], depth=depth), True
        return gaps

    def _tolerance_of(self, name: str) -> float | None:
        return TOLERANCES[2] if self._tolerance is None and name in self._halved else self._tolerance

    def _randomness(self, sample: Sample) -> Randomness:
        return find_randomness(self._a.model, self._sampler.silenced(sample.feeds))

    def _locate(self, outputs: Sequence[str], sample: Sample, settings: Settings) -> None:
        try:
            self._divergence = first_divergence(
                self._a,
                self._b,
                outputs,
                sample.feeds,
                settings=settings,
                tolerance_of=self._tolerance_of,
                ignored=self._randomness(sample).values,
            )
        except RuntimeFailure as failure:
            self._warnings["divergence"] = f"the intermediate tensors could not be compared. {failure}"


def _port_differences(
    kind: str, a: Mapping[str, Port], b: Mapping[str, Port], *, ordered: bool
) -> Iterator[str]:
    yield from (f"{kind} {name!r} is missing" for name in a if name not in b)
    yield from (f"{kind} {name!r} is new" for name in b if name not in a)
    if ordered and a.keys() == b.keys() and list(a) != list(b):
        yield f"the {kind}s are in another order"
    for name, port in a.items():
        if name in b and b[name].type != port.type:
            yield f"{kind} {name!r} has type {b[name].type} instead of {port.type}"


def _takes_same_shapes(a: Port, b: Port, fixed_shapes: bool) -> bool:
    if len(a.shape) != len(b.shape):
        return fixed_shapes and not a.shape  # the runtime reports an unknown rank as no axes
    return all(
        one == other if isinstance(one, int) else fixed_shapes or not isinstance(other, int)
        for one, other in zip(a.shape, b.shape, strict=True)
    )
