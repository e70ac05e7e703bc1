"""Runs a draft of the result beside its source in ONNX Runtime, to verify or to measure it."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto

from eopt.executor.inputs.feeds import check_feeds, given_feeds, make_feeds
from eopt.executor.measure.runs import measure
from eopt.executor.room import require_room
from eopt.executor.sessions import SessionMode
from eopt.executor.verify.compare import Comparison
from eopt.ir.errors import CheckError, OptionError
from eopt.ir.graph import Graph
from eopt.ir.liveness import as_run
from eopt.ir.onnx.formats import is_text
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.save import save
from eopt.ir.targets.ort.target import UNOPTIMIZED_ONNXRUNTIME
from eopt.job import Job
from eopt.stats import Measured


def verify_draft(source: Source, draft: Path, job: Job) -> None:
    settings = job.settings
    with job.progress.stage("verify"):
        # Without pins and fences, the runtime's own rewrites may round differently.
        levels: tuple[SessionMode, ...] = ("plain", "default") if settings.target.optimizes else ("plain",)
        comparison = Comparison(source, draft, settings.outputs, exact_in=levels * settings.exact)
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
                default.loaded_bytes, default.working_bytes, default.seconds, plain.working_bytes, predicted
            )
