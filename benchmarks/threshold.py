"""CSE with a 64 MB guard, against the cost model: `python -m benchmarks.threshold`.

Measured with ONNX Runtime's arena and optimizations off, like a compiler that runs what it is given.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

import eopt
from benchmarks import synthetic
from eopt.executor.measure.runs import measure

GUARD_BYTES = 64_000_000
COLUMNS = "model", "policy", "working MiB", "seconds"


def guarded_cse(model: onnx.ModelProto) -> onnx.ModelProto:
    """Merges equal nodes, unless their result is larger than the guard. Shapes must be static."""
    model = onnx.shape_inference.infer_shapes(model)
    types = {value.name: value.type.tensor_type for value in model.graph.value_info}
    first: dict[tuple[object, ...], str] = {}
    same: dict[str, str] = {}
    for node in list(model.graph.node):
        node.input[:] = [same.get(name, name) for name in node.input]
        key = node.op_type, *node.input, *(attribute.SerializeToString() for attribute in node.attribute)
        twin, tensor = first.setdefault(key, node.output[0]), types.get(node.output[0])
        if twin != node.output[0] and tensor and _bytes(tensor) <= GUARD_BYTES:
            same[node.output[0]] = twin
            model.graph.node.remove(node)
    return model


def _bytes(tensor: onnx.TypeProto.Tensor) -> int:
    width = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
    return width * math.prod(dim.dim_value for dim in tensor.shape.dim)


def doubled_product(path: Path, rows: int = 8192, width: int = 4096) -> None:
    """One costly 128 MiB product, written twice, whose copies meet at once."""
    b = synthetic.Builder()
    weight = b.normal(1024, width, scale=0.03)
    gated = b.op("Mul", b.op("MatMul", "x", weight), b.op("Sigmoid", b.op("MatMul", "x", weight)))
    b.op("ReduceSum", gated, b.const([1], "int64"), out="y")
    b.save(path, [("x", TensorProto.FLOAT, [rows, 1024])], [("y", TensorProto.FLOAT, [rows, 1])])


_MODELS: dict[str, tuple[Callable[[Path], None], dict[str, np.ndarray]]] = {
    "52 cheap 16 MiB weights, each used twice, far apart": (
        partial(synthetic.deep_int4, merged=False),
        {"ids": np.arange(8)},
    ),
    "one costly 128 MiB product, used twice at once": (
        doubled_product,
        {"x": np.ones((8192, 1024), "float32")},
    ),
}


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        source, guarded, costed = (Path(folder, f"{name}.onnx") for name in ("source", "guarded", "costed"))
        for title, (build, feeds) in _MODELS.items():
            build(source)
            onnx.save(guarded_cse(onnx.load(source)), guarded)
            shapes = {name: value.shape for name, value in feeds.items()}
            eopt.optimize_file(source, costed, input_shapes=shapes, skip="tile")
            for policy, path in (("64 MB guard", guarded), ("cost model, no tiling", costed)):
                run = measure(path, feeds, settings="plain")
                yield [title, policy, f"{run.working_bytes / 2**20:.0f}", f"{run.seconds:.2f}"]


if __name__ == "__main__":
    for row in (COLUMNS, *rows()):
        print(*row, sep=" | ", flush=True)
