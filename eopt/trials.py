"""Runs a draft of the result beside its source in ONNX Runtime, to verify or to measure it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from onnx import ModelProto

from eopt.executor.inputs.feeds import candidate_feeds, check_feeds, given_feeds, make_feeds
from eopt.executor.measure.child import RUNS
from eopt.executor.measure.runs import measure, measure_process
from eopt.executor.room import require_room, room_bytes
from eopt.executor.sessions import Feeds, RuntimeFailure, SessionMode
from eopt.executor.verify.compare import Comparison
from eopt.extract.decisions import Candidate
from eopt.ir.errors import CheckError, OptionError
from eopt.ir.graph import Graph, Model
from eopt.ir.host.files import scratch_folder
from eopt.ir.liveness import as_run
from eopt.ir.onnx.formats import is_text
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.save import save
from eopt.ir.targets.ort.target import UNOPTIMIZED_ONNXRUNTIME
from eopt.job import Job
from eopt.stats import Measured

# Made-up inputs that a model may refuse, before a fit goes by the prediction alone.
_FEEDS_TRIED = 4


def verify_draft(source: Source, draft: Path, job: Job) -> None:
    settings = job.settings
    with job.progress.stage("verify"):
        # Without pins and fences, the runtime's own rewrites may round differently.
        levels: tuple[SessionMode, ...] = ("plain", "default") if settings.target.optimizes else ("plain",)
        exact_in = levels * settings.exact
        comparison = Comparison(source, draft, settings.outputs, settings.slices, exact_in=exact_in)
        verdict = comparison.run(settings.bounds, settings.inputs, bool(settings.input_shapes))
    job.progress.stats.verified = str(verdict)
    if not verdict.ok:
        may_be_rounding = verdict.largest_error > 0 and not settings.exact
        hint = "\nIf the model amplifies rounding errors, try --exact." if may_be_rounding else ""
        raise CheckError(f"the result failed verification and was not written. {verdict}{hint}")


def measure_draft(source: Source, draft: Path, job: Job, planned: Graph) -> None:
    if isinstance(source, ModelProto):
        raise OptionError("measuring needs the model as a file")
    if is_text(Path(source)):  # the runtime reads only protobuf
        save(job.given, source := draft.with_name("source.onnx"))
    given = [given_feeds(feeds) for feeds in job.settings.inputs[:1]]
    with job.progress.stage("measure"):
        require_room(as_run(job.whole, UNOPTIMIZED_ONNXRUNTIME).peak, "the original's tensors")
        feeds = check_feeds(draft, given[0]) if given else make_feeds(draft, job.progress.stats.dims)
        for label, path, graph in (("before", source, job.whole), ("after", draft, planned)):
            default, plain = measure(path, feeds), measure(path, feeds, settings="plain")
            predicted = as_run(graph, UNOPTIMIZED_ONNXRUNTIME).peak
            job.progress.stats.measured[label] = Measured(
                default.loaded_bytes, default.working_bytes, default.seconds, plain.working_bytes, predicted,
                *measure_process(path, feeds),
            )  # fmt: skip


def private_bytes(model: Model, plan: Candidate, job: Job) -> int | None:
    """What the plan's process takes at the planned sizes, or None if it cannot be run here and now."""
    seconds = RUNS * job.watchdog.limits.seconds
    if plan.usage.private_bytes > room_bytes() or RUNS * plan.usage.work > seconds * 1e9:
        return None
    with scratch_folder() as folder, suppress(TimeoutError, OptionError):
        save(model, draft := Path(folder, "result.onnx"), external_data=plan.packaging.external)
        given = [check_feeds(draft, given_feeds(feeds)) for feeds in job.settings.inputs[:1]]
        for feeds in given or islice(candidate_feeds(draft, job.progress.stats.dims), _FEEDS_TRIED):
            if sizes := list(_private_bytes_by_switch(draft, feeds, seconds)):
                return max(sizes)
    return None


def _private_bytes_by_switch(draft: Path, feeds: Feeds, seconds: float) -> Iterator[int]:
    """An input of one bool may choose a branch, so the model also runs with those turned round."""
    switches = {
        n: ~v for n, v in feeds.items() if isinstance(v, np.ndarray) and v.dtype == bool and v.size == 1
    }
    turned = {**feeds, **{name: np.asarray(value) for name, value in switches.items()}}
    for each in (feeds, turned) if switches else (feeds,):
        with suppress(RuntimeFailure):
            yield measure_process(draft, each, seconds).private_bytes
