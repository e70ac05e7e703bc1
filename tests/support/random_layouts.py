"""Random networks as TensorFlow exports them: channels last, with Transposes around every layer."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 4
_FIRST, _LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class ChannelsLast:
    """Each block keeps the shape `[n, h, w, WIDTH]`, and needs no Transpose if it runs channels first."""

    def __init__(self, seed: int, opset: int) -> None:
        self.random, self.opset = np.random.default_rng(seed), opset
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def model(self, depth: int) -> onnx.ModelProto:
        blocks = [getattr(self, name) for name in dir(self) if name.startswith("block_")]
        x = self.conv("x")
        for _ in range(depth):
            x = self.op("Tanh", blocks[self.random.integers(len(blocks))](x))
        return self.ending_in(x)

    def ending_in(self, last: str) -> onnx.ModelProto:
        self.nodes.append(helper.make_node("Identity", [self.conv(last)], ["y"]))
        x, y = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", "h", "w", WIDTH]) for name in "xy"
        )
        graph = helper.make_graph(self.nodes, "g", [x], [y], self.weights)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", self.opset)])

    def op(self, kind: str, *operands: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(kind, operands, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: object, dtype: str = "int64") -> str:
        self.weights.append(numpy_helper.from_array(np.array(value, dtype), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.uniform(-0.4, 0.4, shape), "float32")

    def wrapped(self, kind: str, x: str, *others: str, **attributes: object) -> str:
        inner = self.op(kind, self.op("Transpose", x, perm=_FIRST), *others, **attributes)
        return self.op("Transpose", inner, perm=_LAST)

    def conv(self, x: str, channels: int = WIDTH, kernel: int = 1) -> str:
        return self.op(
            "Add", self.wrapped("Conv", x, self.weight(WIDTH, channels, kernel, kernel)), self.weight(WIDTH)
        )

    def reduced(self, kind: str, x: str, axes: list[int], keepdims: int = 1) -> str:
        if self.opset < 18:
            return self.op(kind, x, axes=axes, keepdims=keepdims)
        return self.op(kind, x, self.constant(axes), keepdims=keepdims)

    def block_residual(self, x: str) -> str:
        return self.op("Add", x, self.conv(self.op("Relu", self.conv(x))))

    def block_padded(self, x: str) -> str:
        mode = str(self.random.choice(["constant", "edge"]))
        return self.conv(self.op("Pad", x, self.constant([0, 2, 1, 0, 0, 0, 1, 0]), mode=mode), kernel=3)

    def block_dense(self, x: str) -> str:
        pooled = self.wrapped("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        return self.conv(self.op("Concat", x, pooled, self.conv(x), axis=-1), 3 * WIDTH)

    def block_split(self, x: str) -> str:
        halves = [f"t{len(self.nodes)}{side}" for side in "ab"]
        self.nodes.append(helper.make_node("Split", [x, self.constant([1, WIDTH - 1])], halves, axis=3))
        return self.conv(self.op("Concat", self.conv(halves[1], WIDTH - 1), halves[0], axis=3), WIDTH + 1)

    def block_resized(self, x: str) -> str:
        scales = self.constant([1, 2, 2, 1], "float32")
        larger = self.op("Resize", x, "", scales, mode=str(self.random.choice(["nearest", "linear"])))
        steps = map(self.constant, ([0, 0], [2**62] * 2, [1, 2], [2, 2]))
        return self.op("Add", x, self.op("Slice", self.conv(larger), *steps))

    def block_channel_gate(self, x: str) -> str:
        if self.random.integers(2):
            mean = self.reduced("ReduceMean", x, [1, 2])
        else:
            mean = self.op(
                "Reshape", self.reduced("ReduceMean", x, [1, 2], 0), self.constant([-1, 1, 1, WIDTH])
            )
        return self.op("Mul", x, self.op("Sigmoid", self.conv(mean)))

    def block_spatial_gate(self, x: str) -> str:
        both = [self.reduced(kind, x, [3]) for kind in ("ReduceMean", "ReduceMax")]
        return self.op("Mul", x, self.op("Softmax", self.conv(self.op("Concat", *both, axis=3), 2), axis=-1))

    def block_normalized(self, x: str) -> str:
        variance = self.constant(self.random.uniform(0.5, 2, WIDTH), "float32")
        normal = self.wrapped(
            "BatchNormalization", self.conv(x), *(self.weight(WIDTH) for _ in range(3)), variance
        )
        return self.op("PRelu", normal, self.weight(1, 1, WIDTH))

    def block_arithmetic(self, x: str) -> str:
        scaled = self.op("Sub", self.weight(WIDTH), self.op("Mul", self.weight(1, 1, 1, WIDTH), x))
        return self.op("Where", self.op("Less", x, scaled), self.op("Min", x, scaled), scaled)
