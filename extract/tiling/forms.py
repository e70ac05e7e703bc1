"""The forms in which a region's tiles can be written: as a Loop, with a branch that skips it, or unrolled.

For a back end without control flow, each finished loop is unrolled, so it needs a static count of trips.
"""

from __future__ import annotations

from functools import cached_property, partial

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import pieces_made
from eopt.extract.tiling.region import Region
from eopt.extract.tiling.totals import can_total
from eopt.ir.elements import BITS
from eopt.ir.ops import traits
from eopt.ir.ops.records import is_reviewed

LOOP_SINCE = 11


class Forms:
    def __init__(self, region: Region, scheduled: ScheduledGraph) -> None:
        self.region, self._scheduled, self._graph = region, scheduled, scheduled.graph
        self._unrolls = scheduled.context.meter.unrolls

    @cached_property
    def can_loop(self) -> bool:
        opset = self._scheduled.context.opset
        is_possible = isinstance(self.region.units, int) if self._unrolls else not self._loses_packing
        has_loop = opset >= LOOP_SINCE and is_reviewed("Loop", opset) and is_possible
        return has_loop and not any(self.is_split(name) for name, _ in self.region.inputs)

    @cached_property
    def can_stream(self) -> bool:
        """Its last tile may be a single unit."""
        context, region = self._scheduled.context, self.region
        stacked = {self._graph.type_of(name).dtype for name, _ in region.outputs}
        has_scan = is_reviewed("Scan", context.opset) and context.meter.allows("Scan")
        has_stacks = has_scan and all(map(partial(context.can_run, "Gather"), stacked))
        if self._unrolls:  # the tiles stay apart, and each must have a static size
            spans = (cut.span(self._graph.type_of(name)) for name, cut in region.steps)
            has_stacks = all(isinstance(span, int) for span in spans)
        has_totals = all(can_total(node, region, context) for node in region.with_state)
        return self.can_loop and has_stacks and has_totals and not self.has_single_rows

    @cached_property
    def can_unroll(self) -> bool:
        region, graph = self.region, self._graph
        if region.with_state or any(cut.outer != 1 for _, cut in region.inputs):
            return False
        is_dear = any(node.outputs[0] in self._scheduled.protected for node in region.companions)
        if is_dear or not all(isinstance(d, int) for d in (region.units, *region.steps.values())):
            return False
        for name, _ in region.inputs:
            weight = graph.constants.get(name)
            if self.is_split(name) and not (weight and BITS[weight.dtype] < 8):
                return False
        if not all(isinstance((graph.type_of(n).shape or ())[cut.axis], int) for n, cut in region.inputs):
            return False
        # Each copy of a node would get a packed copy of a weight that it reads whole.
        return not any(
            cut is None
            and name not in self._scheduled.liveness.home
            and name not in graph.inputs
            and self._scheduled.context.target.prepacks(node, slot, graph.type_of(name))
            for node, slicing in region.members.items()
            for slot, (name, cut) in enumerate(zip(node.inputs, slicing.operands, strict=False))
        )

    @cached_property
    def can_skip(self) -> bool:
        """Not with a weight that a kernel may pack, since each branch would hold a packed copy."""
        context, graph = self._scheduled.context, self._graph
        nodes = (*self.region.companions, *self.region.members)
        packing = (n for n in nodes if n.op.kind not in traits.ELEMENTWISE and n.op.kind not in traits.COPY)
        operands = {name for node in packing for name in node.inputs}
        stored = (graph.constants.get(name) or context.whole.constants.get(name) for name in operands)
        has_weight = any(weight and not weight.is_small for weight in stored)
        is_folded = not self._scheduled.absent.isdisjoint(operands)
        has_if = is_reviewed("If", context.opset) and context.meter.allows("If") and not self._unrolls
        return has_if and not (has_weight or is_folded)

    @cached_property
    def has_single_rows(self) -> bool:
        """Whether one unit gives a product that keeps its bits a single row, which takes another kernel."""
        return any(
            node.op.kind in traits.ROW_KERNEL
            and name in self._scheduled.keep_bits
            and self.region.tile_type((name, cut), 1).sizes[-2:-1] == (1,)
            and self._graph.type_of(name).sizes[-2] > 1
            for node, slicing in self.region.members.items()
            for name, cut in pieces_made(node, slicing)[:1]
        )

    def is_split(self, name: str) -> bool:
        """A weight that no kernel can slice is stored in pieces."""
        return not self._scheduled.context.can_run("Slice", self._graph.type_of(name).dtype)

    @property
    def depth(self) -> int:
        """How far a Loop's body would be below the main graph: 1, or 2 for any more. 0 if it is unrolled."""
        context = self._scheduled.context
        if self._unrolls:
            return 0
        return 1 + (context.is_in_branch or self._graph.inputs != context.whole.inputs)

    @property
    def _loses_packing(self) -> bool:
        """Whether a Loop would leave a weight unpacked that must be packed, if only to keep the bits."""
        graph, context = self._graph, self._scheduled.context
        return any(
            self._scheduled.must_stay_packed(node)
            and context.target.leaves_unpacked(node.op, self.depth)
            and (node.inputs[1] in graph.constants or node.inputs[1] in context.whole.constants)
            for node in (*self.region.companions, *self.region.members)
        )
