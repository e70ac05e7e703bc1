import json
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from case_checks import session

from benchmarks import synthetic

MLP = "--dim", "a=8", "--dim", "b=16", "--dim", "c=32"


@pytest.fixture
def eopt(command, tmp_path):
    """Runs the command line in a folder that holds mlp.onnx."""
    synthetic.merged_dims(tmp_path / "mlp.onnx")
    return command


def save(text, path, opset=18):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}'), path)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_extract_writes_beside_the_model_with_statistics(eopt, tmp_path):
    done = eopt("extract", "mlp.onnx", *MLP, "--verify", "--stats", "s.json", "--report", "r.html")
    stats = read_json(tmp_path / "s.json")
    assert (done.code, stats["stop_reason"], stats["warnings"]) == (0, "saturated", [])
    assert stats["before"]["peak_bytes"] == pytest.approx(2 * 8 * 16 * 32 * 1024 * 4, abs=64)
    assert stats["peak_lower_bound_bytes"] <= stats["after"]["peak_bytes"] < stats["before"]["peak_bytes"] / 3
    assert stats["after"]["private_bytes"] < stats["before"]["private_bytes"] / 4
    assert {"load", "saturate", "select", "plan", "verify", "write"} <= stats["stages"].keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "mlp.onnx",
        "mlp.opt.onnx",
        "r.html",
        "s.json",
    ]


def test_an_unset_dimension_gets_a_warning_with_its_flag(eopt):
    done = eopt("extract", "mlp.onnx", "--dim", "a=2", "--dim", "b=2")
    assert done.code == 0
    assert "assume --dim c=2048 (speed: c=32..2048)" in done.err
    assert "--dim a" not in done.err


def test_writing_over_the_input_is_safe(eopt):
    x = {"x": np.random.default_rng(0).standard_normal((2, 3, 5, 64), "float32")}
    wanted = session(onnx.load("mlp.onnx")).run(None, x)
    for _ in range(2):
        assert eopt("extract", "mlp.onnx", "-o", "mlp.onnx", "--external-data", *MLP).code == 0
        np.testing.assert_allclose(session(onnx.load("mlp.onnx")).run(None, x), wanted, atol=1e-5)


def test_outputs_drops_dead_branches_and_their_weights(eopt, tmp_path):
    synthetic.traced_decoder(tmp_path / "d.onnx", layers=2)
    assert eopt("extract", "d.onnx", "--outputs", "logits", "--cost", "size", "--verify").code == 0
    graph = onnx.load("d.opt.onnx").graph
    assert [value.name for value in graph.output] == ["logits"]
    assert "Neg" not in {node.op_type for node in graph.node}
    assert sum(np.prod(t.dims) for t in graph.initializer if t.data_type == 1) <= 6 * 64 * 64 + 6400 + 1


def test_input_shape_fixes_inputs_and_outputs(eopt):
    assert eopt("extract", "mlp.onnx", "--input-shape", "x:2,3,4,64", "--verify").code == 0
    graph = onnx.load("mlp.opt.onnx").graph
    for value in (*graph.input, *graph.output):
        assert [dim.dim_value for dim in value.type.tensor_type.shape.dim] == [2, 3, 4, 64]
    assert "Shape" not in {node.op_type for node in graph.node}


def test_opset_converts_first(eopt):
    save("g (float[2,3] x) => (float[1,2,3] y) {y = Unsqueeze<axes=[0]>(x)}", "old.onnx", 11)
    assert eopt("extract", "old.onnx", "--opset", "17", "--verify").code == 0
    assert [entry.version for entry in onnx.load("old.opt.onnx").opset_import] == [17]


def test_a_budget_that_nothing_fits_exits_1_and_writes_nothing(eopt, tmp_path):
    done = eopt("extract", "mlp.onnx", *MLP, "--budget", "1kib", "--stats", "s.json")
    assert done.code == 1
    assert "lowest peak reached" in done.err
    assert not (tmp_path / "mlp.opt.onnx").exists()
    assert read_json(tmp_path / "s.json")["stop_reason"] == "error"


def test_a_result_that_fails_verification_is_not_written(eopt, tmp_path):
    (tmp_path / "wrong.egg").write_text('(rewrite (Relu x) x :name "drop-relu")')
    done = eopt("extract", "mlp.onnx", *MLP, "--rules", "wrong.egg", "--verify")
    assert done.code == 1
    assert "try --exact" in done.err
    assert not (tmp_path / "mlp.opt.onnx").exists()


