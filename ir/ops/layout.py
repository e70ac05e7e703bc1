"""Shapes of operators that rearrange, join, cut or create tensors."""

from __future__ import annotations

import math

from eopt.ir.graph import Shape
from eopt.ir.ops.site import (
    UNKNOWN_LENGTH,
    Site,
    UnprovenError,
    as_size,
    axes_of,
    broadcast,
    is_exact,
    product,
    require,
    same,
    shape_of,
    with_dim,
)
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


@shape_of("Shape")
def _shape(site: Site) -> Shape:
    if (shape := site.operand(0).shape) is None:
        return (site.guess(4),)
    return (len(shape[site.op.get("start", 0) : site.op.get("end")]),)


@shape_of("Size")
def _size(site: Site) -> Shape:
    return ()


def _vector(site: Site, slot: int) -> tuple[Dim, ...]:
    shape = site.operand(slot).shape
    require(shape is None or len(shape) <= 1)
    return site.items(slot)


@shape_of("Reshape")
def _reshape(site: Site) -> Shape:
    target, source = _vector(site, 1), site.operand(0).shape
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
    target = tuple(as_size(entry) if -1 in target or as_size(entry) in source else entry for entry in target)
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


@shape_of("Flatten")
def _flatten(site: Site) -> Shape:
    shape, axis = site.shape(), site.op.get("axis", 1)
    require(-len(shape) <= axis <= len(shape))
    return product(shape[:axis]), product(shape[axis:])


@shape_of("Squeeze")
def _squeeze(site: Site) -> Shape:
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


@shape_of("Unsqueeze")
def _unsqueeze(site: Site) -> Shape:
    shape = site.shape()
    if (given := site.ints(1)) is None:
        return site.guess_like((1,) * len(site.items(1)) + shape)
    rank = len(shape) + len(given)
    axes, rest = set(axes_of(given, rank)), iter(shape)
    require(len(axes) == len(given))
    return tuple([1 if axis in axes else next(rest) for axis in range(rank)])


@shape_of("Transpose")
def _transpose(site: Site) -> Shape:
    shape, order = site.shape(), site.op.get("perm")
    if order is None:
        return shape[::-1]
    require(sorted(order) == list(range(len(shape))))
    return tuple(shape[axis] for axis in order)


@shape_of("Concat")
def _concat(site: Site) -> Shape:
    shapes = site.shapes()
    axis = site.axis()
    require(all(len(shape) == len(shapes[0]) for shape in shapes))
    # ONNX Runtime does not look at the other axes of an empty operand, such as a cache before its first step.
    filled = [shape for shape in shapes if 0 not in shape] or shapes[:1]
    sure = [shape for shape in filled if dims.at_most(1, shape[axis])]

    def size(index: int) -> Dim:
        column = list(dict.fromkeys(shape[index] for shape in sure or filled))
        return same(*column) if sure or len(column) == 1 else site.guess(max(map(dims.estimate, column)))

    length = dims.total(shape[axis] for shape in shapes)
    return tuple(length if index == axis else size(index) for index in range(len(shapes[0])))


@shape_of("Split")
def _split(site: Site) -> list[Shape | None]:
    shape, axis, count = site.shape(), site.axis(), len(site.outputs)
    if site.has(1):
        require(site.operand(1).shape != (0,))
        known = site.operand(1).items
        parts = known or site.guess_like([dims.estimate(shape[axis]) // count] * count)
        require(len(parts) == count)
        same(shape[axis], dims.total(parts))
    else:
        require(site.op.get("num_outputs", count) == count)
        part = dims.ceildiv(shape[axis], count)
        parts = (*[part] * (count - 1), shape[axis] - part * (count - 1))
    return [with_dim(shape, axis, as_size(part)) for part in parts]


@shape_of("Expand")
def _expand(site: Site) -> Shape:
    return broadcast(site.shape(), tuple(map(as_size, _vector(site, 1))))


@shape_of("Tile")
def _tile(site: Site) -> Shape:
    shape = site.shape()
    repeats = site.operand(1).items or site.guess_like([1] * len(shape))
    return tuple(dim * as_size(count) for dim, count in zip(shape, repeats, strict=True))


@shape_of("Pad")
def _pad(site: Site) -> Shape:
    shape = list(site.shape())
    axes = site.ints(3) if site.has(3) else range(len(shape))
    require(len(site.operand(1).sizes) <= 1)
    if axes is None or (pads := site.operand(1).items) is None:
        return site.guess_like(shape)
    require(len(pads) == 2 * len(axes) == 2 * len(set(axes_of(axes, len(shape)))))
    for axis, before, after in zip(axes_of(axes, len(shape)), pads, pads[len(axes) :], strict=False):
        shape[axis] = shape[axis] + before + after if is_exact(before, after) else site.guess(shape[axis])
    return tuple(shape)


@shape_of("DepthToSpace")
def _depth_to_space(site: Site) -> Shape:
    (batch, channels, height, width), block = site.shape(), site.op.get("blocksize")
    return batch, dims.floordiv(channels, block * block), height * block, width * block


@shape_of("SpaceToDepth")
def _space_to_depth(site: Site) -> Shape:
    (batch, channels, height, width), block = site.shape(), site.op.get("blocksize")
    return batch, channels * block * block, dims.floordiv(height, block), dims.floordiv(width, block)


@shape_of("ConstantOfShape")
def _constant_of_shape(site: Site) -> Shape:
    return tuple(map(as_size, _vector(site, 0)))


@shape_of("RandomNormal RandomUniform")
def _random(site: Site) -> Shape:
    return tuple(site.op.get("shape"))


@shape_of("Range")
def _range(site: Site) -> Shape:
    start, limit, step = (site.operand(slot).items for slot in range(3))
    if start and limit and step and isinstance(step[0], int):
        require(step[0])
        span = limit[0] - start[0] if step[0] > 0 else start[0] - limit[0]
        if is_exact(*start, *limit):
            return (dims.maximum(dims.ceildiv(span, abs(step[0])), 0),)
        if start == (0,) and step[0] > 0:
            return (dims.ceildiv(as_size(limit[0]), step[0]),)
    values = [float(array.item()) for slot in range(3) if (array := site.array(slot)) is not None]
    if len(values) < 3:
        return (site.guess(UNKNOWN_LENGTH),)
    count = max(math.ceil((values[1] - values[0]) / values[2]), 0)
    # Runtimes round the quotient at different precisions, which only whole numbers are safe from.
    whole = all(value.is_integer() and abs(value) < 2**23 for value in values)
    return (count if whole else site.guess(count),)
