"""Cost models by name, from TOML files of weights, and from classes in Python files."""

from __future__ import annotations

import difflib
import inspect
import os
import re
import runpy
import sys
import tomllib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from eopt.cost_models.back_end import OperatorPrice
from eopt.cost_models.objectives import CostModel, FlopsCost, MemoryCost, SizeCost
from eopt.ir.errors import OptionError
from eopt.ir.host.files import read_text

FORMAT_VERSION = 1
MODELS: dict[str, type[CostModel]] = {"memory": MemoryCost, "flops": FlopsCost, "size": SizeCost}


def cost_model(cost: str | os.PathLike[str] | CostModel) -> CostModel:
    if isinstance(cost, CostModel):
        if type(cost).score is CostModel.score:
            raise OptionError(f"{type(cost).__name__} does not define score(usage)")
        for method in ("score", "allows_operator", "node_time"):
            wanted = list(inspect.signature(getattr(CostModel, method)).parameters)
            try:
                inspect.signature(getattr(cost, method)).bind(*wanted[1:])
            except TypeError:
                raise OptionError(f"{type(cost).__name__}.{method} must take ({', '.join(wanted)})") from None
        return cost
    if not isinstance(cost, str | os.PathLike):
        raise OptionError(f"cost takes a name, a path or an instance of eopt.CostModel, not {cost!r}")
    if cost in MODELS:
        return MODELS[str(cost)]()
    if named := python_class(cost):
        return cost_model(_run(*named))
    if Path(cost).suffix.lower() != ".toml" and not Path(cost).is_file():
        raise OptionError(
            f"unknown cost model {str(cost)!r}; choose memory, flops, size, FILE.toml or FILE.py:CLASS"
        )
    return _read(Path(cost))


def python_class(cost: object) -> tuple[Path, str] | None:
    """The two parts of FILE.py:CLASS."""
    text = os.fspath(cost) if isinstance(cost, str | os.PathLike) else ""
    found = re.fullmatch(r"(.+\.py)(?::+([^:/\\]*))?", text, re.DOTALL | re.IGNORECASE)
    return (Path(found[1]), found[2] or "") if found else None


@contextmanager
def blaming(path: Path | None) -> Iterator[None]:
    """Turns what the code in a user's file raises into a message with its line."""
    try:
        yield
    except Exception as problem:
        lines = [f.lineno for f in traceback.extract_tb(problem.__traceback__) if Path(f.filename) == path]
        if isinstance(problem, SyntaxError) and Path(problem.filename or "") == path:
            raise OptionError(f"{path}:{problem.lineno}: {problem.msg}") from None
        if not lines:
            raise
        raise OptionError(f"{path}:{lines[-1]}: {type(problem).__name__}: {problem}") from problem


def _run(path: Path, name: str) -> CostModel:
    if not path.is_file():
        raise OptionError(f"cannot read {path}: no such file")
    if not name:
        raise OptionError(f"name the class too, as in --cost {path}:MyCost")
    sys.path.insert(0, folder := str(path.absolute().parent))  # as for a script, to import what is beside it
    try:
        with blaming(path):
            names = runpy.run_path(str(path), run_name="eopt_cost_file")
            classes: dict[str, type[CostModel]] = {
                key: value for key, value in names.items() if _is_own_model(value)
            }
            if isinstance(given := names.get(name), CostModel):
                return given
            if name in classes:
                return classes[name]()
    except ValidationError as problem:
        raise OptionError(f"{path}: {name}: {_first_fault(problem)}") from None
    except SyntaxError as problem:  # one without a line, as for a wrong encoding
        raise OptionError(f"{path}: {problem.msg}") from None
    finally:
        sys.path.remove(folder)
    raise OptionError(
        f"{path} has no subclass of eopt.CostModel named {name!r}; it has {', '.join(classes) or 'none'}"
    )


def _is_own_model(value: object) -> bool:
    is_model = isinstance(value, type) and issubclass(value, CostModel)
    return is_model and value not in (CostModel, *MODELS.values())


def _read(path: Path) -> CostModel:
    try:
        weights = tomllib.loads(read_text(path, OptionError))
    except tomllib.TOMLDecodeError as problem:
        raise OptionError(f"{path} is not valid TOML: {problem}") from None
    if (version := weights.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise OptionError(f"{path} has format_version {version!r}; this eopt reads {FORMAT_VERSION}")
    name = weights.pop("model", "memory")
    if not isinstance(name, str) or name not in MODELS:
        raise OptionError(f"{path}: model is {name!r}; choose memory, flops or size")
    fields = list(MODELS[name].model_fields)
    for key in sorted(weights.keys() - fields):
        close = difflib.get_close_matches(key.lower(), fields, n=1)
        advice = f"did you mean {close[0]}?" if close else f"its weights are {', '.join(fields)}"
        raise OptionError(f"{path}: the {name} cost model has no weight {key!r}; {advice}")
    try:
        return MODELS[name].model_validate(_with_tuples(weights), strict=True)
    except ValidationError as problem:
        raise OptionError(f"{path}: {_first_fault(problem)}") from None


def _with_tuples(weights: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in weights.items()}


def _first_fault(problem: ValidationError) -> str:
    fault = problem.errors()[0]
    key = ".".join(str(part) for part in fault["loc"] if isinstance(part, str))
    match fault["type"]:
        case "value_error":
            return f"{key}: {fault['ctx']['error']}"
        case "missing":
            return f"{key} needs a value"
        case "extra_forbidden":
            keys = ", ".join(OperatorPrice.model_fields)
            return f"{key} is unknown. A price has {keys}; other keys go above the first [[operator_prices]]"
        case "tuple_type":
            form = (
                "[[operator_prices]] above each price"
                if key == "operator_prices"
                else 'a list, as in ["Loop"]'
            )
            return f"{key} takes {form}"
    return f"{key} = {fault['input']!r}: {fault['msg'].lower()}"
