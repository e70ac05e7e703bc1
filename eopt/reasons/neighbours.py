"""One class of the e-graph with the classes that it reads and that read it, as data to draw."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eopt.extract.select.choose import Selection
from eopt.ir.egraph import Apply, ENode
from eopt.reasons.expressions import expression, small_value, written

# Limits that keep a drawing small: classes on one side, and e-nodes of a class other than the one asked for.
_MOST_CLASSES, _MOST_NODES = 12, 6


@dataclass(frozen=True)
class Alternative:
    """`cost` is what this node alone adds to the score; its operands are paid for once, by all readers.

    `operands` has the labels of the classes that it reads.
    """

    expression: str
    cost: float
    chosen: bool
    operands: tuple[str, ...] = ()


@dataclass(frozen=True)
class DrawnClass:
    """`label` is a tensor's name, or # and a number if the model has none. `notes` say what is left out."""

    label: str
    title: str
    nodes: tuple[Alternative, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Neighbourhood:
    """So many `more_operands` and `more_readers` are left out."""

    operands: tuple[DrawnClass, ...]
    own: DrawnClass
    readers: tuple[DrawnClass, ...]
    more_operands: int
    more_readers: int


def alternatives_of(number: int, selection: Selection) -> tuple[Alternative, ...]:
    return _alternatives(number, selection, lambda node: expression(node, selection.egraph), lambda _: "")


def neighbourhood_of(number: int, selection: Selection, allows: Callable[[str], bool]) -> Neighbourhood:
    """Small constants stand in the e-nodes that read them. Neighbours that are in the result come first."""
    egraph, offers, unnamed = selection.egraph, selection.offers, dict[int, int]()

    def label(own: int) -> str:
        names = egraph.classes[own].names
        return names[0] if names else f"#{unnamed.setdefault(own, len(unnamed) + 1)}"

    def text(node: ENode | None) -> str:
        mark = " (forbidden)" * (isinstance(node, Apply) and not allows(node.op.kind))
        return written(node, lambda operand: small_value(operand, egraph) or label(operand)) + mark

    def reads(own: int) -> list[int]:
        return [child for offer in offers.get(own, ()) if offer.node for child in offer.node.children]

    def drawn(own: int, most: int | None = _MOST_NODES) -> DrawnClass:
        eclass, name = egraph.classes[own], label(own)
        nodes = sorted(_alternatives(own, selection, text, label), key=lambda way: (not way.chosen, way.cost))
        notes = [f"dropped: {cause}" for cause in dict.fromkeys(eclass.dropped)][:_MOST_NODES]
        notes += [f"and {len(nodes) - most} dearer e-nodes"] if most and len(nodes) > most else []
        notes += ["not in the result"] * (own not in selection.taken)
        title = f"{' = '.join([name, *eclass.names[1:4]])}: {', '.join(map(str, eclass.types))}"
        return DrawnClass(name, title, tuple(nodes[:most]), tuple(notes))

    def ordered(some: Sequence[int]) -> list[int]:
        return sorted(dict.fromkeys(some), key=lambda own: own not in selection.taken)

    operands = ordered([child for child in reads(number) if not small_value(child, egraph)])
    readers = ordered([other for other in sorted(offers) if number in reads(other)])
    above, own = tuple(map(drawn, operands[:_MOST_CLASSES])), drawn(number, None)
    below = tuple(map(drawn, readers[:_MOST_CLASSES]))
    return Neighbourhood(above, own, below, len(operands) - len(above), len(readers) - len(below))


def _alternatives(
    number: int, selection: Selection, text: Callable[[ENode | None], str], label: Callable[[int], str]
) -> tuple[Alternative, ...]:
    def operands(node: ENode | None) -> tuple[str, ...]:
        large = (n for n in (node.children if node else ()) if not small_value(n, selection.egraph))
        return tuple(filter(None, map(label, large)))

    return tuple(
        Alternative(text(offer.node), offer.cost, selection.taken.get(number) == index, operands(offer.node))
        for index, offer in enumerate(selection.offers.get(number, ()))
    )
