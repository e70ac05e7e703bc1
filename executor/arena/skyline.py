"""A backtracking search for buffer offsets, for the cases that greedy placement leaves too high."""

import itertools
import math
import operator
import random
from collections.abc import Iterator
from typing import NamedTuple

# A unit of work is a look at one section of time.
WORK_PER_MOVE = 40
DEAD_ENDS_PER_ATTEMPT = 100
# Attempts take turns to aim at these points between the bound (0) and the best height so far (1).
AIMS = (0.0, 0.9, 0.7)


class Interval(NamedTuple):
    start: int
    end: int
    size: int


def arena_height(buffers: list[Interval], offsets: list[int]) -> int:
    return max(offset + buffer.size for buffer, offset in zip(buffers, offsets, strict=True))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        index = mask.bit_length() - 1
        mask ^= 1 << index
        yield index


class _Waste(NamedTuple):
    """The move that leaves some sections empty up to a height. Any other move is a buffer's index."""

    sections: list[int]
    height: float


class _Branching(NamedTuple):
    """The moves left at one floor, the one being tried last, and the sections that they depend on."""

    moves: list[int | _Waste]
    floor: float
    sections: int


class SkylineSearch:
    """Fill the arena from the bottom up to a capacity, backtracking when a section wastes too much.

    Time is cut into sections at every start and end. The skyline is the height filled in each, and is
    infinite where nothing is left to place. Sets of buffers or sections are the bits of an integer.
    Attempts are short, and each begins with the sections and buffers that the earlier ones failed on.
    """

    def __init__(self, buffers: list[Interval]) -> None:
        times = sorted({time for buffer in buffers for time in buffer[:2]})
        section = {time: number for number, time in enumerate(times, start=1)}
        self.buffers = [Interval(section[start], section[end], size) for start, end, size in buffers]
        starting, ending, change = ([0] * (len(times) + 1) for _ in range(3))
        for index, (start, end, size) in enumerate(self.buffers):
            starting[start] |= 1 << index
            ending[end] |= 1 << index
            change[start] += size
            change[end] -= size
        self.load = list(itertools.accumulate(change))
        self.started = list(itertools.accumulate(starting, operator.or_))
        self.ended = list(itertools.accumulate(ending, operator.or_))
        self.live = list(map(operator.xor, self.started, self.ended))
        self.trouble = [0.0] * len(self.load)
        self.work = 0
        self.priority: list[float] = []

    def improve(self, best: list[int], goal: int, max_work: int) -> list[int]:
        """Offsets no higher than `best`. Stops at `goal`, which must not be below the live bytes."""
        rng = random.Random(0)
        urgency = [1.0] * len(self.buffers)
        aims = itertools.cycle(AIMS)
        while self.work < max_work and (height := arena_height(self.buffers, best)) > goal:
            size_power, length_power = rng.choice([(0, 1), (1, 1), (1, 2)])
            self.priority = [
                (size / height) ** size_power * (end - start) ** length_power * weight * (1 + rng.random())
                for (start, end, size), weight in zip(self.buffers, urgency, strict=True)
            ]
            self.blame = [0] * len(self.buffers)
            best = self._attempt(goal + int((height - 1 - goal) * next(aims)), max_work) or best
            most = 2 * max(1, *self.blame)
            urgency = [old**0.95 * (1 + new / most) for old, new in zip(urgency, self.blame, strict=True)]
            self.trouble = [0.8 * old for old in self.trouble]
            self.work += 10 * len(self.buffers)
        return best

    def _attempt(self, capacity: int, max_work: int) -> list[int] | None:
        self.capacity = capacity
        self.skyline = [0 if load else math.inf for load in self.load]
        self.slack: list[float] = [capacity - load for load in self.load]
        self.unplaced = (1 << len(self.buffers)) - 1
        worst_first = sorted(range(len(self.load)), key=lambda s: (-self.trouble[s], -self.load[s]))
        trail: list[_Branching] = []
        dead_ends = finished = 0
        while self.unplaced:
            while self.skyline[worst_first[finished]] == math.inf:
                finished += 1
            decision = self._decide(*self._valley(worst_first[finished]))
            if decision.moves:
                trail.append(decision)
            else:
                dead_ends += 1
                finished = 0
                if dead_ends > DEAD_ENDS_PER_ATTEMPT or not self._backjump(trail, decision.sections):
                    return None
            if self.work >= max_work:
                return None
            self._apply(trail[-1].moves[-1], trail[-1].floor)
        offsets = {moves[-1]: int(floor) for moves, floor, _ in trail if isinstance(moves[-1], int)}
        return [offsets[index] for index in range(len(self.buffers))]

    def _valley(self, section: int) -> tuple[int, int]:
        """Walk downhill to a flat run of sections whose two neighbors are higher."""
        skyline = self.skyline
        while True:
            floor, start, end = skyline[section], section, section + 1
            while skyline[start - 1] == floor:
                start -= 1
            while skyline[end] == floor:
                end += 1
            self.work += end - start
            section = start - 1 if skyline[start - 1] <= skyline[end] else end
            if skyline[section] > floor:
                return start, end

    def _decide(self, start: int, end: int) -> _Branching:
        """Every way to fill the valley's most constrained section, the most promising last."""
        skyline, slack, live, buffers = self.skyline, self.slack, self.live, self.buffers
        floor, left, right = skyline[start], skyline[start - 1], skyline[end]
        wall = min(left, right)
        fitting = self.unplaced & self.ended[end] & ~self.started[start - 1]
        moves: list[int | _Waste] = []

        def promise(index: int) -> float:
            first, last, size = buffers[index]
            flush = (first == start) * (1 + (floor + size == left))
            flush += (last == end) * (1 + (floor + size == right))
            return self.priority[index] * (1 + flush)

        if bare := [s for s in range(start, end) if not live[s] & fitting]:
            tight = [s for s in bare if slack[s] < wall - floor]
            if not tight:
                moves.append(_Waste(bare, wall))
        else:
            # One percent of the capacity to spare counts like one more buffer to choose from.
            percent = self.capacity / 100
            section = min(
                range(start, end), key=lambda s: (live[s] & fitting).bit_count() + slack[s] / percent
            )
            tight = [section]
            if slack[section]:
                tops = [floor + buffers[index].size for index in _bits(fitting & ~live[section])]
                self.work += len(tops)
                if (next_floor := min([wall, *tops])) - floor <= slack[section]:
                    moves.append(_Waste(tight, next_floor))
            moves += sorted(_bits(fitting & live[section]), key=promise)
        if not moves:
            for s in tight:
                self.trouble[s] += 1 / len(tight)
            for index in _bits(live[tight[0]] & self.unplaced):
                self.blame[index] += 1
                self.work += 1
        self.work += WORK_PER_MOVE + 2 * (end - start + len(moves))
        return _Branching(moves, floor, (1 << end + 1) - (1 << start - 1))

    def _apply(self, move: int | _Waste, floor: float) -> None:
        if isinstance(move, int):
            start, end, size = self.buffers[move]
            self.unplaced ^= 1 << move
            top, unplaced = floor + size, self.unplaced
            self.skyline[start:end] = [top if live & unplaced else math.inf for live in self.live[start:end]]
        else:
            for s in move.sections:
                self.skyline[s] = move.height
                self.slack[s] -= move.height - floor

    def _backjump(self, trail: list[_Branching], conflict: int) -> bool:
        """Undo moves back to the latest one that touched `conflict` and has an alternative."""
        while trail:
            moves, floor, sections = trail.pop()
            move = moves.pop()
            if isinstance(move, int):
                start, end, _ = self.buffers[move]
                self.unplaced |= 1 << move
                self.skyline[start:end] = [floor] * (end - start)
                touched = (1 << end) - (1 << start)
            else:
                for s in move.sections:
                    self.skyline[s] = floor
                    self.slack[s] += move.height - floor
                touched = sum(1 << s for s in move.sections)
            if touched & conflict:
                conflict |= sections
                if moves:
                    trail.append(_Branching(moves, floor, conflict))
                    return True
        return False
