"""Takes back a `:subsume` whose right side turned out to be of no use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from eopt.ir.egraph import EClass, ENode


def restore_needed(classes: Sequence[EClass], withdrawn: Sequence[tuple[int, ENode]]) -> None:
    """Puts the input's e-nodes back, operands first, in the classes that no other can compute."""
    computable: set[int] = set()
    blocked: defaultdict[int, list[tuple[int, ENode]]] = defaultdict(list)

    def spread(pending: list[tuple[int, ENode]]) -> None:
        while pending:
            number, node = entry = pending.pop()
            if (missing := next((child for child in node.children if child not in computable), None)) is None:
                computable.add(number)
                pending += blocked.pop(number, ())
            else:
                blocked[missing].append(entry)

    spread([(number, node) for number, eclass in enumerate(classes) for node in eclass.nodes][::-1])
    for number, node in withdrawn:
        if number not in computable:
            classes[number].nodes.append(node)
            spread([(number, node)])
