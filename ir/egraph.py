"""A saturated e-graph as plain data: what the rules hand to extraction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from eopt.ir.constants import Constant
from eopt.ir.graph import Node, Op, TensorType

OMITTED = -1


@dataclass(frozen=True, slots=True)
class Given:
    """A graph input or a captured tensor."""

    name: str
    children = ()


@dataclass(frozen=True, slots=True)
class Stored:
    constant: Constant
    children = ()


@dataclass(frozen=True, slots=True)
class Apply:
    """An operator on classes. `origin` is the input's node, if no rule made this one.

    `operands` are the node's inputs, then what its subgraphs capture. With several `outputs` the
    class is a bundle, which `Pick` takes apart.
    """

    op: Op
    operands: tuple[int, ...]
    outputs: tuple[bool, ...] = (True,)
    origin: Node | None = None

    @property
    def children(self) -> tuple[int, ...]:
        return tuple([operand for operand in self.operands if operand != OMITTED])


@dataclass(frozen=True, slots=True)
class Pick:
    bundle: int
    index: int

    @property
    def children(self) -> tuple[int, ...]:
        return (self.bundle,)


ENode: TypeAlias = Given | Stored | Apply | Pick


@dataclass(slots=True)
class EClass:
    """Ways to get one value. The input's own way, if it has one, comes first.

    `types` has one entry, or one for each output of a bundle. `names` are the input's tensors that
    hold the value. `dropped` says why each e-node that a rule made for it cannot be used.
    """

    types: tuple[TensorType, ...]
    nodes: list[ENode] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    foldable: bool = False
    recomputable: bool = False
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Firing:
    """A user's rule applied to the class `number`. It `equates` that with something, or only states a fact.

    If it `built` an e-node, that, or why it was dropped.
    """

    rule: str
    number: int
    equates: bool
    built: ENode | str | None


@dataclass(frozen=True)
class EGraph:
    """`keeps_input` is false if a rule withdrew some of the input's nodes."""

    classes: Sequence[EClass]
    class_of: Mapping[str, int]
    keeps_input: bool
    firings: Sequence[Firing] = ()

    @cached_property
    def narrowed(self) -> dict[Constant, Constant]:
        """The stored tensors that equal a Cast of a smaller one, with that one."""

        def stored(number: int) -> list[Constant]:
            return [node.constant for node in self.classes[number].nodes if isinstance(node, Stored)]

        return {
            wide: narrow
            for number, eclass in enumerate(self.classes)
            for node in eclass.nodes
            if isinstance(node, Apply) and node.op.kind == "Cast"
            for narrow in stored(node.operands[0])
            for wide in stored(number)
            if narrow.nbytes < wide.nbytes
        }

    def without_folding(self, names: Iterable[str]) -> EGraph:
        classes = list(self.classes)
        for number in {self.class_of[name] for name in names if name in self.class_of}:
            classes[number] = replace(classes[number], foldable=False)
        return replace(self, classes=classes)
