"""Where a model's memory goes, without optimizing it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from eopt.destinations import outputs_for
from eopt.guesses import setting_the_peak, warn_of_guesses
from eopt.inspection import Inspection
from eopt.ir.arguments import GivenDims, GivenFeeds
from eopt.ir.host.memo import forgetting
from eopt.ir.host.outputs import Outputs
from eopt.ir.onnx.load import Source
from eopt.job import open_job, title_of
from eopt.options import PathLike, Settings
from eopt.rules.language.reader import read_rulebook
from eopt.stats import Progress


@forgetting()
def inspect(
    model_or_path: Source,
    *,
    dims: GivenDims | None = None,
    inputs: GivenFeeds | Sequence[GivenFeeds] | None = None,
    runtime: str = "onnxruntime",
    trust_dim_names: bool = True,
    rules: Iterable[PathLike] = (),
    report: PathLike | None = None,
    on_warning: Callable[[str], None] = warnings.warn,
) -> Inspection:
    """The model's peak and what is live at it. The model runs only if `inputs` are given.

    `rules` matter for the operators that they declare.
    """
    settings = Settings.of(
        {
            "dims": dims,
            "inputs": inputs,
            "runtime": runtime,
            "trust_dim_names": trust_dim_names,
            "rules": rules,
        }
    )
    with outputs_for(model_or_path, {"inputs": inputs, "rules": settings.rules}, report) as outputs:
        return inspected(model_or_path, settings, Progress(on_warning), outputs, report)


def inspected(
    source: Source, settings: Settings, progress: Progress, outputs: Outputs, report: PathLike | None
) -> Inspection:
    job = open_job(source, settings, read_rulebook(settings.rules), progress)
    outputs.sources += job.model.files
    warn_of_guesses(job, setting_the_peak([job.model.graph], settings.target))
    found = Inspection.of(job.model.graph, job.given_meter, progress.stats.dims)
    if report is not None:
        from eopt.report import render

        outputs.write_text(Path(report), render(title_of(source), before=found))
    return found
