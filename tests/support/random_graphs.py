"""Builds random graphs a node at a time.

ONNX Runtime runs each proposed node on sample values at several sizes, and one that it refuses is
left out. So the generator needs no shape rules of its own, and shares none with eopt.
"""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass, replace

import numpy as np
import onnx
from case_checks import loads_at_defaults, session
from onnx import defs, helper, numpy_helper
from onnx.parser import parse_model

from eopt.ir.ops import traits

_ONE_NODE = '<ir_version: 10, opset_import: ["": %d]> g (float x) => (float y) { y = Relu (x) }'
OPSETS = [v for v in range(7, defs.onnx_opset_version() + 1) if loads_at_defaults(parse_model(_ONE_NODE % v))]
ROUNDING = {np.dtype(np.float16): 2e-2, np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-9}
LARGEST_VALUE, MOST_ELEMENTS = 300, 20_000

_KEEP_VALUES = {
    "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Slice",
    "Gather", "Concat", "Split", "Pad", "Where", "Neg", "Abs", "Relu", "Max", "Min", "Clip",
    "ConstantOfShape", "Dropout",
}  # fmt: skip
_JUMPS = {"Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink", "Unique"}
# Noise from here up is also there ahead of a quantizer: that of float16, and of a folded product.
UNKEPT = 1.01 * ROUNDING[np.dtype(np.float32)]
_QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
_AWKWARD = '"', "\t", "\n", "(", ") ;", "é漢", "\\", " ", "<b>", "/a.b:0"


class Refused(Exception):
    """The proposed node is invalid, or its result would be no fair test."""


@dataclass(frozen=True, eq=False)
class Value:
    """`samples` has one array for each set of sizes. `noise` is the error that rewrites may bring.

    A value `varies` if it depends on the values of the inputs.
    """

    name: str
    samples: tuple[np.ndarray, ...]
    noise: float = 0.0
    stored: bool = False
    varies: bool = True

    @property
    def dtype(self) -> np.dtype:
        return self.samples[0].dtype

    @property
    def code(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self.dtype)

    @property
    def rank(self) -> int:
        return self.samples[0].ndim

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [sample.shape for sample in self.samples]

    @property
    def shape(self) -> list[int | None]:
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    def declared(self, shaped: bool = True) -> onnx.ValueInfoProto:
        """A size that the samples share by chance may still vary, so only the rank is given."""
        return helper.make_tensor_value_info(self.name, self.code, [None] * self.rank if shaped else None)


class Draft:
    """A model in the making. With `exact`, float32 and float64 results may not differ by a bit."""

    def __init__(self, rng: random.Random, opset: int, sizes: list[dict[str, int]], exact: bool) -> None:
        self.rng, self.opset, self.sizes, self.exact = rng, opset, sizes, exact
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self.ir_version = 3 if opset < 10 and rng.random() < 0.5 else 10
        self.functions: list[onnx.FunctionProto] = []
        self.inputs: dict[Value, list[int | str]] = {}
        self.fixed: dict[str, int] = {}
        self.may_be_empty, self.has_value_info = True, rng.random() < 0.4
        self.is_odd = False  # then onnx's checker may refuse it
        self.dequantized: set[str] = set()  # with what is computed from those values
        self.main = Scope(self)
        self._count, self._awkward = itertools.count(), rng.random() < 0.1

    def name(self) -> str:
        return f"v{next(self._count)}{self.rng.choice(_AWKWARD) if self._awkward else ''}"

    def array(self, shape, dtype) -> np.ndarray:
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.numbers.standard_normal(shape)).astype(dtype)
        low, high = {"b": (0, 2), "u": (0, 7)}.get(np.dtype(dtype).kind, (-4, 5))
        return np.asarray(self.numbers.integers(low, high, shape)).astype(dtype)

    def arrays(self, shape, dtype, sizes) -> tuple[np.ndarray, ...]:
        return tuple(self.array([at.get(dim, dim) for dim in shape], dtype) for at in sizes)

    def input(self, shape, dtype=np.float32) -> Value:
        shape = [self.fixed.get(dim, dim) for dim in shape]
        value = Value(self.name(), self.arrays(shape, dtype, self.sizes))
        self.inputs[value] = list(shape)
        self.main.values.append(value)
        return value

    def feeds(self, sizes: dict[str, int]) -> dict[str, np.ndarray]:
        return {x.name: self.arrays(shape, x.dtype, [sizes])[0] for x, shape in self.inputs.items()}

    def wrap(self, graph: onnx.GraphProto, ir_version: int = 10) -> onnx.ModelProto:
        domains = [("", self.opset), *[("local", 1)] * bool(self.functions)]
        imports = [helper.make_opsetid(*domain) for domain in domains]
        return helper.make_model(
            graph, opset_imports=imports, ir_version=ir_version, functions=self.functions
        )

    def model(self, outputs: list[Value]) -> onnx.ModelProto:
        inputs = [helper.make_tensor_value_info(x.name, x.code, shape) for x, shape in self.inputs.items()]
        if self.ir_version < 4:
            stored = self.main.initializers
            inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in stored]
        model = self.wrap(self.main.graph(inputs, outputs), self.ir_version)
        return onnx.shape_inference.infer_shapes(model) if self.has_value_info else model


