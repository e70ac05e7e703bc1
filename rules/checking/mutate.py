"""Small changes to a case. Those that keep a rule firing probe the edges of its guards."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Attribute
from eopt.ir.ops.drafts import Misfit
from eopt.ir.ops.random_data import FLOATS, USUAL_DTYPES, Data, converted, draw, dtype_of, is_float
from eopt.rules.checking.cases import MAX_ELEMENTS, Case, CaseInput
from eopt.rules.checking.extents import HIGH_RANK, MAX_RANK, sizes_around
from eopt.rules.checking.landmarks import Number


def mutated(case: Case, choices: random.Random, numbers: Sequence[Number] = ()) -> Case:
    """`numbers` are those in the rule."""
    sizes = sizes_around(numbers)
    mutations: list[Callable[[Case, random.Random], Case]] = [
        *_MUTATIONS,
        *[partial(_resized, sizes=sizes), partial(_stretched, sizes=sizes)] * bool(sizes),
    ]
    for _ in range(choices.choice([1, 1, 2, 3])):
        with contextlib.suppress(Misfit):
            case = _within_limits(choices.choice(mutations)(case, choices))
    return case


def _within_limits(case: Case) -> Case:
    for name in case.inputs:
        _require_room(case.shape_of(name, case.sizes))
    return case


def _require_room(shape: Sequence[int]) -> Sequence[int]:
    if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
        raise Misfit
    return shape


def with_symbols(case: Case, choices: random.Random) -> Case:
    """Makes some sizes symbolic: all the axes of one size alike, or each by itself."""
    sizes, inputs = dict(case.sizes), {}
    chance, are_tied = choices.choice([0.4, 0.7, 1]), choices.random() < 0.7
    chosen: dict[object, str | int] = {}
    for name, given in case.inputs.items():
        shape = list(given.shape)
        for axis, size in enumerate(shape):
            if isinstance(size, int) and given.value is None:
                key = size if are_tied else (name, axis)
                if key not in chosen:
                    chosen[key] = f"n{len(sizes)}" if choices.random() < chance / (1 + (size == 1)) else size
                shape[axis] = symbol = chosen[key]
                if isinstance(symbol, str):
                    sizes[symbol] = size
        inputs[name] = replace(given, shape=tuple(shape))
    return replace(case, inputs=inputs, sizes=sizes)


def _resized(case: Case, choices: random.Random, sizes: Sequence[int] = (0, 1, 1, 2, 3, 5)) -> Case:
    present = [size for given in case.inputs.values() for size in given.shape]
    return resized(case, choices.choice(present or [1]), choices.choice(sizes))


def resized(case: Case, old: int | str, new: int) -> Case:
    """One size becomes another, wherever it stands."""

    def shape(axes: tuple[int | str, ...]) -> tuple[int | str, ...]:
        return tuple(new if size == old else size for size in axes)

    def constant(name: str, value: Array) -> Array:
        if name in case.steering:
            return np.where(value == old, converted(new, dtype_of(value)), value)
        return np.resize(value, _require_room(tuple(map(int, shape(value.shape)))))

    inputs = {name: replace(given, shape=shape(given.shape)) for name, given in case.inputs.items()}
    constants = {name: constant(name, value) for name, value in case.constants.items()}
    return _within_limits(replace(case, inputs=inputs, constants=constants))


def _stretched(case: Case, choices: random.Random, sizes: Sequence[int] = (2, 3, 4, 5, 9)) -> Case:
    if not (names := [name for name, given in case.inputs.items() if given.shape and given.value is None]):
        return case
    name = choices.choice(names)
    return stretched(case, name, choices.randrange(len(case.inputs[name].shape)), choices.choice(sizes))


def stretched(case: Case, name: str, axis: int, size: int) -> Case:
    """One axis of one input takes another size, and nothing follows it."""
    shape = (given := case.inputs[name]).shape
    longer = replace(given, shape=(*shape[:axis], size, *shape[axis + 1 :]))
    return _within_limits(replace(case, inputs={**case.inputs, name: longer}))


def _with_more_axes(case: Case, choices: random.Random) -> Case:
    """The inputs of the highest rank gain the same axes."""
    rank = max((len(given.shape) for given in case.inputs.values()), default=HIGH_RANK)
    if rank >= HIGH_RANK:
        return case
    added, at = (
        choices.choices([1, 2, 2], k=choices.randint(1, HIGH_RANK - rank)),
        choices.choice([0, 0, rank]),
    )
    taller = {
        name: replace(given, shape=(*given.shape[:at], *added, *given.shape[at:]))
        for name, given in case.inputs.items()
        if len(given.shape) == rank and given.value is None
    }
    return replace(case, inputs={**case.inputs, **taller})


def _reshaped(case: Case, choices: random.Random) -> Case:
    """One tensor gains, loses or collapses an axis, which changes how it broadcasts."""
    name = choices.choice([*case.inputs, *case.constants] or [""])
    if not name:
        return case
    shape = list(case.inputs[name].shape if name in case.inputs else case.constants[name].shape)
    at = choices.randint(0, len(shape))
    shape[at : at + choices.randint(0, 1)] = choices.choice([[], [1], [1], [2], [3]])
    if name in case.inputs:
        return replace(case, inputs={**case.inputs, name: replace(case.inputs[name], shape=tuple(shape))})
    value = np.resize(case.constants[name], _require_room(tuple(map(int, shape))))
    return replace(case, constants={**case.constants, name: value})


def free_dtypes(case: Case) -> list[int]:
    """Those of the inputs that may hold any values."""
    return [given.dtype for given in case.inputs.values() if given.value is None]


def _retyped(case: Case, choices: random.Random) -> Case:
    old = choices.choice(free_dtypes(case) or [0])
    return retyped(
        case, old, choices.choice([*FLOATS[:3] * 6, *USUAL_DTYPES] if old in FLOATS else USUAL_DTYPES)
    )


def retyped(case: Case, old: int, new: int) -> Case:
    inputs = {
        name: CaseInput(new, given.shape) if given.dtype == old and given.value is None else given
        for name, given in case.inputs.items()
    }
    constants = {
        name: converted(value, new) if dtype_of(value) == old and name not in case.steering else value
        for name, value in case.constants.items()
    }
    return replace(case, inputs=inputs, constants=constants)


def _other_constant(case: Case, choices: random.Random) -> Case:
    names = [name for name, value in case.constants.items() if value.size and value.dtype.kind != "O"]
    if not names:
        return case
    value = case.constants[name := choices.choice(names)].copy()
    if is_float(value) and name not in case.steering:
        arrays = np.random.default_rng(choices.getrandbits(32))
        drawn = draw(arrays, dtype_of(value), value.shape, choices.choice([Data.PLAIN, Data.POSITIVE]))
        filled = np.full(value.shape, choices.choice([0.0, -0.0, 1.0, -1.0, 2.0, 0.5]))
        value = converted(choices.choice([drawn, drawn, filled, -value]), dtype_of(value))
    else:
        value.flat[choices.randrange(value.size)] = converted(choices.randint(-2, 3), dtype_of(value))
    return replace(case, constants={**case.constants, name: value})


def _constant_as_input(case: Case, choices: random.Random) -> Case:
    names = [name for name, value in case.constants.items() if value.dtype.kind != "O"]
    if not names:
        return case
    constants = dict(case.constants)
    value = constants.pop(name := choices.choice(names))
    given = CaseInput(
        dtype_of(value), value.shape, value if name in case.steering or not is_float(value) else None
    )
    return replace(case, inputs={**case.inputs, name: given}, constants=constants)


def _other_attribute(case: Case, choices: random.Random) -> Case:
    places = [(index, *pair) for index, node in enumerate(case.nodes) for pair in node.op.attributes]
    places = [place for place in places if place[1] not in _NOT_FOR_INFERENCE]
    if not places:
        return case
    index, name, value = choices.choice(places)
    other: Attribute = value
    if isinstance(value, tuple) and value:
        at = choices.randrange(len(value))
        least = 0 if name == "pads" else 1
        changed = (*value[:at], max(value[at] + choices.choice([-1, 1]), least), *value[at + 1 :])
        other = tuple(choices.sample(value, len(value))) if name == "perm" else changed
    elif isinstance(value, float):
        other = choices.choice([0.5, 1.0, 2.0])
    elif isinstance(value, int):
        options = {"to": USUAL_DTYPES, "axis": range(-3, 4), "group": (1, 2)}.get(name, (0, 1))
        other = choices.choice(options) if value in (*options, 0, 1) else value
    nodes = list(case.nodes)
    nodes[index] = replace(nodes[index], op=nodes[index].op.with_attributes(**{name: other}))
    return replace(case, nodes=nodes)


_NOT_FOR_INFERENCE = frozenset({"legacy", "training_mode", "stash_type", "num_outputs", "output_dtype"})
_MUTATIONS: tuple[Callable[[Case, random.Random], Case], ...] = (
    *(with_symbols, _resized, _stretched, _with_more_axes, _reshaped, _reshaped, _retyped, _retyped),
    *(_other_constant, _other_constant, _constant_as_input, _other_attribute, _other_attribute),
)
