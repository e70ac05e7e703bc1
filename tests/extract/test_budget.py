"""A budget asks for the least work whose peak, plus the growth in weights, fits."""

import re

import pytest

import eopt
from benchmarks.synthetic import deep_int4
from eopt.ir.host.units import parse_bytes

LAYERS, WIDTH = 6, 256
WEIGHT = 4 * WIDTH * WIDTH
DIMS = {"tokens": 8}


@pytest.fixture(scope="module", params=[False, True], ids=["dequantize", "unpack"])
def decoder(request, tmp_path_factory):
    deep_int4(path := tmp_path_factory.mktemp("budget") / "model.onnx", LAYERS, WIDTH, unpack=request.param)
    return path


def planned(path, budget, **options):
    return eopt.optimize_with_stats(path, budget=budget, dims=DIMS, **options)[1]


def need(stats):
    weights = max(stats.after.stored_bytes, stats.after.loaded_bytes)
    return stats.after.peak_bytes + max(weights - stats.before.stored_bytes, 0)


@pytest.mark.parametrize(
    ("decoder", "runtime"), [(False, "plain"), (True, "onnxruntime")], indirect=["decoder"]
)
def test_each_budget_is_kept_and_a_larger_one_buys_less_work(decoder, runtime):
    budgets = [WEIGHT * 3 // 2, 4 * WEIGHT, 20 * WEIGHT]
    runs = [planned(decoder, budget, runtime=runtime) for budget in budgets]
    assert all(need(stats) <= budget for stats, budget in zip(runs, budgets, strict=True))
    works = [stats.after.work for stats in runs]
    assert works == sorted(set(works), reverse=True)


def test_a_budget_keeps_a_few_weights_and_makes_the_rest_again(decoder):
    stats = planned(decoder, 5 * WEIGHT)
    kept = (stats.after.loaded_bytes - stats.before.stored_bytes) / WEIGHT
    assert 2 <= kept <= 5
    assert stats.after.stored_bytes < stats.before.stored_bytes + 5 * WEIGHT


def test_a_budget_that_nothing_fits_names_the_lowest_peak_and_what_holds_it(decoder):
    with pytest.raises(eopt.BudgetError, match=r"no plan fits in 1(\.0)? KiB") as raised:
        planned(decoder, "1KiB", skip=["tile"])
    flag, holders = re.search(r"\(--budget (\S+)\), held up by (.*)", str(raised.value)).groups()
    assert re.match(r"(dequantizelinear|cast|sub|mul)_\d+\w* \(256(\.0+)? KiB\)", holders)
    assert WEIGHT < need(planned(decoder, flag, skip=["tile"])) <= parse_bytes(flag, "the flag")


def test_each_row_of_the_frontier_is_what_its_flag_gives(tmp_path):
    deep_int4(path := tmp_path / "model.onnx", 2, 64)
    rows = eopt.frontier(path, dims=DIMS)
    assert len(rows) >= 3
    for row in rows:
        stats = planned(path, row.flag.removeprefix("--budget "))
        assert (need(stats), stats.after.work, stats.after.nodes) == (row.need_bytes, row.work, row.nodes)
        assert stats.peak_lower_bound_bytes <= row.peak_bytes
