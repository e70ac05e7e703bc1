"""Tiles of causal or windowed attention, which leave out the keys that none of their queries sees."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from eopt.extract.tiling.cuts import Slicing
from eopt.ir.builder import SIZE, Builder
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.ops import traits
from eopt.ir.shapes import dims
from eopt.ir.tile_sizes import Reach
from eopt.ir.tiles import Hiding


def hiding_worth_using(node: Node, slicing: Slicing, graph: Graph) -> Hiding | None:
    """Cutting the keys copies them. That pays in the rows of a square of positions, which see about half."""
    if (hiding := slicing.hiding) is None or (cut := slicing.operands[hiding.mask]) is None:
        return None
    shape = graph.type_of(mask := node.inputs[hiding.mask]).shape or ()
    is_rows = cut.axis == len(shape) - 2 and cut.outer == 1 and shape[-2] == shape[-1]
    return hiding if is_rows and _compares_positions(mask, graph) else None


def _compares_positions(name: str, graph: Graph) -> bool:
    if (node := graph.producers.get(name)) is None:
        return False
    if node.op.kind in traits.ORDER_TEST:
        return all(_counts(operand, graph) for operand in node.inputs)
    operands = node.inputs if node.op.kind == "And" else node.inputs[: node.op.kind in traits.VIEW]
    return bool(operands) and all(_compares_positions(operand, graph) for operand in operands)


def _counts(name: str, graph: Graph) -> bool:
    """Whether this is a Range, perhaps shifted and reshaped."""
    while (node := graph.producers.get(name)) and (
        node.op.kind in traits.VIEW or node.op.kind in ("Add", "Sub")
    ):
        name = node.inputs[0]
    return bool(node and node.op.kind == "Range") or (name in graph.constants and node is None)


def without_hidden(builder: Builder, inputs: Sequence[str], hiding: Hiding) -> list[str]:
    """The operands of a tile's node, cut down to the stretch in which its mask has anything true."""
    mask = inputs[hiding.mask]
    *leading, rows, keys = builder.types[mask].shape or ()
    numbers = builder.add(
        "Cast", [mask], TensorType(TensorProto.UINT8, (*leading, rows, keys)), to=TensorProto.UINT8
    )
    axes = builder.ints(*range(len(leading) + 1))
    seen = builder.add("ReduceMax", [numbers, axes], TensorType(TensorProto.UINT8, (keys,)), keepdims=0)
    first, last = (builder.add("ArgMax", [seen], SIZE, select_last_index=way) for way in (0, 1))
    end = builder.add("Add", [last, builder.ints(1)], SIZE)
    reach = Reach(
        builder.names.fresh("keys_seen"), dims.estimate(keys), most=keys, mean=dims.floordiv(keys + rows, 2)
    )
    cut = list(inputs)
    for slot, axis in ((hiding.mask, len(leading) + 1), *hiding.axes):
        cut[slot] = builder.slice(inputs[slot], axis, first, end, dims.from_atom(reach))
    return cut
