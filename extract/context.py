"""What the planning passes share: the meter, what the rules allow, and how hard to try."""

from __future__ import annotations

import time
from collections.abc import Sequence

from onnx import TensorProto

from eopt.cost_models.meter import Meter
from eopt.extract.choose import Prices, Selection
from eopt.ir.errors import LimitError
from eopt.ir.folding import Folder
from eopt.ir.forms import canonical
from eopt.ir.graph import Evaluator, Graph, Names, Node, Op
from eopt.ir.tiles import TileOracle


class Context:
    def __init__(
        self,
        meter: Meter,
        prices: Prices,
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
        self.foldable, self.recomputable = set[str](), set[str]()
        for selection in selections:
            self.allow(selection)
        # The work that the objective rates like one more node, to weigh unrolling against looping.
        self.work_per_node = prices.node / prices.work
        self.work_per_loaded_byte = prices.stored_byte / prices.work
        self._deadline, self._strict = deadline, strict
        self._kernels: dict[tuple[str, int], bool] = {}
        self.timed_out = False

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
        settings = {"Reshape": 1, "Slice": 3}.get(kind, 0)
        op = canonical(Op.of(kind, axis=0) if kind == "Concat" else Op(kind))
        if (kind, dtype) not in self._kernels:
            inputs = [dtype, *[TensorProto.INT64] * settings]
            self._kernels[kind, dtype] = bool(dtype) and self.evaluator.supports(op, inputs, [dtype])
        return self._kernels[kind, dtype]

    def has_time(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self._deadline
        if self.timed_out and self._strict:
            raise LimitError("the limit on time was reached while planning")
        return not self.timed_out
