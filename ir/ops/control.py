"""Control flow, which `eopt.ir.shapes.control` types through its bodies, and the basic sequences."""

from __future__ import annotations

from eopt.ir.graph import UNKNOWN, Node
from eopt.ir.ops.conversion import Crossing, refuse_unless
from eopt.ir.ops.records import Operator, record
from eopt.ir.ops.traits import CONTROL_FLOW, ON_CONTAINERS

# Scan used to have a batch axis, and sequence lengths as its first operand.
record("Scan-25", CONTROL_FLOW, meaning_since=9)(Operator)
record("SequenceConstruct-11", ON_CONTAINERS)(Operator)
record("SequenceAt-11", ON_CONTAINERS, sizing_slots=(1,))(Operator)
record("ConcatFromSequence-11", ON_CONTAINERS, attributes="axis new_axis")(Operator)


@record("If-25", CONTROL_FLOW, sizing_slots=(0,))
@record("Loop-25", CONTROL_FLOW, sizing_slots=(0, 1))
class PassesContainers(Operator):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        """They came to take sequences and optionals, which have no element type here, by opset 16."""
        dtypes = [crossing.builder.types.get(name, UNKNOWN).dtype for name in node.writes]
        may_hold_one = crossing.has_containers and not all(dtypes)
        refuse_unless(
            not (may_hold_one and crossing.target < min(crossing.source, 16)), "may give what is no tensor"
        )
        return node
