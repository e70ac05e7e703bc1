"""One model, loaded and typed, with the tools that every stage shares."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from eopt.cost_models.meter import Meter
from eopt.cost_models.objectives import is_allowed
from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir import interface
from eopt.ir.arguments import GivenFeeds
from eopt.ir.constants import Pool
from eopt.ir.graph import Graph, Model, Node
from eopt.ir.host.units import dim_flags
from eopt.ir.onnx.load import Source, load
from eopt.ir.onnx.opsets import with_opset
from eopt.ir.onnx.wire import MAX_MESSAGE_BYTES
from eopt.ir.packaging import Packaging, packaging_of, unwrapped
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import Sizes
from eopt.ir.slicing import with_slices
from eopt.ir.targets.declarations import corrected
from eopt.ir.targets.ownership import with_weights_given_back
from eopt.ir.tiles import has_tiles
from eopt.misfits import misfits
from eopt.options import Settings
from eopt.rules.engine.mirror import Services
from eopt.rules.engine.watchdog import Watchdog
from eopt.rules.language.rulebook import Rulebook
from eopt.sizes.ranges import SizeRanges
from eopt.stats import Progress

_OPERANDS_PER_NODE = 5


@dataclass(frozen=True)
class Job:
    """`given` is the model as it was loaded, and `whole` the main graph before it was cut down to the
    outputs asked for. Any inputs in `settings` have been read, and the largest come first. `meter` prices
    plans in the packaging that they are planned for, and `given_meter` the input in its own."""

    model: Model
    whole: Graph
    given: Model
    ranges: SizeRanges
    settings: Settings
    book: Rulebook
    services: Services
    meter: Meter
    given_meter: Meter
    watchdog: Watchdog
    progress: Progress


def open_job(source: Source, settings: Settings, book: Rulebook, progress: Progress) -> Job:
    """A budget or a fit is a promise about known sizes, so under one an unset axis stays small."""
    with progress.stage("load"):
        loaded = load(source, inline_all_but=book.operators)
        given = model = settings.target.prepared(unwrapped(loaded), settings.exact)
        samples = _fitted(settings.inputs, model.graph)
        if any(map(has_tiles, model.graph.walk())):
            model = replace(model, graph=with_weights_given_back(model.graph, model.names()))
        model = interface.with_input_shapes(model, settings.input_shapes)
    caps = settings.limits.for_model(sum(_weight(node) for part in model.walk() for node in part.nodes))
    warn = None if settings.strict else progress.warn
    watchdog = Watchdog(caps, time.monotonic() + caps.seconds, progress.stats.egraph, warn)
    with progress.stage("infer shapes"):
        runs = sorted(((f, _observed(given, f, len(samples), watchdog)) for f in samples), key=_largest_first)
        settings = replace(settings, inputs=tuple(feeds for feeds, _ in runs))
        sizes = Sizes(settings.dims, settings.trust_dim_names, runs[0][1] if runs else {})
        if settings.opset not in (None, model.opsets.get("", settings.opset)):
            typed, services = _typed(model, sizes, book, watchdog)
            model = with_opset(
                typed,
                settings.opset or 0,
                RuntimeEvaluator if settings.target.optimizes else None,
                settings.exact,
            )
        typed, services = _typed(model, sizes, book, watchdog)
        ranges = SizeRanges.of(typed, services.inference, settings.bounds, [shapes for _, shapes in runs])
        if settings.budget is settings.fit is None:
            ranges = ranges.grown(Meter(settings.cost, settings.target))
        if (planned := ranges.by_symbol(ranges.planned)) != services.inference.input_dims:
            typed, services = _typed(model, replace(sizes, dims=planned), book, watchdog)
        model, ranges, inference = typed, replace(ranges, graph=typed.graph), services.inference
    _note_sizes(ranges, inference, settings, progress)
    for problem in misfits(model, book, settings.cost):
        progress.warn(problem)
    whole = graph = corrected(model.graph, inference.input_dims)
    if settings.input_shapes:
        graph = interface.with_static_outputs(graph)
    if settings.outputs is not None:
        graph = interface.with_outputs(graph, settings.outputs)
    model = replace(model, graph=graph)
    if settings.slices:
        model = replace(model, graph=with_slices(model, settings.slices, inference))
    points = tuple(map(ranges.point, ranges.priced))
    unrolls = settings.unroll or not is_allowed(settings.cost, "Loop")
    packaging = _planned_packaging(model, settings, unrolls)
    meter = Meter(settings.cost, settings.target, points, settings.threads, packaging, unrolls)
    given_meter = meter.packaged(packaging_of(loaded))
    return Job(model, whole, given, ranges, settings, book, services, meter, given_meter, watchdog, progress)


def _planned_packaging(model: Model, settings: Settings, unrolls: bool) -> Packaging:
    """A fit plans for the leanest, and takes a plainer one afterwards if that will do."""
    if settings.fit is not None:
        return Packaging(external=True, wrapped=not unrolls)
    is_too_large = sum(part.weight_bytes for part in model.walk()) > MAX_MESSAGE_BYTES
    return Packaging(external=settings.external_data or is_too_large)


def _note_sizes(ranges: SizeRanges, inference: Inference, settings: Settings, progress: Progress) -> None:
    stats, assumed = progress.stats, {name: axis for name, axis in ranges.axes.items() if axis.is_assumed}
    stats.dims, stats.assumed, stats.threads = (
        dict(inference.input_dims),
        list(assumed),
        list(settings.threads),
    )
    stats.ranges = {name: [axis.low, axis.high] for name, axis in ranges.axes.items()}
    if assumed:
        flags = dim_flags({name: axis.planned for name, axis in assumed.items()})
        spans = ", ".join(f"{name}={axis.low}..{axis.high}" for name, axis in assumed.items())
        progress.warn(f"no size was given for {', '.join(assumed)}, so costs assume {flags} (speed: {spans})")


def _weight(node: Node) -> int:
    """In the default limits, a node with very many operands or results counts as several."""
    return max((len(node.inputs) + len(node.outputs)) // _OPERANDS_PER_NODE, 1)


def _typed(model: Model, sizes: Sizes, book: Rulebook, watchdog: Watchdog) -> tuple[Model, Services]:
    evaluator, pool = RuntimeEvaluator(model.opsets), Pool()
    inference = Inference(model, evaluator, pool, sizes, book.records)
    typed = inference.annotate(watchdog.deadline)
    if inference.timed_out:
        watchdog.reached("time", "while inferring shapes, so some are unknown")
    return typed, Services(inference, evaluator, pool, {**book.opsets, **model.opsets})


def title_of(source: Source) -> str:
    return source.graph.name if isinstance(source, onnx.ModelProto) else Path(source).name


def _fitted(inputs: Sequence[GivenFeeds], graph: Graph) -> list[Mapping[str, Any]]:
    if not inputs:
        return []
    from eopt.executor.inputs.feeds import fit_feeds, given_feeds

    return [fit_feeds(graph, given_feeds(feeds)) for feeds in inputs]


def _largest_first(run: tuple[object, Mapping[str, tuple[int, ...]]]) -> int:
    return -sum(map(math.prod, run[1].values()))


def _observed(
    model: Model, feeds: Mapping[str, Any], among: int, watchdog: Watchdog
) -> Mapping[str, tuple[int, ...]]:
    from eopt.executor.measure.runs import observe_shapes

    try:
        return observe_shapes(model, feeds, watchdog.seconds_left / (1 + among))
    except TimeoutError:
        watchdog.reached("time", "while running the model on the given inputs, so some sizes are guessed")
        return {name: tuple(value.shape) for name, value in feeds.items() if hasattr(value, "shape")}
