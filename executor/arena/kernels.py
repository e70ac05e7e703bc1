"""Runs one node at a time in ONNX Runtime, on memory that the caller owns."""

from __future__ import annotations

import ctypes
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper

from eopt.executor.arena.values import Boxed, RuntimeTensor, Value, from_python, is_boxed, to_python
from eopt.executor.evaluator import open_session
from eopt.executor.sessions import RuntimeFailure, cause_of
from eopt.ir.constants import Constant
from eopt.ir.graph import Function, Graph, Model, Node, Op
from eopt.ir.onnx import forms
from eopt.ir.onnx.load import OVERRIDABLE_SINCE
from eopt.ir.onnx.save import to_proto
from eopt.ir.ops import traits

# A limit that protects the process: sessions kept open.
MAX_KERNELS = 1024


@dataclass(frozen=True)
class _Kernel:
    """A session for one node. `inputs` has its name for each operand, or "" for one built in."""

    session: Any
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    output_types: tuple[TypeProto, ...]
    returns_boxed: bool


class Kernels:
    """Nodes with one operator and the same operand types share a session."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._constants = {name: c for graph in model.graph.walk() for name, c in graph.constants.items()}
        self._seeds = np.random.default_rng(0)
        self._kernels: OrderedDict[Hashable, _Kernel] = OrderedDict()

    def run(
        self, node: Node, operands: Sequence[Value], targets: Sequence[RuntimeTensor | None]
    ) -> list[Value]:
        """The values of `node.writes` for those of `node.reads`. Where it can, it fills in `targets`."""
        try:
            kernel = self._kernel(node, operands)
            feeds = {name: value for name, value in zip(kernel.inputs, operands, strict=True) if name}
            tensors = {name: value for name, value in feeds.items() if isinstance(value, RuntimeTensor)}
            if len(tensors) == len(feeds) and not kernel.returns_boxed:
                return _run_bound(kernel, tensors, targets)
            found = kernel.session.run(None, {name: to_python(value) for name, value in feeds.items()})
            return list(map(from_python, found, kernel.output_types))
        except Exception as error:  # the runtime's exceptions have no common base
            raise RuntimeFailure(
                f"ONNX Runtime cannot run the {node.op.kind} that makes {node.writes[0]!r}: {cause_of(error)}"
            ) from error

    def _kernel(self, node: Node, operands: Sequence[Value]) -> _Kernel:
        positions = forms.attribute_operands(node.op, self._model.opsets)
        attributes = [name for position, name in enumerate(node.inputs) if position in positions and name]
        shaped = self._needs_shapes(node.op)
        first_use: dict[str, int] = {}
        key = (
            # A random operator's state is in its session.
            node.op if forms.is_pure(node.op, node.inputs, node.outputs) else node,
            tuple([first_use.setdefault(name, len(first_use)) if name else None for name in node.inputs]),
            tuple(map(bool, node.outputs)),
            tuple(
                [v.dtype if isinstance(v, RuntimeTensor) else v.type.SerializeToString() for v in operands]
            ),
            shaped and tuple([v.shape for v in operands if isinstance(v, RuntimeTensor)]),
            tuple([self._constants[name].digest for name in attributes]),
        )
        if key not in self._kernels:
            self._kernels[key] = self._open(node, operands, {n: self._constants[n] for n in attributes})
            if len(self._kernels) > MAX_KERNELS:
                self._kernels.popitem(last=False)
        self._kernels.move_to_end(key)
        return self._kernels[key]

    def _needs_shapes(self, op: Op) -> bool:
        """An operator that is defined by a function may be expanded according to its operands' shapes."""
        return bool(getattr(forms.schema_of(op, self._model.opsets), "has_context_dependent_function", False))

    def _open(self, node: Node, operands: Sequence[Value], built_in: dict[str, Constant]) -> _Kernel:
        declared = {
            name: helper.make_value_info(name, _type_of(value, self._needs_shapes(node.op)))
            for name, value in zip(node.reads, operands, strict=True)
            if name not in built_in
        }
        graph = self._seeded(Graph(tuple(declared), node.writes, [node], built_in, declared=declared))
        functions = [replace(function, body=self._seeded(function.body)) for function in self._called(graph)]
        shell = onnx.ModelProto(ir_version=max(self._model.shell.ir_version, OVERRIDABLE_SINCE))
        session = open_session(
            to_proto(Model(graph, self._model.opsets, functions, shell)).SerializeToString()
        )
        types = tuple(_parse_type(output.type) for output in session.get_outputs())
        inputs = tuple(name if name in declared else "" for name in node.reads)
        return _Kernel(session, inputs, node.writes, types, any(map(is_boxed, types)))

    def _called(self, graph: Graph) -> list[Function]:
        found: dict[Graph, Function] = {}
        pending = [graph]
        while pending:
            for op in (node.op for part in pending.pop().walk() for node in part.nodes):
                if (function := self._model.called_by(op)) and function.body not in found:
                    found[function.body] = function
                    pending.append(function.body)
        return list(found.values())

    def _seeded(self, graph: Graph) -> Graph:
        """The runtime seeds a node by its position, so nodes in separate sessions would draw alike."""
        nodes = [node.with_graphs(self._seeded) for node in graph.nodes]
        for index, node in enumerate(nodes):
            if node.op.kind in traits.RANDOM and node.op.get("seed") is None:
                seed = float(self._seeds.integers(1 << 24))
                nodes[index] = replace(node, op=node.op.with_attributes(seed=seed))
        return replace(graph, nodes=nodes)


def _run_bound(
    kernel: _Kernel, feeds: dict[str, RuntimeTensor], targets: Sequence[RuntimeTensor | None]
) -> list[Value]:
    binding = kernel.session.io_binding()
    for name, tensor in feeds.items():
        binding.bind_input(name, "cpu", 0, tensor.dtype, tensor.shape, tensor.data.ctypes.data)
    for name, target in zip(kernel.outputs, targets, strict=True):
        if target is None:
            binding.bind_output(name)
        else:
            binding.bind_output(name, "cpu", 0, target.dtype, target.shape, target.data.ctypes.data)
    kernel.session.run_with_iobinding(binding)
    return [target or _copied(binding.get_outputs()[index]) for index, target in enumerate(targets)]


def _copied(value: Any) -> RuntimeTensor:
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    return RuntimeTensor(value.element_type(), tuple(value.shape()), data)


def _type_of(value: Value, with_shape: bool) -> TypeProto:
    if isinstance(value, Boxed):
        return value.type
    return helper.make_tensor_type_proto(value.dtype, value.shape if with_shape else None)


def _parse_type(text: str) -> TypeProto:
    """From the runtime's spelling, such as `seq(map(int64,tensor(float)))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    if kind == "map":
        key, _, item = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), _parse_type(item))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((inner or kind).upper()), None)
