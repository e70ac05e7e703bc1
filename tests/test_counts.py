from benchmarks.counts import changes


def test_only_a_count_that_rose_is_a_regression():
    old = {"m": {"e-nodes": 10, "iterations": 3, "planned peak": 8}}
    new = {"m": {"e-nodes": 11, "iterations": 3, "planned peak": 4}}
    assert list(changes(old, new)) == [(True, "m: e-nodes 10 -> 11"), (False, "m: planned peak 8 -> 4")]
