"""Connected components, by union-find."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def components(items: Iterable[T], links: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Each in the order of `items`."""
    leader = {item: item for item in items}

    def find(item: T) -> T:
        while leader[item] != item:
            leader[item] = leader[leader[item]]
            item = leader[item]
        return item

    for first, second in links:
        leader[find(first)] = find(second)
    groups: dict[T, list[T]] = {}
    for item in leader:
        groups.setdefault(find(item), []).append(item)
    return list(groups.values())
