"""Says why little was saved: what holds the memory, what blocked each move, and what to try next."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from eopt.cost_models import Usage
from eopt.extract.decisions import Candidate, summary_of
from eopt.extract.packager import EXTERNAL_DATA
from eopt.extract.tuning import WHOLE_SHARE, WORTH_MENTIONING, WORTH_TILES
from eopt.extraction import Extraction
from eopt.inspection import at_peak
from eopt.ir.host.units import flag_bytes, format_bytes
from eopt.reasons.obstacles import UNSPECIFIC, obstacles
from eopt.reasons.tile_blocks import has_fixed_inputs
from eopt.stats import Diagnosis, Obstacle

# A result that keeps more than this share of the memory has saved little.
_LITTLE = 3 / 4
_TENSORS_NAMED = 3


def diagnosis(extracted: Extraction, plan: Candidate) -> Diagnosis | None:
    """None if much was saved, or the run was not after the least memory."""
    settings, stats = extracted.job.settings, extracted.job.progress.stats
    before, after = stats.before, stats.after
    assert before and after
    is_stuck = after.peak_bytes > _LITTLE * before.peak_bytes
    tensors_matter = after.working_bytes >= WHOLE_SHARE * after.private_bytes
    is_little = after.private_bytes > _LITTLE * before.private_bytes
    is_little |= is_stuck and after.working_bytes > max(after.private_bytes / 2, before.private_bytes / 4)
    if not (is_little and settings.budget is settings.fit is None and _weighs_memory(extracted, after)):
        return None
    found = list(_of_weights(extracted, plan, after))
    if tensors_matter or not (found and settings.target.optimizes):
        of_tensors = _of_tensors(extracted, plan) if is_stuck else []
        found = of_tensors + found if 2 * after.working_bytes > after.private_bytes else found + of_tensors
    advice = [obstacle.advice for obstacle in found if obstacle.advice]
    if stats.assumed:
        advice.append(
            f"give the sizes that you run at with --dim, as {', '.join(stats.assumed)} had to be assumed"
        )
    for tensor in filter(None, (obstacle.tensor for obstacle in found)):
        advice.append(
            f"see the other forms of {tensor} with `eopt explain MODEL {shlex.quote(tensor)} --egraph`"
        )
    advice += ["a larger --dim, if you run larger inputs"] * bool(stats.dims)
    if extracted.context.timed_out or not all(stop.rules for stop in stats.egraph.stops):
        advice.insert(0, "raise the limit that the warning names")
    return Diagnosis(_holders(extracted, plan, after), found, next(iter(advice), None))


def _weighs_memory(extracted: Extraction, usage: Usage) -> bool:
    larger = replace(usage, peak_bytes=2 * usage.peak_bytes + 1, working_bytes=2 * usage.working_bytes + 1)
    return extracted.goal.rank(larger) > extracted.goal.rank(usage)


def _holders(extracted: Extraction, plan: Candidate, usage: Usage) -> str:
    parts = sorted(usage.private_parts.items(), key=lambda part: -part[1])
    large = [
        f"{name} {format_bytes(size)}" for name, size in parts if size >= WHOLE_SHARE * usage.private_bytes
    ]
    text = f"Of {format_bytes(usage.private_bytes)}: {', '.join(large)}."
    node, tensors = at_peak(plan.graph, extracted.context.target)
    if not (node and tensors):
        return text
    named = [f"{t.note or t.name} ({format_bytes(t.bytes)})" for t in tensors[:_TENSORS_NAMED]]
    rest = f" and {len(tensors) - len(named)} more" * (len(tensors) > len(named))
    return f"{text} The peak is at {node.op} {node.outputs[0]}, held by {', '.join(named)}{rest}."


def _of_weights(extracted: Extraction, plan: Candidate, usage: Usage) -> Iterator[Obstacle]:
    stats = extracted.job.progress.stats
    weights = usage.private_bytes - usage.working_bytes - usage.session_bytes - usage.node_bytes
    if weights < (1 - _LITTLE) * usage.private_bytes:
        return
    if not extracted.context.target.optimizes:
        yield Obstacle("weights", "stored", "the plain runtime holds every weight in memory")
    elif not plan.packaging.external:
        size = stats.private_bytes_with.get(EXTERNAL_DATA)
        advice = (
            f"{EXTERNAL_DATA}, for about {format_bytes(size)}"
            if size
            else "--fit SIZE, which maps the weights"
        )
        yield Obstacle(
            "weights", "one file", "the runtime reads all weights of a single file into memory", advice=advice
        )
    else:
        detail = (
            "the runtime packs its own copies of them, and reading them in place would cost too much time"
        )
        yield Obstacle("weights", "price", detail, advice="--fit SIZE, which gives up that time")


def _of_tensors(extracted: Extraction, plan: Candidate) -> list[Obstacle]:
    """Plans again under a budget. What that reaches was a matter of price, and the rest is blocked."""
    goal, usage, context = extracted.goal, plan.usage, extracted.context
    idle = replace(usage, peak_bytes=0, working_bytes=0)
    if goal.rank(usage) - goal.rank(idle) < WORTH_TILES:
        own, whole = map(format_bytes, (usage.working_bytes, usage.private_bytes + usage.process_bytes))
        detail = f"tensors take only {own} of a process of {whole}, so no move could pay"
        return [Obstacle("all", "price", detail)]
    budget = _round_half(usage.peak_bytes)
    if (leanest := extracted.trial_plan(budget, context.meter)) is None:
        return [Obstacle("all", "unknown", "no time was left to find out", advice="raise --time-limit")]
    blocked = partial(obstacles, extracted.simplified.graph, leanest, context, extracted.job.book)
    if (need := goal.need(leanest.usage)) > _LITTLE * usage.peak_bytes:
        lacking = list(_of_back_end(extracted, budget, usage))
        return [*lacking, *(own for own in blocked() if not (lacking and own.move == "tile"))]
    lean = extracted.packager.plain(leanest).usage
    slowdown = max(
        goal.cost.slowdowns(replace(lean, input_work=usage.work, input_range_work=usage.range_work))
    )
    more_time = lean.work / usage.work - 1
    moves = [made for made in leanest.decisions if made.bytes_saved > 0] or leanest.decisions
    detail = (
        f"a plan that {summary_of(moves)} peaks at {format_bytes(lean.peak_bytes)} and takes "
        f"{format_bytes(lean.private_bytes)} in all, for {more_time:+.0%} time"
    )
    if slowdown > more_time + 0.01:
        detail += f", and {slowdown:+.0%} at the worst size and count of threads"
    move = "tile" if any(made.kind == "tiled" for made in moves) else "recompute"
    is_leaner = lean.private_bytes < (1 - WORTH_MENTIONING) * usage.private_bytes
    advice = f"--budget {flag_bytes(max(need, budget))}, which takes that plan"
    if is_leaner or need <= budget:
        return [Obstacle(move, "price", detail, advice=advice * is_leaner)]
    return [*(own for own in blocked() if own.cause not in UNSPECIFIC), Obstacle(move, "price", detail)]


def _of_back_end(extracted: Extraction, budget: int, usage: Usage) -> Iterator[Obstacle]:
    """Plans once more, for a back end that has every operator."""
    meter = extracted.context.meter
    if not (meter.forbids_any or meter.unrolls):
        return
    free = extracted.trial_plan(budget, replace(meter, bans=False, unrolls=False))
    if free is None or free.usage.peak_bytes > _LITTLE * usage.peak_bytes:
        return
    gain = f"a plan that peaks at {format_bytes(free.usage.peak_bytes)}"
    graph, is_unrolled = extracted.simplified.graph, extracted.job.settings.unroll
    is_fixed = has_fixed_inputs(graph)
    banned = sorted({node.op.kind for node in meter.forbidden(free.graph)})
    advice = "allow those operators" if banned else "leave out --unroll"
    advice = (
        advice if is_fixed else f"fix the inputs' sizes with --input-shape, so that tiles unroll, or {advice}"
    )
    if banned:
        detail = f"{gain} needs {', '.join(banned)}, which the cost model forbids"
        yield Obstacle("tile", "forbidden", detail, operator=banned[0], advice=advice)
    elif is_unrolled:
        yield Obstacle("tile", "no loop", f"{gain} needs a loop, which --unroll forbids", advice=advice)


def _round_half(size: int) -> int:
    """Its first four bits, so that a flag can spell it."""
    dropped = max(size.bit_length() - 4, 0)
    return (size >> dropped << dropped) // 2
