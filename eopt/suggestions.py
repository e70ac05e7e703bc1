"""Savings that only the user can ask for, as they change what the model gives."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from eopt.extract.decisions import Candidate
from eopt.extract.tuning import WORTH_MENTIONING
from eopt.stats import LargeOutput


def large_output(plan: Candidate, sliced: Collection[str]) -> LargeOutput | None:
    graph, usage = plan.graph, plan.usage
    whole = usage.private_bytes + usage.process_bytes
    for name in graph.outputs:
        tensor = graph.type_of(name)
        is_large = tensor.nbytes > max(usage.peak_bytes / 2, WORTH_MENTIONING * whole)
        if is_large and tensor.sizes and name in graph.producers and name not in sliced:
            return LargeOutput(name, tensor.nbytes, slice_example(name, tensor.sizes))
    return None


def slice_example(name: str, sizes: Sequence[int]) -> str:
    """The last element of the longest axis that is neither the batch nor the features."""
    axis = max(range(1, len(sizes) - 1), key=sizes.__getitem__, default=0)
    return f"{name}[{':, ' * axis}-1:]"
