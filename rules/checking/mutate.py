"""Small changes to a case. Those that keep a rule firing probe the edges of its guards."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Attribute
from eopt.ir.ops.random_data import FLOATS, USUAL_DTYPES, Data, converted, draw, dtype_of, is_float
from eopt.rules.checking.cases import Case, CaseInput


def mutated(case: Case, choices: random.Random) -> Case:
    for _ in range(choices.choice([1, 1, 2, 3])):
        case = choices.choice(_MUTATIONS)(case, choices)
    return case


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


def _resized(case: Case, choices: random.Random) -> Case:
    """One size becomes another, wherever it stands."""
    sizes = [size for given in case.inputs.values() for size in given.shape]
    old, new = choices.choice(sizes or [1]), choices.choice([0, 1, 1, 2, 3, 5])

    def shape(axes: tuple[int | str, ...]) -> tuple[int | str, ...]:
        return tuple(new if size == old else size for size in axes)

    def constant(name: str, value: Array) -> Array:
        if name in case.steering:
            return np.where(value == old, new, value).astype(value.dtype)
        return np.resize(value, tuple(map(int, shape(value.shape))))

    inputs = {name: replace(given, shape=shape(given.shape)) for name, given in case.inputs.items()}
    constants = {name: constant(name, value) for name, value in case.constants.items()}
    return replace(case, inputs=inputs, constants=constants)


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
    value = np.resize(case.constants[name], tuple(map(int, shape)))
    return replace(case, constants={**case.constants, name: value})


def _retyped(case: Case, choices: random.Random) -> Case:
    present = [given.dtype for given in case.inputs.values() if given.value is None]
    old = choices.choice(present or [0])
    new = choices.choice([*FLOATS[:3] * 6, *USUAL_DTYPES] if old in FLOATS else USUAL_DTYPES)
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
        changed = (*value[:at], max(value[at] + choices.choice([-1, 1]), name != "pads"), *value[at + 1 :])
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
    *(with_symbols, _resized, _reshaped, _reshaped, _retyped, _retyped),
    *(_other_constant, _other_constant, _constant_as_input, _other_attribute, _other_attribute),
)
