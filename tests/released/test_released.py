"""What a release promised keeps working, and what it wrote keeps its form.

Each numbered folder was recorded with one release, and never changes: 1 is commit 4826c9e.
"""

import json
from pathlib import Path

import pytest
import surface

import eopt

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
# Their keys are names, not fields.
NAMED = {"dims", "input_shapes", "rules", "stages"}

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release):
    return set((release / "surface.txt").read_text(encoding="utf-8").splitlines())


def fields(value, path=""):
    """Each leaf's path and kind."""
    if isinstance(value, dict):
        is_named = path.rpartition(".")[2] in NAMED
        return {f for key, item in value.items() for f in fields(item, f"{path}.{'*' if is_named else key}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_every_promise_holds(release, tmp_path):
    """A rule may go, so the next test checks those."""
    missing = recorded(release) - surface.promises(release, tmp_path)
    assert sorted(line for line in missing if not line.startswith("skip ")) == []


def test_the_names_of_rules_and_rule_files_can_be_skipped(release, tmp_path):
    names = [line.removeprefix("skip ") for line in recorded(release) if line.startswith("skip ")]
    model = eopt.optimize(surface.source(release, tmp_path), dims=surface.DIMS, skip=names)
    assert "Loop" not in {node.op_type for node in model.graph.node}


def test_the_json_files_keep_their_fields(release, tmp_path):
    surface.write_files(release, tmp_path)
    for name in ("statistics", "frontier", "inspection", "arena_plan"):
        old, new = (json.loads((folder / f"{name}.json").read_bytes()) for folder in (release, tmp_path))
        assert old["format_version"] == new["format_version"]
        assert fields(old) - fields(new) == set(), name


def test_a_users_files_still_work(release, tmp_path):
    report = eopt.check_rules([release / "own.egg"])
    assert (report.ok, report.examples) == (True, 2), report
    options = {"dims": surface.DIMS, "rules": release / "own.egg", "cost": release / "cost.toml"}
    _, stats = eopt.optimize_with_stats(surface.source(release, tmp_path), **options)
    assert stats.egraph.rules["own-merge-relus"].matches
    assert stats.after.peak_bytes < stats.before.peak_bytes / 4


def test_a_result_is_a_valid_input(release, tmp_path):
    stats = eopt.optimize_file(release / "result.onnx", tmp_path / "again.onnx", dims=surface.DIMS)
    assert stats.after.peak_bytes <= stats.before.peak_bytes
    assert eopt.verify(surface.source(release, tmp_path), tmp_path / "again.onnx").ok
