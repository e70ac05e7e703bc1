"""Walks one graph in order and types each of its tensors."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnx import TensorProto

from eopt.ir.constants import KNOWN_ELEMENTS
from eopt.ir.elements import byte_size
from eopt.ir.graph import UNKNOWN, Graph, Node, Op, TensorType
from eopt.ir.onnx import forms
from eopt.ir.ops.contents import ITEM_RANGES
from eopt.ir.ops.site import UNKNOWN_LENGTH, is_exact, is_guess, is_made_up
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.facts import SizeFacts
from eopt.ir.shapes.fractions import FloatSizes
from eopt.ir.shapes.nodes import NodeTyper, Operands, Outcome, guess_bytes, is_open
from eopt.ir.shapes.symbols import DEFAULT_LENGTH, Symbols, declared_dtype, declared_shape

# A limit that protects the optimizer: how many nodes back a value is traced to estimate it.
ESTIMATE_DEPTH = 16

# Types a node that is no plain operator, or returns None. It may rewrite the node's operator.
Compound: TypeAlias = Callable[["Scope", Op, Operands, tuple[bool, ...]], tuple[Op, Outcome | None] | None]


@dataclass(frozen=True)
class InferencePass:
    """What the scopes of one pass share. `known` came from earlier passes."""

    typer: NodeTyper
    symbols: Symbols
    known: SizeFacts
    observed: Mapping[str, tuple[int, ...]]
    assumed: Mapping[str, tuple[int, ...]]
    deadline: float

    def simplified(self, tensor: TensorType) -> TensorType:
        shape = tensor.shape and tuple([self.known.simplified(d, self.symbols.inputs) for d in tensor.shape])
        return tensor if shape == tensor.shape else replace(tensor, shape=shape)


@dataclass
class Scope:
    """`learned` collects facts, and is given only where every node is sure to run."""

    context: InferencePass
    graph: Graph
    compound: Compound
    learned: SizeFacts | None = None
    types: dict[str, TensorType] = field(default_factory=dict)
    _repeats: dict[tuple[Op, tuple[str, ...], tuple[bool, ...]], tuple[TensorType, ...]] = field(
        default_factory=dict
    )
    _estimated: dict[str, TensorType] = field(default_factory=dict)

    def annotate(self, inputs: Sequence[TensorType], outer: Mapping[str, TensorType] | None = None) -> Graph:
        graph, types = self.graph, self.types
        if outer is not None:
            types.update({name: outer.get(name, UNKNOWN) for name in graph.captures})
        for sparse in graph.shell.sparse_initializer:
            types[sparse.values.name] = TensorType(sparse.values.data_type, tuple(sparse.dims))
        types.update({name: self.context.typer.constant(value) for name, value in graph.constants.items()})
        for name, tensor in zip(graph.inputs, [*inputs, *[UNKNOWN] * len(graph.inputs)], strict=False):
            types[name] = self._completed(name, tensor)
        return replace(graph, nodes=[self._visit(node) for node in graph.nodes], types=types)

    def _visit(self, node: Node) -> Node:
        if time.monotonic() > self.context.deadline:
            raise TimeoutError
        types, op, typer = self.types, node.op, self.context.typer
        inputs = tuple([types.get(name, UNKNOWN) if name else None for name in node.inputs])
        wanted = tuple(map(bool, node.outputs))
        if (found := self.compound(self, op, inputs, wanted)) is not None:
            op, outcome = found
        elif self._picks_lesser(node):
            outcome = typer.infer(Op("Min"), inputs[1:], wanted)
        elif op.kind == "Cast" and inputs and (whole := FloatSizes(self.graph, types, typer).truncated(node)):
            outcome = typer.infer(op, (whole,), wanted)
        else:
            outcome = typer.infer(op, inputs, wanted)
        if outcome is None:
            outcome = Outcome((TensorType(guessed_bytes=guess_bytes(inputs)),) * len(wanted))
            # It breaks the standard, yet the runtime may accept it.
            op = op.with_attributes(odd=1) if forms.is_pure(op, node.inputs, node.outputs) else op
        if self.learned is not None and (outcome.equal or outcome.at_least):
            for size, least in outcome.at_least:
                self.learned.learn_at_least(size, least)
            for left, right in outcome.equal:
                self.learned.learn_equal(left, right, self.context.symbols.inputs)
        results = outcome.types
        if not outcome.is_settled or self.context.known.equals:
            results = self._settled(node, outcome, wanted)
        for name, tensor in zip(node.outputs, results, strict=True):
            if name:
                seen = self.context.assumed.get(name)
                types[name] = tensor if seen is None else _at_shape(tensor, seen)
        return node if op is node.op else replace(node, op=op)

    def _picks_lesser(self, node: Node) -> bool:
        """`Where(a < b, a, b)` on sizes, which is how opsets without an integer Min spell it."""
        if node.op.kind != "Where" or len(node.inputs) != 3:
            return False
        test, sides = self.graph.producers.get(node.inputs[0]), node.inputs[1:]
        return (
            test is not None
            and (test.op.kind, test.inputs) == ("Less", sides)
            and all(self.types.get(name, UNKNOWN).items for name in sides)
            and not self.types[node.inputs[0]].constant
        )

    def _settled(self, node: Node, outcome: Outcome, wanted: tuple[bool, ...]) -> tuple[TensorType, ...]:
        """Names what is unproven. A pure node that repeats another gets the same symbols."""
        key = node.op, node.inputs, wanted
        if key in self._repeats:
            return self._repeats[key]
        results = outcome.types
        if outcome.has_guesses:
            results = self.context.symbols.named(results, node.outputs, self._estimates(node, results))
        pairs = zip(node.outputs, results, strict=True)
        results = tuple([self._completed(name, tensor) if name else tensor for name, tensor in pairs])
        if forms.is_pure(node.op, node.inputs, node.outputs):
            self._repeats[key] = results
        return results

    def _completed(self, name: str, tensor: TensorType) -> TensorType:
        context = self.context
        if not tensor.dtype:
            tensor = replace(tensor, dtype=declared_dtype(self.graph.declared.get(name)))
        if tensor.shape is None:
            hints = context.observed.get(name, self._declared_sizes(name))
            if hints is None or (None in hints and tensor.guessed_bytes):
                return tensor
            count = dims.product(DEFAULT_LENGTH if size is None else size for size in hints)
            size = byte_size(tensor.dtype, dims.estimate(count))
            return replace(tensor, guessed_bytes=size, is_sized=None not in hints)
        if context.known.equals:
            tensor = context.simplified(tensor)
        if not (tensor.dtype and is_open(tensor)):  # only small integer tensors and flags have items
            return tensor
        # Read as a shape, the items describe a tensor of the usual unknown length.
        guesses = self._at_estimates(name, tensor).items
        is_open_ended = guesses is None or self._rests_on_a_guess(self.graph.producers.get(name))
        if is_open_ended and tensor.dtype == TensorProto.BOOL:
            return tensor
        if guesses is None:
            guesses = (round(UNKNOWN_LENGTH ** (1 / max(tensor.elements, 1))),) * tensor.elements
        data = (
            context.symbols.datum(f"{name}#{i}", dims.estimate(g), is_open_ended)
            for i, g in enumerate(guesses)
        )
        return replace(tensor, items=tuple(data))

    def _rests_on_a_guess(self, node: Node | None) -> bool:
        operands = [self.types.get(name, UNKNOWN) for name in node.reads] if node else []
        return any(tensor.is_guessed or is_made_up(*tensor.items or ()) for tensor in operands)

    def _declared_sizes(self, name: str) -> list[int | None] | None:
        if (shape := declared_shape(self.graph.declared.get(name))) is None:
            return None
        named = self.context.symbols.inputs
        return [d if isinstance(d, int) else dims.estimate(named[d]) if d in named else None for d in shape]

    def _estimates(self, node: Node, results: Sequence[TensorType]) -> dict[Dim, tuple[int, bool]]:
        """Better values for guesses: what the node gives at the estimates, or else what the file says."""
        estimates: dict[Dim, tuple[int, bool]] = {}
        is_open_ended = self._rests_on_a_guess(node)
        evaluated = self._node_at_estimates(node, ESTIMATE_DEPTH) or [UNKNOWN] * len(results)
        for name, tensor, concrete in zip(node.outputs, results, evaluated, strict=True):
            for ours, theirs, is_doubtful in (
                (tensor.shape, concrete.shape, is_open_ended),
                (tensor.items, concrete.items, is_open_ended),
                (tensor.shape, self._declared_sizes(name), False),
            ):
                if ours and theirs and len(ours) == len(theirs):
                    for guess, value in zip(ours, theirs, strict=True):
                        if is_guess(guess) and isinstance(value, int):
                            estimates.setdefault(guess, (value, is_doubtful))
        return estimates

    def _node_at_estimates(self, node: Node, depth: int) -> Sequence[TensorType] | None:
        if not depth or not forms.is_pure(node.op, node.inputs, node.outputs):
            return None
        inputs = [
            self._at_estimates(name, self.types.get(name, UNKNOWN), depth - 1) if name else None
            for name in node.inputs
        ]
        outcome = self.context.typer.infer(node.op, tuple(inputs), tuple(map(bool, node.outputs)))
        return outcome.types if outcome else None

    def _at_estimates(self, name: str, tensor: TensorType, depth: int = ESTIMATE_DEPTH) -> TensorType:
        """The type with numbers for its symbols, and with its value if that follows from sizes alone."""
        if tensor.constant or tensor.shape is None:
            return tensor
        if name in self._estimated:
            return self._estimated[name]
        typer, found = self.context.typer, TensorType(tensor.dtype, tensor.sizes)
        if tensor.items is not None and (is_exact(*tensor.items) or _is_well_estimated(tensor.items)):
            items = tuple(map(dims.estimate, tensor.items))
            if all(item in ITEM_RANGES[tensor.dtype] for item in items):
                found = typer.with_items(found, items)
        elif name in self.graph.defaults:
            found = typer.constant(self.graph.defaults[name])
        elif tensor.static_shape is not None and tensor.elements <= KNOWN_ELEMENTS:
            node = self.graph.producers.get(name)
            if node and (results := self._node_at_estimates(node, depth)):
                result = results[node.outputs.index(name)]
                found = result if result.constant else found
        self._estimated[name] = found
        return found


def _at_shape(tensor: TensorType, seen: tuple[int, ...]) -> TensorType:
    if tensor.shape is None or len(tensor.shape) != len(seen):
        return replace(tensor, shape=seen)
    pairs = zip(tensor.shape, seen, strict=True)
    return replace(tensor, shape=tuple(dim if isinstance(dim, int) else size for dim, size in pairs))


def _is_well_estimated(items: Sequence[Dim]) -> bool:
    return not is_made_up(*items) and not any(map(is_guess, items))
