"""The keyword options that the Python functions share, and their checked form."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias, TypedDict, TypeVar

from eopt.cost_models import CostModel
from eopt.cost_models.files import MODELS, cost_model, python_class
from eopt.ir.arguments import Bounds, GivenDims, GivenFeeds, several_feeds, size_bounds, whole_number
from eopt.ir.errors import OptionError
from eopt.ir.host.units import parse_bytes
from eopt.ir.indices import GivenSlices, Index, indices_of
from eopt.ir.limits import Limits
from eopt.ir.targets.ort.target import ONNXRUNTIME
from eopt.ir.targets.target import PLAIN, Target

PathLike: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")
_MOST_THREADS = 4096


class Options(TypedDict, total=False):
    """Each is the command-line flag of the same name; docs/usage.md describes them."""

    cost: PathLike | CostModel
    budget: str | int | None
    dims: GivenDims | None
    inputs: GivenFeeds | Sequence[GivenFeeds] | None
    threads: int | None
    trust_dim_names: bool
    outputs: Sequence[str] | None
    slices: GivenSlices | None
    input_shapes: Mapping[str, Sequence[int]] | None
    opset: int | None
    rules: Iterable[PathLike]
    skip: Iterable[str]
    enable: Iterable[str]
    exact: bool
    runtime: str
    unroll: bool
    effort: int
    max_nodes: int | None
    max_iterations: int | None
    time_limit: float | None
    memory_limit: str | int | None
    strict: bool


@dataclass(frozen=True)
class Settings:
    """Options with their defaults filled in. Building one refuses bad values before any work starts."""

    cost: CostModel
    budget: int | None
    bounds: Bounds
    inputs: tuple[GivenFeeds, ...]
    threads: tuple[int, ...]
    trust_dim_names: bool
    outputs: tuple[str, ...] | None
    slices: Mapping[str, Index]
    input_shapes: Mapping[str, tuple[int, ...]]
    opset: int | None
    rules: tuple[Path, ...]
    skip: tuple[str, ...]
    enable: tuple[str, ...]
    exact: bool
    target: Target
    unroll: bool
    effort: int
    limits: Limits
    strict: bool
    external_data: bool = False
    fit: int | None = None
    cost_source: Path | None = None  # the Python file that defines `cost`

    def for_files(self, external_data: bool, fit: str | int | None) -> Settings:
        """With the options that only a result in files can have."""
        if fit is not None and self.budget is not None:
            raise OptionError("--fit bounds the process and --budget its tensors; give one of them")
        if fit is not None and self.target is PLAIN:
            raise OptionError(
                "--fit is about the process of ONNX Runtime; with --runtime plain, use --budget"
            )
        return replace(
            self, external_data=external_data, fit=None if fit is None else parse_bytes(fit, "the fit")
        )

    @property
    def dims(self) -> dict[str, int]:
        """The sizes at which memory counts: the top of each range."""
        return {name: high for name, (_, high) in self.bounds.items()}

    @staticmethod
    def of(options: Options) -> Settings:
        for unknown in sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(f"unexpected keyword argument {unknown!r}")
        budget, memory, outputs = options.get("budget"), options.get("memory_limit"), options.get("outputs")
        sizes, shapes = options.get("dims") or {}, options.get("input_shapes") or {}
        if not (isinstance(sizes, Mapping) and isinstance(shapes, Mapping)):
            raise OptionError('dims and input_shapes are dictionaries, as in dims={"batch": 8}')
        return Settings(
            cost=cost_model(options.get("cost", "memory")),
            budget=None if budget is None else parse_bytes(budget, "the budget"),
            bounds=size_bounds(sizes),
            inputs=several_feeds(options.get("inputs")),
            threads=_threads(options.get("threads")),
            trust_dim_names=options.get("trust_dim_names", True),
            outputs=None if outputs is None else tuple(dict.fromkeys(_several(outputs))),
            slices=indices_of(options.get("slices")),
            input_shapes={
                n: tuple(whole_number(d, f"a size of {n!r}") for d in shape) for n, shape in shapes.items()
            },
            opset=options.get("opset"),
            rules=tuple(map(Path, _several(options.get("rules", ())))),
            skip=_several(options.get("skip", ())),
            enable=_several(options.get("enable", ())),
            exact=options.get("exact", False),
            target=_target_named(options.get("runtime", "onnxruntime")),
            unroll=options.get("unroll", False),
            effort=whole_number(options.get("effort", 1), "the effort"),
            limits=Limits(
                options.get("max_nodes"),
                options.get("max_iterations"),
                options.get("time_limit"),
                None if memory is None else parse_bytes(memory, "the memory limit"),
            ),
            strict=options.get("strict", False),
            cost_source=_cost_source(options),
        )


def files_named(options: Options) -> list[Path]:
    """The files and folders that these options have eopt read, whether or not they are valid."""
    inputs = given if isinstance(given := options.get("inputs"), list | tuple) else [given]
    named = *inputs, _cost_source(options) or options.get("cost"), *_several(options.get("rules", ()))
    return [Path(name) for name in named if isinstance(name, str | os.PathLike) and name not in MODELS]


def _cost_source(options: Options) -> Path | None:
    return named[0] if (named := python_class(options.get("cost"))) else None


def _target_named(name: str) -> Target:
    for target in (ONNXRUNTIME, PLAIN):
        if target.name == name:
            return target
    raise OptionError(f"unknown runtime {name!r}; choose onnxruntime or plain")


def _several(values: Iterable[T]) -> tuple[T, ...]:
    """One name or path stands for a list of one."""
    return (values,) if isinstance(values, str | os.PathLike) else tuple(values)  # type: ignore[return-value]


def _threads(count: int | None) -> tuple[int, ...]:
    """Unless the user says, a plan must be good on one thread and on more."""
    if count is not None and not (hasattr(count, "__index__") and 1 <= count <= _MOST_THREADS):
        raise OptionError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {count!r}")
    return (1, 2) if count is None else (int(count),)
