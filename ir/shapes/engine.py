"""Inference for a whole model, and for the single nodes that rules make afterwards."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace

from eopt.ir.constants import Constant, Pool
from eopt.ir.declared import Declaration
from eopt.ir.graph import UNKNOWN, Evaluator, Graph, Model, Op, TensorType
from eopt.ir.ops.formulas import with_declarations
from eopt.ir.shapes.calls import Calls
from eopt.ir.shapes.dims import Dim
from eopt.ir.shapes.facts import SizeFacts, is_plain
from eopt.ir.shapes.nodes import NodeTyper
from eopt.ir.shapes.premises import Premises
from eopt.ir.shapes.scope import InferencePass, Scope
from eopt.ir.shapes.symbols import InputSizes, Sizes, Symbols, declared_dtype

# A limit that protects the optimizer: passes over the model, each with what the last one learned.
PASSES = 4


class Inference:
    """`input_dims` has the size that each input symbol is costed at; `learned`, what the passes found."""

    def __init__(
        self,
        model: Model,
        evaluator: Evaluator,
        pool: Pool,
        sizes: Sizes,
        declarations: Mapping[str, Declaration] | None = None,
    ) -> None:
        """`declarations` are those of users' own operators, by kind."""
        self._declarations = declarations or {}
        self._model = with_declarations(model, self._declarations)
        self._observed = sizes.observed
        self._assumed = sizes.observed if sizes.assume_observed else {}
        self.inputs = InputSizes(model.graph, sizes)
        self._typer = NodeTyper(evaluator, pool, model.opsets.get("", 0))
        self._calls, self._premises = Calls(model), Premises()
        self._context = self._new_context(SizeFacts(), math.inf)
        self.timed_out = False
        self.input_dims = self.inputs.estimates
        self.learned = SizeFacts()

    @property
    def input_symbols(self) -> Mapping[str, Dim]:
        return self._context.symbols.inputs

    def annotate(self, deadline: float = math.inf) -> Model:
        """The model with a type for every tensor, and with old operators modernized where they can be.

        At the deadline it is typed by the last whole pass, or else only by what its file declares.
        """
        typed, context = None, self._context
        try:
            for typed in self._passes(deadline):  # noqa: B007
                context = self._context
        except TimeoutError:
            self.timed_out = True
        self._context = replace(context, deadline=math.inf)
        return typed or self._untyped()

    def under(self, graph: Graph, premises: Premises, deadline: float) -> Graph:
        """Another form of the main graph, with the types that it has where the premises hold."""
        other = copy(self)
        other._model, other._premises = replace(self._model, graph=graph, functions=()), premises
        other.inputs, other.timed_out = deepcopy(self.inputs), False
        minima = {atom.text: side for atom, side in premises.minima.items()}
        known = SizeFacts({**self.learned.least, **premises.least}, equals=minima)
        other._context = other._new_context(known, deadline)
        typed = other.annotate(deadline).graph
        return graph if other.timed_out else typed

    def _passes(self, deadline: float) -> Iterator[Model]:
        facts = self._context.known
        for passes_left in reversed(range(PASSES)):
            self._context, learned = self._new_context(facts, deadline), facts.copy()
            graph = Scope(self._context, self._model.graph, self._calls, learned).annotate(
                self._input_types()
            )
            self.learned = learned
            yield replace(self._model, graph=graph)
            learned.learn_estimates(graph.types, self._observed, self._context.symbols.inputs)
            only_bounds = replace(learned, least=facts.least) == facts
            is_done = learned == facts or (only_bounds and self._is_plain(graph))
            if not passes_left or (not self.inputs.raise_defaults(learned.least) and is_done):
                break
            facts = learned
        # A function's own types must hold for every call, so they assume nothing of its inputs.
        functions = [
            replace(f, body=Scope(self._context, f.body, self._calls).annotate(()))
            for f in self._model.functions
        ]
        yield replace(self._model, graph=graph, functions=functions)

    def _untyped(self) -> Model:
        def declared(graph: Graph) -> Graph:
            types = {name: TensorType(declared_dtype(info)) for name, info in graph.declared.items()}
            types |= {name: self.constant(value) for name, value in graph.constants.items()}
            return replace(graph, nodes=[node.with_graphs(declared) for node in graph.nodes], types=types)

        return replace(self._model, graph=declared(self._model.graph))

    def node(
        self, op: Op, inputs: Sequence[TensorType | None], outputs: Sequence[bool]
    ) -> tuple[TensorType, ...] | None:
        """The result types of a node without subgraphs, or None if it is provably ill-typed."""
        operands, wanted, context = tuple(inputs), tuple(outputs), self._context
        if own := self._declarations.get(op.kind):
            op = replace(op, declaration=own)
        if self._model.called_by(op):
            found = self._calls(Scope(context, Graph((), (), ()), self._calls), op, operands, wanted)
            if found is None or (outcome := found[1]) is None:
                return (UNKNOWN,) * len(wanted)
        elif (outcome := self._typer.infer(op, operands, wanted)) is None:
            return None
        types = outcome.types
        if outcome.has_guesses:
            types = context.symbols.named(types, [f"{op.name}.result"] * len(types), {})
        return tuple(map(context.simplified, types)) if context.known.equals else types

    def constant(self, constant: Constant) -> TensorType:
        return self._typer.constant(constant)

    def _new_context(self, facts: SizeFacts, deadline: float) -> InferencePass:
        symbols = Symbols(self.inputs, facts, self._premises)
        return InferencePass(self._typer, symbols, facts, self._observed, self._assumed, deadline)

    def _input_types(self) -> list[TensorType]:
        graph, symbols = self._model.graph, self._context.symbols.inputs
        types = []
        for name in graph.inputs:
            axes = self.inputs.shapes.get(name)
            shape = None if axes is None else tuple(symbols[a] if isinstance(a, str) else a for a in axes)
            types.append(TensorType(declared_dtype(graph.declared.get(name)), shape))
        return types

    def _is_plain(self, graph: Graph) -> bool:
        """Whether every shape is as simple as it gets, so that lower bounds have nothing to add."""
        shapes = {tensor.shape for tensor in set(graph.types.values())}
        return all(shape is not None and all(is_plain(d, self.input_dims) for d in shape) for shape in shapes)
