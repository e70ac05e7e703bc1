"""The tables of docs/benchmarks.md and the README, as views of the records. Each is named for its marker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks import fit, prediction, threshold, work_model
from benchmarks.footprint import format_ratios
from benchmarks.measurements import MEMORY, TIMES
from benchmarks.peers import EOPT, ORIGINAL, PEERS, SCRIPTS, Invocation
from benchmarks.records import FAILURE, WRITTEN, Record, WorkloadRecords
from benchmarks.workloads import (
    ARCHITECTURES,
    HELD_OUT,
    PUBLISHED,
    REFERENCE,
    SHIPPED,
    TOO_LARGE_TO_RUN_AS_GIVEN,
    WITH_PEERS,
    WORKLOADS,
)

Rows = Iterator[Sequence[str]]
MISSING = "–"
NOTABLE_ERROR = 1e-4
_QUALITY = "error", "time, 1 thread", "time, 2 threads"
_EXTERNAL = Invocation(flags=("--external-data",))
_LEADING = *PUBLISHED, "int4_merged", "int4_unpack", *SHIPPED, *ARCHITECTURES
_HEADLINES = {
    "int4_merged": ("A 52-layer INT4 decoder", "8 tokens"),
    "minilm": ("all-MiniLM-L6-v2", "8 × 512 tokens"),
    "whisper_encoder": ("Whisper tiny's encoder", "30 s of audio"),
    "resnet50": ("ResNet-50", "16 images"),
    "gpt2": ("GPT-2, whose logits alone take 196", "1,024 tokens"),
}
_SLICE = "--slice", "logits[:, -1:]"
_SHIPPED_FLAGS: Mapping[str, Sequence[tuple[str, ...]]] = {
    **dict.fromkeys(("smollm2_genai", "smollm2_kv_q4", "smollm2_kv_q8"), (_SLICE,)),
    "smollm2_kv": (_SLICE, (*_SLICE, "--fit", "130MiB")),
    "whisper_decoder": (_SLICE, ()),
    **dict.fromkeys(("minilm_fused", "minilm_fp16", "minilm_qdq", "resnet50_qdq", "causal_attention"), ((),)),
}
_ABLATIONS = {
    "default": EOPT,
    "no recomputation": Invocation(flags=("--skip", "recompute")),
    "no tiling": Invocation(flags=("--skip", "tile")),
    "no pins": Invocation(flags=("--runtime", "plain")),
    "no pins or tiling": Invocation(flags=("--runtime", "plain", "--skip", "tile")),
    "`--cost flops`": Invocation(flags=("--cost", "flops")),
}
_WEIGHTS = {
    "default": EOPT,
    "no charge": Invocation(weights=("slowdown_charge = 0",)),
    "no charge, `work_weight` 2": Invocation(weights=("slowdown_charge = 0", "work_weight = 2")),
    "speed-ups in full": Invocation(weights=("speedup_share = 1",)),
}


@dataclass(frozen=True)
class PageTable:
    columns: Sequence[str]
    workloads: Sequence[str]  # the empty name stands for records that belong to no workload
    rows: Callable[[str, WorkloadRecords], Rows]


def _cell(record: Record, show: Callable[[Record], str]) -> str:
    return MISSING if not record else "failed" if FAILURE in record else show(record)


def _private(records: WorkloadRecords, how: Invocation) -> str:
    return _cell(records.get("memory", how), lambda memory: f"{memory['private']:.0f}")


def _error(records: WorkloadRecords, how: Invocation) -> str:
    return _cell(records.get("error", how), lambda found: f"{found['error']:.0e}" if found["error"] else "0")


def is_right(records: WorkloadRecords, how: Invocation) -> bool:
    return bool(records.get("error", how).get("error", 1) <= NOTABLE_ERROR)


def _private_and_notable_error(records: WorkloadRecords, how: Invocation) -> str:
    private, error = _private(records, how), _error(records, how)
    if "failed" in (private, error):
        return "failed"
    return private if private == MISSING or is_right(records, how) else f"{private} (error {error})"


def _quality(records: WorkloadRecords, how: Invocation) -> list[str]:
    times = (_cell(records.get(kind, how), lambda time: format_ratios(time["ratios"])) for kind in TIMES)
    return [_error(records, how), *times]


def _nodes(records: WorkloadRecords, how: Invocation) -> str:
    return _cell(records.get(WRITTEN, how), lambda model: str(model["nodes"]))


def _megabytes(records: WorkloadRecords, how: Invocation) -> str:
    return _cell(records.get(WRITTEN, how), lambda model: f"{model['bytes'] / 1e6:.1f} MB")


def _whole_process(name: str, records: WorkloadRecords) -> Rows:
    peers = [_private_and_notable_error(records, peer) for peer in PEERS]
    ours = [
        _private(records, how)
        for how in (EOPT, _EXTERNAL, Invocation(flags=_EXTERNAL.flags, with_dims=False))
    ]
    yield name, _private(records, ORIGINAL), *peers, *ours, *_quality(records, EOPT)


def _held_out(name: str, records: WorkloadRecords) -> Rows:
    nodes = f"{_nodes(records, ORIGINAL)} → {_nodes(records, EOPT)}"
    yield name, _private(records, ORIGINAL), _private(records, EOPT), *_quality(records, EOPT), nodes


def _synthetic(name: str, records: WorkloadRecords) -> Rows:
    runs = name != TOO_LARGE_TO_RUN_AS_GIVEN
    peers = [_private_and_notable_error(records, peer) if name in WITH_PEERS else "" for peer in PEERS]
    original, quality = (_private(records, ORIGINAL), _quality(records, EOPT)) if runs else ("", [""] * 3)
    nodes = f"{_nodes(records, ORIGINAL)} → {_nodes(records, EOPT)}"
    yield name, original, *peers, _private(records, EOPT), *quality, nodes


def _fitted(name: str, records: WorkloadRecords) -> tuple[Invocation, Record] | None:
    """The invocation with `--fit`, and the highest of its processes. Its size may follow the original's."""
    if "private" not in (original := records.get("memory", ORIGINAL)):
        return None
    how = Invocation(flags=("--fit", f"{fit.size_to_fit(WORKLOADS[name], original['private'])}MiB"))
    processes = [records.get(kind, how) for kind in MEMORY]
    return how, max(processes, key=lambda memory: memory.get("private", float("inf")))


