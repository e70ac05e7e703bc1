"""What a rule file's `(operator ...)` states in the place of a record, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class TensorAt(NamedTuple):
    """One of a node's operands, or of its results."""

    number: int
    is_result: bool = False


class AttributeOf(NamedTuple):
    name: str
    default: int | float | str | None


class Applied(NamedTuple):
    """One of the functions in docs/operators.md, on its arguments."""

    function: str
    arguments: tuple[Formula, ...]


Formula: TypeAlias = int | float | str | TensorAt | AttributeOf | Applied


class ResultFormula(NamedTuple):
    """Each of the `sizes` gives one axis, or a run of them."""

    dtype: Formula
    sizes: tuple[Formula, ...]


@dataclass(frozen=True)
class Declaration:
    """What it leaves out comes from the operator's record, if there is one.

    `like` is the operand whose type the only result has. `work` is in the FLOPs that a matrix product does
    in the same time, and `workspace` in bytes.
    """

    like: int | None = None
    results: tuple[ResultFormula, ...] = ()
    work: Formula | None = None
    workspace: Formula | None = None
