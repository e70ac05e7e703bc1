"""The keyword options that the Python functions share, and their checked form."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, TypeVar

from eopt.cost_models import CostModel
from eopt.cost_models.files import MODELS, cost_model
from eopt.ir.errors import OptionError
from eopt.ir.host.units import parse_bytes
from eopt.ir.limits import Limits
from eopt.ir.targets.ort.target import ONNXRUNTIME
from eopt.ir.targets.target import PLAIN, Target

PathLike: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")


class Options(TypedDict, total=False):
    """Each is the command-line flag of the same name; docs/usage.md describes them."""

    cost: PathLike | CostModel
    budget: str | int | None
    dims: Mapping[str, int] | None
    inputs: PathLike | Mapping[str, Any] | None
    trust_dim_names: bool
    outputs: Sequence[str] | None
    input_shapes: Mapping[str, Sequence[int]] | None
    opset: int | None
    rules: Iterable[PathLike]
    skip: Iterable[str]
    enable: Iterable[str]
    exact: bool
    runtime: str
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
    dims: Mapping[str, int]
    inputs: PathLike | Mapping[str, Any] | None
    trust_dim_names: bool
    outputs: tuple[str, ...] | None
    input_shapes: Mapping[str, tuple[int, ...]]
    opset: int | None
    rules: tuple[Path, ...]
    skip: tuple[str, ...]
    enable: tuple[str, ...]
    exact: bool
    target: Target
    effort: int
    limits: Limits
    strict: bool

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
            dims={name: _count(size, f"the size of {name!r}") for name, size in sizes.items()},
            inputs=options.get("inputs"),
            trust_dim_names=options.get("trust_dim_names", True),
            outputs=None if outputs is None else tuple(dict.fromkeys(_several(outputs))),
            input_shapes={
                n: tuple(_count(d, f"a size of {n!r}") for d in shape) for n, shape in shapes.items()
            },
            opset=options.get("opset"),
            rules=tuple(map(Path, _several(options.get("rules", ())))),
            skip=_several(options.get("skip", ())),
            enable=_several(options.get("enable", ())),
            exact=options.get("exact", False),
            target=_target_named(options.get("runtime", "onnxruntime")),
            effort=_count(options.get("effort", 1), "the effort"),
            limits=Limits(
                options.get("max_nodes"),
                options.get("max_iterations"),
                options.get("time_limit"),
                None if memory is None else parse_bytes(memory, "the memory limit"),
            ),
            strict=options.get("strict", False),
        )


def files_named(options: Options) -> list[Path]:
    """The files and folders that these options have eopt read, whether or not they are valid."""
    named = options.get("inputs"), options.get("cost"), *_several(options.get("rules", ()))
    return [Path(name) for name in named if isinstance(name, str | os.PathLike) and name not in MODELS]


def _target_named(name: str) -> Target:
    for target in (ONNXRUNTIME, PLAIN):
        if target.name == name:
            return target
    raise OptionError(f"unknown runtime {name!r}; choose onnxruntime or plain")


def _several(values: Iterable[T]) -> tuple[T, ...]:
    """One name or path stands for a list of one."""
    return (values,) if isinstance(values, str | os.PathLike) else tuple(values)  # type: ignore[return-value]


def _count(value: Any, what: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 1 << 63:
        raise OptionError(f"{what} must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return operator.index(value)
