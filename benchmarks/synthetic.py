"""Graphs that reproduce known compiler failures, built from a fixed random seed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto as T
from onnx import helper, numpy_helper

BLOCK = 32  # weights that share one quantization scale
Ports = Sequence[tuple[str, int, Sequence[int | str | None]]]  # name, element type and shape


class Builder:
    """Collects nodes and initializers; every call returns the name of its result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, out: str = "", **attributes: Any) -> str:
        out = out or f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [out], **attributes))
        return out

    def const(self, value: ArrayLike, dtype: str = "float32") -> str:
        return self.add(numpy_helper.from_array(np.asarray(value, dtype)))

    def normal(self, *shape: int, scale: float = 1.0) -> str:
        return self.const(self.rng.standard_normal(shape) * scale)

    def add(self, tensor: onnx.TensorProto) -> str:
        tensor.name = f"const_{len(self.tensors)}"
        self.tensors.append(tensor)
        return tensor.name

    def save(
        self,
        path: Path,
        inputs: Ports,
        outputs: Ports,
        opset: int = 21,
        ml: bool = False,
        ir_version: int = 10,
    ) -> None:
        ins, outs = ([helper.make_tensor_value_info(*v) for v in vs] for vs in (inputs, outputs))
        opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid("ai.onnx.ml", 1)] * ml
        graph = helper.make_graph(self.nodes, path.stem, ins, outs, self.tensors)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), path)


def deep_int4(
    path: Path, layers: int = 52, width: int = 2048, *, unpack: bool = False, merged: bool = True
) -> None:
    """A decoder run for two steps, so each layer's dequantized weight has two distant uses.

    `merged` is the graph after blind CSE, in which all the weights are live at once. `unpack`
    spells the dequantization in arithmetic on packed bytes instead of DequantizeLinear.
    The embedding Gather is written twice; it is small and should end up shared.
    """
    b = Builder()
    table = b.normal(256, width)
    layer_weights = [_quantized(b, width, unpack) for _ in range(layers)]
    cache: dict[int, str] = {}
    x = b.op("Add", b.op("Gather", table, "ids"), b.op("Tanh", b.op("Gather", table, "ids")))
    for _step in range(2):
        for layer, dequantize in enumerate(layer_weights):
            if not (merged and layer in cache):
                cache[layer] = dequantize()
            x = b.op("Add", x, b.op("Tanh", b.op("MatMul", x, cache[layer])))
    b.op("Identity", x, out="hidden")
    b.save(path, [("ids", T.INT64, ["tokens"])], [("hidden", T.FLOAT, ["tokens", width])])