def _fit(name: str, records: WorkloadRecords) -> Rows:
    if not (fitted := _fitted(name, records)):
        yield (name,)
        return
    how, highest = fitted
    yield (
        name,
        _private(records, ORIGINAL),
        how.flags[1].removesuffix("MiB"),
        _cell(highest, lambda memory: f"{memory['private']:.0f}"),
        _cell(records.get(WRITTEN, how), lambda model: f"{model['after']['private_bytes'] / fit.MIB:.0f}"),
        _cell(highest, lambda memory: f"{memory['peak']:.0f}"),
        *_quality(records, how),
        _cell(records.get("uncached", how), lambda added: f"{added['seconds']:+.2f} s"),
    )


def _headline(name: str, records: WorkloadRecords) -> Rows:
    fitted = _fitted(name, records)
    highest, time = (fitted[1], records.get(TIMES[0], fitted[0])) if fitted else ({}, {})
    memories = records.get("memory", ORIGINAL), records.get("memory", EOPT), highest
    cells = (_cell(memory, lambda found: f"{found['private']:,.0f}") for memory in memories)
    yield *_HEADLINES[name], *cells, _cell(time, lambda found: f"{found['ratios'][0]:.2f}×")


def _shipped(name: str, records: WorkloadRecords) -> Rows:
    for flags in _SHIPPED_FLAGS[name]:
        how = Invocation(flags=(*_EXTERNAL.flags, *flags))
        shown = " ".join(flag for flag in flags if flag != _SLICE[1])
        memory = _private(records, ORIGINAL), _private(records, how)
        yield name, shown and f"`{shown}`", *memory, *_quality(records, how)


def _memory_and_worst_time(records: WorkloadRecords, how: Invocation) -> str:
    worst = _cell(records.get(TIMES[0], how), lambda time: f"{max(time['ratios']):.2f}×")
    return f"{_private_and_notable_error(records, how)}, {worst}"


