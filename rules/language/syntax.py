"""S-expressions that remember where they were written."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

from eopt.ir.errors import RuleError
from eopt.ir.host.files import read_text

MAX_NESTING = 100
MAX_ERRORS = 10

_TOKEN = re.compile(r'(?P<comment>;.*)|(?P<mark>[()])|(?P<atom>"(?:[^"\\\n]|\\.)*"|[^\s();"]+)|(?P<stray>")')
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")
_REAL = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|inf)")


class Place(NamedTuple):
    """`replaced` is the built-in file for which a user's copy stands in."""

    path: Path
    line: int
    column: int
    text: str
    replaced: Path | None = None

    def error(self, problem: str) -> RuleError:
        pointer = re.sub(r"\S", " ", self.text[: self.column - 1]) + "^"
        return RuleError(f"{self.path}:{self.line}:{self.column}: {problem}\n  {self.text}\n  {pointer}")


class Errors:
    """Gathers the mistakes in a file, so that one run shows them together."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    @contextmanager
    def gathered(self) -> Iterator[None]:
        try:
            yield
        except RuleError as problem:
            self._messages[str(problem)] = None

    def report(self) -> None:
        if messages := list(self._messages):
            more = [f"and {len(messages) - MAX_ERRORS} more"] * (len(messages) > MAX_ERRORS)
            raise RuleError("\n".join([*messages[:MAX_ERRORS], *more]))


@contextmanager
def in_rule(name: str | None) -> Iterator[None]:
    """Adds the rule's name to the first line of an error."""
    try:
        yield
    except RuleError as problem:
        first, _, rest = str(problem).partition("\n")
        raise RuleError(f'{first} (in rule "{name}")\n{rest}' if name else str(problem)) from None


@dataclass(frozen=True)
class Atom:
    text: str
    place: Place

    @property
    def string(self) -> str | None:
        return re.sub(r"\\(.)", r"\1", self.text[1:-1]) if self.text.startswith('"') else None

    @property
    def number(self) -> int | float | None:
        if not _REAL.fullmatch(self.text):
            return None
        return int(self.text) if _INTEGER.fullmatch(self.text) else float(self.text)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Form:
    """A list. `comment` is the block of comment lines right above a top-level one."""

    items: tuple[Expression, ...]
    place: Place
    comment: tuple[str, ...] = ()

    @property
    def head(self) -> str:
        return self.items[0].text if self.items and isinstance(self.items[0], Atom) else ""

    def __str__(self) -> str:
        return f"({' '.join(map(str, self.items))})"


Expression: TypeAlias = Atom | Form


def read_forms(path: Path, replaced: Path | None = None) -> list[Form]:
    return parse(read_text(path, RuleError), path, replaced)


def parse(text: str, path: Path, replaced: Path | None = None) -> list[Form]:
    forms: list[Form] = []
    open_lists: list[tuple[Place, list[Expression]]] = []
    comment: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not open_lists and not line.strip():
            comment = []
        for token in _TOKEN.finditer(line):
            place = Place(path, number, token.start() + 1, line, replaced)
            if token["comment"]:
                if not open_lists and line.lstrip().startswith(";"):
                    comment.append(token["comment"].lstrip(";").strip())
            elif token["stray"]:
                raise place.error("this string is never closed")
            elif token["mark"] == "(":
                open_lists.append((place, []))
                if len(open_lists) > MAX_NESTING:
                    raise place.error(f"lists nest more than {MAX_NESTING} deep")
            elif not open_lists:
                if forms and (token[0] == ")" or token[0].startswith(":")):
                    with in_rule(given_name(forms[-1].items)):
                        raise place.error(
                            f"one `)` too many: the form of line {forms[-1].place.line} is closed"
                        )
                raise place.error(f"expected `(` or a `;` comment, found {token[0]!r}")
            elif token["atom"]:
                if not token[0].isascii() and re.search("[“”‘’]", token[0]) and not token[0].startswith('"'):
                    raise place.error('strings take straight quotes: "like this"')
                open_lists[-1][1].append(Atom(token[0], place))
            else:
                start, items = open_lists.pop()
                if open_lists:
                    open_lists[-1][1].append(Form(tuple(items), start))
                else:
                    forms.append(Form(tuple(items), start, tuple(comment)))
                    comment = []
    if open_lists:
        with in_rule(given_name(part for item in open_lists[0][1] for part in walk(item))):
            raise open_lists[0][0].error("this `(` is never closed")
    return forms


def split_options(items: Iterable[Expression]) -> tuple[list[Expression], list[tuple[Atom, Expression]]]:
    """Separates plain items from `:key value` pairs. `:subsume` and `:no-merge` stand alone."""
    plain: list[Expression] = []
    options: list[tuple[Atom, Expression]] = []
    rest = iter(items)
    for item in rest:
        if isinstance(item, Form) or not item.text.startswith(":"):
            plain.append(item)
        elif (value := item if item.text in (":subsume", ":no-merge") else next(rest, None)) is not None:
            options.append((item, value))
        else:
            raise item.place.error(f"{item} needs a value")
    return plain, options


def as_form(expression: Expression, wanted: str) -> Form:
    if isinstance(expression, Atom):
        raise expression.place.error(f"expected {wanted} in parentheses, found {expression}")
    return expression


def as_atom(expression: Expression, wanted: str) -> Atom:
    if isinstance(expression, Form):
        raise expression.place.error(f"expected {wanted}, found a list")
    return expression


def walk(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        yield (item := pending.pop())
        if isinstance(item, Form):
            pending += item.items[::-1]


def given_name(items: Iterable[Expression]) -> str | None:
    """The value of a `:name` among a rule's items."""
    values = [value for key, value in pairwise(items) if isinstance(key, Atom) and key.text == ":name"]
    return next((value.string or value.text for value in values if isinstance(value, Atom)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    spellings, word = {name.lower(): name for name in sorted(known)}, word.lower()

    def closeness(name: str) -> float:
        """People seldom get the first letter wrong, and often swap two others."""
        ratio = 0.99 if sorted(name) == sorted(word) else difflib.SequenceMatcher(None, name, word).ratio()
        return ratio + 0.1 * (name[:1] == word[:1]) + (name == word)

    close = {name: closeness(name) for name in difflib.get_close_matches(word, spellings, n=20)}
    best = sorted(spellings[name] for name in close if close[name] == max(close.values()))
    return f"; did you mean {' or '.join(best[:3])}?" if best else ""
