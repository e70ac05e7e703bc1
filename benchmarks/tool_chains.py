"""What eopt saves as the last step of a tool chain: `python -m benchmarks.tool_chains [WORKLOAD...]`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.footprint import error_and_times, footprint, print_table
from benchmarks.whole_process import optimized
from benchmarks.workloads import WORKLOADS

COLUMNS = "workload", "flags", "original", "eopt", "error", "time, 1 thread", "time, 2 threads"
_DECODERS = "smollm2_genai", "smollm2_kv_q4", "smollm2_kv_q8", "smollm2_kv", "whisper_decoder"
_NAMES = *_DECODERS, "minilm_fused", "minilm_fp16", "minilm_qdq", "resnet50_qdq", "causal_attention"
_SLICE = "--slice", "logits[:, -1:]"
_MORE_FLAGS: dict[str, list[tuple[str, ...]]] = {
    "smollm2_kv": [(*_SLICE, "--fit", "130MiB")],
    "whisper_decoder": [()],
}


def rows(names: Sequence[str] = _NAMES) -> Iterator[list[str]]:
    for workload in map(WORKLOADS.__getitem__, names):
        original = footprint(workload, workload.path()).private
        for flags in [_SLICE if workload.name in _DECODERS else (), *_MORE_FLAGS.get(workload.name, [])]:
            shown = " ".join(flag for flag in flags if flag != _SLICE[1])
            with optimized(workload, "--external-data", *flags) as path:
                if not path:
                    raise RuntimeError(f"eopt failed on {workload.name}")
                memory = (f"{mib:.0f}" for mib in (original, footprint(workload, path).private))
                quality = error_and_times(workload, path, last_token=_SLICE[0] in flags)
            yield [workload.name, shown and f"`{shown}`", *memory, *quality]


if __name__ == "__main__":
    print_table(COLUMNS, rows, _NAMES)
