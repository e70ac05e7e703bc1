"""Builds HTML in which every plain string is text, whatever it holds."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

# Limits that keep a page small: rows shown at once, rows behind a fold, and characters of one text.
SHOWN_ROWS = 12
FOLDED_ROWS = 300
LONGEST_TEXT = 300


class Markup(str):
    """A string that is HTML already."""


def text(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    whole = str(value)
    if len(whole) > LONGEST_TEXT:
        whole = f"{whole[: LONGEST_TEXT // 2]}…{whole[-LONGEST_TEXT // 2 :]}"
    if not whole.isprintable():  # control characters would be invisible, or reverse the text around them
        whole = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)
    return Markup(html.escape(whole))


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(map(text, parts)))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`tag("p.note", ...)` has the class `note`. An underscore in an attribute's name is a hyphen."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes), **attributes} if classes else attributes
    written = "".join(f' {key.replace("_", "-")}="{text(value)}"' for key, value in given.items())
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def table(columns: Sequence[str], rows: Sequence[Sequence[object]], *, numbers: int) -> Markup:
    """The last `numbers` columns are aligned right. Rows past the first few are folded away."""
    kinds = [""] * (len(columns) - numbers) + [".number"] * numbers

    def line(cell: str, values: Sequence[object]) -> Markup:
        return tag("tr", *(tag(cell + kind, value) for kind, value in zip(kinds, values, strict=True)))

    def part(chosen: Sequence[Sequence[object]]) -> Markup:
        body = tag("tbody", *(line("td", row) for row in chosen))
        return tag("div.scroll", tag("table", tag("thead", line("th", columns)), body))

    shown, rest = rows[:SHOWN_ROWS], rows[SHOWN_ROWS:]
    if not rest:
        return part(shown)
    omitted = len(rest) - FOLDED_ROWS
    note = tag("p.note", f"Another {omitted:,} are left out.") if omitted > 0 else ""
    return joined(
        [part(shown), tag("details", tag("summary", f"{len(rest):,} more"), part(rest[:FOLDED_ROWS]), note)]
    )