def _ablation(name: str, records: WorkloadRecords) -> Rows:
    yield name, *(_memory_and_worst_time(records, how) for how in _ABLATIONS.values())


def _slowdown_weights(name: str, records: WorkloadRecords) -> Rows:
    yield (
        name,
        *(f"{_memory_and_worst_time(records, h)}, {_megabytes(records, h)}" for h in _WEIGHTS.values()),
    )


def _size(name: str, records: WorkloadRecords) -> Rows:
    tools = ORIGINAL, Invocation(flags=("--cost", "size")), *PEERS
    yield name, *(f"{_nodes(records, how)}, {_megabytes(records, how)}" for how in tools)


def _optimizer(name: str, records: WorkloadRecords) -> Rows:
    race = records.get("race")
    runs = [race if FAILURE in race else race.get(how.tool, {}) for how in (EOPT, *PEERS)]
    ours, *peers = (
        _cell(run, lambda found: f"{found['seconds']:.1f} s, {found['mib']:.0f} MiB") for run in runs
    )
    yield name, ours, *(cell if name in WITH_PEERS else "" for cell in peers)


def _estimates(name: str, records: WorkloadRecords) -> Rows:
    time, written = records.get(TIMES[0], EOPT), records.get(WRITTEN, EOPT)
    yield (
        name,
        _cell(time, lambda found: f"{found['original_seconds']:.2f}"),
        _cell(written, lambda model: f"{model['before']['work'] / 1e9:.2f}"),
        _cell(time, lambda found: f"{found['ratios'][0]:.2f}×"),
        _cell(written, lambda model: f"{model['after']['work'] / model['before']['work']:.2f}×"),
    )


def _as_recorded(kind: str, name: str, records: WorkloadRecords) -> Rows:
    record = records.get(kind)
    yield from record.get("rows", [(name, _cell(record, str))])


TABLES = {
    "whole_process": PageTable(
        (
            "workload",
            "original",
            *SCRIPTS,
            "eopt",
            "with `--external-data`",
            "the same, no `--dim`",
            *_QUALITY,
        ),
        _LEADING,
        _whole_process,
    ),
    "headline": PageTable(
        ("Model", "Input", "Original", "As one file", "With `--fit`", "Time with `--fit`"),
        [*_HEADLINES],
        _headline,
    ),
    "fit": PageTable(
        ("workload", "original", "`--fit`", "private", "predicted", "peak", *_QUALITY, "uncached"),
        (*fit.SIZES, *fit.ENCODERS),
        _fit,
    ),
    "shipped": PageTable(("workload", "flags", "original", "eopt", *_QUALITY), [*_SHIPPED_FLAGS], _shipped),
    "held_out": PageTable(("workload", "original", "eopt", *_QUALITY, "nodes"), [*HELD_OUT], _held_out),
    "synthetic": PageTable(
        ("workload", "original", *SCRIPTS, "eopt", *_QUALITY, "nodes"),
        [name for name in REFERENCE if name not in _LEADING],
        _synthetic,
    ),
    "ablation": PageTable(
        ("workload", *_ABLATIONS), ("int4_merged", "int4_unpack", "minilm", "whisper_encoder"), _ablation
    ),
    "slowdown_weights": PageTable(
        ("workload", *_WEIGHTS),
        ("unet_2d", "deep_denoiser", "resnet50", "minilm", "minilm_fp16", "int4_unpack"),
        _slowdown_weights,
    ),
    "threshold": PageTable(threshold.COLUMNS, [""], partial(_as_recorded, "threshold")),
    "size": PageTable(("workload", "original", "eopt `--cost size`", *SCRIPTS), PUBLISHED, _size),
    "optimizer": PageTable(("workload", "eopt", *SCRIPTS), [*REFERENCE], _optimizer),
    "work_model": PageTable(work_model.COLUMNS, [""], partial(_as_recorded, "work_model")),
    "estimates": PageTable(
        ("workload", "the original's seconds", "estimated", "the result's time", "estimated"),
        (*PUBLISHED, "int4_merged"),
        _estimates,
    ),
    "prediction": PageTable(prediction.COLUMNS, prediction.RUNNABLE, partial(_as_recorded, "prediction")),
}
