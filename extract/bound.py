"""A peak that no order and no recomputation of a plan's nodes can get below."""

from __future__ import annotations

from eopt.ir.graph import Graph
from eopt.ir.liveness import as_run
from eopt.ir.runtime import Runtime


def peak_lower_bound(graph: Graph, runtime: Runtime) -> int:
    """All outputs are live at the end, and a node's operands and results are live while it runs."""
    plan = as_run(graph, runtime)
    steps = (plan.own_bytes(node) + plan.inside.get(step, 0) for step, node in enumerate(plan.graph.nodes))
    return max(sum(buffer.size for buffer in plan.buffers if buffer.is_output), max(steps, default=0))
