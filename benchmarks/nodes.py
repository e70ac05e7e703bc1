"""Large models of one node, drawn from each operator's record."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from eopt.cost_models.operators import load_of
from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir.builder import declaration
from eopt.ir.constants import Array, Constant, Pool
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import Attribute, Graph, Model, Node, Op, TensorType
from eopt.ir.onnx.save import to_proto
from eopt.ir.onnx.schemas import canonical, schema_at
from eopt.ir.ops.attention import Attention
from eopt.ir.ops.drafts import USUAL_RANKS, Draft, DrawnTensor, Misfit, Request
from eopt.ir.ops.einsum import Einsum
from eopt.ir.ops.products import MatMul
from eopt.ir.ops.random_data import converted
from eopt.ir.ops.records import Operator, record_of
from eopt.ir.ops.results import kept_results
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import Sizes
from eopt.rules.engine.codec import result_count

# The runtime has no kernel yet for the newest version of some operators.
_OPSETS = 24, 24, 21
_SIZES = 1, 2, 3, 4, 4, 8, 8, 12, 16, 16, 32, 48, 64, 64, 128, 256, 256, 384, 512, 1024, 4096, 2**20
_MOST_ITEMS = 8  # in an operand that is written as a constant
_ATTEMPTS = 3000
_MOST_EFFORT = 3e10


@dataclass(frozen=True)
class Sample:
    """`graph` is typed, and `feeds` has a value for each of its inputs."""

    model: onnx.ModelProto
    graph: Graph
    feeds: dict[str, Array]

    def __str__(self) -> str:
        node = self.graph.nodes[0]
        given = {a.name: node.op.get(a.name) for a in self.model.graph.node[0].attribute}
        settings = " ".join(f"{k}={v}" for k, v in given.items() if isinstance(v, int | str | tuple))
        return f"{node.op.kind}({', '.join(map(str, self.graph.types_of(node.inputs)))}) {settings}".strip()


class _LargeDraft(Draft):
    """Holds types alone, as most drafts turn out too large or too small."""

    def __init__(self, op: Op, schema: Any, dtype: int, choices: random.Random, most_bytes: int) -> None:
        self.op, self._schema, self.dtype, self.choices, self._most_bytes = (
            op,
            schema,
            dtype,
            choices,
            most_bytes,
        )
        self.request, self.arity = Request(), len(schema.inputs)
        self.is_variadic = self.arity == 1 and schema.inputs[0].option.name == "Variadic"
        self.operands: dict[int, Request] = {}

    def shape(self, ranks: Sequence[int] = USUAL_RANKS) -> tuple[int, ...]:
        return tuple(self.choices.choices(_SIZES, k=self.choices.choice(ranks)))

    def image(self) -> DrawnTensor:
        side, rank = self.choices.choice([14, 28, 56, 112, 224]), self.choices.choice([1, 2, 2, 2])
        return self.first(shape=(self.choices.choice([1, 4]), *self.shape([1]), *[side ** (3 - rank)] * rank))

    def indices(self, shape: Sequence[int], size: int) -> Request:
        self._require_room(Request(TensorProto.INT64, tuple(shape)))
        return Request.of(np.random.default_rng(0).integers(size, size=shape))

    def _require_room(self, request: Request) -> None:
        if TensorType(request.dtype, request.shape).nbytes > self._most_bytes:
            raise Misfit

    def operand(self, slot: int, request: Request, chance: float = 0.6) -> DrawnTensor | None:
        is_optional = not self.is_variadic and (
            slot >= self.arity or self._schema.inputs[slot].option.name == "Optional"
        )
        if is_optional and (slot >= self.arity or self.choices.random() >= chance):
            return None
        shape = self.shape() if request.shape is None else request.shape
        self._require_room(request := replace(request, dtype=request.dtype or self.dtype, shape=shape))
        self.operands[slot] = request
        items = (
            None
            if request.value is None or request.value.size > _MOST_ITEMS
            else tuple(request.value.ravel().tolist())
        )
        return DrawnTensor(f"x{slot}", TensorType(request.dtype, shape, items))

    def members(self) -> list[Callable[[Request], DrawnTensor]]:
        return [partial(self.required, slot) for slot in range(self.choices.choice([1, 2, 2, 2, 3]))]

    def has_attribute(self, name: str) -> bool:
        return name in self._schema.attributes

    def attribute(self, name: str, *proposals: Attribute | None) -> Any:
        if (
            self.has_attribute(name)
            and self.op.get(name) is None
            and (value := self.choices.choice(proposals)) is not None
        ):
            self.op = self.op.with_attributes(**{name: value})
        return self.op.get(name)

    def model(self, opsets: dict[str, int]) -> Model:
        op, known = canonical(self.op), record_of(self.op.kind)
        names = [f"x{slot}" * (slot in self.operands) for slot in range(max(self.operands, default=-1) + 1)]
        constants, declared = {}, {}
        for slot, request in self.operands.items():
            tensor = TensorType(request.dtype, request.shape)
            if request.value is not None and request.value.size <= _MOST_ITEMS:
                constants[names[slot]] = Constant.of(request.value)
            elif slot == known.weight_slot and self._has_weight(known, tensor):
                constants[names[slot]] = Constant(tensor.dtype, tensor.sizes, partial(_values, tensor))
            else:
                declared[names[slot]] = declaration(names[slot], tensor)
        types = [TensorType(r.dtype, r.shape) for _, r in sorted(self.operands.items())]
        count = result_count(op, types) or self._schema.min_output or 1
        count = len(kept_results(op, names, (True,) * count))
        node = Node(op, tuple(names), tuple(f"y{index}" for index in range(count)))
        graph = Graph(tuple(declared), node.outputs, [node], constants, declared=declared)
        return Model(graph, opsets, (), onnx.ModelProto(ir_version=10))

    def _has_weight(self, known: Operator, tensor: TensorType) -> bool:
        is_product = type(known).multiply_adds is not Operator.multiply_adds
        return is_product and (len(tensor.sizes) == 2 or not isinstance(known, MatMul | Einsum | Attention))


def _values(tensor: TensorType) -> Array:
    """Between 0 and 1 for floats, where every function is defined and none is slow."""
    values = np.random.default_rng(0).random(tensor.sizes, np.float32) * 0.9 + 0.05
    is_float = numpy_dtype(tensor.dtype).kind == "f"
    return converted(
        values if is_float else values < 0.5 if tensor.dtype == TensorProto.BOOL else values * 6 + 1,
        tensor.dtype,
    )


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    return {(s.domain, s.name): s for s in sorted(get_all_operator_schema(), key=lambda s: s.since_version)}


def _opsets_for(op: Op, wanted: int) -> dict[str, int]:
    """The nearest at which the operator is in force."""
    versions = (*range(wanted, 8, -1), *range(wanted, defs.onnx_opset_version() + 1))
    current = (v for v in versions if (schema := schema_at("", op.name, v)) and not schema.deprecated)
    return {"": wanted if op.domain else next(current, wanted), "ai.onnx.ml": 4, "com.microsoft": 1}


def samples(kind: str, dtype: int, least_bytes: int, most_bytes: int) -> Iterator[Sample]:
    """Nodes that the runtime loads, whose operands and results take so many bytes together.

    They are of this type where the operator allows it.
    """
    domain, _, name = kind.rpartition(".")
    op, choices, known = Op(name, domain=domain), random.Random(kind), record_of(kind)
    for _ in range(_ATTEMPTS):
        opsets = _opsets_for(op, choices.choice(_OPSETS))
        schema = schema_at(domain, name, opsets[domain]) or _runtime_schemas()[domain, name]
        draft = _LargeDraft(op, schema, dtype, choices, most_bytes)
        try:
            draft.fill_in(known.draw, known.valid_with)
        except Misfit:
            continue
        for key, attribute in schema.attributes.items():
            if key in known.words and (attribute.required or choices.random() < 0.3):
                draft.attribute(
                    key, *(word for word, valid in known.words[key].items() if opsets[""] in valid)
                )
        model = Inference(draft.model(opsets), RuntimeEvaluator(opsets), Pool(), Sizes()).annotate()
        graph, node = model.graph, model.graph.nodes[0]
        inputs, results = graph.types_of(node.inputs), graph.types_of(node.outputs)
        size = sum(tensor.nbytes for tensor in (*graph.types_of(node.reads), *results))
        fits = least_bytes <= size <= most_bytes and load_of(node.op, inputs, results).effort <= _MOST_EFFORT
        if (
            fits
            and results[0].dtype
            and all(numpy_dtype(t.dtype).kind in "fiub" for t in (*graph.types_of(node.reads), *results))
        ):
            given = {f"x{slot}": request.value for slot, request in draft.operands.items()}
            feeds = {n: _values(graph.type_of(n)) if (v := given[n]) is None else v for n in graph.inputs}
            yield Sample(to_proto(model), graph, feeds)
