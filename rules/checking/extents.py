"""The sizes and ranks of one case. Most are small; some cases have a long axis, and some many axes."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence

from eopt.ir.ops.drafts import USUAL_RANKS
from eopt.rules.checking.cases import MAX_ELEMENTS
from eopt.rules.checking.landmarks import Number, around

HIGH_RANK = 6
MAX_RANK = 8  # if a guard asks for it

# A case takes its sizes from one of these. With few, sizes agree by chance, as guards often need.
_PALETTES = (2,), (2,), (3,), (1, 2), (1, 2), (2, 3), (2, 3), (1, 2, 3), (2, 3, 4), (1, 2, 4, 6), (0, 1, 2)
_PALETTES_FOR_MANY_AXES = (2,), (2,), (1, 2), (1, 2), (1, 2, 3), (2, 3)
# Around the widths at which kernels change.
_LONG_SIZES = 5, 7, 8, 12, 16, 17, 33, 65
_USUAL_ELEMENTS = 1 << 14
_LONGEST = MAX_ELEMENTS // 2 + 1


def sizes_around(numbers: Iterable[Number]) -> list[int]:
    """The sizes on both sides of each integer, where the palettes do not have them."""
    near = (abs(int(size)) for n in numbers if isinstance(n, int) and abs(n) > 3 for size in around(n, False))
    return [size for size in near if size <= _LONGEST]


def out_of_reach(numbers: Iterable[Number]) -> list[int]:
    """The integers that no size can pass."""
    return [abs(number) for number in numbers if isinstance(number, int) and abs(number) >= _LONGEST]


class ShapeSupply:
    """`numbers` are those in the rule. No tensor may have more than `most_elements`."""

    def __init__(self, choices: random.Random, numbers: Sequence[Number]) -> None:
        self._choices, named = choices, sizes_around(numbers)
        self.most_elements = min(max([_USUAL_ELEMENTS, *(4 * size for size in named)]), MAX_ELEMENTS)
        way = choices.random()
        self._tall_chance = 0.8 * (way < 0.18)
        self._long_chance = 0.7 * (way > (0.55 if named else 0.88))
        self._long = choices.choice(named if named and choices.random() < 0.85 else _LONG_SIZES)
        is_tight = self._tall_chance or (self._long_chance and self._long * 16 > self.most_elements)
        self._palette = choices.choice(_PALETTES_FOR_MANY_AXES if is_tight else _PALETTES)

    def shape(self, ranks: Sequence[int] = USUAL_RANKS) -> tuple[int, ...]:
        """Where a record offers several ranks, it can take higher ones too."""
        rank = self._choices.choice(ranks)
        if len(set(ranks)) > 1 and self.takes_more_axes():
            rank = self._choices.randint(min(max(ranks) + 1, HIGH_RANK), HIGH_RANK)
        return self.stretched(self._choices.choices(self._palette, k=rank))

    def takes_more_axes(self) -> bool:
        if is_taken := self._choices.random() < self._tall_chance:
            self._tall_chance /= 3
        return is_taken

    def stretched(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape, perhaps with a long axis."""
        sizes = list(shape)
        if sizes and self._choices.random() < self._long_chance:
            sizes[self._choices.randrange(len(sizes))] = self._long
            self._long_chance /= 2
        return tuple(sizes)
