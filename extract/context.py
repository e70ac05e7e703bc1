"""What the planning passes share: the meter, what the rules allow, and how hard to try."""

from __future__ import annotations

import time
from collections.abc import Sequence

from eopt.cost_models.meter import Meter
from eopt.extract.choose import Selection
from eopt.ir.errors import LimitError
from eopt.ir.folding import Folder
from eopt.ir.graph import Evaluator, Names, Node
from eopt.ir.tiles import TileOracle


class Context:
    def __init__(
        self,
        meter: Meter,
        evaluator: Evaluator,
        opset: int,
        names: Names,
        folder: Folder,
        tile_facts: TileOracle,
        selections: Sequence[Selection],
        effort: int,
        exact: bool,
        deadline: float,
        strict: bool,
    ) -> None:
        self.meter, self.runtime, self.evaluator, self.opset = meter, meter.runtime, evaluator, opset
        self.names, self.folder, self.tile_facts = names, folder, tile_facts
        self.selections, self.effort, self.exact = selections, effort, exact
        self.foldable = {name for selection in selections for name in selection.foldable}
        self.recomputable = {name for selection in selections for name in selection.recomputable}
        self._deadline, self._strict = deadline, strict
        self.timed_out = False

    def may_recompute(self, node: Node) -> bool:
        return not self.recomputable.isdisjoint(node.writes)

    def has_time(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self._deadline
        if self.timed_out and self._strict:
            raise LimitError("the limit on time was reached while planning")
        return not self.timed_out
