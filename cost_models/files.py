"""Cost models by name, and from TOML files of weights."""

from __future__ import annotations

import difflib
import os
import tomllib
from pathlib import Path

from pydantic import ValidationError

from eopt.cost_models.objectives import CostModel, FlopsCost, MemoryCost, SizeCost
from eopt.ir.errors import OptionError
from eopt.ir.host.files import read_text

FORMAT_VERSION = 1
MODELS: dict[str, type[CostModel]] = {"memory": MemoryCost, "flops": FlopsCost, "size": SizeCost}


def cost_model(cost: str | os.PathLike[str] | CostModel) -> CostModel:
    if isinstance(cost, CostModel):
        if type(cost).score is CostModel.score:
            raise OptionError(f"{type(cost).__name__} does not define score(usage)")
        return cost
    if not isinstance(cost, str | os.PathLike):
        raise OptionError(f"cost takes a name, a path or an instance of eopt.CostModel, not {cost!r}")
    if cost in MODELS:
        return MODELS[str(cost)]()
    if Path(cost).suffix.lower() != ".toml" and not Path(cost).is_file():
        raise OptionError(f"unknown cost model {str(cost)!r}; choose memory, flops, size or a .toml file")
    return _read(Path(cost))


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
        return MODELS[name].model_validate(weights, strict=True)
    except ValidationError as problem:
        first = problem.errors()[0]
        raise OptionError(f"{path}: {first['loc'][0]} = {first['input']!r}: {first['msg'].lower()}") from None
