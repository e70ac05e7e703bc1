"""Rules that never end: the result is right and tiled, the rule is named, and nothing is left behind."""

import json
import os
import signal
import subprocess
import sys
import time

import onnx
import onnx.parser
import psutil
import pytest

import eopt
from eopt.cli.signals import STOPPING
from eopt.executor.verify.compare import verify
from eopt.ir.errors import LimitError, OptionError
from eopt.rules.engine import readback, saturate
from eopt.rules.engine.trace import Stop

pytestmark = pytest.mark.filterwarnings("ignore:the limit on")

ADDS = 40
MODEL = onnx.parser.parse_model(
    f"""<ir_version: 10, opset_import: ["" : 21]>
    g (float[n,8] s0, float[8,n] k, float[n,8] v) => (float[n,8] y) {{
      {" ".join(f"s{i + 1} = Add(s{i}, v)" for i in range(ADDS))}
      q = Identity(s{ADDS})
      scores = MatMul(q, k)
      weights = Softmax(scores)
      y = MatMul(weights, v)
    }}"""
)
DIMS = {"n": 2048}
SCORES_BYTES = 4 * 2048 * 2048

DEEPENING = '(rewrite (Add a b) (Sub (Add a (Add b b)) b) :name "runaway")'
REGROUPING = '(birewrite (Add (Add a b) c) (Add a (Add b c)) :name "runaway")'
# Its first round alone has 40 ** 6 matches.
CROSSING = """(rule ((= u (Add _ _)) (= v (Add _ _)) (= w (Add _ _))
                    (= x (Add _ _)) (= y (Add _ _)) (= z (Add _ _)))
    ((union u (Where (And (Equal v w) (Less x (Where (Less y z) y z))) u u))) :name "runaway")"""
NUMBERING = """(relation numbered (Tensor i64))
    (rule ((= e (Softmax ...))) ((numbered e 1)) :name "start")
    (rule ((numbered e n)) ({grow}) :name "runaway")
    (rule ((numbered e n) (< n 0)) ({use}) :name "use")"""
DOUBLE = "(numbered e (* 2 n)) (numbered e (+ 1 (* 2 n)))"
BYSTANDER = '(rewrite (Softmax x a) (Softmax (Identity x) a) :name "bystander")'


def optimized(tmp_path, text, **options):
    (tmp_path / "own.egg").write_text(text)
    return eopt.optimize_with_stats(MODEL, dims=DIMS, rules=[tmp_path / "own.egg"], **options)


@pytest.mark.parametrize(
    ("text", "options", "limit"),
    [
        (DEEPENING + BYSTANDER, {"max_nodes": 1000}, "nodes"),
        (REGROUPING, {"max_nodes": 1000}, "nodes"),
        (CROSSING, {"max_nodes": 1000}, "nodes"),
        (CROSSING, {"max_nodes": 10**9, "memory_limit": "90MiB"}, "memory"),
        (
            NUMBERING.format(grow="(numbered e (+ n 1))", use="(foldable e)"),
            {"max_iterations": 20},
            "iterations",
        ),
        (NUMBERING.format(grow=DOUBLE, use="(foldable e)"), {"max_nodes": 1000}, "nodes"),
        (NUMBERING.format(grow="(numbered e (+ n 1))", use="(rounds e 0)"), {}, "iterations"),
    ],
    ids=["terms", "associativity", "one round", "memory", "integers", "facts", "tiling"],
)
def test_a_runaway_rule_is_named_and_the_result_is_right_and_tiled(tmp_path, text, options, limit):
    with pytest.warns(UserWarning, match=f"limit on {limit} .* by the rule 'runaway', which"):
        result, stats = optimized(tmp_path, text, **options)
    assert stats.egraph.stops == [Stop(limit, ("runaway",))]
    assert stats.stop_reason == "limit"
    assert stats.egraph.peak_bytes < 200 << 20
    assert stats.after.peak_bytes < SCORES_BYTES / 4
    assert verify(MODEL, result, dims={"n": 300}).ok


def test_the_time_limit_holds_inside_one_round(tmp_path):
    began = time.monotonic()
    with pytest.raises(LimitError, match="time"):
        optimized(tmp_path, CROSSING, max_nodes=10**9, time_limit=2, strict=True)
    assert time.monotonic() - began < 6


@pytest.mark.parametrize(
    "options", [{"max_nodes": 1}, {"memory_limit": "1MB"}, {"time_limit": 1e-6}], ids=str
)
def test_a_limit_with_no_room_for_the_model_blames_no_rule(options):
    result, stats = eopt.optimize_with_stats(MODEL, dims=DIMS, **options)
    assert [stop.rules for stop in stats.egraph.stops] == [()]
    assert verify(MODEL, result, dims={"n": 5}).ok


