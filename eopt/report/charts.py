"""The report's plots, as inline SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from eopt.frontier_rows import FrontierRow
from eopt.inspection import Timeline
from eopt.ir.host.units import TIME_UNITS, format_bytes, unit_for
from eopt.report.markup import Markup, joined, tag

WIDTH, HEIGHT = 960, 300
LEFT, RIGHT, TOP, BOTTOM = 76, 930, 24, 254
COLUMNS = RIGHT - LEFT
_TICKS = 5

_BYTE_UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


@dataclass(frozen=True)
class _Axis:
    """Runs from zero to `top`, with round ticks."""

    title: str
    top: float
    ticks: Mapping[float, str]

    @staticmethod
    def up_to(title: str, most: float, units: Mapping[str, int]) -> _Axis:
        most = most or 1
        unit, scale = unit_for(most, units)
        rough = most / scale / _TICKS
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        top = most * 1.04
        gap = "" if unit == "×" else " "
        counts = range(int(top / scale / step) + 1)
        return _Axis(title, top, {n * step * scale: f"{n * step:g}{gap}{unit}" if n else "0" for n in counts})

    def x(self, value: float) -> float:
        return round(LEFT + COLUMNS * value / self.top, 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / self.top, 1)


def _plot(across: _Axis, up: _Axis, marks: Sequence[Markup]) -> Markup:
    frame = []
    for value, label in up.ticks.items():
        y = up.y(value)
        frame.append(tag("line.grid", x1=LEFT, x2=RIGHT, y1=y, y2=y))
        frame.append(tag("text", label, x=LEFT - 8, y=y + 4, text_anchor="end"))
    for value, label in across.ticks.items():
        frame.append(tag("text", label, x=across.x(value), y=BOTTOM + 18, text_anchor="middle"))
    frame.append(tag("text", across.title, x=(LEFT + RIGHT) // 2, y=HEIGHT - 6, text_anchor="middle"))
    label = f"{up.title} against {across.title}"
    svg = tag("svg", *frame, *marks, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=label)
    return tag("div.scroll", svg)


def column_maxima(timeline: Timeline, column_of: Callable[[float], int]) -> list[int]:
    """The most bytes live in each column, so that no peak is too brief to be seen."""
    edges = [column_of(time) for time in itertools.accumulate(timeline.work, initial=0.0)]
    maxima = [0] * (edges[-1] + 1)
    for live, (first, last) in zip(timeline.live_bytes, itertools.pairwise(edges), strict=True):
        for column in range(first, max(last, first + 1)):
            maxima[column] = max(maxima[column], live)
    return maxima


def memory_chart(timelines: Mapping[str, Timeline]) -> Markup:
    """The keys are the style classes `before` and `after`."""
    peaks = {kind: max(timeline.live_bytes, default=0) for kind, timeline in timelines.items()}
    across = _Axis.up_to(
        "estimated time on one core", max(sum(t.work) for t in timelines.values()), TIME_UNITS
    )
    up = _Axis.up_to("live bytes", max(peaks.values()), _BYTE_UNITS)
    areas, labels = [], []
    for kind, timeline in timelines.items():
        maxima = column_maxima(timeline, lambda time: int(across.x(time)) - LEFT)
        x, outline = LEFT, [f"M{LEFT} {BOTTOM}"]
        for y, run in itertools.groupby(map(up.y, maxima)):
            x += len(list(run))
            outline.append(f"V{y:g}H{x}")
        areas.append(tag(f"path.area.{kind}", d=Markup("".join(outline) + f"V{BOTTOM}")))
        level = up.y(peaks[kind])
        labels.append(tag(f"line.level.{kind}", x1=LEFT, x2=RIGHT, y1=level, y2=level))
        # The two labels sit at opposite ends, so that equal peaks do not overprint.
        at, anchor = (LEFT + 4, "start") if kind == "before" else (RIGHT, "end")
        words = f"{kind if len(timelines) > 1 else 'peak'}: {format_bytes(peaks[kind])}"
        labels.append(tag(f"text.label.{kind}", words, x=at, y=level - 7, text_anchor=anchor))
    return _plot(across, up, areas + labels)


def frontier_chart(rows: Sequence[FrontierRow]) -> Markup:
    across = _Axis.up_to("memory needed", max(row.need_bytes for row in rows), _BYTE_UNITS)
    up = _Axis.up_to("relative work", max(row.relative_work for row in rows), {"×": 1})
    points = sorted(
        (across.x(row.need_bytes), up.y(row.relative_work), index) for index, row in enumerate(rows)
    )
    # A plan serves every budget up to the next one's, hence the steps.
    outline = f"M{points[0][0]} {points[0][1]}" + "".join(f"H{x}V{y}" for x, y, _ in points[1:])
    dots = [
        tag(
            "circle.after",
            tag("title", f"{rows[i].flag}: {rows[i].relative_work:.2f}× the work"),
            cx=x,
            cy=y,
            r=4.5,
        )
        for x, y, i in points
    ]
    return _plot(across, up, [tag("path.trace.after", d=Markup(outline)), joined(dots)])
