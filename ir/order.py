"""Orders of a graph's nodes that a search back from its ends gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from eopt.ir.graph import Graph, Node


def depth_first(graph: Graph, listing: Sequence[Node]) -> list[Node]:
    """A search back from the last nodes, the latest-listed operand first."""
    rank = {node: index for index, node in enumerate(listing)}
    return post_order(graph, lambda nodes: sorted(nodes, key=rank.__getitem__))


def post_order(graph: Graph, arrange: Callable[[Iterable[Node]], Iterable[Node]]) -> list[Node]:
    """Each node after its operands' producers, which run in the reverse of `arrange`'s order."""
    producers, read = graph.producers, {name for node in graph.nodes for name in node.reads}
    ends = [node for node in graph.nodes if read.isdisjoint(node.writes)]
    stack = [(node, False) for node in arrange(ends)]
    seen: set[Node] = set()
    order = []
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            sources = [producers[name] for name in node.reads if name in producers]
            stack += [(source, False) for source in (arrange(sources) if len(sources) > 1 else sources)]
    return order
