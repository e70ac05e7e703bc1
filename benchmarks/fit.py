"""The sizes that workloads are fitted into with `--fit`."""

from __future__ import annotations

from benchmarks.workloads import Workload

MIB = 1 << 20
SIZES = {"minilm": 40, "whisper_encoder": 36, "piper": 50, "resnet50": 36, "gpt2": 290, "int4_merged": 24}
ENCODERS = "distilbert_dynamo", "t5_encoder_dynamo", "dinov2_dynamo", "vit_legacy", "wav2vec2_legacy"


def size_to_fit(workload: Workload, original_mib: float) -> int:
    """Its own size in MiB, or else a share of what the original takes."""
    is_large = workload.path().stat().st_size > 250 * MIB
    return SIZES.get(workload.name) or min(int(original_mib / (13 if is_large else 7)), 80)
