"""The cases next to an example. Guards that tie many shapes together are met by almost no drawn case."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from eopt.ir.constants import Constant
from eopt.ir.graph import Node, TensorType
from eopt.ir.ops.drafts import Misfit
from eopt.rules.checking.cases import Bench, Case
from eopt.rules.checking.mutate import stretched
from eopt.rules.checking.sweeps import with_other_items

_MOST_AXES_REFITTED = 2
_FITTINGS_PER_NODE = 3


def neighbours(bench: Bench, case: Case) -> list[Case]:
    """Each size, steering item and perm a little off, with the later nodes made to fit."""
    changed = *_with_other_sizes(case), *with_other_items(case), *_with_other_perms(case)
    return [fitting for one in changed for fitting in _refitted(bench, one, {}, 0)]


def _with_other_sizes(case: Case) -> Iterator[Case]:
    for name, axis, size in _fixed_axes(case, [*case.inputs]):
        for other in sorted({1, size - 1, size + 1} - {size, -1}):
            with contextlib.suppress(Misfit):
                yield stretched(case, name, axis, other)


def _with_other_perms(case: Case) -> Iterator[Case]:
    for index, node in enumerate(case.nodes):
        perm = node.op.get("perm", ())
        for at in range(len(perm) - 1):
            op = node.op.with_attributes(perm=(*perm[:at], perm[at + 1], perm[at], *perm[at + 2 :]))
            yield replace(case, nodes=[*case.nodes[:index], replace(node, op=op), *case.nodes[index + 1 :]])


def _fixed_axes(case: Case, names: Sequence[str]) -> list[tuple[str, int, int]]:
    axes = ((name, axis, size) for name in names for axis, size in enumerate(case.inputs[name].shape))
    return [(name, axis, size) for name, axis, size in axes if isinstance(size, int)]


def _refitted(bench: Bench, case: Case, computed: Mapping[str, TensorType], start: int) -> Iterator[Case]:
    """`computed` has the results of the nodes ahead of `start`."""
    types = dict(computed)

    def operands(one: Case, node: Node) -> list[TensorType | None]:
        return [types.get(name) or _leaf_type(bench, one, name) if name else None for name in node.inputs]

    def results(one: Case, node: Node) -> Sequence[TensorType] | None:
        return bench.inference.node(node.op, operands(one, node), [bool(name) for name in node.outputs])

    for index, node in enumerate(case.nodes[start:], start):
        if not (found := results(case, node)):
            shapes = [operand.static_shape or () for operand in operands(case, node) if operand]
            fitting = (one for one in _alterations(case, index, shapes) if results(one, node))
            for one in itertools.islice(fitting, _FITTINGS_PER_NODE):
                yield from _refitted(bench, one, types, index)
            return
        types.update(zip(node.outputs, found, strict=False))
    yield case


def _leaf_type(bench: Bench, case: Case, name: str) -> TensorType:
    if name in case.constants:
        return bench.inference.constant(Constant.of(case.constants[name]))
    return TensorType(case.inputs[name].dtype, case.shape_of(name, case.sizes))


def _alterations(case: Case, index: int, shapes: Sequence[Sequence[int]]) -> Iterator[Case]:
    """A Reshape's target or an input takes up a change, if no earlier node reads it. Small ones are first."""
    node, read = case.nodes[index], {name for earlier in case.nodes[:index] for name in earlier.reads}
    if node.op.kind == "Reshape" and (name := node.inputs[-1]) in case.constants.keys() - read:
        for axis in range(case.constants[name].size):
            target = case.constants[name].copy()
            target.flat[axis] = 1
            target.flat[axis] = max(1, math.prod(shapes[0]) // max(1, math.prod(target.ravel().tolist())))
            yield replace(case, constants={**case.constants, name: target})
        return
    axes = _fixed_axes(case, [name for name in node.inputs if name in case.inputs.keys() - read])
    sizes = sorted({size for shape in shapes for size in shape}, reverse=True)  # 1 would only broadcast
    for count in range(1, _MOST_AXES_REFITTED + 1):
        for chosen in itertools.combinations(axes, count):
            for new in itertools.product(*([s for s in sizes if s != own] for _, _, own in chosen)):
                with contextlib.suppress(Misfit):
                    altered = case
                    for (name, axis, _), size in zip(chosen, new, strict=True):
                        altered = stretched(altered, name, axis, size)
                    yield altered
