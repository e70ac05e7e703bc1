"""Measures results in other back ends, beside the originals, and rewrites the tables of docs/backends.md.

The flags and the cost files are read from that page, so it says what was measured.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from benchmarks.backends import runners
from benchmarks.backends.runners import BackEndRun, Runner
from benchmarks.feeds import Feeds
from benchmarks.footprint import session
from benchmarks.page import BLOCK, ROOT
from benchmarks.records import machine
from benchmarks.workloads import WORKLOADS, Workload

PAGE = ROOT / "docs" / "backends.md"
MODELS = "merged_dims", "minilm", "whisper_encoder", "resnet50"


@dataclass(frozen=True)
class BackEnd:
    runner: Runner
    packages: Sequence[str]
    measures: Sequence[str] = ("Private MiB", "Peak MiB")


BACK_ENDS = {
    "web": BackEnd(runners.in_web, runners.WEB, ["Heap MiB"]),
    "openvino": BackEnd(runners.in_openvino, runners.OPENVINO),
    "tract": BackEnd(runners.in_tract, runners.TRACT),
    "iree": BackEnd(runners.in_iree, runners.IREE),
}
TABLES = "unrolled", *BACK_ENDS


def flags_for(name: str, text: str) -> list[str]:
    """Those after the input's shape, in the page's command that writes `NAME.onnx`."""
    [flags] = re.findall(rf"^eopt extract \S+ -o {name}\.onnx --input-shape \S+ (.*)", text, re.MULTILINE)
    return shlex.split(flags)


def cost_files(text: str) -> dict[str, str]:
    return dict(re.findall(r"as `(\S+)`:\n\n```toml\n(.*?)```", text, re.DOTALL))


@dataclass(frozen=True)
class FixedWorkload:
    """A workload at its measured sizes. Its models are written to `folder`, each once."""

    workload: Workload
    folder: Path

    @cached_property
    def feeds(self) -> Feeds:
        return self.workload.feeds(self.workload.dims)

    @cached_property
    def wanted(self) -> Feeds:
        original = session(self.workload.path())
        names = [output.name for output in original.get_outputs()]
        return dict(zip(names, original.run(names, self.feeds), strict=True))

    @cached_property
    def original(self) -> Path:
        model = onnx.load(self.workload.path())
        for value in model.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, self.feeds[value.name].shape, strict=True):
                dim.dim_value = size
        onnx.save(model, path := self.folder / f"{self.workload.name}.onnx")
        return path

    def optimized(self, flags: Sequence[str]) -> Path:
        path = self.folder / f"{self.workload.name}_{re.sub(r'[^a-z0-9]+', '_', ' '.join(flags))}.onnx"
        if not path.exists():
            shapes = (f"--input-shape={name}:{','.join(map(str, x.shape))}" for name, x in self.feeds.items())
            command = [
                f"{Path(sys.executable).parent}/eopt",
                "extract",
                f"{self.workload.path()}",
                f"-o{path}",
            ]
            command += [f"--stats={path.with_suffix('.json')}", *shapes, *flags]
            done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
            if done.returncode:
                sys.exit(done.stderr)
        return path

    def run_in(self, back_end: BackEnd, model: Path) -> BackEndRun | None:
        try:
            return runners.measure(back_end.runner, model, self.feeds, self.wanted)
        except (RuntimeError, subprocess.SubprocessError) as problem:
            print(problem, file=sys.stderr)
            return None


def _figures(run: BackEndRun | None, back_end: BackEnd) -> list[str]:
    if run is None:
        return ["fails"] * (len(back_end.measures) + 2)
    return [*(f"{size:.0f}" for size in run.mib), f"{run.seconds:.2f}", f"{run.error:.0e}"]


def _rows(back_end: BackEnd, flags: Sequence[str], models: Sequence[FixedWorkload]) -> Iterator[list[str]]:
    header = ["Model", *back_end.measures, "Seconds", "Error", f"{back_end.measures[0]} without the flags"]
    yield from (header, ["---"] * len(header))
    for model in models:
        paths = model.original, model.optimized(flags), model.optimized([])
        before, after, unflagged = (_figures(model.run_in(back_end, path), back_end) for path in paths)
        yield [f"`{model.workload.name}`", *map(" → ".join, zip(before, after, strict=True)), unflagged[0]]


def _planned_rows(flags: Sequence[str], models: Sequence[FixedWorkload]) -> Iterator[list[str]]:
    yield from (["Model", "Planned peak, MiB", "Nodes", "Seconds to plan"], ["---"] * 4)
    for model in models:
        stats = json.loads(model.optimized(flags).with_suffix(".json").read_bytes())
        both = stats["before"], stats["after"]
        peaks = " → ".join(f"{usage['peak_bytes'] / 2**20:.1f}" for usage in both)
        nodes = " → ".join(f"{usage['nodes']:,}" for usage in both)
        yield [f"`{model.workload.name}`", peaks, nodes, f"{stats['stages']['plan']['seconds']:.0f}"]


def measure_table(name: str, models: Sequence[FixedWorkload]) -> str:
    flags, back_end = flags_for(name, PAGE.read_text(encoding="utf-8")), BACK_ENDS.get(name)
    lines = [f"With `{back_end.packages[0]}`:", ""] if back_end else []
    print(name, flush=True)
    for row in _rows(back_end, flags, models) if back_end else _planned_rows(flags, models):
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    return "\n".join(lines)


def rewrite(blocks: dict[str, str]) -> None:
    def renewed(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end -->" if found[1] in blocks else found[0]

    PAGE.write_text(BLOCK.sub(renewed, PAGE.read_text(encoding="utf-8")), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="these tables")
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        for file, text in cost_files(PAGE.read_text(encoding="utf-8")).items():
            Path(scratch, file).write_text(text, encoding="utf-8")
        models = [FixedWorkload(WORKLOADS[name], Path(scratch)) for name in MODELS]
        for name in names:
            rewrite({name: measure_table(name, models), "setup": f"Measured on {machine()}."})


if __name__ == "__main__":
    main()
