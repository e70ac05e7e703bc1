"""`--fit`: what eopt promises of a whole process holds in one."""

import json
import re
import sys

import onnx
import pytest
from planning import assert_same_results
from processes import MIB, WIDTH, feed_forward, private_mib, rows, run_under_cap

import eopt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's figures are known")
ROWS = 512


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """32 MiB of weights."""
    return feed_forward(tmp_path_factory.mktemp("fit") / "model.onnx", layers=4)


def fitted(source, target, mib, **options):
    return eopt.optimize_file(source, target, dims={"n": (1, ROWS)}, fit=f"{mib}MiB", **options)


def test_a_result_runs_under_a_hard_cap_that_kills_the_original(source, tmp_path):
    stats = fitted(source, target := tmp_path / "small.onnx", 24, measure=True)
    measured = stats.measured["after"]
    assert measured.private_bytes == pytest.approx(stats.fit.measured_bytes, abs=3 * MIB)
    assert measured.private_bytes + stats.after.mapped_bytes < 1.1 * measured.resident_bytes
    assert stats.fit.measured_bytes < stats.fit.size_bytes == 24 * MIB
    for count in (1, 333, ROWS):
        assert run_under_cap(target, rows(count), 24 * MIB).returncode == 0
    assert run_under_cap(source, rows(ROWS), 2 * 24 * MIB).returncode != 0
    assert run_under_cap(source, rows(ROWS), 1024 * MIB).returncode == 0
    assert_same_results(onnx.load(source), onnx.load(target), x=(333, WIDTH))


def test_more_room_buys_speed_weight_by_weight(source, tmp_path):
    sizes = 16, 36, 1024
    tight, middle, ample = found = [fitted(source, tmp_path / f"{mib}.onnx", mib) for mib in sizes]
    unpacked = [sum(decision.kind == "unpacked" for decision in stats.decisions) for stats in found]
    assert unpacked[0] > unpacked[1] > unpacked[2] == 0
    assert sum(tight.after.range_work) > sum(middle.after.range_work) > sum(ample.after.range_work)
    assert all(private_mib(tmp_path / f"{mib}.onnx", rows(ROWS)) < mib for mib in sizes)
    assert tight.external_data and not ample.external_data
    assert not (tmp_path / "1024.onnx.data").exists()


def test_the_summary_says_what_holds_where_and_what_was_written(source, command, tmp_path):
    done = command("extract", str(source), "-o", "small.onnx", "--fit", "32MiB", "--stats", "stats.json")
    said = " ".join(done.out.split())
    assert done.code == 0
    assert re.search(r"fits in 32(\.0)? MiB of private memory at n=\d+ \(assumed\)", said)
    assert "leaves out the host program, the imported runtime and the inputs" in said
    assert "with its weights in small.onnx.data" in said and "disk's speed" in said
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert stats["after"]["private_bytes"] < 32 * MIB < stats["before"]["private_bytes"]
    change = stats["after"]["private_bytes"] - stats["before"]["private_bytes"]
    assert sum(step["private_change_bytes"] for step in stats["steps"]) == change


def test_a_refusal_writes_nothing_and_names_a_floor_that_holds(source, command, tmp_path):
    arguments = "extract", str(source), "-o", "small.onnx", "--dim", f"n={ROWS}", "--fit"
    done = command(*arguments, "2MiB")
    said = " ".join(done.err.split())
    assert done.code == 1 and not list(tmp_path.iterdir())
    assert re.search(r"held up by .*arena", said)
    [floor] = re.findall(r"The floor is --fit (\d+)MiB", said)
    assert command(*arguments, f"{floor}MiB", "--stats", "stats.json").code == 0
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert stats["after"]["work"] < 4 * stats["before"]["work"]
    assert private_mib(tmp_path / "small.onnx", rows(ROWS)) < int(floor) < 24


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": "9MiB"}, "give one of them"),
        ({"runtime": "plain"}, "use --budget"),
        ({"fit": "a lot"}, "fit"),
    ],
)
def test_a_fit_that_means_nothing_is_refused(source, tmp_path, options, cause):
    with pytest.raises(eopt.OptionError, match=cause):
        eopt.optimize_file(source, tmp_path / "small.onnx", **{"fit": "64MiB", **options})


@pytest.mark.parametrize("mib", [22, 24])
def test_a_fit_near_the_floor_does_not_fall_to_single_rows(tmp_path, mib):
    """Single rows never leave a ragged tile to cut from the output, so they look leaner than any others."""
    source = feed_forward(tmp_path / "model.onnx", layers=1)
    stats = eopt.optimize_file(source, tmp_path / "small.onnx", dims={"n": 4096}, fit=f"{mib}MiB")
    assert stats.after.work < 1.2 * stats.before.work


def test_without_a_flag_the_result_is_one_file(source, tmp_path):
    stats = eopt.optimize_file(source, tmp_path / "small.onnx", dims={"n": ROWS})
    assert [path.name for path in tmp_path.iterdir()] == ["small.onnx"]
    assert stats.private_bytes_with["--external-data"] < stats.after.private_bytes
