"""A page that draws one class of the e-graph between its operands and its readers, as inline SVG."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eopt.reasons.expressions import in_millionths
from eopt.reasons.neighbours import DrawnClass, Neighbourhood
from eopt.report.markup import Markup, tag
from eopt.report.page import document

_BOX, _GAP, _ROW, _PAD = 290, 44, 20, 8
_LETTERS = 30  # that fit beside a price


class _Box(NamedTuple):
    eclass: DrawnClass
    x: int
    y: int

    def row(self, index: int) -> int:
        """The middle of a row. The title's is -1."""
        return self.y + _PAD + _ROW * (index + 1) + _ROW // 2


def class_page(title: str, around: Neighbourhood | None, reasons: Sequence[str]) -> str:
    legend = "A box is a class of equal tensors. Bold is chosen. Prices are millionths of the score."
    parts = [tag("h1", title), *([tag("p.note", legend), _drawing(around)] if around else [])]
    if around and (more := around.more_operands + around.more_readers):
        parts.append(tag("p.note", f"Another {more} neighbours are left out."))
    return document(title, [*parts, *(tag("p", reason) for reason in reasons)])


def _height(eclass: DrawnClass) -> int:
    return 2 * _PAD + _ROW * (1 + len(eclass.nodes) + len(eclass.notes))


def _drawing(around: Neighbourhood) -> Markup:
    columns: list[Sequence[DrawnClass]] = [around.operands, [around.own], around.readers]
    heights = [sum(_height(eclass) + _ROW for eclass in column) for column in columns]
    boxes: list[list[_Box]] = [[] for _ in columns]
    for index, column in enumerate(columns):
        y = (max(heights) - heights[index] + _ROW) // 2
        for eclass in column:
            boxes[index].append(_Box(eclass, 1 + index * (_BOX + _GAP), y))
            y += _height(eclass) + _ROW
    edges = [edge for index in (1, 2) for box in boxes[index] for edge in _edges(boxes[index - 1], box)]
    marks = [mark for column in boxes for box in column for mark in _marks(box, box.eclass is around.own)]
    view = f"0 0 {3 * _BOX + 2 * _GAP + 2} {max(heights)}"
    return tag(
        "div.scroll", tag("svg", *edges, *marks, viewBox=view, role="img", aria_label=around.own.title)
    )


def _edges(sources: Sequence[_Box], box: _Box) -> Iterator[Markup]:
    for index, node in enumerate(box.eclass.nodes):
        for source in (source for source in sources if source.eclass.label in node.operands):
            start, end, middle = source.row(-1), box.row(index), box.x - _GAP // 2
            curve = f"M{source.x + _BOX} {start}C{middle} {start} {middle} {end} {box.x} {end}"
            yield tag("path.edge" + ".chosen" * node.chosen, d=curve)


def _marks(box: _Box, is_focus: bool) -> Iterator[Markup]:
    def line(style: str, text: str, index: int, letters: int) -> Markup:
        shown = text if len(text) <= letters else f"{text[: letters // 2]}…{text[1 - letters // 2 :]}"
        return tag(style, shown, tag("title", text), x=box.x + _PAD, y=box.row(index) + 4)

    eclass = box.eclass
    yield tag("rect.box" + ".focus" * is_focus, x=box.x, y=box.y, width=_BOX, height=_height(eclass), rx=6)
    yield line("text.heading", eclass.title, -1, _LETTERS + 8)
    for index, node in enumerate(eclass.nodes):
        style = "text" + ".chosen" * node.chosen
        yield line(style, node.expression, index, _LETTERS)
        yield tag(
            style, in_millionths(node.cost), x=box.x + _BOX - _PAD, y=box.row(index) + 4, text_anchor="end"
        )
    for index, note in enumerate(eclass.notes, len(eclass.nodes)):
        yield line("text", f"({note})", index, _LETTERS + 12)