def test_a_crash_still_leaves_statistics(eopt, tmp_path, monkeypatch):
    monkeypatch.setattr("eopt.extraction.Extraction.best", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        eopt("extract", "mlp.onnx", *MLP, "--stats", "s.json")
    stats = read_json(tmp_path / "s.json")
    assert stats["stop_reason"] == "crash"
    assert stats["egraph"]["sizes"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dim", "a"], "--dim batch=8"),
        (["--dim", "a=-1"], "whole number"),
        (["--dim", "a=1,b=2"], "repeat the flag"),
        (["--dim", "a=1", "--dim", "a=2"], "two different sizes"),
        (["--dim", "aa=1"], "'aa'"),
        (["--outputs", "relu_3"], "relu_2"),
        (["--cost", "memroy"], "memory, flops, size"),
        (["--cost", "none.toml"], "none.toml"),
        (["--budget", "lots"], "MiB"),
        (["--runtime", "tensorrt"], "onnxruntime or plain"),
        (["--skip", "recompoot"], "recompute"),
        (["--rules", "none.egg"], "none.egg"),
        (["--input-shape", "x:1,2"], "x"),
        (["--inputs", "none.npz"], "none.npz"),
        (["--stats", "mlp.onnx"], "something else"),
        (["--report", "nowhere/r.html"], "no folder"),
    ],
)
def test_a_bad_flag_exits_2_with_its_cause_and_leaves_the_output(eopt, tmp_path, flags, cause):
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    done = eopt("extract", "mlp.onnx", "-o", "out.onnx", *flags)
    assert done.code == 2
    assert cause in done.err.partition("error: ")[2]
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"


@pytest.mark.parametrize("name", ["extract", "inspect", "frontier", "explain", "run"])
def test_every_command_names_a_file_that_is_no_model(eopt, tmp_path, name):
    (tmp_path / "page.onnx").write_text("<!DOCTYPE html><html></html>")
    done = eopt(name, "page.onnx")
    assert done.code == 2
    assert "HTML" in done.err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_full_disk_leaves_the_output_and_no_partial_file(eopt, tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    script = 'ulimit -f 256; exec "$0" -m eopt extract mlp.onnx -o out.onnx'
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert done.returncode == 2
    assert "cannot write out.onnx" in done.stderr
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mlp.onnx", "out.onnx"]


def test_frontier_trades_memory_for_work(eopt):
    rows = json.loads(eopt("frontier", "mlp.onnx", *MLP, "--json").out)["rows"]
    assert len(rows) > 2
    assert [row["work"] for row in rows] == sorted((row["work"] for row in rows), reverse=True)
    assert rows[0]["flag"] in eopt("frontier", "mlp.onnx", *MLP).out


def test_inspect_gives_symbolic_sizes(eopt):
    found = json.loads(eopt("inspect", "mlp.onnx", *MLP, "--json").out)
    assert [tensor["size"] for tensor in found["tensors"][:2]] == ["4096*a*b*c"] * 2
    assert "4096*a*b*c" in eopt("inspect", "mlp.onnx", *MLP).out


def test_explain_says_why_a_tensor_was_tiled_or_shared(eopt):
    assert "Tiled: " in eopt("explain", "mlp.onnx", "relu_2", *MLP).out
    save("g (float[4] a, float[4] b) => (float[4] y) {p = Add(a, b) q = Add(b, a) y = Div(p, q)}", "g.onnx")
    said = eopt("explain", "g.onnx", "q").out
    assert "commute" in said
    assert "equal to p" in said


def test_run_saves_outputs_under_their_names(eopt, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 3, 5, 64), "float32")
    np.savez("in.npz", x=x)
    assert eopt("run", "mlp.onnx", "--inputs", "in.npz", "--save", "out.npz", "--plan", "p.json").code == 0
    wanted = session(onnx.load("mlp.onnx")).run(None, {"x": x})[0]
    np.testing.assert_allclose(np.load("out.npz")["y"], wanted, atol=1e-5)
    assert read_json(tmp_path / "p.json")["format_version"] == 1


def test_verify_exits_1_and_names_the_tensor_that_diverges(eopt):
    model = onnx.load("mlp.onnx")
    model.graph.node[2].op_type = "Tanh"
    onnx.save(model, "other.onnx")
    assert eopt("verify", "mlp.onnx", "mlp.onnx").code == 0
    done = eopt("verify", "mlp.onnx", "other.onnx")
    assert done.code == 1
    assert "relu_2" in done.out


def test_measure_shows_the_real_saving(eopt, tmp_path):
    assert "measured in ONNX" in eopt("extract", "mlp.onnx", *MLP, "--measure", "--stats", "s.json").out
    measured = read_json(tmp_path / "s.json")["measured"]
    assert measured["after"]["working_bytes"] < measured["before"]["working_bytes"] / 2


def test_names_are_never_markup_or_control_codes(eopt):
    model = onnx.load("mlp.onnx")
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = "[/bold]\x1b[2J"
    onnx.save(model, "mlp.onnx")
    said = eopt("inspect", "mlp.onnx", *MLP).out
    assert "[/bold]\\x1b[2J" in said
    assert "\x1b" not in said


def test_rules_list_shows_name_file_contract_and_equation(eopt):
    line = next(line for line in eopt("rules", "list").out.splitlines() if line.startswith("drop-identity "))
    assert line.split(maxsplit=3) == ["drop-identity", "cse.egg", "exact", "Identity(x) = x"]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "eopt", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert imported_by("-h") & {"typer", "numpy", "onnx", "onnxruntime", "egglog", "pydantic"} == {"typer"}