class Scope:
    """A graph or a function's body. `values` are those that a new node may read."""

    def __init__(self, draft: Draft, outer: Scope | None = None, in_function: bool = False) -> None:
        self.draft, self.rng, self.opset, self.outer = draft, draft.rng, draft.opset, outer
        self.in_function = in_function or bool(outer and outer.in_function)
        self.depth = outer.depth + 1 if outer else int(in_function)
        self.values: list[Value] = list(outer.values) if outer else []
        self.constants: list[Value] = list(outer.constants) if outer else []
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def constant(self, content, dtype=None) -> Value:
        array = np.asarray(content, dtype)
        value = Value(self.draft.name(), (array,) * len(self.draft.sizes), stored=True, varies=False)
        owner = self
        while owner.outer and self.rng.random() < 0.4:
            owner = owner.outer
        tensor = numpy_helper.from_array(array, value.name)
        as_node = self.opset >= 9 and self.rng.random() < 0.2
        if self.in_function or as_node:
            owner.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            (self.draft.main if self.draft.ir_version < 4 else owner).initializers.append(tensor)
        self.constants.append(value)
        return value

    def weight(self, shape, dtype) -> Value:
        if None in shape:
            raise Refused
        alike = [c for c in self.constants if c.shape == list(shape) and c.dtype == dtype]
        if alike and self.rng.random() < 0.3:
            tied = self.rng.choice(alike)
            return tied if self.rng.random() < 0.6 else self.constant(tied.samples[0])
        twins = [c for c in self.constants if len(shape) == 2 and c.shape == shape[::-1] and c.dtype == dtype]
        if twins and self.rng.random() < 0.5:
            return self.constant(self.rng.choice(twins).samples[0].T.copy())
        array = self.draft.array(shape, dtype)
        return self.constant(array.astype(np.float16).astype(dtype) if self.rng.random() < 0.4 else array)

    def parameter(self, samples, noise: float = 0.0) -> Value:
        self.values.append(Value(self.draft.name(), tuple(map(np.asarray, samples)), noise))
        return self.values[-1]

    def op(self, kind: str, *operands, **settings) -> Value:
        return self.ops(kind, 1, *operands, **settings)[0]

    def ops(self, kind: str, count: int, *operands, **settings) -> list[Value]:
        """Each setting is written as an attribute or as an operand, whichever this opset has."""
        if not defs.has(kind, self.opset):
            raise Refused
        formal = [parameter.name for parameter in defs.get_schema(kind, self.opset).inputs]
        operands, attributes = list(operands), {}
        for key, setting in settings.items():
            if setting is not None and key in formal:
                operands += [None] * (formal.index(key) + 1 - len(operands))
                operands[formal.index(key)] = setting
            elif isinstance(setting, Value) or setting == []:
                raise Refused
            else:
                attributes[key] = setting
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), np.float32)
        names = [x and x.name for x in (self._operand(x, dtype) for x in operands)]
        outputs = [self.draft.name() for _ in range(count)]
        return self.add(helper.make_node(kind, [name or "" for name in names], outputs, **attributes))

    def _operand(self, operand, dtype) -> Value | None:
        """A number takes the type of the other operands, and a list is of int64."""
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        return self.constant(
            np.array(operand, np.int64) if isinstance(operand, list) else np.array(operand).astype(dtype)
        )

    def add(self, node: onnx.NodeProto, noise: float = 0.0) -> list[Value]:
        names = set(names_read(node))
        read = [value for value in (*self.values, *self.constants) if value.name in names]
        noise = max([noise, *(value.noise for value in read)])
        varying = {value.name for value in read if value.varies}
        varies = bool(varying) and node.op_type not in traits.READS_SHAPE
        # Even with --exact, a product takes another kernel once it or its weight has been folded.
        if node.op_type in ("MatMul", "Gemm", "ConvTranspose") and node.input[1] not in varying:
            weight = next(value for value in read if value.name == node.input[1])
            if weight.dtype in ROUNDING and not (varies and weight.stored):
                # The runtime does not fold a dequantization, so ahead of a quantizer eopt must not either.
                is_kept = varies and weight.name in self.draft.dequantized
                noise = max(
                    noise, ROUNDING[weight.dtype], UNKEPT * (weight.dtype == np.float32 and not is_kept)
                )
        if node.op_type == "DequantizeLinear" or (
            node.op_type not in traits.READS_SHAPE and self.draft.dequantized & names
        ):
            self.draft.dequantized.update(node.output)
        results = [
            replace(self._result(node.op_type, name, samples, noise), varies=varies)
            for name, samples in zip(node.output, zip(*self._run(node, read), strict=True), strict=True)
        ]
        # The runtime divides by zero in these if a tensor is empty, which ends the process.
        if node.op_type in ("Einsum", "GatherND") or (
            node.op_type == "ReduceMean" and results[0].dtype.kind != "f"
        ):
            self.draft.may_be_empty = False
        self.nodes.append(node)
        self.values += results
        return results

    def _run(self, node: onnx.NodeProto, read: list[Value]) -> list[list[np.ndarray]]:
        fed = [value for value in read if not value.stored]
        stored = [numpy_helper.from_array(value.samples[0], value.name) for value in read if value.stored]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        graph = helper.make_graph([node], "trial", [value.declared() for value in fed], outputs, stored)
        try:
            run = session(self.draft.wrap(graph)).run
            return [run(None, {x.name: x.samples[i] for x in fed}) for i in range(len(self.draft.sizes))]
        except Exception:  # the runtime's errors share no narrower base
            raise Refused from None

    def _result(self, kind: str, name: str, samples, noise: float) -> Value:
        dtype = samples[0].dtype
        if any(s.ndim != samples[0].ndim or s.ndim > 5 or not 0 < s.size < MOST_ELEMENTS for s in samples):
            raise Refused
        if dtype.kind != "b" and not all(np.abs(s.astype(float)).max() < LARGEST_VALUE for s in samples):
            raise Refused
        if kind in traits.READS_SHAPE or (kind in _QUANTIZERS and noise < UNKEPT):
            return Value(name, samples)
        if noise and (dtype.kind != "f" or kind in _JUMPS):
            raise Refused
        if dtype == np.float16 or not (self.draft.exact or kind in _KEEP_VALUES):
            noise = max(noise, ROUNDING.get(dtype, 0.0))
        return Value(name, samples, noise)

    def own(self, value: Value) -> Value:
        """The value, from a node of this scope."""
        return value if any(value.name in node.output for node in self.nodes) else self.op("Identity", value)

    def graph(self, inputs: list[onnx.ValueInfoProto], outputs: list[Value]) -> onnx.GraphProto:
        shaped = self is self.draft.main or self.rng.random() < 0.5
        declared = [value.declared(shaped) for value in outputs]
        return helper.make_graph(self.nodes, "graph", inputs, declared, self.initializers)

    def unread(self) -> list[Value]:
        made = {name for node in self.nodes for name in node.output}
        read = {name for node in self.nodes for name in names_read(node)}
        return [value for value in self.values if value.name in made - read]

    def pick(self, kinds: str = "fiub", ranks=range(6), where=lambda value: True) -> Value:
        """Mostly the newest value that fits, so that nodes form the chains that rules match."""
        fitting = [x for x in self.values if x.dtype.kind in kinds and x.rank in ranks and where(x)]
        if not fitting:
            raise Refused
        return fitting[-1] if self.rng.random() < 0.6 else self.rng.choice(fitting)


def names_read(node: onnx.NodeProto):
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_read(inner)
