"""No command loses a file: not one that it reads, and not an older output when it fails."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from case_checks import model_of, session

import eopt
from eopt import pipeline

LAYER = "g (float[2,64] x) => (float[2,64] y) { i = Identity(x)  y = MatMul(i, w) }"
FEEDS = {"x": np.ones((2, 64), np.float32)}


def layer(seed=0):
    return model_of(LAYER, w=np.random.default_rng(seed).standard_normal((64, 64), np.float32))


def save_apart(model, path, data):
    Path(path).with_name(data).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=data)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_is_the_layer(path):
    np.testing.assert_array_equal(
        session(onnx.load(path)).run(None, FEEDS), session(layer()).run(None, FEEDS)
    )


@pytest.fixture
def folder(command):
    """One file of each kind that a command reads."""
    save_apart(layer(), "m.onnx", "out.onnx.data")
    np.savez("in.npz", **FEEDS)
    Path("own.egg").write_text("; mine")
    Path("cost.toml").write_text('model = "memory"')
    Path("soft").symlink_to("out.onnx.data")
    Path("hard").hardlink_to("out.onnx.data")
    Path("here").symlink_to(".")
    return contents()


READS = "--inputs", "in.npz", "--rules", "own.egg", "--cost", "cost.toml"


@pytest.mark.parametrize("flag", ["-o", "--stats", "--report"])
@pytest.mark.parametrize(
    "read", ["out.onnx.data", "in.npz", "own.egg", "cost.toml", "soft", "hard", "here/in.npz"]
)
def test_extract_replaces_nothing_that_it_reads(command, folder, flag, read):
    done = command("extract", "m.onnx", *READS, flag, read)
    assert (done.code, "as it reads" in done.err) == (2, True), done.err
    assert contents() == folder


@pytest.mark.parametrize(
    "arguments",
    [
        "extract m.onnx -o out.onnx --external-data",
        "extract m.onnx --stats m.onnx",
        "extract m.onnx -o a.onnx --report here/a.onnx",
        "extract m.onnx -o a.onnx --external-data --report a.onnx.data",
        "inspect m.onnx --report m.onnx",
        "frontier m.onnx --report hard",
        "run m.onnx --plan m.onnx",
        "run m.onnx --inputs in.npz --save in.npz",
    ],
)
def test_a_file_has_one_use(command, folder, arguments):
    done = command(*arguments.split())
    assert (done.code, "uses that file for something else" in done.err) == (2, True), done.err
    assert contents() == folder


def test_a_model_replaces_itself_with_its_data(command):
    save_apart(layer(), "m.onnx", "m.onnx.data")
    assert command("extract", "m.onnx", "-o", "m.onnx", "--external-data").code == 0
    assert_is_the_layer("m.onnx")
    assert set(contents()) == {"m.onnx", "m.onnx.data"}


@pytest.mark.parametrize("has_data_file", [False, True])
@pytest.mark.parametrize("how", ["replaced", "overwritten"])
def test_an_input_that_changes_during_a_run_stops_it(command, monkeypatch, has_data_file, how):
    Path("other").mkdir()
    for seed, path in [(1, "other/m.onnx"), (0, "m.onnx")]:
        onnx.save(layer(seed), path, save_as_external_data=has_data_file, location="w.bin")
    changed, plan = Path("w.bin" if has_data_file else "m.onnx"), pipeline.Extraction.best

    def change_then_plan(extraction):
        other, before = "other" / changed, changed.stat()
        other.replace(changed) if how == "replaced" else changed.write_bytes(other.read_bytes())
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
        return plan(extraction)

    monkeypatch.setattr(pipeline.Extraction, "best", change_then_plan)
    done = command("extract", "m.onnx")
    assert (done.code, "was changed while" in done.err) == (2, True), done.err
    assert not Path("m.opt.onnx").exists()


@pytest.mark.parametrize("step", ["eopt.trials.measure_draft", "eopt.report.render", "eopt.pipeline.draft"])
def test_a_late_failure_leaves_the_old_outputs_and_writes_statistics(command, monkeypatch, step):
    def fail(*_, **__):
        raise eopt.OutputError("no luck")

    onnx.save(layer(), "m.onnx")
    for name in ("out.onnx", "out.onnx.data", "r.html"):
        Path(name).write_text("old")
    before = contents()
    monkeypatch.setattr(step, fail)
    flags = "--external-data --report r.html --stats s.json" + " --measure" * ("measure" in step)
    assert command("extract", "m.onnx", "-o", "out.onnx", *flags.split()).code == 2
    after = contents()
    assert json.loads(after.pop("s.json"))["before"]
    assert after == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_summary_that_cannot_be_printed_leaves_the_old_output(command):
    onnx.save(layer(), "m.onnx")
    before = contents()
    with Path("/dev/full").open("w") as full:
        arguments = [sys.executable, "-m", "eopt", "extract", "m.onnx", "-o", "m.onnx"]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert contents() == before


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".json", ".textproto"])
def test_text_forms_go_by_suffix(command, suffix):
    onnx.save(layer(), f"m{suffix}")
    assert command("extract", f"m{suffix}", "-o", f"out{suffix}", "--verify").code == 0
    assert "MatMul" in Path(f"out{suffix}").read_text()
    assert_is_the_layer(f"out{suffix}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m.onnx -o out.ort", "not ONNX Runtime's own format"),
        ("m.onnx -o -", "standard output"),
        ("-", "standard input"),
        ("broken.onnxtxt", "cannot be read as onnxtxt"),
    ],
)
def test_other_forms_are_refused(command, arguments, cause):
    onnx.save(layer(), "m.onnx")
    Path("broken.onnxtxt").write_text("g (float[2] x) => (")
    before, done = contents(), command("extract", *arguments.split())
    assert (done.code, cause in done.err) == (2, True), done.err
    assert contents() == before
