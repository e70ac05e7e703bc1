"""Optimizing a model from Python: into memory, or from one file to another."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Unpack

import onnx

from eopt.ir.files import check_writable, scratch_folder, write_text
from eopt.ir.load import Source
from eopt.ir.save import save, to_proto
from eopt.job import title_of
from eopt.options import Options, PathLike, Settings
from eopt.pipeline import extraction
from eopt.stats import Progress, Stats


def optimize(model_or_path: Source, **options: Unpack[Options]) -> onnx.ModelProto:
    """The optimized model. The argument is not changed."""
    return optimize_with_stats(model_or_path, **options)[0]


def optimize_with_stats(model_or_path: Source, **options: Unpack[Options]) -> tuple[onnx.ModelProto, Stats]:
    """The optimized model, and the statistics that `--stats` writes."""
    progress = Progress(warnings.warn)
    with extraction(model_or_path, Settings.of(options), progress) as extracted:
        model = extracted.model(extracted.best())
        with progress.stage("write"):
            return to_proto(model), progress.stats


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
    progress = Progress(warnings.warn)
    extract_to_file(
        source, Path(target), Settings.of(options), progress, external_data, verify, measure, report
    )
    return progress.stats


def extract_to_file(
    source: Source,
    target: Path,
    settings: Settings,
    progress: Progress,
    external_data: bool,
    verify: bool,
    measure: bool,
    report: PathLike | None,
) -> None:
    """`target` is written last: it may be the source, and a result that fails a check is not kept."""
    check_writable(target, sparing=[settings.inputs])
    if report is not None:
        check_writable(report, sparing=[source, target, settings.inputs])
    with extraction(source, settings, progress) as extracted:
        job, plan = extracted.job, extracted.best()
        model = extracted.model(plan)
        if verify or measure:
            from eopt import trials

            with scratch_folder() as folder:
                save(model, draft := Path(folder, "draft.onnx"), external_data=external_data)
                if verify:
                    trials.verify_draft(source, draft, job)
                if measure:
                    trials.measure_draft(source, draft, job, plan.graph)
        if report is not None:
            from eopt.inspection import Inspection
            from eopt.report import render

            before, after = (
                Inspection.of(g, job.meter, progress.stats.dims) for g in (job.whole, plan.graph)
            )
            write_text(report, render(title_of(source), before=before, after=after, stats=progress.stats))
        with progress.stage("write"):
            save(model, target, external_data=external_data)
