"""Give buffers offsets in one arena, so that no two share a byte while both are live.

No arena is lower than the most bytes live at once. Each method here runs only while the ones before
it are above that bound: one sweep through time, then largest first, then a backtracking search.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator

from eopt.executor.arena.skyline import Interval, SkylineSearch, arena_height
from eopt.ir.errors import OptionError

MAX_OVERLAPS = 4_000_000
MAX_SEARCHED_BUFFERS = 5_000
MAX_SEARCH_WORK = 10_000_000


def place(buffers: Iterable[tuple[int, int, int]], alignment: int = 1) -> list[int]:
    """An offset for each `(start, end, size)`, which is live from `start` up to but not including `end`.

    Offsets are multiples of `alignment`, and 0 for a buffer with no size or no lifetime. The search
    is bounded by counts, so the same input always gives the same offsets.
    """
    if not isinstance(alignment, int) or alignment < 1:
        raise OptionError(f"alignment must be a positive integer, not {alignment!r}")
    padded = [_padded(index, buffer, alignment) for index, buffer in enumerate(buffers)]
    real = [index for index, (start, end, size) in enumerate(padded) if size and start < end]
    offsets = [0] * len(padded)
    for index, offset in zip(real, _place([padded[index] for index in real]), strict=True):
        offsets[index] = offset
    return offsets


def most_live(buffers: Iterable[tuple[int, int, int]]) -> int:
    """The most bytes that are live at once. No arena is lower."""
    changes = sorted(change for start, end, size in buffers for change in ((start, size), (end, -size)))
    return max(itertools.accumulate(size for _, size in changes), default=0)


def _padded(index: int, buffer: tuple[int, int, int], alignment: int) -> Interval:
    try:
        start, end, size = map(operator.index, buffer)
    except (TypeError, ValueError):
        raise OptionError(f"buffer {index} must be three integers (start, end, size): {buffer!r}") from None
    if end < start:
        raise OptionError(f"buffer {index} ends at {end}, before it starts at {start}")
    if size < 0:
        raise OptionError(f"buffer {index} has the negative size {size}")
    return Interval(start, end, size + -size % alignment)


def _place(buffers: list[Interval]) -> list[int]:
    """Stack the buffers that are always live, and place each independent stretch of time above them."""
    first = min((buffer.start for buffer in buffers), default=0)
    last = max((buffer.end for buffer in buffers), default=0)
    offsets = [0] * len(buffers)
    base = 0
    stretches: list[list[int]] = []
    busy_until = first
    for index in sorted(range(len(buffers)), key=buffers.__getitem__):
        start, end, size = buffers[index]
        if (start, end) == (first, last):
            offsets[index] = base
            base += size
        else:
            if start >= busy_until:
                stretches.append([])
            stretches[-1].append(index)
            busy_until = max(busy_until, end)

    groups = [[buffers[index] for index in stretch] for stretch in stretches]
    goal = max(map(most_live, groups), default=0)
    layouts = [_quick_layout(group, goal) for group in groups]
    heights = list(map(arena_height, groups, layouts))
    too_high = [number for number, height in enumerate(heights) if height > goal]
    sharers = sum(len(groups[number]) for number in too_high)
    for number in sorted(too_high, key=lambda number: -heights[number]):
        group = groups[number]
        if heights[number] > goal and len(group) <= MAX_SEARCHED_BUFFERS:
            work = MAX_SEARCH_WORK * len(group) // sharers
            layouts[number] = SkylineSearch(group).improve(layouts[number], goal, work)
        goal = max(goal, arena_height(group, layouts[number]))
    for stretch, layout in zip(stretches, layouts, strict=True):
        for index, offset in zip(stretch, layout, strict=True):
            offsets[index] = base + offset
    return offsets


def _events(buffers: list[Interval]) -> list[tuple[int, bool, int]]:
    """`(time, starts, index)` in order. At one time, ends come before starts."""
    ends = [(buffer.end, False, index) for index, buffer in enumerate(buffers)]
    return sorted(ends + [(buffer.start, True, index) for index, buffer in enumerate(buffers)])


def _quick_layout(buffers: list[Interval], goal: int) -> list[int]:
    layouts = []
    for layout in itertools.chain([_sweep(buffers)], _first_fits(buffers)):
        if arena_height(buffers, layout) <= goal:
            return layout
        layouts.append(layout)
    return min(layouts, key=lambda layout: arena_height(buffers, layout))


def _sweep(buffers: list[Interval]) -> list[int]:
    """Allocate as time passes, in the smallest hole that fits. Stays fast however many buffers overlap."""
    offsets = [0] * len(buffers)
    holes: list[tuple[int, int]] = []
    hole_end: dict[int, int] = {}
    hole_start: dict[int, int] = {}
    top = 0

    def take(low: int) -> int:
        high = hole_end.pop(low)
        del hole_start[high], holes[bisect.bisect_left(holes, (high - low, low))]
        return high

    for _, starts, index in _events(buffers):
        size = buffers[index].size
        if starts:
            fit = bisect.bisect_left(holes, (size, 0))
            offsets[index] = holes[fit][1] if fit < len(holes) else top
            low = offsets[index] + size
            high = take(offsets[index]) if fit < len(holes) else low
        else:
            low, high = offsets[index], offsets[index] + size
            if high in hole_end:
                high = take(high)
            if low in hole_start:
                low = hole_start[low]
                take(low)
        if high >= top:
            top = low
        elif low < high:
            hole_end[low], hole_start[high] = high, low
            bisect.insort(holes, (high - low, low))
    return offsets


def _first_fits(buffers: list[Interval]) -> Iterator[list[int]]:
    """Put each buffer as low as it fits: largest first, with equal sizes by start and then by end."""
    overlaps: list[list[int]] = [[] for _ in buffers]
    live: set[int] = set()
    count = 0
    for _, starts, index in _events(buffers):
        if starts:
            count += len(live)
            if count > MAX_OVERLAPS:
                return
            overlaps[index] += live
            for other in live:
                overlaps[other].append(index)
        live ^= {index}
    for keys in ([(-b.size, b.start) for b in buffers], [(-b.size, -b.end) for b in buffers]):
        spans: dict[int, tuple[int, int]] = {}
        for index in sorted(range(len(buffers)), key=keys.__getitem__):
            offset, size = 0, buffers[index].size
            for low, high in sorted([spans[other] for other in overlaps[index] if other in spans]):
                if offset + size <= low:
                    break
                if high > offset:
                    offset = high
            spans[index] = (offset, offset + size)
        yield [spans[index][0] for index in range(len(buffers))]
