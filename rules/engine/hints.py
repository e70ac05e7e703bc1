"""Where the rules for layouts, affine maps and chains of products have something to gain.

Each takes a walk over a whole graph, for which rules would need as many rounds as the graph is deep.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from eopt.ir.constants import Constant, ints
from eopt.ir.graph import Graph, Node
from eopt.ir.onnx.schemas import LEGACY, ODD
from eopt.ir.ops import traits
from eopt.rules.engine.affine_maps import feeding_layers, unshared_weights
from eopt.rules.engine.chains import Product, regroupings
from eopt.rules.engine.layouts import LayoutFinder
from eopt.rules.language.functions import added_axes, remaining_perm
from eopt.rules.language.rulebook import Rulebook

# A tensor of the model by its name, or one that the e-graph is to be given.
Hinted: TypeAlias = str | Constant | Product
Hint: TypeAlias = tuple[str, Sequence[Hinted]]


def hints(graph: Graph, frozen: Collection[Node], book: Rulebook) -> Iterator[Hint]:
    """Rows of the relations that vocabulary.egg explains."""
    nodes = [n for n in graph.nodes if n not in frozen and not n.op.get(ODD) and not n.op.get(LEGACY)]
    nodes = [node for node in nodes if any(node.inputs[:1]) and any(node.outputs[:1])]
    if any(node.op.kind == "Transpose" for node in nodes):
        families = (set(book.members(book.families[name])) for name in ("elementwise", "eopt/any-layout"))
        for name, perm in dict.fromkeys(LayoutFinder(graph, nodes, *families).turns()):
            yield "t.eopt/turns", (name, ints(perm))
    for pair in regroupings(graph, nodes):
        yield "t.eopt/regrouped", pair
    for name in feeding_layers(graph, nodes):
        yield "t.eopt/feeds-layers", (name,)
    for name in unshared_weights(graph, nodes):
        yield "t.eopt/unshared", (name,)


def hints_everywhere(graph: Graph, frozen: Collection[Node], book: Rulebook) -> Iterator[Hint]:
    """For the rule checker: a rule must be right wherever it is invited, gain or no gain."""
    yield from hints(graph, frozen, book)
    for node in graph.nodes:
        names = [name for name in (*node.inputs, *node.outputs) if name]
        ends = names[:1] + names[-1:] or ["", ""]
        short, long = sorted(ends, key=lambda name: len(graph.type_of(name).sizes))
        # Channels first where there are enough axes for that. Above two axes, this is not its own inverse.
        axes = list(range(len(graph.type_of(long).sizes)))
        perm = [0, axes[-1], *axes[1:-1]] if len(axes) > 3 else axes[-1:] + axes[:-1]
        turned = dict.fromkeys(node.reads, perm)
        if node.op.kind in traits.RESHAPING:
            added = added_axes(graph.type_of(short), graph.type_of(long)) or ()
            turned = {long: perm, short: list(remaining_perm(perm, added))}
        yield from (("t.eopt/turns", (name, ints(own))) for name, own in turned.items() if len(own) > 1)
        yield from ((f"t.eopt/{table}", (name,)) for table in ("feeds-layers", "unshared") for name in names)
