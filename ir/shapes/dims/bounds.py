"""Proofs that one size is never below another."""

from __future__ import annotations

import math
from collections.abc import Mapping

from eopt.ir.host.memo import memoized
from eopt.ir.shapes.dims.polynomials import (
    Atom,
    Dim,
    Expr,
    Monomial,
    Operation,
    Symbol,
    estimate,
    from_atom,
    from_terms,
)

# A limit that protects the optimizer: case splits in one proof.
PROOF_DEPTH = 5


def lower_bound(dim: Dim) -> float:
    """A number that `dim` is never below; minus infinity if none is known."""
    return _lower_bound(dim, PROOF_DEPTH)


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` is proven."""
    return small == large or lower_bound(large - small) >= 0


@memoized
def _lower_bound(dim: Dim, depth: int) -> float:
    if isinstance(dim, int):
        return dim
    plain = _termwise_bound(dim, depth)
    calls = {atom: None for atoms, _ in dim.terms for atom in atoms if isinstance(atom, Operation)}
    if not depth or not calls:
        return plain
    # Outer calls go first, since their operands may cancel the others; then those that split into cases.
    slopes = {call: _slope(dim, call) for call in calls}
    call = max(calls, key=lambda call: (call.name.count("("), estimate(slopes[call]) > 0))
    slope = slopes[call]
    rest = dim - slope * from_atom(call)
    if call.function != "floordiv":
        cases = [_lower_bound(rest + slope * side, depth - 1) for side in (call.left, call.right)]
        falls = call.function == "min" and _lower_bound(-slope, depth - 1) >= 0
        return max(plain, max(cases) if falls else min(cases))
    if isinstance(call.right, int) and call.right > 0:
        for sign, slack in ((1, call.right - 1), (-1, 0)):
            if _lower_bound(slope * sign, depth - 1) >= 0:
                scaled = _lower_bound(rest * call.right + slope * (call.left - slack), depth - 1)
                return plain if scaled == -math.inf else max(plain, -(-scaled // call.right))
    return plain


def _slope(dim: Expr, atom: Atom) -> Dim:
    """What `atom` is multiplied by in `dim`."""
    having = [(atoms, atoms.index(atom), factor) for atoms, factor in dim.terms if atom in atoms]
    return from_terms({atoms[:at] + atoms[at + 1 :]: factor for atoms, at, factor in having})


def _termwise_bound(dim: Expr, depth: int) -> float:
    """Writes each atom as its bound plus an excess, and needs every excess to add to the total."""
    shifted: dict[Monomial, float] = {}
    for atoms, factor in dim.terms:
        parts: dict[Monomial, float] = {(): factor}
        for atom in atoms:
            if (least := _atom_lower_bound(atom, depth)) == -math.inf:
                return least
            times_excess = {(*excess, atom): part for excess, part in parts.items()}
            parts = _added(times_excess, {excess: part * least for excess, part in parts.items() if least})
        _added(shifted, parts)
    return -math.inf if any(excess and part < 0 for excess, part in shifted.items()) else shifted.get((), 0)


def _added(total: dict[Monomial, float], more: Mapping[Monomial, float]) -> dict[Monomial, float]:
    total.update({atoms: total.get(atoms, 0) + part for atoms, part in more.items()})
    return total


def _atom_lower_bound(atom: Atom, depth: int) -> float:
    if isinstance(atom, Symbol):
        return atom.least
    left, right = _lower_bound(atom.left, depth), _lower_bound(atom.right, depth)
    if atom.function == "floordiv":
        return 0 if left >= 0 and right >= 0 else -math.inf
    return min(left, right) if atom.function == "min" else max(min(left, right), 0)
