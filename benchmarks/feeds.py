"""Inputs for the workloads: seeded draws, and the values that a model needs to make sense."""

from __future__ import annotations

import numpy as np
import onnx

Dims = dict[str, int]
Feeds = dict[str, np.ndarray]


def draw(graph: onnx.GraphProto, dims: Dims, fixed: Feeds) -> Feeds:
    """The fixed inputs, and a draw for each of the others."""
    rng = np.random.default_rng(0)
    return {value.name: _draw(value, dims, rng) for value in graph.input if value.name not in fixed} | fixed


def _draw(value: onnx.ValueInfoProto, dims: Dims, rng: np.random.Generator) -> np.ndarray:
    kind = value.type.tensor_type
    shape = [
        sum(dims[term] for term in dim.dim_param.split(" + ")) if dim.dim_param else dim.dim_value
        for dim in kind.shape.dim
    ]
    if kind.elem_type == onnx.TensorProto.STRING:
        return np.char.add("word", rng.integers(0, 1000, shape).astype(str))
    if value.name == "token_type_ids":
        return np.zeros(shape, "int64")
    if value.name == "attention_mask":
        mask = np.ones(shape, "int64")
        mask[-1, shape[1] - shape[1] // 8 :] = 0
        return mask
    if kind.elem_type == onnx.TensorProto.INT64:
        return rng.integers(1, 100, shape)
    if kind.elem_type == onnx.TensorProto.INT32:
        return rng.integers(32, 127, shape, "int32")  # printable characters
    return rng.standard_normal(shape).astype("float32")


def none(dims: Dims) -> Feeds:
    return {}


def noiseless_speech(dims: Dims) -> Feeds:
    return {
        "input_lengths": np.full(dims["batch_size"], dims["phonemes"]),
        "scales": np.array([0, 1, 0], "float32"),
    }


def whole_mask(dims: Dims) -> Feeds:
    total = dims["past_sequence_length"] + dims["sequence_length"]
    return {"attention_mask": np.ones((dims["batch_size"], total), "int64")}


def mask_and_positions(dims: Dims) -> Feeds:
    row = dims["past_sequence_length"] + np.arange(dims["sequence_length"])
    return whole_mask(dims) | {"position_ids": np.tile(row, (dims["batch_size"], 1))}


def cache_branch(dims: Dims) -> Feeds:
    return {"use_cache_branch": np.array([dims["past_decoder_sequence_length"] > 0])}


def uneven_lengths(dims: Dims) -> Feeds:
    return {"lengths": np.maximum(dims["frames"] - 3 * np.arange(dims["batch"]), 1)}


def random_edges(dims: Dims) -> Feeds:
    senders, receivers = np.random.default_rng(0).integers(0, dims["nodes"], (2, dims["edges"]))
    return {"senders": senders, "receivers": receivers}


def printed_page(dims: Dims) -> Feeds:
    """Speckled lines, which a text detector takes for print."""
    batch, height, width = dims.values()
    ink = (np.arange(height)[:, None] % 24 < 10) & (np.random.default_rng(0).random((height, width)) < 0.4)
    return {"x": np.tile(np.where(ink, -1, 1).astype("float32"), (batch, 3, 1, 1))}
