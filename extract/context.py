"""What the moves share: the meter, what the rules allow, and how hard to try."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from eopt.cost_models import Usage
from eopt.cost_models.meter import Meter
from eopt.extract.prices import Prices
from eopt.extract.select.choose import Selection
from eopt.extract.tuning import CLOSE_ENOUGH
from eopt.ir.constants import Constant
from eopt.ir.errors import LimitError
from eopt.ir.folding import ConstantFolder
from eopt.ir.graph import Graph, Node
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.premises import Premises
from eopt.ir.targets.target import Target
from eopt.ir.targets.tools import GraphTools
from eopt.ir.tiles import TileOracle


@dataclass(kw_only=True, eq=False)
class PlanningContext(GraphTools):
    """`whole` is the model's main graph as it was given, and `before` what that uses.

    `fragile` has the origins of nodes that lost a fusion in an earlier plan, and must keep their operands.
    Plans may rely on the `premises` about the inputs' sizes. With `is_in_branch` they go into an If.
    `shared` has what a move worked out for one plan and may use for others.
    """

    meter: Meter
    whole: Graph
    before: Usage
    folder: ConstantFolder
    tile_facts: TileOracle
    inference: Inference
    premises: Premises
    selections: Sequence[Selection]
    effort: int
    deadline: float
    strict: bool
    foldable: set[str] = field(default_factory=set)
    recomputable: set[str] = field(default_factory=set)
    narrowed: dict[Constant, Constant] = field(default_factory=dict)
    fragile: frozenset[str] = frozenset()
    shared: dict[Hashable, Any] = field(default_factory=dict)
    may_specialize: bool = True
    is_in_branch: bool = False
    timed_out: bool = False

    def __post_init__(self) -> None:
        for selection in self.selections:
            self.allow(selection)

    @property
    def target(self) -> Target:
        return self.meter.target

    @property
    def close_enough(self) -> float:
        return CLOSE_ENOUGH / max(self.effort, 1) ** 2

    @property
    def input_sizes(self) -> Mapping[str, Dim]:
        return self.inference.input_symbols

    def under_premises(self, graph: Graph) -> Graph:
        """A form of the main graph, typed as the plans may take it to be."""
        return self.inference.under(graph, self.premises, self.deadline) if self.premises else graph

    def prices_at(self, peak: float) -> Prices:
        return Prices.around(self.before, self.meter, int(peak))

    def allow(self, selection: Selection) -> None:
        """Takes note of what the rules allow for the tensors of a selected graph."""
        self.foldable |= selection.foldable
        self.recomputable |= selection.recomputable
        self.narrowed |= selection.egraph.narrowed

    def may_recompute(self, node: Node) -> bool:
        return node.origin in self.recomputable or not self.recomputable.isdisjoint(node.writes)

    def has_time(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self.deadline
        if self.timed_out and self.strict:
            raise LimitError("the limit on time was reached while planning")
        return not self.timed_out
