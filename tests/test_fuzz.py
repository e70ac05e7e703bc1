from collections import Counter

import fuzz
import pytest

BATCH = 40
EXTENTS = (
    "tiles at an extent of 0",
    "tiles at an extent of 1",
    "a Loop skipped",
    "one trip",
    "many trips and a ragged last one",
)


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_random_graphs_keep_their_results(first):
    seen = Counter()
    for seed in range(first, first + BATCH):
        print("seed", seed)
        seen.update(fuzz.check(seed))
    assert seen["tiled"] >= 0.3 * BATCH  # over many seeds it is nearly half
    assert seen["odd form"] and seen["newest opset"]
    assert all(seen[note] for note in EXTENTS), seen
    assert sum(count for note, count in seen.items() if note.startswith(fuzz.EXCUSED)) <= 0.1 * BATCH
