import itertools
import random

import numpy as np
import pytest

from benchmarks.placement import height, live_bytes, network
from eopt.executor import place
from eopt.executor.arena import placement
from eopt.ir.errors import OptionError


def assert_disjoint(buffers, offsets):
    live = []
    for (start, end, size), offset in sorted(zip(buffers, offsets, strict=True)):
        assert isinstance(offset, int) and offset >= 0
        if size and start < end:
            live = [other for other in live if other[0] > start]
            assert all(high <= offset or offset + size <= low for _, low, high in live)
            live.append((end, offset, offset + size))


def perfect_packing(rng, length, capacity):
    """Buffers that fill `length` × `capacity` without a gap."""
    skyline, buffers = [0] * length, []
    while (floor := min(skyline)) < capacity:
        start = skyline.index(floor)
        room = len(list(itertools.takewhile(floor.__eq__, skyline[start:])))
        end, size = start + rng.randint(1, min(room, 8)), min(capacity - floor, rng.randint(5, 40))
        skyline[start:end] = [floor + size] * (end - start)
        buffers.append((start, end, size))
    return rng.sample(buffers, len(buffers))


@pytest.mark.parametrize("alignment", [1, 3, 64])
@pytest.mark.parametrize("max_overlaps", [0, placement.MAX_OVERLAPS])
def test_live_buffers_never_share_a_byte(monkeypatch, alignment, max_overlaps):
    monkeypatch.setattr(placement, "MAX_SEARCH_WORK", 20_000)
    monkeypatch.setattr(placement, "MAX_OVERLAPS", max_overlaps)
    rng = random.Random(alignment)
    for _ in range(60):
        starts = [rng.randint(-5, 20) for _ in range(rng.randint(1, 40))]
        buffers = [(start, start + rng.randint(0, 9), rng.randint(0, 200)) for start in starts]
        buffers += [(-5, 29, 7)] * rng.randint(0, 2)
        offsets = place(buffers, alignment)
        assert_disjoint(buffers, offsets)
        assert all(offset % alignment == 0 for offset in offsets)


@pytest.mark.parametrize("seed", range(5))
def test_search_finds_a_perfect_packing(seed):
    buffers = perfect_packing(random.Random(seed), length=20, capacity=150)
    offsets = place(buffers)
    assert_disjoint(buffers, offsets)
    assert height(buffers, offsets) == 150
    assert place(buffers) == offsets


@pytest.mark.parametrize("count", [300, 20_000])
def test_networks_are_within_five_percent_of_the_bound(count):
    buffers = network(count)
    offsets = place(buffers)
    assert_disjoint(buffers, offsets)
    assert height(buffers, offsets) <= 1.05 * live_bytes(buffers)


def test_deeply_nested_lifetimes_stack():
    buffers = [(t, 40_000 - t, 1 + t % 7) for t in range(20_000)]
    assert place(buffers) == [0, *itertools.accumulate(size for _, _, size in buffers[:-1])]


def test_lifetimes_are_half_open():
    assert place([(0, 2, 8), (2, 4, 8)]) == [0, 0]


def test_empty_things_take_no_room():
    assert place([]) == []
    assert place([(0, 4, 0), (2, 2, 99), (0, 4, 8)]) == [0, 0, 0]


def test_numpy_rows_are_accepted():
    assert place(np.array([[0, 3, 5], [0, 3, 5]]), alignment=4) == [0, 8]


@pytest.mark.parametrize(
    ("buffers", "alignment", "message"),
    [
        ([(3, 2, 1)], 1, "buffer 0 ends at 2"),
        ([(0, 1, 1), (0, 1, -1)], 1, "buffer 1 has the negative size"),
        ([(0, 1)], 1, "three integers"),
        ([(0, 1, 1.5)], 1, "three integers"),
        ([], 0, "alignment"),
        ([], 2.5, "alignment"),
    ],
)
def test_nonsense_is_named(buffers, alignment, message):
    with pytest.raises(OptionError, match=message):
        place(buffers, alignment)
