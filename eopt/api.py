"""Optimizing a model from Python."""

from __future__ import annotations

import warnings
from typing import Unpack

import onnx

from eopt.ir.save import to_proto
from eopt.job import Source
from eopt.options import Options, Settings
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
