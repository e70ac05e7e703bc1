"""Warns where a model is not as the built-in rules, a user's declarations or a cost model take it to be."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches

from eopt.cost_models import CostModel
from eopt.ir.graph import Graph, Model, Node
from eopt.ir.ops.formulas import declared_amount
from eopt.ir.ops.records import RECORDS, is_reviewed
from eopt.ir.shapes.symbols import declared_dtype
from eopt.rules.engine.codec import misfit
from eopt.rules.language.rulebook import Rulebook

_NEARLY = 0.92


def misfits(model: Model, book: Rulebook, cost: CostModel) -> Iterator[str]:
    opset = model.opsets.get("", 0)
    kinds = {node.op.kind for part in model.walk() for node in part.nodes}
    if unreviewed := sorted(kind for kind in kinds if not is_reviewed(kind, opset)):
        yield f"the built-in rules are not known to hold at opset {opset} for {', '.join(unreviewed)}"
    problems: dict[str, str] = {}
    for graph in model.walk():
        for node in graph.nodes:
            if (signature := book.operators.get(kind := node.op.kind)) and kind not in problems:
                if problem := misfit(node, signature):
                    problems[kind] = f"rules leave a {kind} alone: it {problem}"
                elif problem := next(_against_declaration(node, graph), None):
                    problems[kind] = f"the declaration of {kind} does not suit {node.writes[0]!r}: {problem}"
    yield from problems.values()
    yield from _misspelled(cost, {kind for kind in (*kinds, *book.operators, *RECORDS) if "." in kind})


def _misspelled(cost: CostModel, known: set[str]) -> Iterator[str]:
    """One cost file serves many models, so only a name that nearly fits is a mistake."""
    known = {*known, *(f"{kind.rpartition('.')[0]}.*" for kind in known)}
    for name in (*cost.forbidden_operators, *(price.operator for price in cost.operator_prices)):
        if "." in name and name not in known:
            close = {kind for kind in known if kind.lower() in (name.lower(), f"{name}.*")}
            for meant in sorted(close) or get_close_matches(name, sorted(known), 1, _NEARLY):
                yield f"the cost model names {name}, which nothing here is called; did you mean {meant}?"


def _against_declaration(node: Node, graph: Graph) -> Iterator[str]:
    inputs, outputs = graph.types_of(node.inputs), graph.types_of(node.outputs)
    own = node.op.declaration
    if not (own and node.writes) or any(tensor.shape is None for tensor in graph.types_of(node.reads)):
        return
    operands = ", ".join(map(str, graph.types_of(node.reads)))
    if own.results and any(node.outputs[len(own.results) :]):
        yield f"the node has {len(node.outputs)} results, but {len(own.results)} are declared"
    for name, tensor in zip(node.outputs, outputs, strict=True) if own.results else ():
        if name and tensor.shape is None:
            yield f"its :result gives no shape for the operands {operands}"
        elif name in graph.declared and _contradicts_file(name, graph):
            yield f"its :result makes {name!r} {tensor}, and the model says otherwise"
    for key, formula in ((":work", own.work), (":workspace", own.workspace)):
        if formula is not None and declared_amount(formula, node.op, inputs, outputs) is None:
            yield f"its {key} has no value for the operands {operands}, so that is a guess"


def _contradicts_file(name: str, graph: Graph) -> bool:
    tensor, said = graph.type_of(name), graph.declared[name].type.tensor_type
    if declared_dtype(graph.declared[name]) not in (0, tensor.dtype):
        return True
    shape = tensor.shape or ()
    return said.HasField("shape") and (
        len(said.shape.dim) != len(shape)
        or any(
            isinstance(size, int) and axis.dim_value > 0 and axis.dim_value != size
            for axis, size in zip(said.shape.dim, shape, strict=True)
        )
    )