def _quantized(b: Builder, width: int, unpack: bool) -> Callable[[], str]:
    """Stores one INT4 weight; the returned function appends its dequantization."""
    packed = b.rng.integers(0, 256, width * width // 2, dtype="uint8")
    scales = b.rng.uniform(0.5, 1.5, (width // BLOCK, width)) * 0.01 / width**0.5
    if not unpack:
        q = b.add(helper.make_tensor("q", T.INT4, [width, width], packed.tobytes(), raw=True))
        scale = b.const(scales)
        return lambda: b.op("DequantizeLinear", q, scale, axis=0, block_size=BLOCK)
    q = b.const(packed.reshape(width // BLOCK, BLOCK // 2, width), "uint8")
    scale = b.const(scales[:, None, :])

    def dequantize() -> str:
        low = b.op("BitwiseAnd", q, b.const(15, "uint8"))
        high = b.op("BitShift", q, b.const(4, "uint8"), direction="RIGHT")
        values = b.op("Cast", b.op("Concat", low, high, axis=1), to=T.FLOAT)
        scaled = b.op("Mul", b.op("Sub", values, b.const(8)), scale)
        return b.op("Reshape", scaled, b.const([width, width], "int64"))

    return dequantize


def deep_int4_external(path: Path, layers: int = 52, width: int = 11520) -> None:
    """`deep_int4` at full size: 531 MB a dequantized weight, 3.5 GB of sparse external data."""
    b = Builder()
    data = path.with_suffix(".data")
    size = width * width // 2
    weights = []
    with data.open("wb") as file:
        for layer in range(layers):
            file.seek(layer * size)
            file.write(b.rng.bytes(1 << 16))
            q = onnx.TensorProto(data_type=T.INT4, dims=[width, width], data_location=T.EXTERNAL)
            for key, value in (("location", data.name), ("offset", layer * size), ("length", size)):
                q.external_data.add(key=key, value=str(value))
            weights.append(b.op("DequantizeLinear", b.add(q), b.normal(width, scale=1e-3), axis=1))
        file.truncate(layers * size)
    x = "x"
    for weight in weights * 2:
        x = b.op("Add", x, b.op("Tanh", b.op("MatMul", x, weight)))
    b.op("Identity", x, out="hidden")
    b.save(path, [("x", T.FLOAT, ["tokens", width])], [("hidden", T.FLOAT, ["tokens", width])])


def traced_decoder(path: Path, layers: int = 22, width: int = 64, seq: int = 128) -> None:
    """A tracer's export: the logits plus two dangling outputs a layer, and a -inf causal mask."""
    b = Builder()
    outputs = [("logits", T.FLOAT, [seq, 100])]
    x = "x"
    for layer in range(layers):
        q, k, v = (b.op("MatMul", x, b.normal(width, width, scale=0.05)) for _ in range(3))
        scores = b.op("MatMul", q, b.op("Transpose", k))
        everywhere = b.op("Expand", b.const(True, "bool"), b.const([seq, seq], "int64"))
        masked = b.op("Where", b.op("Trilu", everywhere, upper=0), scores, b.const(-np.inf))
        x = b.op("Add", x, b.op("MatMul", b.op("Softmax", masked), v))
        for name, value in (("k", k), ("v", v)):
            leaf = b.op("Neg", b.op("MatMul", value, b.normal(width, width)), out=f"{name}{layer}")
            outputs.append((leaf, T.FLOAT, [seq, width]))
    b.op("MatMul", x, b.normal(width, 100, scale=0.05), out="logits")
    b.save(path, [("x", T.FLOAT, [seq, width])], outputs)


def merged_dims(path: Path) -> None:
    """Reshape([-1, d]) merges three symbolic dims, so sizes after it are products of symbols."""
    b = Builder()
    rows = b.op("Reshape", "x", b.const([-1, 64], "int64"))
    hidden = b.op("Relu", b.op("MatMul", rows, b.normal(64, 1024, scale=0.1)))
    b.op("Reshape", b.op("MatMul", hidden, b.normal(1024, 64, scale=0.03)), b.op("Shape", "x"), out="y")
    shape = ("a", "b", "c", 64)
    b.save(path, [("x", T.FLOAT, shape)], [("y", T.FLOAT, shape)])


def folding_chain(path: Path, steps: int = 200, words: int = 400_000) -> None:
    """A string vocabulary, and a 16 MB embedding behind a chain of foldable steps.

    A folder that keeps the dead intermediate constants needs over 3 GB.
    """
    b = Builder()
    ids = b.op(
        "CategoryMapper",
        "words",
        domain="ai.onnx.ml",
        default_int64=0,
        cats_strings=[f"word{i}" for i in range(words)],
        cats_int64s=range(words),
    )
    table = b.normal(words, 10)
    for _ in range(steps // 2):
        table = b.op("Add", b.op("Mul", table, b.const(b.rng.uniform(0.99, 1.01))), b.normal(10, scale=0.01))
    b.op("Gather", table, ids, out="vectors")
    b.save(path, [("words", T.STRING, ["n"])], [("vectors", T.FLOAT, ["n", 10])], opset=9, ml=True)


def expand_norm_matmul(path: Path) -> None:
    """A class token expanded to a computed shape, normalized, times a weight broadcast by batch."""
    b = Builder()
    wanted = b.op(
        "Where",
        b.const([False, True, True], "bool"),
        b.const([1, 1, 1], "int64"),
        b.const([1, -1, -1], "int64"),
    )
    token = b.op("Expand", b.normal(1, 1, 288), wanted)
    summed = b.op("Add", token, b.op("Mul", b.normal(288), "update"))
    centred = b.op("Sub", summed, b.op("ReduceMean", summed, axes=[-1]))
    variance = b.op("ReduceMean", b.op("Pow", "x", b.const(2)), axes=[-1])
    normed = b.op("Div", centred, b.op("Sqrt", b.op("Add", variance, b.const(1e-6))))
    affine = b.op("Add", b.op("Mul", normed, b.normal(288)), b.normal(288))
    batch = b.op("Concat", b.op("Shape", "x", end=1), b.const([288, 1152], "int64"), axis=0)
    weight = b.op("Expand", b.normal(288, 1152, scale=0.05), batch)
    b.op("Add", b.normal(1152), b.op("MatMul", affine, weight), out="y")
    b.save(
        path,
        [("x", T.FLOAT, ["batch", "seq", 288]), ("update", T.FLOAT, [1, 1, 288])],
        [("y", T.FLOAT, ["batch", "seq", 1152])],
        opset=17,
    )


def long_chain(path: Path, nodes: int) -> None:
    """Residual blocks of ten nodes, three of them redundant: a graph for measuring growth."""
    b = Builder()
    x = "x"
    for _ in range(nodes // 10):
        h = b.op("MatMul", b.op("Transpose", b.op("Transpose", x)), b.normal(16, 16, scale=0.1))
        gated = b.op("Mul", b.op("Sigmoid", h), b.op("Add", b.op("Sigmoid", h), h))
        x = b.op("Tanh", b.op("Add", x, b.op("Add", gated, b.normal(16))))
    b.op("Identity", x, out="y")
    b.save(path, [("x", T.FLOAT, ["n", 16])], [("y", T.FLOAT, ["n", 16])])
