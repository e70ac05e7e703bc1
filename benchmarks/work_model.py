"""Fits the work model to this machine: `python -m benchmarks.work_model > machine.toml`.

Times single operators in ONNX Runtime on one thread, and prints the weights that explain the times
best as a cost file. Each operator's estimate under the default weights goes to standard error.
"""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx.parser
import onnxruntime as ort

from benchmarks.efforts import nanoseconds
from eopt.cost_models import CostModel, FlopsCost
from eopt.cost_models.meter import TRIP_NODES
from eopt.cost_models.operators import Load, load_of
from eopt.ir.graph import Op, TensorType
from eopt.ir.onnx.schemas import canonical

_WEIGHTS = "flops_per_ns", "bytes_per_ns", "uncached_traffic_charge", "ns_per_node"
_TRIPS = 5000
_REPEATS = 8  # independent copies of the node in one run, so that the call itself counts for little
_UNARY = "Relu", "Sqrt", "Sigmoid", "Tanh", "Exp", "Erf", "Log", "Sin", "Softmax", "Transpose"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Timing:
    label: str
    load: Load
    nanoseconds: float


def _nodes() -> Iterator[tuple[str, Shape, Sequence[Shape]]]:
    """Operators, with the shapes of their input and of their weights."""
    for shape in ((4, 4), (256, 256), (1024, 1024), (2048, 4096)):
        yield from ((kind, shape, []) for kind in _UNARY)
        yield from ((kind, shape, [shape[1:]]) for kind in ("Add", "Mul", "Div", "LayerNormalization"))
    for rows, width in itertools.product((1, 8, 64, 512), (64, 384, 2048)):
        yield "MatMul", (rows, width), [(width, width)]
    for channels, side, kernel in ((64, 56, 3), (256, 56, 1), (512, 14, 3)):
        yield "Conv", (1, channels, side, side), [(channels, channels, kernel, kernel)]


def _timed(kind: str, shape: Shape, weights: Sequence[Shape]) -> Timing:
    rng, copies = np.random.default_rng(0), range(_REPEATS)
    operands = "".join(f", w{index}" for index in range(len(weights)))
    given, results = (", ".join(f"{stem}{i}" for i in copies) for stem in (f"float{list(shape)} x", "y"))
    nodes = " ".join(f"y{i} = {kind}(x{i}{operands})" for i in copies)
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    model = onnx.parser.parse_model(f"{header} g ({given}) => ({results}) {{{nodes}}}")
    for index, sizes in enumerate(weights):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.random(sizes, "float32"), f"w{index}")
        )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for copy in copies:
        binding.bind_cpu_input(f"x{copy}", rng.random(shape, "float32"))
        binding.bind_output(f"y{copy}")
    fastest = math.inf
    for _ in range(7):
        began = time.perf_counter_ns()
        session.run_with_iobinding(binding)
        fastest = min(fastest, time.perf_counter_ns() - began)
    inputs = tuple(TensorType(onnx.TensorProto.FLOAT, sizes) for sizes in (shape, *weights))
    result = TensorType(onnx.TensorProto.FLOAT, tuple(binding.get_outputs()[0].shape()))
    return Timing(f"{kind}{list(shape)}", load_of(canonical(Op(kind)), inputs, (result,)), fastest / _REPEATS)


def timings() -> list[Timing]:
    return list(itertools.starmap(_timed, _nodes()))


def nodes_in_a_trip() -> float:
    """What a trip of a Loop takes beyond its nodes, in the time that one small node takes."""

    def trip(nodes: int) -> float:
        chain = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(nodes))
        model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 18]>
            g (float[4] v0) => (y) <int64 trips = {{{_TRIPS}}}> {{
                y = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, float[4] v{nodes}) {{
                    on = Identity(go) {chain} }}> }}""")
        return nanoseconds(model, {"v0": np.zeros(4, np.float32)}) / _TRIPS

    node = (trip(21) - (short := trip(1))) / 20
    return short / node - 2


def misses(cost: CostModel, measured: Sequence[Timing]) -> list[float]:
    """The factor by which each estimate is off, in either direction."""
    return [math.exp(abs(math.log(cost.work(timing.load) / timing.nanoseconds))) for timing in measured]


def fitted(measured: Sequence[Timing]) -> CostModel:
    """Least squares of the logarithms, by coordinate descent."""

    def loss(weights: Mapping[str, float]) -> float:
        return sum(math.log(miss) ** 2 for miss in misses(FlopsCost.model_validate(weights), measured))

    best = FlopsCost().model_dump(include=set(_WEIGHTS))
    for step, name in itertools.product([2] * 5 + [1.2] * 5 + [1.02] * 10, _WEIGHTS):
        best = min(({**best, name: best[name] * factor} for factor in (1, step, 1 / step)), key=loss)
    return FlopsCost.model_validate(best)


COLUMNS = "weights", *_WEIGHTS, "median error", "90th percentile"


def rows() -> Iterator[list[str]]:
    measured = timings()
    for label, cost in (("default", FlopsCost()), ("fitted", fitted(measured))):
        quantiles = np.quantile(misses(cost, measured), [0.5, 0.9])
        yield [label, *(f"{getattr(cost, name):.4g}" for name in _WEIGHTS), *(f"{q:.2f}×" for q in quantiles)]


if __name__ == "__main__":
    found = timings()
    for one in found:
        print(
            f"{one.label:32} estimated / measured {FlopsCost().work(one.load) / one.nanoseconds:.2f}",
            file=sys.stderr,
        )
    print(f"a Loop's trip takes {nodes_in_a_trip():.1f} nodes; estimated {TRIP_NODES}", file=sys.stderr)
    print("format_version = 1")
    for key, value in fitted(found).model_dump(include=set(_WEIGHTS)).items():
        print(f"{key} = {value:.1f}")
