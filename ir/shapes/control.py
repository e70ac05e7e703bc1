"""Types If, Loop and Scan through their bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx import TensorProto

from eopt.ir.graph import UNKNOWN, Graph, Op, TensorType
from eopt.ir.ops.site import UNKNOWN_LENGTH, Site, as_size, complexity
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.nodes import Operands, Outcome, guess_bytes
from eopt.ir.shapes.scope import Scope
from eopt.ir.shapes.symbols import declared_shape
from eopt.ir.tiles import TILE_SHELL

# A limit that protects the optimizer: after this many tries, loop-carried shapes count as unknown.
WIDENINGS = 3


class Body:
    """One node with subgraphs or a function body, whose own symbols mean nothing outside it."""

    def __init__(self, scope: Scope, op: Op, inputs: Operands, outputs: tuple[bool, ...]) -> None:
        self.scope = scope
        self.site = Site(op, inputs, outputs)
        self.operands = [operand or UNKNOWN for operand in inputs]
        self.symbols = scope.context.symbols
        self._mark = self.symbols.mark()

    def annotate(self, graph: Graph, inputs: Sequence[TensorType] = ()) -> Graph:
        return Scope(self.scope.context, graph, self.scope.compound).annotate(inputs, self.scope.types)

    def outcome(self, results: Sequence[TensorType]) -> Outcome:
        guesses: dict[Dim, Dim] = {}

        def outside(sizes: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
            for size in sizes or ():
                if size not in guesses and self.symbols.is_newer(size, self._mark):
                    guesses[size] = self.site.guess(size, follows=True)
            return sizes and tuple(guesses.get(size, size) for size in sizes)

        count = len(self.site.outputs)
        padded = [*results, *[TensorType(guessed_bytes=guess_bytes(self.site.inputs))] * count][:count]
        types = tuple(replace(t, shape=outside(t.shape), items=outside(t.items)) for t in padded)
        return Outcome(types, self.site.guesses > 0)


def through_subgraphs(body: Body) -> tuple[Op, Outcome]:
    op = body.site.op
    infer = _CONTROL_FLOW.get(op.kind)
    if (found := infer(body) if infer and not op.get("legacy") else None) is None:
        found = {key: body.annotate(value) for key, value in op.attributes if isinstance(value, Graph)}, []
    return op.with_attributes(**found[0]), body.outcome(found[1])


_Inferred = tuple[dict[str, Graph], Sequence[TensorType]] | None


def _joined(first: TensorType, second: TensorType, unknown: Callable[[Dim], Dim]) -> TensorType:
    """A type that describes both, costed at the larger."""
    if first == second:
        return first
    dtype = first.dtype or second.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(dtype, guessed_bytes=max(first.nbytes, second.nbytes))
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorType(dtype, tuple(a if a == b else unknown(max(a, b, key=dims.estimate)) for a, b in pairs))


def _if(body: Body) -> _Inferred:
    names = "then_branch", "else_branch"
    if not body.operands or not all(isinstance(body.site.op.get(name), Graph) for name in names):
        return None
    branches = {name: body.annotate(body.site.op.get(name)) for name in names}
    taken, other = (branch.types_of(branch.outputs) for branch in branches.values())
    if (condition := body.operands[0].items) in ((0,), (1,)):
        return branches, taken if condition == (1,) else other
    return branches, [
        _joined(first, second, partial(body.site.guess, follows=True))
        for first, second in zip(taken, other, strict=False)
    ]


def _iterate(
    body: Body,
    before: list[TensorType],
    initial: list[TensorType],
    after: list[TensorType],
    first_output: int,
) -> tuple[Graph, list[TensorType]]:
    """The body, and types of the carried values that hold at every iteration."""
    graph = body.site.op.get("body")
    carried = [TensorType(t.dtype, t.shape, guessed_bytes=t.guessed_bytes) for t in initial]
    varying: set[Dim] = set()

    def vary(larger: Dim) -> Dim:
        varying.add(size := body.symbols.size("carried", dims.estimate(larger)))
        return size

    def widened(held: TensorType, given: TensorType) -> TensorType:
        if held.shape is None:
            return held
        if given.shape is not None and len(given.shape) == len(held.shape):
            pairs = zip(held.shape, given.shape, strict=True)
            given = replace(given, shape=tuple(old if old in varying else new for old, new in pairs))
        return _joined(held, TensorType(held.dtype, given.shape, guessed_bytes=given.guessed_bytes), vary)

    for _ in range(WIDENINGS):
        annotated = body.annotate(graph, [*before, *carried, *after])
        results = annotated.types_of(annotated.outputs[first_output : first_output + len(carried)])
        wider = [widened(held, given) for held, given in zip(carried, results, strict=True)]
        if wider == carried:
            return annotated, carried
        carried = wider
    carried = [TensorType(tensor.dtype, guessed_bytes=tensor.nbytes) for tensor in carried]
    return body.annotate(graph, [*before, *carried, *after]), carried


def _loop(body: Body) -> _Inferred:
    graph, site = body.site.op.get("body"), body.site
    if not isinstance(graph, Graph) or not 2 <= len(graph.inputs) <= len(graph.outputs) + 1:
        return None
    limit, condition, *initial = [*body.operands, *[UNKNOWN] * len(graph.inputs)][: len(graph.inputs)]

    def single(name: str, dtype: int, item: Dim) -> TensorType:
        # The runtime passes a scalar or a vector of one, whichever the body declares.
        declared = declared_shape(graph.declared.get(name))
        return TensorType(dtype) if declared is None else TensorType(dtype, (1,) if declared else (), (item,))

    trip = body.symbols.size(graph.inputs[0], 0, is_made_up=False)
    counter = single(graph.inputs[0], TensorProto.INT64, trip)
    going = single(graph.inputs[1], TensorProto.BOOL, body.symbols.datum(graph.inputs[1], 1))
    annotated, carried = _iterate(body, [counter, going], initial, [], 1)
    starts = not site.has(1) or condition.items == (1,)
    goes_on = annotated.type_of(annotated.outputs[0]).items in ((1,), going.items or (1,))
    most = dims.maximum(as_size(limit.items[0]), 0) if limit.items else None
    trips = (
        most
        if most is not None and starts and goes_on
        else site.guess(UNKNOWN_LENGTH if most is None else most)
    )
    runs = starts and (not site.has(0) or (most is not None and dims.at_most(1, most)))
    # All rows have the shape of the first, or the loop fails.
    first: dict[str, Dim] = {symbol.name: 0 for symbol in dims.symbols(trip)}
    stacked = [
        _stacked(site, annotated, name, trips, 0, runs, first)
        for name in annotated.outputs[1 + len(carried) :]
    ]
    return {"body": annotated}, [*carried, *stacked]


def _stacked(
    site: Site, graph: Graph, name: str, count: Dim, axis: int, runs: bool, first: Mapping[str, Dim]
) -> TensorType:
    """After no iteration at all, the runtime takes the other sizes from what the body declares."""
    row = graph.type_of(name)
    if row.shape and first:
        row = TensorType(row.dtype, tuple(dims.substitute(dim, first) for dim in row.shape))
    declared = row.shape if runs else declared_shape(graph.declared.get(name))
    if row.shape is None or declared is None or len(declared) != len(row.shape):
        return TensorType(row.dtype, guessed_bytes=row.nbytes * dims.estimate(count))
    shape = [
        dim if dim == other else site.guess(dim, follows=True)
        for dim, other in zip(row.shape, declared, strict=True)
    ]
    shape.insert(axis % (len(shape) + 1), count)
    return TensorType(row.dtype, tuple(shape))


def _scan(body: Body) -> _Inferred:
    op = body.site.op
    graph, scanned = op.get("body"), op.get("num_scan_inputs")
    states = len(body.operands) - scanned if isinstance(scanned, int) else -1
    if not isinstance(graph, Graph) or not 0 <= states < len(body.operands) or states > len(graph.outputs):
        return None
    input_axes, output_axes = (op.get(name, ()) for name in ("scan_input_axes", "scan_output_axes"))
    if not isinstance(input_axes, tuple) or not isinstance(output_axes, tuple):
        return None
    rows: list[TensorType] = []
    lengths: list[Dim] = []
    for tensor, axis in zip(body.operands[states:], input_axes or (0,) * len(body.operands), strict=False):
        shape = list(tensor.shape or ())
        if shape:
            lengths.append(shape.pop(axis % len(shape)))
        rows.append(TensorType(tensor.dtype, tuple(shape) if tensor.shape else None))
    if graph.shell.name == TILE_SHELL.name and rows[-1] == TensorType(TensorProto.INT64, ()):
        # A Scan over tiles counts its trips, from which the size of each tile follows.
        rows[-1] = replace(rows[-1], items=(body.symbols.size(graph.inputs[-1], 0, is_made_up=False),))
    annotated, carried = _iterate(body, [], body.operands[:states], rows, 0)
    count = min(lengths, key=complexity) if lengths else body.site.guess(UNKNOWN_LENGTH)
    # The runtime rejects a Scan of no steps.
    outputs = zip(annotated.outputs[states:], output_axes or (0,) * len(graph.outputs), strict=False)
    return {"body": annotated}, [
        *carried,
        *(_stacked(body.site, annotated, name, count, axis, True, {}) for name, axis in outputs),
    ]


_CONTROL_FLOW: dict[str, Callable[[Body], _Inferred]] = {"If": _if, "Loop": _loop, "Scan": _scan}
