"""Fits each record's `effort`: `python -m benchmarks.efforts [OPERATOR...]`.

Nodes that fit in the cache are timed against a large matrix product, so the figures hold for other machines
with the same kind of core. For a product, `effort` is that of one multiplication or addition.
"""

from __future__ import annotations

import itertools
import sys
import timeit
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto

from benchmarks.nodes import samples
from benchmarks.operators import why_unmeasured
from eopt.cost_models.operators import load_of
from eopt.executor.measure.child import session_options
from eopt.ir.constants import Array
from eopt.ir.graph import TensorType
from eopt.ir.ops.records import RECORDS

_BYTES = 1 << 20, 4 << 20
_NODES = 7
_TYPES = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8


def nanoseconds(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> float:
    """The fastest of a few runs, at default settings on one thread."""
    session = ort.InferenceSession(model.SerializeToString(), session_options(plain=False))
    return min(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=4)) * 1e9


def flops_per_ns() -> float:
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[1024, 1024] x) => (y) { y = MatMul(x, x) }'
    )
    return 2 * 1024**3 / nanoseconds(model, {"x": np.ones((1024, 1024), np.float32)})


def ratios(kind: str, dtype: int, speed: float) -> Iterator[tuple[float, float]]:
    """For a few nodes, the effort that was measured and the one that is predicted, for each element."""
    for sample in itertools.islice(samples(kind, dtype, *_BYTES), _NODES):
        graph, node = sample.graph, sample.graph.nodes[0]
        inputs, results = graph.types_of(node.inputs), graph.types_of(node.outputs)
        load = load_of(node.op, inputs, results)
        if dtype != TensorProto.FLOAT and all(tensor.dtype != dtype for tensor in inputs):
            return
        with suppress(Exception):  # the runtime's errors share no narrower base
            count = load.flops or results[0].elements
            yield nanoseconds(sample.model, sample.feeds) * speed / count, load.effort / count


if __name__ == "__main__":
    speed = flops_per_ns()
    print(f"{speed:.0f} FLOPs a nanosecond. Median effort by type: measured (predicted)")
    for kind in sys.argv[1:] or sorted(kind for kind in RECORDS if not why_unmeasured(kind)):
        found = {dtype: list(ratios(kind, dtype, speed)) for dtype in _TYPES}
        medians = {TensorType(dtype): np.median(some, axis=0) for dtype, some in found.items() if some}
        print(
            kind, *(f"{dtype} {m[0]:.3g} ({m[1]:.3g})" for dtype, m in medians.items()), sep="  ", flush=True
        )
