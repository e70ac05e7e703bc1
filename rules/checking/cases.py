"""A case is a tiny model on which to try a rule. Many are typed and loaded as one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from onnx import ModelProto, TensorProto, helper

from eopt.ir.constants import Array, Constant, Pool
from eopt.ir.graph import Evaluator, Graph, Model, Node, Op
from eopt.ir.ops import traits
from eopt.ir.ops.random_data import Data, draw, is_float
from eopt.ir.ops.records import record_of
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import Sizes, declared_dtype, declared_shape
from eopt.rules.checking.sequences import run_on_sequences
from eopt.rules.checking.undefined import is_hazardous, is_undefined, takes_size_for_copy
from eopt.rules.engine.mirror import Services
from eopt.rules.language.rulebook import Rulebook

Values: TypeAlias = dict[str, Array]

# A limit that protects the checker: a mutated size can ask for any amount of memory.
MAX_ELEMENTS = 1 << 21

_IR_VERSION = 10
_ANY_SIZE = 0, 1, 2, 3, 4, 5


class TooLarge(Exception):
    """A result has more than `MAX_ELEMENTS`, which says nothing against a rule."""


@dataclass(frozen=True)
class CaseInput:
    """A name in `shape` is a symbolic size. `value` is set where only certain values make sense."""

    dtype: int
    shape: tuple[int | str, ...]
    value: Array | None = None


@dataclass(frozen=True, eq=False)
class Case:
    """`sizes` has a size for each symbol at which the case should run."""

    inputs: Mapping[str, CaseInput]
    constants: Mapping[str, Array]
    nodes: Sequence[Node]
    sizes: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph) -> Case | None:
        """None unless every input is a numeric tensor of known rank."""
        inputs = {}
        for name in graph.inputs:
            dtype, shape = declared_dtype(graph.declared[name]), declared_shape(graph.declared[name])
            if shape is None or dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
                return None
            axes = tuple(f"{name}{axis}" if size == "" else size for axis, size in enumerate(shape))
            inputs[name] = CaseInput(dtype, axes)
        sizes = {size: 4 for given in inputs.values() for size in given.shape if isinstance(size, str)}
        return Case(inputs, {name: c.array() for name, c in graph.constants.items()}, graph.nodes, sizes)

    @staticmethod
    def joined(cases: Sequence[Case]) -> Case:
        """For cases that share no name."""
        return Case(
            {name: given for case in cases for name, given in case.inputs.items()},
            {name: constant for case in cases for name, constant in case.constants.items()},
            [node for case in cases for node in case.nodes],
            {symbol: size for case in cases for symbol, size in case.sizes.items()},
        )

    def names(self) -> list[str]:
        return [*self.inputs, *self.constants, *(name for node in self.nodes for name in node.writes)]

    @property
    def has_subgraphs(self) -> bool:
        return any(node.op.graphs for node in self.nodes)

    @cached_property
    def weight(self) -> tuple[bool, int, int]:
        """Sorts first the cases that make the clearest counterexamples."""
        counts = [math.prod(self.shape_of(name, self.sizes)) for name in self.inputs]
        counts += [constant.size for constant in self.constants.values()]
        unusual = sum(given.dtype != TensorProto.FLOAT for given in self.inputs.values())
        return 0 in counts or not self.inputs, len(self.nodes) + len(self.sizes) + unusual, sum(counts)

    def shape_of(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.inputs[name].shape)

    def other_sizes(self, random: np.random.Generator) -> dict[str, int]:
        return {symbol: int(random.choice([size, *_ANY_SIZE])) for symbol, size in self.sizes.items()}

    def feeds(self, random: np.random.Generator, data: Data, sizes: Mapping[str, int]) -> Values:
        feeds = {}
        for name, given in self.inputs.items():
            shape = self.shape_of(name, sizes)
            if given.value is not None:
                feeds[name] = np.resize(given.value, shape)
            elif name in self.steering and not is_float(feed := draw(random, given.dtype, shape, Data.PLAIN)):
                feeds[name] = np.asarray(random.integers(0, 3, shape)).astype(feed.dtype)
            else:
                feeds[name] = draw(
                    random, given.dtype, shape, Data.POSITIVE if name in self.steering else data
                )
        return feeds

    @cached_property
    def steering(self) -> set[str]:
        """The tensors that decide a size or an index, which wild values would only make invalid."""
        found: set[str] = set()
        for node in reversed(self.nodes):
            if node.op.kind in traits.READS_SHAPE:
                continue
            if not found.isdisjoint(node.writes):
                found.update(node.reads)
            elif node.op.kind not in traits.SELECTION:
                known = record_of(node.op.kind)
                found.update(
                    n for i, n in enumerate(node.inputs) if i in (known.index_slot, *known.sizing_slots)
                )
        return found

    def prefixed(self, prefix: str) -> Case:
        def names(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(name and prefix + name for name in old)

        return Case(
            {
                prefix + name: replace(
                    given,
                    shape=tuple(prefix + size if isinstance(size, str) else size for size in given.shape),
                )
                for name, given in self.inputs.items()
            },
            {prefix + name: constant for name, constant in self.constants.items()},
            [Node(node.op, names(node.inputs), names(node.outputs)) for node in self.nodes],
            {prefix + symbol: size for symbol, size in self.sizes.items()},
        )

    def graph(self) -> Graph:
        read = {name for node in self.nodes for name in node.reads}
        return Graph(
            tuple(self.inputs),
            tuple(name for node in self.nodes for name in node.writes if name not in read),
            self.nodes,
            {name: Constant.of(constant) for name, constant in self.constants.items()},
            declared={
                name: helper.make_tensor_value_info(name, given.dtype, given.shape)
                for name, given in self.inputs.items()
            },
        )


class _Wary:
    """An evaluator that refuses what might not come back."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def on_threads(self, threads: int) -> Evaluator:
        return _Wary(self._evaluator.on_threads(threads))

    def supports(self, op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        return self._evaluator.supports(op, inputs, outputs)

    def widens(self, op: Op, inputs: Sequence[int]) -> bool:
        return self._evaluator.widens(op, inputs)

    def run(
        self, op: Op, inputs: Sequence[Array | None], outputs: Sequence[bool]
    ) -> list[Array | None] | None:
        return None if is_hazardous(op, inputs) else self._evaluator.run(op, inputs, outputs)


class Bench:
    """The tools for cases at one opset. `evaluator_for` takes a model's opsets."""

    def __init__(self, book: Rulebook, opset: int, evaluator_for: Callable[[Mapping[str, int]], Evaluator]):
        self.opset = opset
        self.opsets = {"": opset} | book.opsets
        self.evaluator = _Wary(evaluator_for(self.opsets))
        self.threaded = self.evaluator.on_threads(2)
        self._records = book.records
        self.inference = self.typed([])[1].inference

    def model(self, graph: Graph) -> Model:
        return Model(graph, self.opsets, (), ModelProto(ir_version=_IR_VERSION))

    def typed(self, cases: Sequence[Case]) -> tuple[Graph, Services]:
        """One graph of cases that share no name."""
        pool = Pool()
        inference = Inference(
            self.model(Case.joined(cases).graph()), self.evaluator, pool, Sizes(), self._records
        )
        return inference.annotate().graph, Services(inference, self.evaluator, pool, self.opsets)

    def run(self, nodes: Iterable[Node], values: MutableMapping[str, Array]) -> Node | None:
        """Adds the results that `values` lacks. Returns the node that could not run, if there is one.

        Raises `TooLarge`.
        """
        for node in nodes:
            if all(name in values for name in node.writes):
                continue
            inputs = [values[name] if name else None for name in node.inputs]
            results: Sequence[Array | None] | None
            if node.op.kind == "If":
                branch = node.op.get("then_branch" if values[node.inputs[0]].all() else "else_branch")
                values.update({name: constant.array() for name, constant in branch.constants.items()})
                results = None if self.run(branch.nodes, values) else [values[n] for n in branch.outputs]
            elif node.op.kind in traits.ON_CONTAINERS:
                results = run_on_sequences(node.op, inputs)
            else:
                results = self.evaluator.run(node.op, inputs, [bool(name) for name in node.outputs])
            arrays = [array for array in results or () if array is not None]
            if any(array.size > MAX_ELEMENTS for array in arrays):
                raise TooLarge
            if len(arrays) != len(node.writes):
                return node
            values.update(zip(node.writes, arrays, strict=True))
        return None

    def outcome(self, case: Case, feeds: Values) -> Values | None:
        """Every tensor of the case, or None if it does not run or a result is left open."""
        values = {**case.constants, **feeds}
        try:
            if self.run(case.nodes, values) or self.is_open(case.nodes, values):
                return None
        except TooLarge:
            return None
        # eopt assumes that a computed size is meant as a size, so no rule answers for such a run.
        computed = (n for n in case.nodes if n.op.kind == "Reshape" and n.inputs[-1] not in case.constants)
        misread = any(takes_size_for_copy(values[n.inputs[-1]], values[n.outputs[0]]) for n in computed)
        return None if misread else values

    def is_open(self, nodes: Iterable[Node], values: Values) -> bool:
        """Whether one of these nodes, which have run, could as well have given something else."""
        for node in nodes:
            operands = [values[name] if name else None for name in node.inputs]
            if is_undefined(node.op, [o for o in operands if o is not None], values[node.writes[0]]):
                return True
            # The runtime does not check the shapes of empty operands, and may leave its result unwritten.
            is_empty = any(operand is not None and not operand.size for operand in operands)
            if is_empty and not node.op.graphs and node.op.kind not in traits.ON_CONTAINERS:
                types = [None if o is None else self.inference.constant(Constant.of(o)) for o in operands]
                if self.inference.node(node.op, types, [bool(name) for name in node.outputs]) is None:
                    return True
        return False
