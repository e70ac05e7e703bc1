"""The suite measures each model once, keeps results of other source apart, and fills every table."""

import pytest

from benchmarks import page, suite, workloads
from benchmarks.peers import EOPT, Invocation
from benchmarks.records import FAILURE, WRITTEN, WorkloadRecords, save_record
from benchmarks.tables import MISSING, TABLES

SAME_FILE, OTHER_FILE = Invocation(flags=("--exact",)), Invocation(flags=("--external-data",))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "CACHE", tmp_path / "models")


def records_of(folder, source="new"):
    return lambda name: WorkloadRecords(folder, source, workloads.WORKLOADS.get(name))


def test_the_page_has_a_place_for_every_table():
    places = page.BLOCK.findall(page.PAGE.read_text(encoding="utf-8"))
    assert sorted(places) == sorted({"setup", *TABLES} - {"headline"})


@pytest.mark.parametrize("table", TABLES)
def test_the_suite_measures_all_that_a_table_shows(table, tmp_path):
    for name in TABLES[table].workloads:
        shown = records_of(tmp_path)(name)
        list(TABLES[table].rows(name, shown))
        parts = [part for part in suite.PARTS.values() if name in part.workloads()]
        measured = [request for part in parts for request in part.requests(name, records_of(tmp_path)(name))]
        assert set(shown.requests) <= {*measured, *((WRITTEN, how) for _, how in measured)}


def test_results_of_other_source_show_only_for_peers_and_for_the_same_file(tmp_path):
    old, new = records_of(tmp_path, "old")("minilm"), records_of(tmp_path)("minilm")
    for how in (EOPT, Invocation("ort_basic")):
        save_record(old.path(WRITTEN, how), {"digest": how.tool})
        save_record(old.path("memory", how), {"private": 5})
    assert new.get("memory", Invocation("ort_basic")) == {"private": 5}
    assert new.get("memory", EOPT) == {}
    save_record(new.path(WRITTEN, EOPT), {"digest": "changed"})
    assert new.get("memory", EOPT) == {}
    save_record(new.path(WRITTEN, EOPT), {"digest": "eopt"})
    assert new.get("memory", EOPT) == {"private": 5}


def test_a_table_keeps_rows_that_begin_alike_and_marks_what_is_missing(tmp_path):
    assert page.markdown(TABLES["threshold"], records_of(tmp_path)).count(MISSING) == 3
    rows = [["model", "guard", "9", "2"], ["model", "cost model", "1", "1"]]
    save_record(records_of(tmp_path)("").path("threshold"), {"rows": rows})
    lines = page.markdown(TABLES["threshold"], records_of(tmp_path)).splitlines()
    assert lines[2:] == ["| model | guard | 9 | 2 |", "| model | cost model | 1 | 1 |"]


def test_each_file_is_measured_once_and_a_failure_loses_nothing_else(tmp_path, monkeypatch):
    calls, broken = [], Invocation(flags=("--no-such-flag",))

    def run(errand):
        calls.append(errand.label)
        if errand.call.func is suite.measurements.write:
            how = errand.call.args[1]
            return [{FAILURE: "no"} if how == broken else {"digest": str(how == OTHER_FILE)}], 0
        return [{"private": len(calls)}], 0

    monkeypatch.setattr(suite.Errand, "run", run)
    requests = [("memory", how) for how in (broken, EOPT, SAME_FILE, OTHER_FILE)]
    for _ in range(2):
        suite.SuiteRun(tmp_path).measure("minilm", requests)
    found = [suite.SuiteRun(tmp_path).records("minilm").get(*request) for request in requests]
    assert found == [{FAILURE: "no"}, {"private": 5}, {"private": 5}, {"private": 6}]
    assert len(calls) == 6
