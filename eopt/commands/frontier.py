"""The frontier: the plans that no other beats in both memory and work."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from eopt.destinations import outputs_for
from eopt.extraction import Extraction
from eopt.frontier_rows import FrontierRow
from eopt.guesses import warn_of_guesses
from eopt.inspection import Inspection
from eopt.ir.errors import OptionError
from eopt.ir.host.memo import forgetting
from eopt.ir.host.outputs import Outputs
from eopt.ir.host.units import flag_bytes, parse_bytes
from eopt.ir.onnx.load import Source
from eopt.job import title_of
from eopt.options import Options, PathLike, Settings
from eopt.pipeline import extraction
from eopt.stats import Progress

FORMAT_VERSION = 1
_BUDGETS = 8
_NO_BUDGET = 1 << 62


@forgetting()
def frontier(
    model_or_path: Source, *, report: PathLike | None = None, **options: Unpack[Options]
) -> list[FrontierRow]:
    """From the least memory to the least work."""
    settings = Settings.of(options)
    with outputs_for(model_or_path, {**options, "rules": settings.rules}, report) as outputs:
        return trace_frontier(model_or_path, settings, Progress(warnings.warn), outputs, report)


def trace_frontier(
    source: Source, settings: Settings, progress: Progress, outputs: Outputs, report: PathLike | None
) -> list[FrontierRow]:
    if settings.budget is not None:
        raise OptionError("the frontier tries budgets by itself, so it takes none")
    budgeted = replace(settings, budget=_NO_BUDGET)  # for the sizes that each row's flag would assume
    with extraction(source, budgeted, progress) as extracted, progress.stage("plan"):
        outputs.sources += extracted.job.model.files
        warn_of_guesses(extracted.job, [], extracted.job.model.graph)
        rows = _rows(extracted)
        if report is not None:
            from eopt.report import render

            before = Inspection.of(extracted.job.whole, extracted.job.given_meter, progress.stats.dims)
            outputs.write_text(Path(report), render(title_of(source), before=before, frontier=rows))
    return rows


def _rows(extracted: Extraction) -> list[FrontierRow]:
    # Each row is planned afresh, exactly as its flag would be.
    within = extracted.plan
    goal, before = extracted.goal, extracted.job.progress.stats.before
    assert before
    leanest, quickest = within(0), within(_NO_BUDGET)
    extracted.require_allowed(quickest.graph)
    least, most = (max(goal.need(plan.usage), 1) for plan in (leanest, quickest))
    budgets = [least, *np.geomspace(least, max(most, least), _BUDGETS)[1:-1].astype(int).tolist(), most]
    rows = []
    for size in dict.fromkeys(map(flag_bytes, budgets)):
        budget = parse_bytes(size, "the budget")
        plan = extracted.packager.plain(within(budget))
        if goal.need(usage := plan.usage) <= budget:
            summary = "; ".join(step.summary for step in plan.steps) or "unchanged"
            relative = usage.work / before.work if before.work else 1
            rows.append(
                FrontierRow(
                    f"--budget {size}", goal.need(usage), usage.peak_bytes, goal.growth(usage),
                    usage.work, relative, extracted.nodes_of(plan), summary,
                    usage.private_bytes, usage.resident_bytes, usage.private_parts,
                )
            )  # fmt: skip
    kept: list[FrontierRow] = []
    for row in sorted(rows, key=lambda row: (row.need_bytes, row.work)):
        if not kept or row.work < kept[-1].work:
            kept.append(row)
    return kept


def frontier_json(rows: Sequence[FrontierRow]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, "rows": list(map(asdict, rows))}, indent=2) + "\n"
