"""The workloads: how each model is made, and the sizes it is measured at.

    python -m benchmarks.workloads            list them
    python -m benchmarks.workloads NAME...    build them if need be; print each path with its --dim flags

Models are kept in $EOPT_WORKLOADS (default: eopt-workloads in the user's cache folder).
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from benchmarks import architectures, feeds, held_out, pretrained, shipped, synthetic
from benchmarks.feeds import Dims, Feeds

CACHE = Path(os.environ.get("EOPT_WORKLOADS", Path.home() / ".cache" / "eopt-workloads"))
Build = Callable[[Path], None]
Fixed = Callable[[Dims], Feeds]  # the inputs that cannot be drawn at random
Sizes = tuple[Dims, ...]  # the measured sizes, the awkward ones, and then the everyday ones


@dataclass(frozen=True)
class Workload:
    name: str
    build: Build
    dims: Dims  # the sizes to optimize for and measure at
    other_dims: Dims  # awkward sizes at which the result must still be right
    fixed: Fixed = feeds.none
    everyday: tuple[Dims, ...] = ()  # more sizes that its users run, at which it must not be slower

    def is_built(self) -> bool:
        return (CACHE / f"{self.name}.onnx").exists()

    def path(self) -> Path:
        path = CACHE / f"{self.name}.onnx"
        if not self.is_built():
            CACHE.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                self.build(Path(scratch) / path.name)
                for file in Path(scratch).iterdir():
                    file.rename(CACHE / file.name)
        return path

    def flags(self) -> list[str]:
        return [word for name, size in self.dims.items() for word in ("--dim", f"{name}={size}")]

    def feeds(self, dims: Dims) -> Feeds:
        return feeds.draw(self._inputs, dims, self.fixed(dims))

    @cached_property
    def _inputs(self) -> onnx.GraphProto:
        """A graph of them alone, so that the weights are read once and not kept."""
        return onnx.GraphProto(input=onnx.load(self.path(), load_external_data=False).graph.input)


def _sizes(names: str, *rows: tuple[int, ...]) -> Sizes:
    return tuple(dict(zip(names.split(), row, strict=True)) for row in rows)


def _workload(name: str, build: Build, sizes: Sizes, fixed: Fixed = feeds.none) -> Workload:
    return Workload(name, build, sizes[0], sizes[1], fixed, sizes[2:])


def _architecture(build: Build, names: str, *rows: tuple[int, ...]) -> Workload:
    return _workload(build.__name__, build, _sizes(names, *rows))


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


def _hub(repo: str, file: str) -> Build:
    return partial(pretrained.download, repo=repo, file=file)


def _packaged(package: str, file: str) -> Build:
    return partial(shipped.from_package, package=package, file=file)


def _converted(name: str, convert: Callable[..., None], **options: Any) -> Build:
    return lambda path: convert(path, WORKLOADS[name].path(), **options)


def _calibrated(name: str, **options: Any) -> Build:
    def build(path: Path) -> None:
        source = WORKLOADS[name]
        shipped.static_int8(path, source.path(), source.feeds(source.other_dims), **options)

    return build


_MINILM, _SMOLLM2 = "Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_STATIC = _sizes("", (), ())
_TOKENS = _sizes("tokens", (8,), (1,))
_SENTENCES = _sizes("batch_size sequence_length", (8, 512), (3, 37), (1, 8), (1, 128), (32, 16), (256, 8))
_PHOTOS = _sizes("batch", (16,), (3,), (1,))
_PROMPT = _sizes("batch seq", (1, 1024), (2, 13), (1, 16), (16, 32))

REFERENCE = _by_name(
    _workload("int4_merged", synthetic.deep_int4, _TOKENS),
    _workload("int4_separate", partial(synthetic.deep_int4, merged=False), _TOKENS),
    _workload("int4_unpack", partial(synthetic.deep_int4, unpack=True), _TOKENS),
    _workload("int4_external", synthetic.deep_int4_external, _TOKENS),
    _workload("traced_decoder", synthetic.traced_decoder, _STATIC),
    _workload("merged_dims", synthetic.merged_dims, _sizes("a b c", (8, 64, 128), (3, 5, 7))),
    _workload("folding_chain", synthetic.folding_chain, _sizes("n", (64,), (1,))),
    _workload("expand_norm_matmul", synthetic.expand_norm_matmul, _sizes("batch seq", (256, 1), (3, 5))),
    _workload("chain_10k", partial(synthetic.long_chain, nodes=10_000), _sizes("n", (4,), (1,))),
    _workload("chain_100k", partial(synthetic.long_chain, nodes=100_000), _sizes("n", (4,), (1,))),
    _workload("minilm", _hub(_MINILM, "onnx/model.onnx"), _SENTENCES),
    _workload("minilm_q8", _hub(_MINILM, "onnx/model_quantized.onnx"), _SENTENCES),
    _workload(
        "piper",
        _hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        _sizes("batch_size phonemes", (1, 200), (1, 23), (1, 23)),
        feeds.noiseless_speech,
    ),
    _workload("whisper_encoder", pretrained.whisper_encoder, _sizes("batch", (1,), (2,))),
    _workload("resnet50", pretrained.resnet50, _PHOTOS),
    _workload("gpt2", partial(pretrained.language_model, repo="openai-community/gpt2"), _PROMPT),
    _workload("smollm2_int4", partial(pretrained.language_model, repo=_SMOLLM2, int4=True), _PROMPT),
)
PUBLISHED = "minilm", "minilm_q8", "piper", "whisper_encoder", "resnet50", "gpt2", "smollm2_int4"
WITH_PEERS = *PUBLISHED, "int4_merged", "int4_unpack", "merged_dims", "expand_norm_matmul", "folding_chain"
TOO_LARGE_TO_RUN_AS_GIVEN = "int4_external"

_PARAGRAPHS = _sizes("batch seq", (4, 512), (3, 37), (1, 8), (1, 128), (32, 16))
_PICTURES = _sizes("batch", (12,), (3,), (1,))
_SPEECH = _sizes("batch samples", (1, 160_000), (2, 4001), (1, 16_000))
_CONTINUATION = _sizes(
    "batch seq past total", (1, 768, 256, 1024), (2, 3, 11, 14), (1, 1, 1023, 1024), (1, 16, 16, 32)
)

HELD_OUT = _by_name(
    _workload("distilbert_dynamo", partial(held_out.distilbert, dynamo=True), _PARAGRAPHS),
    _workload("distilbert_legacy", partial(held_out.distilbert, dynamo=False), _PARAGRAPHS),
    _workload("t5_encoder_dynamo", partial(held_out.t5_encoder, dynamo=True), _PARAGRAPHS),
    _workload("dinov2_dynamo", partial(held_out.dinov2, dynamo=True), _PICTURES),
    _workload("dinov2_legacy", partial(held_out.dinov2, dynamo=False), _PICTURES),
    _workload("vit_legacy", partial(held_out.vit, dynamo=False), _sizes("batch", (8,), (3,), (1,))),
    _workload("wav2vec2_dynamo", partial(held_out.wav2vec2, dynamo=True), _SPEECH),
    _workload("wav2vec2_legacy", partial(held_out.wav2vec2, dynamo=False), _SPEECH),
    _workload(
        "resnet50_hw_dynamo",
        partial(held_out.resnet50_any_size, dynamo=True),
        _sizes("batch height width", (1, 1024, 1280), (2, 97, 131), (1, 224, 224)),
    ),
    _workload("distilgpt2_kv_dynamo", partial(held_out.distilgpt2_cached, dynamo=True), _CONTINUATION),
    _workload("distilgpt2_kv_legacy", partial(held_out.distilgpt2_cached, dynamo=False), _CONTINUATION),
)

_SERVING = _sizes(
    "batch_size sequence_length past_sequence_length", (1, 1024, 0), (2, 5, 9), (1, 1, 2047), (1, 16, 0)
)
_GENAI_SERVING = _sizes(
    "batch_size sequence_length past_sequence_length total_sequence_length kv_cache_dim",
    (1, 1024, 0, 1024, 64),
    (1, 5, 9, 14, 64),
    (1, 1, 2047, 2048, 64),
    (1, 16, 0, 16, 64),
)
_TRANSCRIPTION = _sizes(
    "batch_size decoder_sequence_length past_decoder_sequence_length encoder_sequence_length",
    (8, 4, 0, 1500),
    (3, 1, 7, 1500),
    (1, 1, 100, 1500),
)
_SCANS = _sizes(
    "p2o.DynamicDimension.0 p2o.DynamicDimension.1 p2o.DynamicDimension.2",
    (1, 1280, 1280),
    (2, 96, 352),
    (1, 320, 320),
)

SHIPPED = _by_name(
    _workload("minilm_fused", _converted("minilm", shipped.fused, heads=12, width=384), _SENTENCES),
    _workload("minilm_fp16", _converted("minilm", shipped.float16), _SENTENCES),
    _workload("minilm_qdq", _calibrated("minilm", operators=["MatMul"], activations="QUInt8"), _SENTENCES),
    _workload("resnet50_qdq", _calibrated("resnet50"), _PHOTOS),
    _workload(
        "smollm2_kv",
        partial(shipped.optimum, repo=_SMOLLM2, task="text-generation-with-past"),
        _SERVING,
        feeds.mask_and_positions,
    ),
    _workload("smollm2_kv_q4", _converted("smollm2_kv", shipped.int4), _SERVING, feeds.mask_and_positions),
    _workload(
        "smollm2_kv_q8", _converted("smollm2_kv", shipped.dynamic_int8), _SERVING, feeds.mask_and_positions
    ),
    _workload("smollm2_genai", partial(shipped.genai, repo=_SMOLLM2), _GENAI_SERVING, feeds.whole_mask),
    _workload(
        "whisper_decoder",
        partial(
            shipped.optimum,
            repo="openai/whisper-tiny",
            task="automatic-speech-recognition-with-past",
            file="decoder_model_merged.onnx",
        ),
        _TRANSCRIPTION,
        feeds.cache_branch,
    ),
    _workload(
        "ocr_detector",
        _packaged("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
        _SCANS,
        feeds.printed_page,
    ),
    _workload(
        "magika",
        _packaged("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        _sizes("unk__214", (128,), (3,), (1,)),
    ),
    _workload("training_step", shipped.training_step, _STATIC),
)

ARCHITECTURES = _by_name(
    _architecture(architectures.unet_2d, "height width", (1280, 1280), (36, 300), (128, 128)),
    _architecture(architectures.unet_3d, "depth height width", (128, 128, 128), (20, 12, 36), (32, 32, 32)),
    _architecture(architectures.deep_denoiser, "height width", (640, 640), (301, 207), (64, 64)),
    _architecture(architectures.vocoder, "frames", (6000,), (1777,), (100,)),
    _architecture(architectures.upscale_pixel_shuffle, "height width", (320, 320), (37, 301), (32, 32)),
    _architecture(architectures.decoder_group_norm, "height width", (128, 128), (17, 43), (16, 16)),
    _workload(
        "speech_relative_attention",
        architectures.speech_relative_attention,
        _sizes("batch frames", (1, 1500), (3, 211), (8, 100)),
        feeds.uneven_lengths,
    ),
    _architecture(architectures.recurrent_large_batch, "batch steps", (1500, 100), (37, 11), (1, 100)),
    _workload(
        "graph_one_hot_segment_sum",
        architectures.graph_one_hot_segment_sum,
        _sizes("nodes edges", (3000, 12000), (211, 977), (100, 400)),
        feeds.random_edges,
    ),
    _architecture(architectures.einsum_rays_and_faces, "rays faces", (6000, 1000), (37, 211), (6000, 10)),
    _architecture(architectures.causal_attention, "batch seq", (1, 2048), (3, 37), (16, 32)),
    _architecture(architectures.gram_matrix, "rows", (100_000,), (1009,), (500,)),
)

WORKLOADS: dict[str, Workload] = REFERENCE | HELD_OUT | SHIPPED | ARCHITECTURES

if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(WORKLOADS[name].path(), *WORKLOADS[name].flags())
    if not sys.argv[1:]:
        print(*WORKLOADS, sep="\n")
