"""Height and time of buffer placement: `python -m benchmarks.placement FOLDER`.

FOLDER holds CSV files with the columns lower, upper and size, such as those of google/minimalloc.
Generated networks follow them, to show how time grows with size.
"""

import argparse
import csv
import itertools
import random
import statistics
import time
from pathlib import Path

from eopt.executor import place

Buffers = list[tuple[int, int, int]]


def network(count: int, seed: int = 0) -> Buffers:
    """Lifetimes like a network's: most tensors die at once, and some skip a few operators."""
    rng = random.Random(seed)
    sizes = [8, 512, 196_608, 196_608, 196_608, 786_432, 1_048_576]
    return [(t, t + rng.choice([2, 2, 2, 2, 3, 4, 12]), rng.choice(sizes)) for t in range(count)]


def live_bytes(buffers: Buffers) -> int:
    """The most bytes live at once. No placement is lower."""
    changes = sorted(change for start, end, size in buffers for change in ((start, size), (end, -size)))
    return max(itertools.accumulate(size for _, size in changes), default=0)


def height(buffers: Buffers, offsets: list[int]) -> int:
    return max(offset + size for (_, _, size), offset in zip(buffers, offsets, strict=True))


def _read(path: Path) -> Buffers:
    with path.open(newline="") as file:
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]


def _report(name: str, buffers: Buffers) -> int:
    started = time.perf_counter()
    offsets = place(buffers)
    seconds = time.perf_counter() - started
    top = height(buffers, offsets)
    print(
        f"{name:<12}{len(buffers):>8}{top:>12,}{top / live_bytes(buffers):>10.3f}{seconds:>9.2f}", flush=True
    )
    return top


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.csv"))
    if not paths:
        parser.error("the folder has no .csv file")
    print(f"{'problem':<12}{'buffers':>8}{'height':>12}{'× bound':>10}{'seconds':>9}")
    mean = statistics.mean(_report(path.stem, _read(path)) for path in paths)
    print(f"{'mean':<20}{mean:>12,.0f}")
    for count in (1_000, 10_000, 100_000):
        _report("network", network(count))


if __name__ == "__main__":
    main()
