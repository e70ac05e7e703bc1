"""Exact symbolic sizes: polynomials with integer coefficients over named and derived quantities.

A `Dim` is an `int` or an `Expr`. Equal expressions are equal at every input size; unequal ones may
still agree at some. Every `Symbol` carries a lower bound and the size to cost it at.
"""

from eopt.ir.shapes.dims.bounds import at_most, lower_bound
from eopt.ir.shapes.dims.calls import (
    broadcast,
    ceildiv,
    count_broadcast,
    evaluate,
    floordiv,
    maximum,
    minimum,
    substitute,
)
from eopt.ir.shapes.dims.polynomials import (
    Atom,
    Dim,
    Expr,
    Operation,
    Symbol,
    as_atom,
    common_factor,
    divide,
    estimate,
    from_atom,
    product,
    symbol,
    symbols,
    terms,
    total,
)

__all__ = [
    "Atom",
    "Dim",
    "Expr",
    "Operation",
    "Symbol",
    "as_atom",
    "at_most",
    "broadcast",
    "ceildiv",
    "common_factor",
    "count_broadcast",
    "divide",
    "estimate",
    "evaluate",
    "floordiv",
    "from_atom",
    "lower_bound",
    "maximum",
    "minimum",
    "product",
    "substitute",
    "symbol",
    "symbols",
    "terms",
    "total",
]
