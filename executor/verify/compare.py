"""Checks in ONNX Runtime that one model computes what another does."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from eopt.executor.inputs.feeds import fit_feeds, given_feeds
from eopt.executor.inputs.samples import Sample, Sampler
from eopt.executor.sessions import RuntimeFailure, Session, SessionMode
from eopt.executor.verify.divergence import Subject, first_divergence
from eopt.executor.verify.noise import noise_of
from eopt.executor.verify.ports import interface_differences
from eopt.executor.verify.randomness import Randomness, find_randomness
from eopt.executor.verify.standards import FLOOR, Standards
from eopt.executor.verify.survey import OriginalRun, Survey
from eopt.executor.verify.verdict import Verdict
from eopt.ir.arguments import Bounds, GivenDims, GivenFeeds, several_feeds, size_bounds
from eopt.ir.closeness import Depth, Gap, gap
from eopt.ir.errors import OptionError, unknown_name
from eopt.ir.host.memo import forgetting
from eopt.ir.indices import GivenSlices, Index, indices_of
from eopt.ir.onnx.load import Source

_STATE = {"plain": "optimizations off", "default": "optimizations on"}


@forgetting()
def verify(
    a: Source,
    b: Source,
    *,
    dims: GivenDims | None = None,
    inputs: GivenFeeds | Sequence[GivenFeeds] | None = None,
    outputs: Sequence[str] | None = None,
    fixed_shapes: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
    exact: bool = False,
    slices: GivenSlices | None = None,
) -> Verdict:
    """Compares `b` with the original `a`, with the runtime's optimizations off and on.

    Both run on `inputs` if given, and otherwise on made-up inputs at several sizes, with both ends
    of `dims`. More are made up for loops and branches that those miss. `outputs` names the tensors of `a`
    that `b` was cut down to, and `slices` the parts of them that it gives.
    `fixed_shapes` lets `b` have static axes where `a` has dynamic ones.
    `tolerance` replaces the error allowed in floats, and `exact` allows none.
    Raises an error if the original runs on none of the inputs.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise OptionError(f"the tolerance must be a number of at least 0, not {tolerance}")
    if exact and tolerance is not None:
        raise OptionError("an exact comparison takes no tolerance")
    comparison = Comparison(a, b, outputs, indices_of(slices), tolerance, ("plain", "default") * exact, seed)
    return comparison.run(size_bounds(dims), several_feeds(inputs), fixed_shapes)


