"""Text examples of rules: small models, each under a header that says what a rule must do to it.

    === fires merge-casts +Cast -Reshape     the rule applies; the result has a Cast and no Reshape
    === spares merge-casts                   the rule does not apply

A model is written in ONNX's text syntax, where `#` starts a comment. Its `<...>` prefix may be left
out, and `opset=N` in the header then names the opset.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.parser

from eopt.ir.errors import RuleError
from eopt.rules.language.syntax import Place

DEFAULT_OPSET = 21
_HEADER = re.compile(r"===\s+(fires|spares)\s+(\S+)((?:\s+(?:[-+]\S+|opset=[0-9]{1,3}))*)\s*(?:#.*)?")


@dataclass(frozen=True)
class Example:
    """`has` and `lacks` are operators of the result, which is selected for size."""

    rule: str
    must_fire: bool
    model: onnx.ModelProto
    place: Place
    has: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()


def read_examples(rule_file: Path) -> list[Example]:
    """The examples of `foo.egg`, from `examples/foo.txt` and `foo.txt` beside it."""
    name = rule_file.with_suffix(".txt").name
    paths = rule_file.parent / "examples" / name, rule_file.with_name(name)
    return [example for path in paths if path.is_file() for example in _read(path)]


def _read(path: Path) -> list[Example]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as problem:
        raise RuleError(f"cannot read {path}: {problem.strerror}") from None
    except UnicodeDecodeError:
        raise RuleError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    sections: list[tuple[Place, list[str]]] = []
    for number, line in enumerate(lines, 1):
        if line.startswith("==="):
            sections.append((Place(path, number, 1, line), []))
        elif line.strip() and not line.lstrip().startswith("#"):
            if not sections:
                raise Place(path, number, 1, line).error("an example starts with a `===` header")
            sections[-1][1].append(line)
    return [_example(place, "\n".join(body)) for place, body in sections]


def _example(place: Place, text: str) -> Example:
    if not (header := _HEADER.fullmatch(place.text)):
        raise place.error("write === fires|spares RULE [+OPERATOR] [-OPERATOR] [opset=N]")
    words = header[3].split()
    has, lacks = (tuple(word[1:] for word in words if word[0] == sign) for sign in "+-")
    opset = next((int(word[6:]) for word in words if word.startswith("opset=")), DEFAULT_OPSET)
    prefix = "" if text.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["" : {opset}]>'
    try:
        model = onnx.parser.parse_model(prefix + text)
    except (onnx.parser.ParseError, ValueError, IndexError) as problem:
        cause = problem.args[0]
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        lines = [line.strip() for line in cause.splitlines() if not line.startswith("[ParseError")]
        raise place.error(f"this model cannot be read: {' '.join(lines)}") from None
    return Example(header[2], header[1] == "fires", model, place, has, lacks)
