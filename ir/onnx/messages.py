"""Finds the parts of an ONNX message by their type, wherever the format lets them stand."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)


def parts_of(message: Message, kind: type[M]) -> Iterator[M]:
    """Every message of this kind within `message`, itself included.

    The way there is read from the format's own description, so no place can be overlooked.
    """
    pending = [message]
    while pending:
        if isinstance(current := pending.pop(), kind):
            yield current
        for name in _fields_toward(current.DESCRIPTOR, kind.DESCRIPTOR):
            if not isinstance(value := getattr(current, name), Message):
                pending += value
            elif current.HasField(name):
                pending.append(value)


@cache
def _fields_toward(holder: Any, wanted: Any) -> tuple[str, ...]:
    return tuple(field.name for field in holder.fields if wanted in _reachable(field.message_type))


def _reachable(start: Any) -> list[Any]:
    found = [start] if start else []
    for described in found:  # it grows as it is read
        found += {field.message_type for field in described.fields}.difference([None, *found])
    return found
