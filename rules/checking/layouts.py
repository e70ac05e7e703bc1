"""Recipes for the operators that take shapes, axes or indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, defs

from eopt.ir.constants import Constant
from eopt.rules.checking.data import converted
from eopt.rules.checking.recipes import (
    Draft,
    Wish,
    allowed_dtype,
    axis_of,
    broadcast,
    first,
    recipe,
    required,
    some_axes,
    spelled,
)

_END = (1 << 63) - 1


@recipe("Shape")
def _shape(draft: Draft) -> None:
    sizes = draft.wish.value if draft.wish.is_sizes else None
    x = first(draft, shape=draft.shape() if sizes is None else np.abs(sizes).tolist())
    draft.attribute("start", 0, 0, 0, draft.choices.randint(-x.rank, x.rank))
    draft.attribute("end", None, None, None, draft.choices.randint(-x.rank, x.rank))


@recipe("ConstantOfShape")
def _constant_of_shape(draft: Draft) -> None:
    required(
        draft, 0, Wish.of(draft.shape() if draft.wish.shape is None else draft.wish.shape, is_sizes=True)
    )
    fills = (Constant.of(converted([fill], draft.wish.dtype or draft.dtype)) for fill in (0, 1, 2))
    draft.attribute("value", *fills)


@recipe("Range")
def _range(draft: Draft) -> None:
    dtype = allowed_dtype(draft, 0, draft.wish.dtype or TensorProto.INT64)
    for slot, values in enumerate([(0, 0, 1), draft.wish.shape or draft.shape([1]), (1, 1, 2)]):
        required(draft, slot, Wish.of(draft.choices.choice(values), dtype))


@recipe("Transpose")
def _transpose(draft: Draft) -> None:
    shape = draft.wish.shape or draft.shape([1, 2, 2, 3, 3, 4])

    def orders(rank: int) -> list[tuple[int, ...]]:
        same, shuffled = tuple(range(rank)), tuple(draft.choices.sample(range(rank), rank))
        return [same, *[same[:-2] + same[-2:][::-1]] * 2, *[shuffled] * 4]

    order = draft.choices.choice(orders(len(shape)))
    x = first(draft, shape=[shape[order.index(axis)] for axis in range(len(shape))])
    draft.attribute("perm", *([order] * 9 if x.rank == len(shape) else orders(x.rank)), None)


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


@recipe("Reshape")
def _reshape(draft: Draft) -> None:
    wished, choices = draft.wish.shape, draft.choices
    x = first(draft, shape=None if wished is None else _regrouped(draft, wished))
    fits = wished is not None and math.prod(wished) == math.prod(x.shape)
    target = list(wished or ()) if fits else _regrouped(draft, x.shape)
    if not draft.attribute("allowzero", 0, 0, 0, 1):
        target = [
            0 if x.shape[i : i + 1] == (d,) and choices.random() < 0.25 else d for i, d in enumerate(target)
        ]
    if target and choices.random() < 0.3:
        target[choices.randrange(len(target))] = -1
    required(draft, 1, Wish.of(target, is_sizes=True))


@recipe("Flatten")
def _flatten(draft: Draft) -> None:
    x = first(draft, shape=draft.shape())
    draft.attribute("axis", draft.choices.randint(-x.rank, x.rank))


@recipe("Squeeze")
def _squeeze(draft: Draft) -> None:
    shape = list(draft.shape([0, 1, 2]) if draft.wish.shape is None else draft.wish.shape)
    for _ in range(draft.choices.choice([1, 1, 2])):
        shape.insert(draft.choices.randint(0, len(shape)), 1)
    x = first(draft, shape=shape)
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = [spelled(draft, ones[index], x.rank) for index in some_axes(draft, len(ones))]
    draft.operand(1, Wish.of(axes), chance=0.85)


@recipe("Unsqueeze")
def _unsqueeze(draft: Draft) -> None:
    wished = draft.wish.shape or ()
    ones = [axis for axis, size in enumerate(wished) if size == 1]
    x = first(draft, [0, 1, 2, 3], [size for size in wished if size != 1] if ones else None)
    rank = x.rank + (len(ones) or draft.choices.choice([1, 1, 2]))
    axes = ones or draft.choices.sample(range(rank), rank - x.rank)
    required(draft, 1, Wish.of([spelled(draft, axis, rank) for axis in axes]))


@recipe("Expand")
def _expand(draft: Draft) -> None:
    target = draft.shape() if draft.wish.shape is None else draft.wish.shape
    x = first(draft, shape=broadcast(draft, target, may_grow=False))
    required(
        draft, 1, Wish.of(draft.choices.choice([target, target, broadcast(draft, x.shape)]), is_sizes=True)
    )


@recipe("Tile")
def _tile(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    required(draft, 1, Wish.of(draft.choices.choices([1, 1, 2, 3], k=x.rank)))


@recipe("Concat")
def _concat(draft: Draft) -> None:
    head, *rest = draft.members(0)
    x = draft.member(0, head, Wish(draft.wish.dtype, draft.wish.shape or draft.shape([1, 2, 2, 3])))
    axis = axis_of(draft, x.rank)
    for term in rest:
        draft.member(0, term, x.like((*x.shape[:axis], *draft.shape([1]), *x.shape[axis + 1 :])))


@recipe("Split")
def _split(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    size = x.shape[axis_of(draft, x.rank)]
    cuts = [0, *sorted(draft.choices.choices(range(size + 1), k=draft.choices.choice([0, 1, 1, 1, 2]))), size]
    sizes = draft.operand(1, Wish.of(np.diff(cuts)))
    draft.attribute("num_outputs", *([None] if sizes else [n for n in (1, 2, 3) if size % n == 0]))


@recipe("Slice")
def _slice(draft: Draft) -> None:
    x, choices = first(draft, [1, 2, 3, 4]), draft.choices
    axes = some_axes(draft, x.rank)
    given = draft.operand(3, Wish.of([spelled(draft, axis, x.rank) for axis in axes]), chance=0.8)
    sizes = [x.shape[axis] for axis in (given.type.items or axes if given else range(len(axes)))]  # type: ignore[index]
    steps = choices.choices([1, 1, 1, 1, 2, -1], k=len(sizes))
    is_stepped = draft.operand(4, Wish.of(steps))
    starts = [choices.choice([0, 0, 0, 1, 1, -1, -2, size, -size - 1]) for size in sizes]
    ends = [choices.choice([_END, _END, size, size, size - 1, 1, 2, -1]) for size in sizes]
    for index, step in enumerate(steps):
        if is_stepped and step < 0 and choices.random() < 0.7:
            starts[index], ends[index] = -1, -_END
    required(draft, 1, Wish.of(starts))
    required(draft, 2, Wish.of(ends))


def _indices(draft: Draft, shape: Sequence[int], size: int) -> Wish:
    count = math.prod(shape)
    values = draft.choices.choices(range(-size * (draft.choices.random() < 0.3), size), k=count)
    dtype = draft.choices.choice([TensorProto.INT64] * 3 + [TensorProto.INT32])
    return Wish.of(
        np.reshape(range(count) if count <= size and draft.choices.random() < 0.3 else values, shape), dtype
    )


@recipe("Gather")
def _gather(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    required(draft, 1, _indices(draft, draft.shape([0, 0, 1, 1, 2]), x.shape[axis_of(draft, x.rank)]))


@recipe("GatherElements", "ScatterElements")
def _gather_elements(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    axis = axis_of(draft, x.rank)
    shape = [draft.choices.choice([size, size, size, size // 2]) for size in x.shape]
    indices = required(draft, 1, _indices(draft, shape, x.shape[axis]))
    if draft.signature.name == "ScatterElements":
        required(draft, 2, x.like(indices.shape))


@recipe("GatherND", "ScatterND")
def _gather_nd(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    rows = draft.shape([1, 2]) if draft.signature.name == "GatherND" else (1,)
    indices = draft.choices.choices(range(x.shape[0]), k=math.prod(rows))
    required(draft, 1, Wish.of(np.reshape(indices, (*rows, 1))))
    if draft.signature.name == "ScatterND":
        required(draft, 2, x.like((1, *x.shape[1:])))


@recipe("Pad")
def _pad(draft: Draft) -> None:
    x, choices = first(draft, [1, 2, 3, 4]), draft.choices
    axes = draft.operand(3, Wish.of(some_axes(draft, x.rank)), chance=0.15)
    count, spared = axes.shape[0] if axes else x.rank, choices.choice([0, 1, 2, 2, 2, 4])
    amounts = choices.choice([[0, 1], [0, 1, 2], [1], [-1, 0, 1]])
    required(draft, 1, Wish.of([choices.choice(amounts) * (i % count >= spared) for i in range(2 * count)]))
    draft.operand(2, x.like(()), chance=0.5)
    draft.attribute("mode", *["constant"] * 4, "reflect", "edge")


@recipe(*(name for name in (s.name for s in defs.get_all_schemas()) if name.startswith("Reduce")))
def _reduce(draft: Draft) -> None:
    x = first(draft, [1, 2, 3, 4])
    axes = draft.choices.choice([[x.rank - 1], *[some_axes(draft, x.rank)] * 4, []])
    draft.operand(1, Wish.of([spelled(draft, axis, x.rank) for axis in axes]), chance=0.85)
    draft.attribute("noop_with_empty_axes", 0, 0, 0, 1)


@recipe("CumSum")
def _cumulative(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    required(draft, 1, Wish.of(draft.choices.randrange(-x.rank, x.rank)))


@recipe("TopK")
def _top(draft: Draft) -> None:
    x = first(draft, [1, 2, 3])
    required(draft, 1, Wish.of([draft.choices.randint(1, x.shape[axis_of(draft, x.rank)])]))


@recipe("Trilu")
def _triangle(draft: Draft) -> None:
    first(draft, [2, 3, 4])
    draft.operand(1, Wish.of(draft.choices.randint(-1, 1)))
