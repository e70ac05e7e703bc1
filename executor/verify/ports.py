"""Compares what two models take and give, as the runtime sees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from eopt.executor.sessions import Port, Session


def interface_differences(
    a: Session, b: Session, outputs: Sequence[str], *, is_cut: bool, fixed_shapes: bool
) -> Iterator[str]:
    """A model that `is_cut` down to `outputs` may lack inputs, and list its outputs in any order."""
    needed = [name for name in a.inputs if name in b.inputs] if is_cut else list(a.inputs)
    yield from _port_differences("input", {name: a.inputs[name] for name in needed}, b.inputs, ordered=True)
    yield from _port_differences(
        "output", {name: a.outputs[name] for name in outputs}, b.outputs, ordered=not is_cut
    )
    for name, port in b.inputs.items():
        if name in a.inputs and not _takes_same_shapes(a.inputs[name], port, fixed_shapes):
            yield f"input {name!r} has shape {list(port.shape)} instead of {list(a.inputs[name].shape)}"


def _port_differences(
    kind: str, a: Mapping[str, Port], b: Mapping[str, Port], *, ordered: bool
) -> Iterator[str]:
    yield from (f"{kind} {name!r} is missing" for name in a if name not in b)
    yield from (f"{kind} {name!r} is new" for name in b if name not in a)
    if ordered and a.keys() == b.keys() and list(a) != list(b):
        yield f"the {kind}s are in another order"
    for name, port in a.items():
        if name in b and b[name].type != port.type:
            yield f"{kind} {name!r} has type {b[name].type} instead of {port.type}"


def _takes_same_shapes(a: Port, b: Port, fixed_shapes: bool) -> bool:
    if len(a.shape) != len(b.shape):
        return fixed_shapes and not a.shape  # the runtime reports an unknown rank as no axes
    return all(
        one == other if isinstance(one, int) else fixed_shapes or not isinstance(other, int)
        for one, other in zip(a.shape, b.shape, strict=True)
    )
