"""Draws classes of the e-graph in plain text: operands above, readers below, and data flowing down."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from eopt.reasons.expressions import in_millionths
from eopt.reasons.neighbours import DrawnClass, Neighbourhood

_LEGEND = "A box is a class of equal tensors. * marks the chosen e-node. Prices are millionths of the score."


def drawn(around: Neighbourhood, harmless: Callable[[str], str]) -> Iterator[str]:
    def box(eclass: DrawnClass, line: str = "-") -> list[str]:
        rows = [(f"{'*' if n.chosen else ' '} {n.expression}", in_millionths(n.cost)) for n in eclass.nodes]
        rows = [(harmless(text), price) for text, price in (*rows, *((f"  ({n})", "") for n in eclass.notes))]
        title = f"{line} {harmless(eclass.title)} {line}"
        width = max([len(title), *(len(text) + len(price) + 5 for text, price in rows)])
        body = [f"| {text}{price.rjust(width - len(text) - 2)} |" for text, price in rows]
        return [f"+{title.ljust(width, line)}+", *body, f"+{line * width}+"]

    def side(classes: Sequence[DrawnClass], more: int, joint: str) -> Iterator[str]:
        for eclass in classes:
            first, *rest = box(eclass)
            yield from (f"  {joint}{first}", *(f"  |   {row}" for row in rest))
        yield from [f"  {joint}and {more} more"] * bool(more)

    yield from side(around.operands, around.more_operands, "+---")
    yield from ["  v"] * bool(around.operands)
    yield from box(around.own, "=")
    yield from ["  |"] * bool(around.readers)
    yield from side(around.readers, around.more_readers, "+-->")
    yield from ("", _LEGEND)