class Comparison:
    """Under the settings in `exact_in`, only equal bits pass."""

    def __init__(
        self,
        a: Source,
        b: Source,
        outputs: Sequence[str] | None,
        slices: Mapping[str, Index],
        tolerance: float | None = None,
        exact_in: Collection[SessionMode] = (),
        seed: int = 0,
    ) -> None:
        self._a, self._b = replace(Subject.of(a), slices=slices), Subject.of(b)
        self._seed, self._is_exact = seed, bool(exact_in)
        graph = self._a.model.graph
        tensors = dict.fromkeys([*graph.outputs, *graph.producers, *graph.inputs, *graph.constants])
        for name in outputs or ():
            if name not in tensors:
                raise unknown_name("tensor", name, tensors)
        self._is_cut = bool(outputs)
        self._outputs = list(dict.fromkeys(outputs or graph.outputs))
        for name in slices:
            if name not in self._outputs:
                raise unknown_name("output", name, self._outputs)
        self._sampler, self._standards = Sampler(self._a.model), Standards(self._a.model, tolerance, exact_in)
        self._differences: list[str] = []
        self._warnings: dict[str, str] = {}  # one for each subject
        self._noise: dict[str, tuple[float, str]] = {}  # the worst for each output
        self._not_compared: dict[str, None] = {}
        self._sizes: list[dict[str, int]] = []
        self._unreached: list[str] = []
        self._largest_error = 0.0
        self._divergence: str | None = None

    def run(self, bounds: Bounds, inputs: Sequence[GivenFeeds], fixed_shapes: bool) -> Verdict:
        high = {name: top for name, (_, top) in bounds.items()}
        low = high | {name: bottom for name, (bottom, _) in bounds.items() if bottom is not None}
        self._sampler.axes.check(high)
        given = [self._sampler.given(fit_feeds(self._a.model.graph, given_feeds(feeds))) for feeds in inputs]
        trials = self._run_plain([high] if low == high else [low, high], given, fixed_shapes)
        if not self._differences:
            self._run_optimized(trials)
        for file in (*self._a.model.files, *self._b.model.files):
            file.require_unchanged()
        return Verdict(
            tuple(self._differences),
            tuple(self._warnings.values()),
            tuple(self._not_compared),
            tuple(self._sizes),
            self._largest_error,
            self._divergence,
            tuple(text for _, text in self._noise.values()),
            tuple(self._unreached),
        )

    def _open_b(self, settings: SessionMode) -> Session | None:
        try:
            return self._b.session(settings)
        except RuntimeFailure as failure:
            self._differences.append(f"only the original loads ({_STATE[settings]}): {failure}")
            return None

    def _run_plain(
        self, dims: Sequence[Mapping[str, int]], given: Sequence[Sample], fixed_shapes: bool
    ) -> list[OriginalRun]:
        a = self._a.session("plain", self._outputs)
        if (b := self._open_b("plain")) is None:
            return []
        self._differences += interface_differences(
            a, b, self._outputs, is_cut=self._is_cut, fixed_shapes=fixed_shapes
        )
        if self._differences:
            return []
        if not self._is_cut and (frozen := [name for name in a.overridable if name not in b.overridable]):
            self._warnings["frozen"] = (
                f"{len(frozen)} of the original's defaults, such as {frozen[0]!r}, cannot be overridden"
            )
        for name, port in b.inputs.items():
            self._sampler.axes.pin(
                name, {i: size for i, size in enumerate(port.shape) if isinstance(size, int)}
            )
        survey, trials = Survey(self._a, self._b, a, self._outputs, self._sampler, self._seed), []
        for trial in survey.trials(dims, given):
            trials.append(trial)
            self._sizes.append(trial.sample.sizes)
            if not self._check(a, b, trial, "plain", {}):
                return trials
        self._unreached, self._warnings = survey.unreached, self._warnings | survey.warnings
        self._warn_of_faint_outputs(trials)
        if not given:
            self._try_unequal_axes(b, survey, [trial.sample for trial in trials])
        return trials

    def _warn_of_faint_outputs(self, trials: Sequence[OriginalRun]) -> None:
        for name in filter(self._standards.floored.__contains__, self._outputs):
            largest = max(float(np.abs(trial.wanted[name]).max(initial=0)) for trial in trials)
            if largest < FLOOR and not self._standards.demands_bits(name, "plain"):
                self._warnings[f"faint {name}"] = (
                    f"output {name!r} stays below {largest:.0e} on these inputs, so errors were taken "
                    f"relative to {FLOOR:.0e}; inputs on which the model responds would show more"
                )

    def _try_unequal_axes(self, b: Session, survey: Survey, samples: Sequence[Sample]) -> None:
        # Axes of size one hide a mix-up, so start from the smallest trial that has none.
        base = next((sample for sample in samples if 1 not in sample.sizes.values()), samples[0])
        for axis, name, shapes in self._sampler.axes.unequal(base.sizes):
            if f"axis {axis}" in self._warnings:
                continue
            if not (trial := survey.first_accepted([self._sampler.draw(shapes, base.sizes, self._seed)])):
                continue
            with suppress(RuntimeFailure):
                if not any(found.problem for found, _ in self._gaps(b, trial, "plain").values()):
                    continue
            self._warnings[f"axis {axis}"] = (
                f"the original also runs when the axes named {axis!r} are unequal (in {name!r}), "
                "and then the models differ; if they can be unequal, optimize with --no-trust-dim-names"
            )

    def _run_optimized(self, trials: Sequence[OriginalRun]) -> None:
        try:
            a = self._a.session("default", self._outputs)
        except RuntimeFailure as failure:
            self._warnings["default"] = f"the original loads only with optimizations off. {failure}"
            return
        if (b := self._open_b("default")) is None:
            return
        for plain in trials:
            try:
                trial = OriginalRun(plain.sample, a.run(plain.sample.feeds, self._outputs))
            except RuntimeFailure as failure:
                self._warnings["default"] = (
                    f"the original fails with optimizations on. At {plain.sample}: {failure}"
                )
                continue
            if not self._check(a, b, trial, "default", plain.wanted):
                return

    def _check(
        self,
        a: Session,
        b: Session,
        trial: OriginalRun,
        settings: SessionMode,
        unoptimized: Mapping[str, Any],
    ) -> bool:
        """Records how `b` does on one trial, and returns whether it agrees."""
        where = f"at {trial.sample}, {_STATE[settings]}"
        try:
            gaps = self._gaps(b, trial, settings)
        except RuntimeFailure as failure:
            self._differences.append(f"only the original runs {where}: {failure}")
            return False
        differing = []
        for name, (found, is_random) in gaps.items():
            if is_random:
                self._not_compared[name] = None
            self._largest_error = max(self._largest_error, found.error)
            if not found.problem:
                if found.error and self._is_exact:
                    self._warnings[f"bits {name}"] = (
                        f"output {name!r} differs in its last bits, for a reason that docs/limits.md excepts"
                    )
            elif noise := self._excuse(a, trial, name, settings, found.error, unoptimized):
                said = found.error, f"output {name!r} is off by {found.error:.1e} {where}; {noise}"
                self._noise[name] = max(said, self._noise.get(name, said))
            else:
                differing.append(name)
                self._differences.append(f"output {name!r} {found.problem} {where}")
        if differing:
            self._locate(differing, trial.sample, settings)
        return not differing

    def _excuse(
        self,
        a: Session,
        trial: OriginalRun,
        name: str,
        settings: SessionMode,
        error: float,
        unoptimized: Mapping[str, Any],
    ) -> str | None:
        """The noise of the original's own that is as large as this error, if there is any."""
        if error == math.inf or not self._standards.admits_noise(name, settings):
            return None

        def distance(wanted: Any, got: Any) -> float:
            return self._standards.gap(name, settings, wanted, got).error

        measures = noise_of(a, trial.sample.feeds, name, trial.wanted[name], unoptimized, distance)
        return next((str(noise) for noise in measures if noise.covers(error)), None)

    def _gaps(self, b: Session, trial: OriginalRun, settings: SessionMode) -> dict[str, tuple[Gap, bool]]:
        """For each output, how far it is off, and whether randomness kept its values from counting."""
        got = b.run(trial.sample.feeds, self._outputs)
        gaps = {
            name: (self._standards.gap(name, settings, wanted, got[name]), False)
            for name, wanted in trial.wanted.items()
        }
        if differing := [name for name, (found, _) in gaps.items() if found.problem]:
            random = self._randomness(trial.sample)
            for name in differing:
                if name in random.values:
                    depth: Depth = "types" if name in random.shapes else "shapes"
                    gaps[name] = gap(trial.wanted[name], got[name], depth=depth), True
        return gaps

    def _randomness(self, sample: Sample) -> Randomness:
        return find_randomness(self._a.model, self._sampler.silenced(sample.feeds))

    def _locate(self, outputs: Sequence[str], sample: Sample, settings: SessionMode) -> None:
        try:
            self._divergence = first_divergence(
                self._a,
                self._b,
                outputs,
                sample.feeds,
                settings=settings,
                standards=self._standards,
                ignored=self._randomness(sample).values,
            )
        except RuntimeFailure as failure:
            self._warnings["divergence"] = f"the intermediate tensors could not be compared. {failure}"
