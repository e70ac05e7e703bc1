"""Running a model in one preallocated arena."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from eopt.executor.arena import Arena
from eopt.executor.evaluator import RuntimeEvaluator
from eopt.executor.feeds import fit_feeds, make_feeds
from eopt.executor.interpreter import execute
from eopt.executor.layout import ArenaPlan, plan_arena, symbols_in
from eopt.executor.measure import observe_shapes
from eopt.ir.constants import Pool
from eopt.ir.errors import OptionError
from eopt.ir.graph import Graph, Model
from eopt.ir.inference import Inference, Sizes
from eopt.ir.inference.symbols import InputSizes
from eopt.ir.load import load
from eopt.ir.runtime import PLAIN, UNOPTIMIZED_ONNXRUNTIME
from eopt.job import Source, given_feeds
from eopt.options import PathLike, Settings


@dataclass(frozen=True)
class RunResult:
    outputs: dict[str, Any]
    """Arrays by name; a sequence is a list, and an empty optional is None."""
    planned_bytes: int
    """The size of the arena."""
    used_bytes: int
    """The end of the highest byte that was written."""
    peak_bytes: int
    """The most bytes that the plan has live at once. No arena is smaller."""
    plan: ArenaPlan


def run(
    model_or_path: Source,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: PathLike | Mapping[str, Any] | None = None,
    runtime: str = "onnxruntime",
    trust_dim_names: bool = True,
    on_warning: Callable[[str], None] = warnings.warn,
) -> RunResult:
    """Plans an arena and runs the model in it, on `inputs` or else on made-up ones.

    The plan is for the sizes in `dims`, and for those of the inputs where `dims` is silent. A tensor
    that outgrows its slot raises CheckError.
    """
    settings = Settings.of(
        {"dims": dims, "inputs": inputs, "runtime": runtime, "trust_dim_names": trust_dim_names}
    )
    model, plan, feeds = prepare(model_or_path, settings, on_warning)
    arena = Arena(plan.main)
    outputs = execute(model, plan.main, arena, feeds)
    return RunResult(outputs, plan.main.height, arena.used_bytes, plan.main.bound, plan)


def prepare(
    source: Source, settings: Settings, on_warning: Callable[[str], None]
) -> tuple[Model, ArenaPlan, dict[str, Any]]:
    """The typed model, its plan, and the inputs to run it on."""
    loaded, given = load(source), given_feeds(settings)
    feeds = make_feeds(source, settings.dims) if given is None else fit_feeds(loaded.graph, given)
    shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
    _check_dim_names(loaded.graph, Sizes(settings.dims, settings.trust_dim_names, shapes))
    model, sizes = _typed(loaded, settings, shapes)
    if given is None and (unset := [name for name in sizes if name not in settings.dims]):
        flags = " ".join(f"--dim {shlex.quote(f'{name}={sizes[name]}')}" for name in unset)
        on_warning(f"no size was given for {', '.join(unset)}, so the run uses {flags}")
    if _depends_on_data(model.graph, sizes):
        model, sizes = _typed(loaded, settings, observe_shapes(source, feeds))
    order = UNOPTIMIZED_ONNXRUNTIME if settings.runtime.reorders else PLAIN
    return model, plan_arena(model.graph, order, sizes), feeds


def _typed(
    model: Model, settings: Settings, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Model, dict[str, int]]:
    sizes = Sizes(settings.dims, settings.trust_dim_names, shapes)
    inference = Inference(model, RuntimeEvaluator(model.opsets), Pool(), sizes)
    return inference.annotate(), dict(inference.input_dims)


def _depends_on_data(graph: Graph, sizes: Mapping[str, int]) -> bool:
    return any(
        tensor.dtype and (tensor.shape is None or not symbols_in(tensor.shape) <= sizes.keys())
        for tensor in set(graph.types_of(graph.producers))
    )


def _check_dim_names(graph: Graph, sizes: Sizes) -> None:
    """Every shape in the plan rests on axes of one name being equal."""
    seen: dict[str, int] = {}
    for name, axes in InputSizes(graph, sizes).shapes.items():
        for axis, size in zip(axes, sizes.observed.get(name, ()), strict=False):
            if isinstance(axis, str) and seen.setdefault(axis, size) != size:
                raise OptionError(
                    f"the inputs give dimension {axis!r} the sizes {seen[axis]} and {size}; "
                    "pass --no-trust-dim-names if the model allows that"
                )
