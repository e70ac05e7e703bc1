"""Changes one thing at a time in cases on which a rule applied, so that chance leaves no value untried."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from eopt.ir.ops import traits
from eopt.ir.ops.drafts import Misfit
from eopt.ir.ops.random_data import DTYPES
from eopt.rules.checking.attributes import with_other_attributes
from eopt.rules.checking.cases import Case
from eopt.rules.checking.landmarks import Number
from eopt.rules.checking.mutate import free_dtypes, resized, retyped, stretched
from eopt.rules.checking.workshop import Workshop, is_in_force

_CASES_VARIED, _CASES_GROWN = 4, 2
_AMPLE_ELEMENTS = 4096
# Past what a byte, and what a float16, can count.
_VERY_LONG_SIZES = 300, 4099
_ROWS = 32  # of such a length, in all of a case
_SHORT = 8


def swept(
    shop: Workshop, cases: Sequence[tuple[int, Case]], numbers: Sequence[Number] = ()
) -> dict[int, list[Case]]:
    """Variants of the richest few cases of each form, by the opset at which to try them.

    Only a thorough check varies more than attributes.
    """
    alike: dict[tuple[str, ...], list[tuple[int, Case]]] = {}
    for opset, case in sorted(dict.fromkeys(cases), key=lambda entry: _poverty(entry[1])):
        kinds = tuple(node.op.kind for node in case.nodes if case.steering.isdisjoint(node.writes))
        alike.setdefault(kinds, []).append((opset, case))
    variants: dict[int, list[Case]] = {}
    for group in alike.values():
        for opset, case in group[: _CASES_VARIED if shop.is_thorough else 1]:
            is_current = all(node.op.domain or is_in_force(node.op, shop.latest_opset) for node in case.nodes)
            variants.setdefault(shop.latest_opset if is_current else opset, []).extend(
                with_other_attributes(case, shop.book, numbers)
            )
            if shop.is_thorough:
                variants.setdefault(opset, []).extend(with_other_items(case))
        # An old opset has fewer types, and a small case has room to grow.
        free = [(opset, case) for opset, case in group if shop.is_thorough and free_dtypes(case)]
        free.sort(
            key=lambda entry: (_poverty(entry[1])[:3], -entry[0], -len(entry[1].inputs), entry[1].weight)
        )
        for opset, case in free[:_CASES_GROWN]:
            variants.setdefault(opset, []).extend([*_with_other_types(case), *_with_long_axes(case)])
    return variants


def _poverty(case: Case) -> tuple[bool, bool, int, int]:
    """An attribute shows best on long axes, but a large case is slow."""
    shapes = [case.shape_of(name, case.sizes) for name in case.inputs]
    shortest = min((size for shape in shapes[:1] for size in shape), default=0)
    is_empty, _, elements = case.weight
    return is_empty, elements > _AMPLE_ELEMENTS, -min(shortest, 2), -elements


def _with_other_types(case: Case) -> list[Case]:
    return [
        retyped(case, old, new) for old in dict.fromkeys(free_dtypes(case)) for new in DTYPES if new != old
    ]


def _with_long_axes(case: Case) -> Iterator[Case]:
    """Each axis of the first input: by itself, and with all the others of its size."""
    is_heavy = any(node.op.domain or node.op.kind in traits.LAYER for node in case.nodes)
    name, given = next(iter(case.inputs.items()))
    for long in _VERY_LONG_SIZES[: 1 if is_heavy else None] if given.value is None else ():
        changes = [partial(stretched, case, name, axis) for axis in range(len(given.shape))]
        for change in (*changes, *(partial(resized, case, size) for size in dict.fromkeys(given.shape))):
            with contextlib.suppress(Misfit):
                if (longer := change(long)).weight[2] <= _ROWS * long:
                    yield longer


def with_other_items(case: Case) -> Iterator[Case]:
    """Each item of the constants that steer it, such as axes, pads and scales, a little off."""
    for name in sorted(case.steering.intersection(case.constants)):
        constant = case.constants[name]
        for at in range(constant.size if constant.size <= _SHORT and constant.dtype.kind in "fi" else 0):
            for step in (-0.25, 0.25) if constant.dtype.kind == "f" else (-1, 1):
                other = constant.copy()
                other.reshape(-1)[at : at + 1] += step
                yield replace(case, constants={**case.constants, name: other})
