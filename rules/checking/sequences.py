"""The basic operators on sequences, which the evaluator cannot hold. Here one is a vector of arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from eopt.ir.constants import Array
from eopt.ir.graph import Op


def run_on_sequences(op: Op, inputs: Sequence[Array | None]) -> list[Array | None] | None:
    """None for operands that the runtime would refuse, and for any other operator."""
    operands = [operand for operand in inputs if operand is not None]
    try:
        if op.name == "SequenceConstruct" and len({operand.dtype for operand in operands}) == 1:
            return [np.fromiter(operands, object)]
        if op.name == "SequenceAt" and operands[1].dtype.kind == "i":
            return [operands[0][operands[1].item()]]
        if op.name == "ConcatFromSequence":
            join = np.stack if op.get("new_axis") else np.concatenate
            return [join(list(operands[0]), op.get("axis"))]
    except (IndexError, ValueError):
        pass
    return None
