"""The whole flow: load, infer shapes, saturate, select, plan, check and write."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import ModelProto

from eopt.cost_models.files import blaming
from eopt.destinations import claim_model
from eopt.extract.decisions import Candidate
from eopt.extraction import Extraction
from eopt.fidelity import fidelity_check
from eopt.inspection import Inspection
from eopt.ir.errors import CheckError
from eopt.ir.graph import Model
from eopt.ir.host.files import scratch_folder
from eopt.ir.host.outputs import Outputs
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.save import draft, save, to_proto
from eopt.job import open_job, title_of
from eopt.options import PathLike, Settings
from eopt.reasons.diagnosis import diagnosis
from eopt.reasons.outcomes import rule_outcomes
from eopt.rules.engine.process import warm_up
from eopt.rules.engine.program import REWRITING, needed_for
from eopt.rules.language.reader import read_rulebook
from eopt.simplify import Simplifier
from eopt.stats import Progress


@contextmanager
def extraction(source: Source, settings: Settings, progress: Progress) -> Iterator[Extraction]:
    """Everything ahead of planning. Folded weights last as long as the `with` block."""
    warm_up()
    book = read_rulebook(settings.rules).chosen(settings.skip, settings.enable, settings.exact)
    with scratch_folder() as scratch, blaming(settings.cost_source):
        job = open_job(source, settings, book, progress)  # load, and infer shapes
        with fidelity_check(job, Path(scratch)) as fidelity:
            simplifier = Simplifier(job, needed_for(book, REWRITING), Path(scratch))
            simplified = simplifier.model()  # saturate, and select
            yield Extraction.of(job, simplified, simplifier, fidelity)


def _model_of(extracted: Extraction, plan: Candidate) -> Model:
    """If a forbidden operator remains, the user's rules were perhaps meant to remove it."""
    try:
        return extracted.model(plan)
    except CheckError as refusal:
        outcomes = extracted.job.progress.stats.rule_outcomes = rule_outcomes(extracted, plan, None)
        idle = [f"  {own.rule} {own.detail}" for own in outcomes if own.outcome not in ("used", "stated")]
        raise CheckError("\n".join([str(refusal), *idle])) from None


def give_reasons(extracted: Extraction, plan: Candidate) -> None:
    progress = extracted.job.progress
    with progress.stage("plan"):
        progress.stats.diagnosis = diagnosis(extracted, plan)
        progress.stats.rule_outcomes = rule_outcomes(extracted, plan, progress.stats.diagnosis)


def extract_to_memory(source: Source, settings: Settings, progress: Progress, reasons: bool) -> ModelProto:
    with extraction(source, settings, progress) as extracted:
        model = _model_of(extracted, plan := extracted.best())
        if reasons:
            give_reasons(extracted, plan)
        with progress.stage("write"):
            return to_proto(model)


def extract_to_file(
    source: Source,
    target: Path,
    settings: Settings,
    progress: Progress,
    outputs: Outputs,
    verify: bool,
    measure: bool,
    report: PathLike | None,
) -> None:
    """Drafts the result and the report in `outputs`, so nothing is replaced until its block has ended."""
    claim_model(outputs, source, target, settings.external_data or settings.fit is not None)
    with extraction(source, settings, progress) as extracted:
        job = extracted.job
        outputs.sources += job.model.files
        plan = extracted.best()
        model, external_data = _model_of(extracted, plan), plan.packaging.external
        give_reasons(extracted, plan)
        if verify or measure:
            from eopt import trials

            with scratch_folder() as folder:
                save(model, result := Path(folder, "result.onnx"), external_data=external_data)
                if verify:
                    trials.verify_draft(source, result, job)
                if measure:
                    trials.measure_draft(source, result, job, plan.graph)
        if report is not None:
            from eopt.report import render

            before = Inspection.of(job.whole, job.given_meter, progress.stats.dims)
            after = Inspection.of(plan.graph, job.meter.packaged(plan.packaging), progress.stats.dims)
            page = render(title_of(source), before=before, after=after, stats=progress.stats)
            outputs.write_text(Path(report), page)
        with progress.stage("write"):
            draft(model, target, outputs, external_data=external_data)
