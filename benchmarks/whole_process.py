"""What eopt saves a whole process, and at what speed: `python -m benchmarks.whole_process [WORKLOAD...]`.

Memory is the private MiB of `benchmarks.footprint`. The error and the time ratios are those of the
result with `--dim` flags alone: at the measured sizes, and then at each everyday one.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks import peers
from benchmarks.footprint import THREADS, error_and_times, footprint, print_table
from benchmarks.workloads import ARCHITECTURES, WORKLOADS, Workload

COLUMNS = (
    "workload",
    "original",
    "eopt",
    "with `--external-data`",
    "the same, no `--dim`",
    "error",
    "time, 1 thread",
    "time, 2 threads",
)
_NAMES = (
    *("minilm", "minilm_q8", "piper", "whisper_encoder", "resnet50"),
    *("minilm_fused", "minilm_fp16", "minilm_qdq", "resnet50_qdq", "ocr_detector", "magika"),
    *ARCHITECTURES,
    *("training_step", "whisper_decoder", "int4_merged", "int4_unpack"),
    *("smollm2_genai", "smollm2_kv", "smollm2_kv_q4", "smollm2_kv_q8", "gpt2", "smollm2_int4"),
)
_MISSING = "–"


@contextmanager
def optimized(workload: Workload, *options: str, with_dims: bool = True) -> Iterator[Path | None]:
    """eopt's result, or None if eopt fails."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "optimized.onnx")
        run = peers.optimize("eopt", workload, target, *options, with_dims=with_dims)
        if not run.ok:
            print(f"eopt failed on {workload.name}: {run.log}", file=sys.stderr)
        yield target if run.ok else None


def _private(workload: Workload, path: Path | None) -> str:
    return f"{footprint(workload, path).private:.0f}" if path else "failed"


def _row(workload: Workload) -> list[str]:
    try:
        original = workload.path()
    except Exception as problem:  # exporters and downloads fail in many ways
        print(f"{workload.name} cannot be built: {type(problem).__name__}: {problem}", file=sys.stderr)
        return [workload.name, *[_MISSING] * (len(COLUMNS) - 1)]
    memory = [_private(workload, original)]
    with optimized(workload) as path:
        memory.append(_private(workload, path))
        quality = error_and_times(workload, path) if path else [_MISSING] * (1 + len(THREADS))
    for with_dims in (True, False):
        with optimized(workload, "--external-data", with_dims=with_dims) as path:
            memory.append(_private(workload, path))
    return [workload.name, *memory, *quality]


def rows(names: Sequence[str] = _NAMES) -> Iterator[list[str]]:
    return (_row(WORKLOADS[name]) for name in names)


if __name__ == "__main__":
    print_table(COLUMNS, rows, _NAMES)
