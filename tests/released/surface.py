"""Describes eopt's public surface, one promise a line.

`python tests/released/surface.py FOLDER` records the installed eopt in a folder that has the four files
that a user wrote: model.onnxtxt, cost.toml, own.egg and own.txt.
"""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import onnx.parser
import typer.main

import eopt
from eopt.cli.commands import app
from eopt.options import Options
from eopt.rules.language.functions import FUNCTIONS
from eopt.rules.language.reader import read_rulebook
from eopt.rules.language.rulebook import VOCABULARY

DIMS = {"n": 4096}
# The arena's layout is internal; its JSON form is what users read.
_INTERNAL_FIELDS = {"run().plan"}


def commands(group, prefix="eopt"):
    for name, command in group.commands.items():
        yield from commands(command, f"{prefix} {name}") if hasattr(command, "commands") else ()
        flags = (
            flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)
        )
        yield from (f"command {prefix} {name} {flag}" for flag in flags)


def signature(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"#{position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
        default = (
            "" if parameter.default is parameter.empty or callable(parameter.default) else parameter.default
        )
        yield f"argument {name} {place} {parameter.name}={default}"


def python_names():
    for name in eopt.__all__:
        if not isinstance(value := getattr(eopt, name), type):
            yield from signature(name, value)
            continue
        yield from (f"class {name} is {base.__name__}" for base in value.__mro__)
        yield from (f"weight {name} {field}" for field in getattr(value, "model_fields", ()))
        if dataclasses.is_dataclass(value):
            yield from (
                f"field {name} #{i} {field.name}" for i, field in enumerate(dataclasses.fields(value))
            )
    yield from signature("executor.place", eopt.executor.place)
    yield from signature("extract.solve_json", eopt.extract.solve_json)
    yield from (f"option {name}" for name in Options.__optional_keys__)


def attributes(path, value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from attributes(f"{path}[]", item)
    elif dataclasses.is_dataclass(value):
        for name in {*dir(value), *(field.name for field in dataclasses.fields(value))}:
            if not name.startswith("_") and name != "of":
                yield f"attribute {path}.{name}"
                if f"{path}.{name}" not in _INTERNAL_FIELDS:
                    yield from attributes(f"{path}.{name}", getattr(value, name))


def results(folder, scratch):
    model = source(folder, scratch)
    stats = eopt.optimize_file(model, scratch / "result.onnx", dims=DIMS, verify=True, measure=True)
    yield from (f"stage {name}" for name in stats.stages)
    for call, value in {
        "optimize_file": stats,
        "frontier": eopt.frontier(model, dims=DIMS),
        "inspect": eopt.inspect(model, dims=DIMS),
        "explain": eopt.explain(model, "wide", dims=DIMS),
        "verify": eopt.verify(model, model),
        "run": eopt.run(model, dims=DIMS),
        "list_rules": eopt.list_rules()[:1],
        "check_rules": eopt.check_rules([folder / "own.egg"]),
    }.items():
        yield from attributes(f"{call}()", value)


def rule_language():
    book = read_rulebook()
    for rule in eopt.list_rules():
        yield from (f"skip {rule.name}", f"skip {rule.file.stem}")
    for name, table in book.tables.items():
        yield f"table {name} {' '.join(table.sorts)} -> {table.result}"
    for name, macro in book.macros.items():
        if book.places[name].path == VOCABULARY:
            yield f"definition {name}/{len(macro.parameters)}"
    yield from (f"function {name}" for name in FUNCTIONS)
    for name, members in book.families.items():
        yield from (f"family {name} {kind}" for kind in book.members(members))


def promises(folder, scratch):
    described = (
        commands(typer.main.get_command(app)),
        python_names(),
        results(folder, scratch),
        rule_language(),
    )
    return {line for lines in described for line in lines}


def source(folder, scratch):
    text = (folder / "model.onnxtxt").read_text(encoding="utf-8")
    onnx.save(onnx.parser.parse_model(text), scratch / "model.onnx")
    return scratch / "model.onnx"


def write_files(folder, scratch):
    """A file in each format that eopt writes, in `scratch`."""

    def command(*words):
        line = [
            sys.executable,
            "-m",
            "eopt",
            *words,
            *(f"--dim={name}={size}" for name, size in DIMS.items()),
        ]
        return subprocess.run(line, cwd=scratch, check=True, capture_output=True).stdout

    model = source(folder, scratch).name
    command("extract", model, "-o", "result.onnx", "--stats", "statistics.json", "--measure")
    stored = folder / "result.onnx"  # a plan's fields depend on the kinds of subgraph that the model has
    command("run", str(stored), "--plan", "arena_plan.json")
    (scratch / "frontier.json").write_bytes(command("frontier", model, "--json"))
    (scratch / "inspection.json").write_bytes(command("inspect", model, "--json"))


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    lines = sorted(promises(release, release))
    write_files(release, release)
    (release / "surface.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (release / "model.onnx").unlink()
