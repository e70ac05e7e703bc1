"""Refuses sizes that this machine cannot hold, before the system kills the process for them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache

import psutil

from eopt.ir.elements import byte_size
from eopt.ir.errors import OptionError
from eopt.ir.graph import Graph, TensorType
from eopt.ir.host.units import format_bytes
from eopt.ir.ops import traits
from eopt.ir.shapes import dims


def largest_step(graph: Graph, sizes: Mapping[str, int]) -> int:
    """The bytes that one node of a typed graph is sure to read and write, with the inputs at these sizes."""

    @cache
    def size(tensor: TensorType) -> int:
        extents = (max(dims.evaluate(dim, sizes), 0) for dim in tensor.shape or ())
        return 0 if tensor.is_guessed else byte_size(tensor.dtype, math.prod(extents))

    steps = ({*node.reads, *node.writes} for node in graph.nodes if node.op.kind not in traits.VIEW)
    return max(sum(map(size, graph.types_of(names))) for names in (graph.inputs, *steps))


def room_bytes() -> int:
    return int(psutil.virtual_memory().available + psutil.swap_memory().free)


def require_room(size: int, what: str) -> None:
    if size > (room := room_bytes()):
        raise OptionError(
            f"the sizes are too large to run: {what} would take {format_bytes(size)}, "
            f"and this machine has {format_bytes(room)} free"
        )
