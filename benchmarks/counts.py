"""Counts that do not depend on the machine, against those committed in counts.json.

python -m benchmarks.counts            print the changes; exit 1 if a count rose
python -m benchmarks.counts --update   accept them
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import eopt
from benchmarks import synthetic

BASELINE = Path(__file__).with_suffix(".json")
Counts = dict[str, dict[str, int]]

_INT4 = partial(synthetic.deep_int4, layers=6, width=512)
_MODELS: dict[str, tuple[Callable[[Path], None], dict[str, int]]] = {
    "int4_merged": (_INT4, {"tokens": 8}),
    "int4_unpack": (partial(_INT4, unpack=True), {"tokens": 8}),
    "traced_decoder": (partial(synthetic.traced_decoder, layers=4, seq=1024), {}),
    "merged_dims": (synthetic.merged_dims, {"a": 8, "b": 64, "c": 128}),
    "folding_chain": (partial(synthetic.folding_chain, steps=20, words=10_000), {"n": 64}),
    "expand_norm_matmul": (synthetic.expand_norm_matmul, {"batch": 256, "seq": 1}),
    "chain_1k": (partial(synthetic.long_chain, nodes=1000), {"n": 4}),
}


def current() -> Counts:
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, dims) in _MODELS.items():
            build(path := Path(folder, f"{name}.onnx"))
            stats = eopt.optimize_with_stats(path, dims=dims)[1]
            assert stats.after
            counts[name] = {
                "e-nodes": max(stats.egraph.sizes),
                "iterations": len(stats.egraph.sizes),
                "output nodes": stats.after.nodes,
                "planned peak": stats.after.peak_bytes,
            }
    return counts


def changes(old: Counts, new: Counts) -> Iterator[tuple[bool, str]]:
    """Each with whether it is a regression."""
    for model, counts in new.items():
        for what, count in counts.items():
            if (before := old.get(model, {}).get(what, 0)) != count:
                yield count > before, f"{model}: {what} {before} -> {count}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--update", action="store_true")
    update, new = parser.parse_args().update, current()
    found = list(changes(json.loads(BASELINE.read_text(encoding="utf-8")), new))
    for is_worse, change in found:
        print("worse " if is_worse else "better", change)
    print(f"{len(found)} counts differ from {BASELINE.name}")
    if update:
        BASELINE.write_text(json.dumps(new, indent=2) + "\n", encoding="utf-8")
    return int(not update and any(is_worse for is_worse, _ in found))


if __name__ == "__main__":
    raise SystemExit(main())
