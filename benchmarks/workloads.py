"""The reference workloads: how each model is made, and the sizes it is measured at.

    python -m benchmarks.workloads            list them
    python -m benchmarks.workloads NAME...    build them if need be; print each path with its --dim flags

Models are kept in $EOPT_WORKLOADS (default: eopt-workloads in the user's cache folder).
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import held_out, pretrained, synthetic

CACHE = Path(os.environ.get("EOPT_WORKLOADS", Path.home() / ".cache" / "eopt-workloads"))


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[Path], None]
    dims: dict[str, int]  # the sizes to optimize for and measure at
    other_dims: dict[str, int]  # awkward sizes at which the result must still be right
    fixed: Callable[[dict[str, int]], dict[str, np.ndarray]] = field(default=lambda dims: {})

    def path(self) -> Path:
        path = CACHE / f"{self.name}.onnx"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                self.build(Path(scratch) / path.name)
                for file in Path(scratch).iterdir():
                    file.rename(CACHE / file.name)
        return path

    def flags(self) -> list[str]:
        return [word for name, size in self.dims.items() for word in ("--dim", f"{name}={size}")]

    def feeds(self, dims: dict[str, int]) -> dict[str, np.ndarray]:
        graph = onnx.load(self.path(), load_external_data=False).graph
        rng = np.random.default_rng(0)
        return {value.name: _draw(value, dims, rng) for value in graph.input} | self.fixed(dims)


def _draw(value: onnx.ValueInfoProto, dims: dict[str, int], rng: np.random.Generator) -> np.ndarray:
    kind = value.type.tensor_type
    shape = [dims[d.dim_param] if d.dim_param else d.dim_value for d in kind.shape.dim]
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
    return rng.standard_normal(shape).astype("float32")


def _hub(repo: str, file: str) -> Callable[[Path], None]:
    return partial(pretrained.download, repo=repo, file=file)


def _noiseless_speech(dims: dict[str, int]) -> dict[str, np.ndarray]:
    return {
        "input_lengths": np.full(dims["batch_size"], dims["phonemes"]),
        "scales": np.array([0, 1, 0], "float32"),
    }


_MINILM = "Xenova/all-MiniLM-L6-v2"
_SENTENCES = {"batch_size": 8, "sequence_length": 512}, {"batch_size": 3, "sequence_length": 37}
_PROMPT = {"batch": 1, "seq": 1024}, {"batch": 2, "seq": 13}
_TOKENS = {"tokens": 8}, {"tokens": 1}

_REFERENCE = [
    Workload("int4_merged", synthetic.deep_int4, *_TOKENS),
    Workload("int4_separate", partial(synthetic.deep_int4, merged=False), *_TOKENS),
    Workload("int4_unpack", partial(synthetic.deep_int4, unpack=True), *_TOKENS),
    Workload("int4_external", synthetic.deep_int4_external, *_TOKENS),
    Workload("traced_decoder", synthetic.traced_decoder, {}, {}),
    Workload("merged_dims", synthetic.merged_dims, {"a": 8, "b": 64, "c": 128}, {"a": 3, "b": 5, "c": 7}),
    Workload("folding_chain", synthetic.folding_chain, {"n": 64}, {"n": 1}),
    Workload(
        "expand_norm_matmul", synthetic.expand_norm_matmul, {"batch": 256, "seq": 1}, {"batch": 3, "seq": 5}
    ),
    Workload("chain_10k", partial(synthetic.long_chain, nodes=10_000), {"n": 4}, {"n": 1}),
    Workload("chain_100k", partial(synthetic.long_chain, nodes=100_000), {"n": 4}, {"n": 1}),
    Workload("minilm", _hub(_MINILM, "onnx/model.onnx"), *_SENTENCES),
    Workload("minilm_q8", _hub(_MINILM, "onnx/model_quantized.onnx"), *_SENTENCES),
    Workload(
        "piper",
        _hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {"batch_size": 1, "phonemes": 200},
        {"batch_size": 1, "phonemes": 23},
        _noiseless_speech,
    ),
    Workload("whisper_encoder", pretrained.whisper_encoder, {"batch": 1}, {"batch": 2}),
    Workload("resnet50", pretrained.resnet50, {"batch": 16}, {"batch": 3}),
    Workload("gpt2", partial(pretrained.language_model, repo="openai-community/gpt2"), *_PROMPT),
    Workload(
        "smollm2_int4",
        partial(pretrained.language_model, repo="HuggingFaceTB/SmolLM2-135M-Instruct", int4=True),
        *_PROMPT,
    ),
]

_PARAGRAPHS = {"batch": 4, "seq": 512}, {"batch": 3, "seq": 37}
_PICTURES = {"batch": 12}, {"batch": 3}
_SPEECH = {"batch": 1, "samples": 160_000}, {"batch": 2, "samples": 4001}
_CONTINUATION = (
    {"batch": 1, "seq": 768, "past": 256, "total": 1024},
    {"batch": 2, "seq": 3, "past": 11, "total": 14},
)
_HELD_OUT = [
    Workload("distilbert_dynamo", partial(held_out.distilbert, dynamo=True), *_PARAGRAPHS),
    Workload("distilbert_legacy", partial(held_out.distilbert, dynamo=False), *_PARAGRAPHS),
    Workload("t5_encoder_dynamo", partial(held_out.t5_encoder, dynamo=True), *_PARAGRAPHS),
    Workload("dinov2_dynamo", partial(held_out.dinov2, dynamo=True), *_PICTURES),
    Workload("dinov2_legacy", partial(held_out.dinov2, dynamo=False), *_PICTURES),
    Workload("vit_legacy", partial(held_out.vit, dynamo=False), {"batch": 8}, {"batch": 3}),
    Workload("wav2vec2_dynamo", partial(held_out.wav2vec2, dynamo=True), *_SPEECH),
    Workload("wav2vec2_legacy", partial(held_out.wav2vec2, dynamo=False), *_SPEECH),
    Workload(
        "resnet50_hw_dynamo",
        partial(held_out.resnet50_any_size, dynamo=True),
        {"batch": 1, "height": 1024, "width": 1280},
        {"batch": 2, "height": 97, "width": 131},
    ),
    Workload("distilgpt2_kv_dynamo", partial(held_out.distilgpt2_cached, dynamo=True), *_CONTINUATION),
    Workload("distilgpt2_kv_legacy", partial(held_out.distilgpt2_cached, dynamo=False), *_CONTINUATION),
]

REFERENCE = {workload.name: workload for workload in _REFERENCE}
HELD_OUT = {workload.name: workload for workload in _HELD_OUT}
WORKLOADS = REFERENCE | HELD_OUT

if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(WORKLOADS[name].path(), *WORKLOADS[name].flags())
    if not sys.argv[1:]:
        print(*WORKLOADS, sep="\n")
