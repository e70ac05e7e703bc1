"""Inputs that random data would miss: at the numbers that a rule or its case names, and near zero."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from eopt.ir.ops.random_data import Data, converted, dtype_of, is_float
from eopt.rules.checking.cases import Case, Values
from eopt.rules.checking.landmarks import Number, around

# Where rounding to whole numbers is a tie, and where activations level off.
_USUAL = 0.5, 1.5, 2.5, 3.0, 6.0
# Larger numbers get a feed of their own, as they would hide a difference in the others or overflow.
_MODERATE = 32
_LARGEST = 1e15  # its square is still a float
# Small enough that an epsilon beside its square matters.
_SMALL = 2.0**-8


def pointed_feeds(case: Case, random: np.random.Generator, numbers: Sequence[Number]) -> Iterator[Values]:
    plain = case.feeds(random, Data.PLAIN, case.sizes)
    free = {
        name: feed
        for name, feed in plain.items()
        if case.inputs[name].value is None and name not in case.steering and feed.dtype.kind in "fiu"
    }
    if not free:
        return
    named = [*numbers, *(v for node in case.nodes for _, v in node.op.attributes if isinstance(v, float))]
    data = [constant for name, constant in case.constants.items() if name not in case.steering]
    named += [float(constant.flat[0]) for constant in data if constant.size and constant.dtype.kind in "fiu"]
    near = np.array([*_USUAL, *(-n for n in _USUAL), *(v for n in named for v in around(n, as_float=True))])
    near = near[np.abs(near) <= _LARGEST]
    for some in near[np.abs(near) <= _MODERATE], near[np.abs(near) > _MODERATE]:
        if some.size:
            yield plain | {n: converted(random.choice(some, x.shape), dtype_of(x)) for n, x in free.items()}
    # In 16 bits, the squares of small numbers vanish.
    if all(x.itemsize > 2 for x in (*plain.values(), *case.constants.values()) if is_float(x)):
        small = {name: converted(x * _SMALL, dtype_of(x)) for name, x in free.items() if is_float(x)}
        yield from [plain | small] * bool(small)
