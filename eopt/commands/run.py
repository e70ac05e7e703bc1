"""Running a model in one preallocated arena."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from eopt.executor.arena.block import Arena
from eopt.executor.arena.interpreter import execute
from eopt.executor.arena.layout import lay_out
from eopt.executor.arena.plan import ArenaPlan
from eopt.executor.evaluator import RuntimeEvaluator
from eopt.executor.inputs.feeds import fit_feeds, given_feeds, make_feeds
from eopt.executor.measure.runs import observe_shapes
from eopt.executor.room import largest_step, require_room
from eopt.ir.arguments import GivenDims, GivenFeeds
from eopt.ir.constants import Pool
from eopt.ir.errors import OptionError
from eopt.ir.graph import Graph, Model
from eopt.ir.host.memo import forgetting
from eopt.ir.host.units import dim_flags
from eopt.ir.interface import with_input_shapes
from eopt.ir.onnx.load import Source, load
from eopt.ir.packaging import unwrapped
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import InputSizes, Sizes, declared_shape
from eopt.options import Settings

Shapes: TypeAlias = dict[str, tuple[int, ...]]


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


@forgetting()
def run(
    model_or_path: Source,
    *,
    dims: GivenDims | None = None,
    inputs: GivenFeeds | Sequence[GivenFeeds] | None = None,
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
    for file in model.files:
        file.require_unchanged()
    return RunResult(outputs, plan.main.height, arena.used_bytes, plan.main.bound, plan)


def prepare(
    source: Source, settings: Settings, on_warning: Callable[[str], None]
) -> tuple[Model, ArenaPlan, dict[str, Any]]:
    """The model typed for its inputs, the plan, and the inputs."""
    if len(settings.inputs) > 1:
        raise OptionError(f"a run takes one set of inputs, not {len(settings.inputs)}")
    loaded, given = unwrapped(load(source, inline_all_but=())), next(map(given_feeds, settings.inputs), None)
    if given is None and settings.dims:  # making up inputs that large would take long
        require_room(largest_step(_typed(loaded, {}, {}).graph, settings.dims), "one step of the model")
    feeds = make_feeds(source, settings.dims) if given is None else fit_feeds(loaded.graph, given)
    fed = _tensor_shapes(loaded.graph, feeds)
    axes = InputSizes(loaded.graph, Sizes(settings.dims, settings.trust_dim_names, fed))
    if given is None and (unset := [name for name in axes.estimates if name not in settings.dims]):
        flags = dim_flags({name: axes.estimates[name] for name in unset})
        on_warning(f"no size was given for {', '.join(unset)}, so the run uses {flags}")

    wanted = fed | _resized(loaded.graph, fed, axes, settings.dims)
    model = _typed(loaded, fed, {})
    observed = observe_shapes(loaded, feeds) if _depends_on_data(model.graph) else {}
    proven = model if wanted == fed else _typed(loaded, wanted, {})
    planned = _typed(loaded, wanted, observed) if observed else proven
    inference = Inference(planned, RuntimeEvaluator(planned.opsets), Pool(), Sizes())
    layout = lay_out(planned.graph, settings.target.unoptimized, inference)
    return model, ArenaPlan(layout, proven, axes.estimates, wanted), feeds


def _tensor_shapes(graph: Graph, feeds: Mapping[str, Any]) -> Shapes:
    values = {**graph.defaults, **feeds}
    return {
        name: values[name].shape for name in graph.inputs if graph.declared[name].type.HasField("tensor_type")
    }


def _resized(graph: Graph, fed: Shapes, axes: InputSizes, dims: Mapping[str, int]) -> Shapes:
    """The shapes of the inputs, with the axes that `dims` names at its sizes."""
    return {
        name: tuple(
            axes.estimates[axis] if isinstance(axis, str) and (axis in dims or written in dims) else size
            for axis, written, size in zip(
                symbols, declared_shape(graph.declared[name]) or (), fed[name], strict=True
            )
        )
        for name, symbols in axes.shapes.items()
    }


def _typed(model: Model, shapes: Shapes, observed: Shapes) -> Model:
    """With fixed inputs far more is proven, such as that a loop runs at all."""
    fixed = with_input_shapes(model, shapes)
    sizes = Sizes(observed=observed, assume_observed=True)
    return Inference(fixed, RuntimeEvaluator(model.opsets), Pool(), sizes).annotate()


def _depends_on_data(graph: Graph) -> bool:
    return any(
        tensor.dtype and tensor.static_shape is None for tensor in set(graph.types_of(graph.producers))
    )
