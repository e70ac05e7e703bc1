"""Optimizing a model from Python: into memory, or from one file to another."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Unpack

import onnx

from eopt.commands.destinations import claim_model, outputs_for
from eopt.ir.host.files import scratch_folder
from eopt.ir.host.memo import forgetting
from eopt.ir.host.outputs import Outputs
from eopt.ir.onnx.load import Source
from eopt.ir.onnx.save import draft, save, to_proto
from eopt.job import title_of
from eopt.options import Options, PathLike, Settings
from eopt.pipeline import extraction
from eopt.stats import Progress, Stats


def optimize(model_or_path: Source, **options: Unpack[Options]) -> onnx.ModelProto:
    """The optimized model. The argument is not changed."""
    return optimize_with_stats(model_or_path, **options)[0]


@forgetting()
def optimize_with_stats(model_or_path: Source, **options: Unpack[Options]) -> tuple[onnx.ModelProto, Stats]:
    """The optimized model, and the statistics that `--stats` writes."""
    progress = Progress(warnings.warn)
    with extraction(model_or_path, Settings.of(options), progress) as extracted:
        model = extracted.model(extracted.best())
        with progress.stage("write"):
            return to_proto(model), progress.stats


@forgetting()
def optimize_file(
    source: Source,
    target: PathLike,
    *,
    external_data: bool = False,
    verify: bool = False,
    measure: bool = False,
    report: PathLike | None = None,
    **options: Unpack[Options],
) -> Stats:
    """Writes the optimized model without ever holding its weights, so it may be over 2 GB."""
    progress, settings = Progress(warnings.warn), Settings.of(options)
    with outputs_for(source, {**options, "rules": settings.rules}, report) as outputs:
        extract_to_file(
            source, Path(target), settings, progress, outputs, external_data, verify, measure, report
        )
    return progress.stats


def extract_to_file(
    source: Source,
    target: Path,
    settings: Settings,
    progress: Progress,
    outputs: Outputs,
    external_data: bool,
    verify: bool,
    measure: bool,
    report: PathLike | None,
) -> None:
    """Drafts the result and the report in `outputs`, so nothing is replaced until its block has ended."""
    claim_model(outputs, source, target, external_data)
    with extraction(source, settings, progress) as extracted:
        job = extracted.job
        outputs.sources += job.model.files
        plan = extracted.best()
        model = extracted.model(plan)
        if verify or measure:
            from eopt.commands import trials

            with scratch_folder() as folder:
                save(model, result := Path(folder, "result.onnx"), external_data=external_data)
                if verify:
                    trials.verify_draft(source, result, job)
                if measure:
                    trials.measure_draft(source, result, job, plan.graph)
        if report is not None:
            from eopt.commands.inspect import Inspection
            from eopt.report import render

            before, after = (
                Inspection.of(g, job.meter, progress.stats.dims) for g in (job.whole, plan.graph)
            )
            page = render(title_of(source), before=before, after=after, stats=progress.stats)
            outputs.write_text(Path(report), page)
        with progress.stage("write"):
            draft(model, target, outputs, external_data=external_data)