@pytest.mark.parametrize("keyword", ["max_nodes", "max_iterations", "time_limit", "memory_limit"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "many", 10**30])
def test_a_bad_limit_is_refused(keyword, value):
    with pytest.raises(OptionError, match="limit"):
        eopt.optimize(MODEL, **{keyword: value})


def arguments(tmp_path, text, *flags):
    onnx.save(MODEL, tmp_path / "in.onnx")
    (tmp_path / "own.egg").write_text(text)
    return ["extract", "in.onnx", "--dim", "n=64", "--rules", "own.egg", "--stats", "stats.json", *flags]


def started(tmp_path, text, *flags):
    return launched(tmp_path, arguments(tmp_path, text, *flags))


def launched(tmp_path, command):
    """Its temporary files go to the same folder, where leftovers show."""
    return subprocess.Popen(
        [sys.executable, "-m", "eopt", *command],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # The tests themselves may run under nohup.
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in STOPPING],
    )


def only_statistics(tmp_path):
    assert {path.name for path in tmp_path.iterdir()} == {"in.onnx", "own.egg", "stats.json"}
    return json.loads((tmp_path / "stats.json").read_text())


def test_strict_exits_1_and_writes_only_the_statistics(tmp_path):
    process = started(tmp_path, DEEPENING, "--strict", "--max-nodes", "1000")
    assert "'runaway'" in process.communicate()[1]
    assert process.returncode == 1
    stats = only_statistics(tmp_path)
    assert stats["stop_reason"] == "limit"
    assert stats["egraph"]["sizes"][0] < 1000 < stats["egraph"]["sizes"][-1]
    assert stats["egraph"]["rules"]["runaway"]["matches"] > ADDS


def test_a_crash_leaves_statistics(tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from eopt.cli.commands import app

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(saturate, readback.read_back.__name__, lambda mirror: 1 / 0)
    assert CliRunner().invoke(app, arguments(tmp_path, "")).exit_code
    stats = only_statistics(tmp_path)
    assert stats["stop_reason"] == "crash"
    assert stats["egraph"]["rules"]["drop-identity"]["matches"] >= 1


def runaway_child(process):
    """egglog's process, once the runaway round has begun to fill its memory."""
    while True:
        assert process.poll() is None
        for child in psutil.Process(process.pid).children():
            if "worker.py" in child.cmdline()[-1] and child.memory_info().rss > 55 << 20:
                return child
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(
    ("send", "name"), [("kill", "SIGINT"), ("killpg", "SIGINT"), ("kill", "SIGTERM"), ("killpg", "SIGHUP")]
)
def test_ctrl_c_and_its_like_stop_a_runaway_round_at_once(tmp_path, send, name):
    process = started(tmp_path, CROSSING, "--max-nodes", "1000000000")
    child = runaway_child(process)
    getattr(os, send)(process.pid, getattr(signal, name))
    assert "Traceback" not in process.communicate(timeout=3)[1]
    assert process.returncode == 130
    assert not child.is_running()
    stats = only_statistics(tmp_path)
    assert stats["stop_reason"] == "interrupted"
    assert stats["egraph"]["rules"]["runaway"]["seconds"] > 0


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_ctrl_c_does_not_wait_for_a_run_that_verifies(tmp_path):
    endless = """<ir_version: 9, opset_import: ["" : 18]>
        g (float[1] x) => (float[1] y) <int64 n = {9000000000}> {
            y = Loop<body = b (int64 i, bool on, float[1] v) => (bool go, float[1] w) {
                go = Identity(on)  w = Sin(v) }>(n, "", x) }"""
    onnx.save(onnx.parser.parse_model(endless), tmp_path / "in.onnx")
    (tmp_path / "own.egg").touch()
    process = launched(tmp_path, ["extract", "in.onnx", "--verify", "--stats", "stats.json"])
    assert "verify...\n" in process.stderr
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    try:
        assert process.wait(3) == 130
    finally:
        process.kill()
    assert "Traceback" not in process.communicate()[1]
    assert only_statistics(tmp_path)["stop_reason"] == "interrupted"


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_egglog_does_not_outlive_a_killed_parent(tmp_path):
    process = started(tmp_path, CROSSING, "--max-nodes", "1000000000")
    child = runaway_child(process)
    process.kill()
    process.communicate()
    try:
        child.wait(3)
    except psutil.TimeoutExpired:
        status = child.status()
        child.kill()
        assert status == psutil.STATUS_ZOMBIE
