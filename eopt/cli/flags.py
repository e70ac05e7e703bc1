"""The flags that commands share, and how their text becomes options."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from eopt.ir.errors import OptionError

if TYPE_CHECKING:
    from eopt.options import Options

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write an offline report.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def _flag(name: str, kind: Any, metavar: str | None, text: str) -> Any:
    return Annotated[kind, Option(name, metavar=metavar, help=text, show_default=False)]


_MANY, _TEXT = list[str] | None, str | None
# Each option of the Python API, by its keyword.
_FLAGS = {
    "cost": _flag(
        "--cost", _TEXT, "memory|flops|size|FILE.toml|FILE.py:CLASS", "What to minimize. Default: memory."
    ),
    "budget": _flag("--budget", _TEXT, "SIZE", "The least work whose peak fits, as in 200MiB."),
    "dims": _flag("--dim", _MANY, "NAME=N|NAME=LOW..HIGH", "The size of a dynamic dimension. Repeatable."),
    "inputs": _flag("--inputs", _MANY, "FILE.npz", "Real inputs, which also reveal sizes. Repeatable."),
    "threads": _flag("--threads", int | None, "N", "The threads to price for. Default: both one and two."),
    "trust_dim_names": _flag(
        "--trust-dim-names/--no-trust-dim-names",
        bool | None,
        None,
        "Whether input axes of one name are equal.",
    ),
    "outputs": _flag("--outputs", _MANY, "A,B", "Keep only these tensors, outputs or intermediates."),
    "slices": _flag("--slice", _MANY, "'NAME[:, -1:]'", "Give only this part of an output. Repeatable."),
    "input_shapes": _flag("--input-shape", _MANY, "NAME:1,3,224,224", "Fix an input's shape for good."),
    "opset": _flag("--opset", int | None, "N", "Convert to this opset first."),
    "rules": _flag("--rules", _MANY, "FILE_OR_FOLDER", "Rules to add to the built-in ones."),
    "skip": _flag("--skip", _MANY, "RULE_OR_FILE_STEM", "Rules to turn off."),
    "enable": _flag("--enable", _MANY, "RULE_OR_FILE_STEM", "Opt-in rules to turn on."),
    "exact": _flag("--exact", bool | None, None, "Use only bit-exact rules and tiles."),
    "runtime": _flag(
        "--runtime", _TEXT, "onnxruntime|plain", "What will run the model. Default: onnxruntime."
    ),
    "unroll": _flag("--unroll", bool | None, None, "Write no Loop, Scan or If that the model lacks."),
    "effort": _flag("--effort", int | None, "N", "How far to search; 0 is greedy. Default: 1."),
    "max_nodes": _flag("--max-nodes", int | None, "N", "Limit on the e-graph's size."),
    "max_iterations": _flag("--max-iterations", int | None, "N", "Limit on rounds of rules."),
    "time_limit": _flag("--time-limit", float | None, "SECONDS", "Limit on the time spent searching."),
    "memory_limit": _flag("--memory-limit", _TEXT, "SIZE", "Limit on the e-graph's memory."),
    "strict": _flag("--strict", bool | None, None, "Fail at a limit instead of backing rules off."),
}
OPTIMIZING = tuple(_FLAGS)
SIZING = "dims", "inputs", "trust_dim_names", "runtime"


def with_flags(keywords: Iterable[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags, and passes those that were used as its `options`."""
    chosen = tuple(keywords)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(**given: Any) -> None:
            used = {key: value for key in chosen if (value := given.pop(key)) is not None}
            options = {key: _PARSERS.get(key, lambda value: value)(value) for key, value in used.items()}
            command(options=cast("Options", options), **given)

        signature = inspect.signature(command, eval_str=True, locals={"Options": Any})
        own = [parameter for parameter in signature.parameters.values() if parameter.name != "options"]
        kind = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(key, kind, default=None, annotation=_FLAGS[key]) for key in chosen]
        parsed.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return parsed

    return decorate


def _names(flags: Sequence[str]) -> list[str]:
    """Commas separate names; a comma within one is written with a backslash."""
    parts = (part.strip().replace("\\,", ",") for flag in flags for part in re.split(r"(?<!\\),", flag))
    return list(filter(None, parts))


def _dims(flags: Sequence[str]) -> dict[str, int | tuple[int, int]]:
    dims: dict[str, int | tuple[int, int]] = {}
    for flag in flags:
        pattern = r"\s*(.+?)\s*=\s*([0-9]{1,18})(?:\s*\.\.\s*([0-9]{1,18}))?\s*"
        if not (match := re.fullmatch(pattern, flag, re.DOTALL)):
            raise OptionError(
                "--dim takes a name and a whole number or a range, "
                f"as in --dim batch=8 or --dim batch=1..32, not {flag!r}"
            )
        if re.search(r"=\s*[0-9.]+\s*[, ]", match[1]):
            raise OptionError(f"--dim takes one dimension, not {flag!r}; repeat the flag for each")
        bounds = (int(match[2]), int(match[3])) if match[3] else int(match[2])
        if dims.setdefault(match[1], bounds) != bounds:
            raise OptionError(f"--dim gives {match[1]!r} two different sizes")
    return dims


def _shapes(flags: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for flag in flags:
        if not (
            match := re.fullmatch(r"\s*(.+?)\s*:\s*([0-9]{1,18}(\s*[,x]\s*[0-9]{1,18})*)\s*", flag, re.DOTALL)
        ):
            raise OptionError(f"--input-shape takes a name and sizes, as in x:1,3,224,224, not {flag!r}")
        shapes[match[1]] = list(map(int, re.split("[,x]", match[2])))
    return shapes


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "dims": _dims,
    "input_shapes": _shapes,
    **dict.fromkeys(("outputs", "skip", "enable"), _names),
}
