"""Operators that give a tensor another shape and leave its elements where they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from eopt.ir.builder import ALLOWZERO_SINCE
from eopt.ir.constants import Array
from eopt.ir.graph import Node, Shape
from eopt.ir.onnx.schemas import NEGATIVE_AXES_SINCE
from eopt.ir.ops.contents import SmallResult
from eopt.ir.ops.control import PassesContainers
from eopt.ir.ops.conversion import Crossing, changed
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.records import Operator, Shapes, record
from eopt.ir.ops.site import Site, UnprovenError, as_size, axes_of, is_exact, product, require, same
from eopt.ir.ops.traits import RESHAPING, UNARY, VIEW
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def _completed(site: Site, target: Shape, sizes: dict[int, Dim], total: Dim) -> Shape:
    """The proven `sizes` of a Reshape, and the others from the number of elements."""
    unsure, known = [axis for axis in range(len(target)) if axis not in sizes], product(sizes.values())
    if not unsure:
        same(total, known)
    elif len(unsure) == 1 and known != 0 and (-1 in target or dims.at_most(1, known)):
        require(not (isinstance(total, int) and isinstance(known, int) and total % known))
        shared = dims.common_factor(total, known)
        sizes[unsure[0]] = dims.floordiv(dims.floordiv(total, shared), dims.floordiv(known, shared))
    else:
        # One guess takes up what is left, so that the estimate has the right total.
        last = target.index(-1) if -1 in target else unsure[-1]
        sizes |= {axis: site.guess(max(dims.estimate(target[axis]), 1)) for axis in unsure if axis != last}
        sizes[last] = site.guess(
            dims.estimate(total) // max(math.prod(map(dims.estimate, sizes.values())), 1)
        )
    return tuple(sizes[axis] for axis in range(len(target)))


def _empties(size: Dim, total: Dim) -> bool:
    """Whether `total` is zero wherever `size` is."""
    if len(terms := dims.terms(size)) == 1:
        factors = [dims.from_atom(atom) for atom in next(iter(terms))]
        return all(dims.at_most(1, factor) or dims.divide(total, factor) is not None for factor in factors)
    return dims.divide(total * math.gcd(*terms.values()), size) is not None


def _regrouped(draft: Draft, shape: Sequence[int]) -> list[int]:
    """Another shape with as many elements."""
    sizes, choices = list(shape), draft.choices
    for _ in range(choices.randint(0, 2)):
        at = choices.randint(0, len(sizes))
        if at + 1 < len(sizes) and choices.random() < 0.6:
            sizes[at : at + 2] = choices.choice(
                [[sizes[at] * sizes[at + 1]]] * 2 + [sizes[at : at + 2][::-1]]
            )
        elif at < len(sizes) and sizes[at] % 2 == 0:
            sizes[at : at + 1] = [2, sizes[at] // 2]
        else:
            sizes.insert(at, 1)
    return sizes


_with_axes = partial(
    record, became_operands=("axes",), negative_axes_since=NEGATIVE_AXES_SINCE, axes_slot=1, sizing_slots=(1,)
)


class View(Operator):
    def moved(self, result: SmallResult) -> Array | None:
        return result.read(0).reshape(result.shape)


@record("Identity-25", VIEW, UNARY)
class Identity(View, SameShape, PassesContainers):
    pass


@record("Reshape-25", RESHAPING, attributes="allowzero", sizing_slots=(1,))
class Reshape(View):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        target = crossing.operand(node, 1).items
        has_no_zero = target is not None and all(size == -1 or dims.at_most(1, size) for size in target)
        return changed(node, allowzero=0) if has_no_zero and crossing.target < ALLOWZERO_SINCE else node

    def shape(self, site: Site) -> Shapes:
        target, source = site.vector(1), site.operand(0).shape
        require(target.count(-1) <= 1 and all(entry >= -1 for entry in target if isinstance(entry, int)))
        copies = not site.op.get("allowzero")
        require(copies or not (0 in target and -1 in target))
        if source is None:
            return tuple(
                d if dims.at_most(int(copies), d) else site.guess(max(dims.estimate(d), 1)) for d in target
            )
        if copies:
            target = tuple(source[axis] if entry == 0 else entry for axis, entry in enumerate(target))
        # Only one entry can be -1, and no size of the source is negative.
        target = tuple(
            as_size(entry) if -1 in target or as_size(entry) in source else entry for entry in target
        )
        total = product(source)
        if -1 not in target and is_exact(*target) and product(target) == total:
            return target

        def is_literal(axis: int, entry: Dim) -> bool:
            """Whether the entry is neither a request to infer the size, nor one to copy another."""
            if (
                entry == -1
                or not is_exact(entry)
                or not (-1 in target or entry in source or dims.at_most(0, entry))
            ):
                return False
            if not copies or axis >= len(source) or entry == source[axis] or dims.at_most(1, entry):
                return True
            # Copying a size there would give an empty tensor elements, so the model would not run.
            return _empties(entry, total)

        sizes = {axis: entry for axis, entry in enumerate(target) if is_literal(axis, entry)}
        return _completed(site, target, sizes, total)

    def draw(self, draft: Draft) -> None:
        requested, choices = draft.request.shape, draft.choices
        x = draft.first(shape=None if requested is None else _regrouped(draft, requested))
        fits = requested is not None and math.prod(requested) == math.prod(x.shape)
        target = list(requested or ()) if fits else _regrouped(draft, x.shape)
        if not draft.attribute("allowzero", 0, 0, 0, 1):
            target = [
                0 if x.shape[i : i + 1] == (d,) and choices.random() < 0.25 else d
                for i, d in enumerate(target)
            ]
        if target and choices.random() < 0.3:
            target[choices.randrange(len(target))] = -1
        draft.required(1, Request.of(target, is_sizes=True))


@record("Flatten-25", RESHAPING, attributes="axis", negative_axes_since=NEGATIVE_AXES_SINCE)
class Flatten(View):
    def shape(self, site: Site) -> Shapes:
        shape, axis = site.shape(), site.op.get("axis", 1)
        require(-len(shape) <= axis <= len(shape))
        return product(shape[:axis]), product(shape[axis:])

    def draw(self, draft: Draft) -> None:
        x = draft.first(shape=draft.shape())
        draft.attribute("axis", draft.choices.randint(-x.rank, x.rank))


@_with_axes("Squeeze-25", RESHAPING)
class Squeeze(View):
    def shape(self, site: Site) -> Shapes:
        shape = site.shape()
        if (given := site.ints(1) if site.has(1) else []) is None:
            raise UnprovenError
        if not given:
            if not all(isinstance(dim, int) or dims.at_most(2, dim) for dim in shape):
                raise UnprovenError
            return tuple(dim for dim in shape if dim != 1)
        axes = axes_of(given, len(shape))
        same(1, *(shape[axis] for axis in axes))
        return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)

    def draw(self, draft: Draft) -> None:
        shape = list(draft.shape([0, 1, 2]) if draft.request.shape is None else draft.request.shape)
        for _ in range(draft.choices.choice([1, 1, 2])):
            shape.insert(draft.choices.randint(0, len(shape)), 1)
        x = draft.first(shape=shape)
        ones = [axis for axis, size in enumerate(x.shape) if size == 1]
        axes = [draft.spelled(ones[index], x.rank) for index in draft.some_axes(len(ones))]
        draft.operand(1, Request.of(axes), chance=0.85)


@_with_axes("Unsqueeze-25", RESHAPING)
class Unsqueeze(View):
    def shape(self, site: Site) -> Shapes:
        shape = site.shape()
        if (given := site.ints(1)) is None:
            return site.guess_like((1,) * len(site.items(1)) + shape)
        rank = len(shape) + len(given)
        axes, rest = set(axes_of(given, rank)), iter(shape)
        require(len(axes) == len(given))
        return tuple([1 if axis in axes else next(rest) for axis in range(rank)])

    def draw(self, draft: Draft) -> None:
        requested = draft.request.shape or ()
        ones = [axis for axis, size in enumerate(requested) if size == 1]
        x = draft.first([0, 1, 2, 3], [size for size in requested if size != 1] if ones else None)
        rank = x.rank + (len(ones) or draft.choices.choice([1, 1, 2]))
        axes = ones or draft.choices.sample(range(rank), rank - x.rank)
        draft.required(1, Request.of([draft.spelled(axis, rank) for axis in axes]))
