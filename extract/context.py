"""What the planning passes share: the meter, what the rules allow, and how hard to try."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx import TensorProto

from eopt.cost_models import Usage
from eopt.cost_models.meter import Meter
from eopt.extract.prices import Prices
from eopt.extract.select.choose import Selection
from eopt.ir.errors import LimitError
from eopt.ir.folding import ConstantFolder
from eopt.ir.graph import Evaluator, Graph, Names, Node, Op
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops.records import is_reviewed
from eopt.ir.runtime import Runtime
from eopt.ir.tiles import TileOracle

# The operators that plans add, each with the number of its integer operands.
_PLUMBING = {
    op.name: (canonical(op), settings)
    for op, settings in (
        (Op("Reshape"), 1),
        (Op("Slice"), 3),
        (Op("Transpose"), 0),
        (Op.of("Concat", axis=0), 0),
    )
}


@dataclass(kw_only=True, eq=False)
class PlanningContext:
    """`whole` is the model's main graph as it was given, and `before` what that uses.

    `fragile` has the origins of nodes that lost a fusion in an earlier plan, and must keep their operands.
    """

    meter: Meter
    whole: Graph
    before: Usage
    evaluator: Evaluator
    opset: int
    names: Names
    folder: ConstantFolder
    tile_facts: TileOracle
    selections: Sequence[Selection]
    effort: int
    exact: bool
    deadline: float
    strict: bool
    foldable: set[str] = field(default_factory=set)
    recomputable: set[str] = field(default_factory=set)
    fragile: frozenset[str] = frozenset()
    timed_out: bool = False

    def __post_init__(self) -> None:
        for selection in self.selections:
            self.allow(selection)

    @property
    def runtime(self) -> Runtime:
        return self.meter.runtime

    def prices_at(self, peak: float) -> Prices:
        return Prices.around(self.before, self.meter, int(peak))

    def allow(self, selection: Selection) -> None:
        """Takes note of what the rules allow for the tensors of a selected graph."""
        self.foldable |= selection.foldable
        self.recomputable |= selection.recomputable

    def may_recompute(self, node: Node) -> bool:
        return not self.recomputable.isdisjoint(node.writes)

    def names_beside(self, graph: Graph) -> Names:
        """Names that are free in the model and in this plan for one of its graphs."""
        names = self.names.copy()
        names.reserve(graph)
        return names

    def can_run(self, kind: str, dtype: int) -> bool:
        """Whether the runtime can move data of this type with Reshape, Slice, Concat or Transpose."""
        op, settings = _PLUMBING[kind]
        operands = [dtype, *[TensorProto.INT64] * settings]
        return (
            bool(dtype) and is_reviewed(kind, self.opset) and self.evaluator.supports(op, operands, [dtype])
        )

    def has_time(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self.deadline
        if self.timed_out and self.strict:
            raise LimitError("the limit on time was reached while planning")
        return not self.timed_out
