"""Optimizing a model from Python: into memory, or from one file to another."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Unpack

import onnx

from eopt.destinations import outputs_for
from eopt.ir.host.memo import forgetting
from eopt.ir.onnx.load import Source
from eopt.options import Options, PathLike, Settings
from eopt.pipeline import extract_to_file, extract_to_memory
from eopt.stats import Progress, Stats


@forgetting()
def optimize(model_or_path: Source, **options: Unpack[Options]) -> onnx.ModelProto:
    """The optimized model. The argument is not changed."""
    return extract_to_memory(model_or_path, Settings.of(options), Progress(warnings.warn), reasons=False)


@forgetting()
def optimize_with_stats(model_or_path: Source, **options: Unpack[Options]) -> tuple[onnx.ModelProto, Stats]:
    """The optimized model, and the statistics that `--stats` writes."""
    progress = Progress(warnings.warn)
    return extract_to_memory(model_or_path, Settings.of(options), progress, reasons=True), progress.stats


@forgetting()
def optimize_file(
    source: Source,
    target: PathLike,
    *,
    external_data: bool = False,
    fit: str | int | None = None,
    verify: bool = False,
    measure: bool = False,
    report: PathLike | None = None,
    **options: Unpack[Options],
) -> Stats:
    """Writes the optimized model without ever holding its weights, so it may be over 2 GB."""
    progress, settings = Progress(warnings.warn), Settings.of(options).for_files(external_data, fit)
    with outputs_for(source, {**options, "rules": settings.rules}, report) as outputs:
        extract_to_file(source, Path(target), settings, progress, outputs, verify, measure, report)
    return progress.stats
