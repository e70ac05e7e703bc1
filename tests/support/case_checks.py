"""Optimizes one of the small traps in cases/ and compares it with the original.

Comment lines steer a case: `# feeds: {...}` and `# dims: {...}` give inputs and sizes (one run
a line), `# options: {...}` are keywords for eopt.optimize, `# max_bytes: N` bounds the result's
size under every cost but flops, and `# max_nodes: N` its nodes under the size cost.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.onnxtxt"))
COSTS = "memory", "flops", "size"


def notes(text: str, key: str) -> list:
    return [json.loads(value) for value in re.findall(rf"^# {key}: (.*)$", text, re.MULTILINE)]


def model_of(text: str, opset: int = 21, **weights: np.ndarray) -> onnx.ModelProto:
    imports = f'"" : {opset}' + "".join(f', "{d}" : 1' for d in ("local", "com.microsoft") if f"{d}." in text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


def session(model: onnx.ModelProto, *, defaults: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    if not defaults:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def as_loaded(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """What the runtime makes of it at default settings."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "loaded.onnx"), 4
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "loaded.onnx")


def loads_at_defaults(model: onnx.ModelProto) -> bool:
    try:
        session(model, defaults=True)
    except Exception:
        return False
    return True


def feeds(model: onnx.ModelProto, text: str) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    types = {value.name: value.type.tensor_type for value in model.graph.input}
    dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(t.elem_type) for name, t in types.items()}
    defaults = {tensor.name for tensor in model.graph.initializer} & set(types)

    def size(dim: onnx.TensorShapeProto.Dimension, dims: dict[str, int]) -> int:
        if dim.HasField("dim_value"):
            return dim.dim_value
        fresh = int(rng.integers(2, 6))
        return dims.setdefault(dim.dim_param, fresh) if dim.dim_param else fresh

    def draw(name: str, dims: dict[str, int]) -> np.ndarray:
        shape, kind = [size(dim, dims) for dim in types[name].shape.dim], dtypes[name].kind
        values = (
            rng.standard_normal(shape) if kind == "f" else rng.integers(0, 2 if kind == "b" else 3, shape)
        )
        return np.asarray(values).astype(dtypes[name])

    for given in notes(text, "feeds") or [{}] * 3:
        for dims in notes(text, "dims") or [{}]:
            feed = {name: draw(name, dims) for name in types if name not in defaults | set(given)}
            feed |= {name: np.array(value, dtypes[name]) for name, value in given.items()}
            yield feed
    if defaults and model.ir_version >= 4:  # before IR 4 an initializer cannot be overridden
        yield feed | {name: draw(name, {}) for name in sorted(defaults)}


def interface(model: onnx.ModelProto, ir_version: int) -> tuple:
    hidden = {tensor.name for tensor in model.graph.initializer} if ir_version < 4 else set()
    return (
        [(v.name, v.type) for v in model.graph.input if v.name not in hidden],
        [v.name for v in model.graph.output],
        model.doc_string,
        model.domain,
        model.model_version,
        model.graph.name,
    )


def check(text: str, optimize: Callable[..., onnx.ModelProto], cost: str) -> None:
    old = onnx.parser.parse_model(text)
    options = (notes(text, "options") or [{}])[0]
    new = optimize(onnx.parser.parse_model(text), cost=cost, **options)
    onnx.checker.check_model(new)
    assert interface(new, old.ir_version) == interface(old, old.ir_version), "the interface changed"
    assert all(entry in new.metadata_props for entry in old.metadata_props), "metadata was lost"
    for limit in notes(text, "max_nodes"):
        assert cost != "size" or len(new.graph.node) <= limit, f"{len(new.graph.node)} nodes are left"
    for limit in notes(text, "max_bytes"):
        assert cost == "flops" or new.ByteSize() <= limit, f"grew to {new.ByteSize()} bytes"
    assert loads_at_defaults(new) or not loads_at_defaults(old), "fails to load at default settings"
    before, after = session(old), session(new)
    for feed in feeds(old, text):
        for wanted, got in zip(before.run(None, feed), after.run(None, feed), strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)
