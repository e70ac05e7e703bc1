"""A graph builder for whole networks: operators as methods, and the usual layers with seeded weights."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto as T

from benchmarks.synthetic import Builder


class LayerBuilder(Builder):
    """`b.Mul(x, 0.5)` appends a node. An operand that is not a name becomes a constant."""

    def __init__(self, image_axes: int = 2) -> None:
        super().__init__()
        self.image_axes = image_axes
        self.inputs: list[tuple[str, int, list[int | str]]] = []

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        def append(*operands: ArrayLike, **attributes: Any) -> str:
            return self.op(op_type, *map(self._name, operands), **attributes)

        return append

    def _name(self, operand: ArrayLike) -> str:
        if isinstance(operand, str):
            return operand
        return self.const(operand, "float32" if np.asarray(operand).dtype.kind == "f" else "int64")

    def input(self, name: str, shape: list[int | str], kind: int = T.FLOAT) -> str:
        self.inputs.append((name, kind, shape))
        return name

    def weight(self, *shape: int, fan_in: float = 100) -> str:
        return self.const(self.rng.standard_normal(shape) / fan_in**0.5)

    def conv(self, x: str, ins: int, outs: int, kernel: int = 3, dilation: int = 1) -> str:
        """It keeps the image's size."""
        axes = self.image_axes
        weight = self.weight(outs, ins, *[kernel] * axes, fan_in=ins * kernel**axes)
        window = {"kernel_shape": [kernel] * axes, "pads": [kernel // 2 * dilation] * 2 * axes}
        return self.Conv(
            x, weight, self.weight(outs), strides=[1] * axes, dilations=[dilation] * axes, group=1, **window
        )

    def deconv(self, x: str, ins: int, outs: int, factor: int = 2) -> str:
        """A transposed convolution that enlarges the image."""
        kernel = [factor] * self.image_axes
        weight, bias = self.weight(ins, outs, *kernel, fan_in=ins), self.weight(outs)
        return self.ConvTranspose(
            x, weight, bias, kernel_shape=kernel, strides=kernel, pads=[0, 0] * len(kernel)
        )

    def upsample(self, x: str) -> str:
        nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.Resize(x, "", [1.0, 1.0, 2.0, 2.0], **nearest)

    def linear(self, x: str, ins: int, outs: int) -> str:
        return self.Add(self.MatMul(x, self.weight(ins, outs, fan_in=ins)), self.weight(outs))

    def size(self, x: str, axis: int) -> str:
        return self.Gather(self.Shape(x), [axis])

    def shape(self, *sizes: int | str) -> str:
        return self.Concat(*(size if isinstance(size, str) else [size] for size in sizes), axis=0)

    def finish(self, path: Path, output: str, rank: int, opset: int = 17) -> None:
        outputs = [(output, T.FLOAT, [None] * rank)]
        self.save(path, self.inputs, outputs, opset, ir_version=11 if opset > 22 else 9)
