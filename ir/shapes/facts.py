"""What must hold of the sizes for the model to run at all, carried from one pass to the next.

A convolution needs its input to be as long as the kernel, and a matrix product needs its inner sizes
to agree. Only nodes of the main graph teach anything, because only those always run.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from eopt.ir.graph import TensorType
from eopt.ir.ops.site import is_exact
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Operation, Symbol

# A limit that protects the optimizer: how many sizes are tried for the least at which two others are equal.
_SMALL_SIZES = 257


def is_plain(size: Dim, inputs: Container[str]) -> bool:
    """Whether a size follows from the input dimensions with no `min` or `broadcast` to choose by."""
    return all(
        atom.name in inputs
        if isinstance(atom, Symbol)
        else atom.function == "floordiv" and is_plain(atom.left, inputs) and is_plain(atom.right, inputs)
        for monomial in dims.terms(size)
        for atom in monomial
    )


@dataclass
class SizeFacts:
    """Lower bounds and estimates by symbol name, and simpler equals of atoms by their text.

    `agreeing` has pairs of sizes that an operator needs to be equal. They guide estimates, and prove nothing.
    """

    least: dict[str, int] = field(default_factory=dict)
    estimates: dict[str, int] = field(default_factory=dict)
    equals: dict[str, Dim] = field(default_factory=dict)
    agreeing: dict[tuple[Dim, Dim], None] = field(default_factory=dict, compare=False)

    def copy(self) -> SizeFacts:
        return SizeFacts(dict(self.least), dict(self.estimates), dict(self.equals), dict(self.agreeing))

    def learn_at_least(self, size: Dim, least: int) -> None:
        terms = dict(dims.terms(size))
        least -= terms.pop((), 0)
        match list(terms.items()):
            case [((atom,), factor)] if factor > 0:
                self._learn_of_atom(atom, -(-least // factor))

    def _learn_of_atom(self, atom: Symbol | Operation, least: int) -> None:
        match atom:
            case Symbol(name) if least > self.least.get(name, 0):
                self.least[name] = least
            case Operation("floordiv", dividend, int(divisor)) if divisor > 0:
                self.learn_at_least(dividend, least * divisor)
            case Operation("min", left, right):
                self.learn_at_least(left, least)
                self.learn_at_least(right, least)
            case Operation("broadcast", left, right) if least > 0:
                self.learn_at_least(left, 1)
                self.learn_at_least(right, 1)

    def learn_equal(self, left: Dim, right: Dim, inputs: Mapping[str, Dim]) -> None:
        """Notes that an unproven size or a broadcast is in fact a plain function of the inputs."""
        self.agreeing[left, right] = None
        if (
            len(names := {symbol.name for symbol in dims.symbols(left - right)}) == 1
            and names <= inputs.keys()
        ):
            self._learn_from_small_sizes(left - right, *names)
        for stray, plain in ((left, right), (right, left)):
            if (
                (atom := dims.as_atom(stray))
                and is_exact(stray)
                and is_plain(plain, inputs)
                and not is_plain(stray, inputs)
            ):
                self.equals.setdefault(atom.text, plain)

    def _learn_from_small_sizes(self, gap: Dim, name: str) -> None:
        """A symbol is no less than the first size that closes the gap. Pools treat small ones apart."""
        sizes = range(self.least.get(name, 0), _SMALL_SIZES)
        if least := next((size for size in sizes if not dims.evaluate(gap, {name: size})), 0):
            self.least[name] = least

    def learn_estimates(
        self,
        types: Mapping[str, TensorType],
        observed: Mapping[str, tuple[int, ...]],
        inputs: Mapping[str, Dim],
    ) -> None:
        for name, seen in observed.items():
            if name in types and len(shape := types[name].shape or ()) == len(seen):
                for dim, size in zip(shape, seen, strict=True):
                    if isinstance(atom := dims.as_atom(dim), Symbol) and atom.name not in inputs:
                        self.estimates.setdefault(atom.name, size)

    def simplified(self, size: Dim, inputs: Mapping[str, Dim]) -> Dim:
        if (atom := dims.as_atom(size)) and atom.text in self.equals:
            return dims.substitute(self.equals[atom.text], inputs)
        return size
