"""How a weight is held follows from the cost model, and the process shows it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from processes import MIB, feed_forward, private_mib, rows

import eopt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's figures are known")
PATIENT = eopt.MemoryCost(work_weight=0.01, slowdown_charge=0)
HASTY = eopt.MemoryCost(memory_weight=0.01)


def kinds(stats):
    return {decision.kind for decision in stats.decisions}


@pytest.mark.parametrize(
    ("kind", "stored_as", "external_data", "share"),
    [("unpacked", "float32", True, 0.3), ("narrowed", "float16", False, 0.75)],
)
def test_the_weights_of_the_cost_decide(tmp_path, kind, stored_as, external_data, share):
    source, private = feed_forward(tmp_path / "model.onnx", layers=16, hidden=2048, stored_as=stored_as), {}
    for name, cost in {"patient": PATIENT, "hasty": HASTY}.items():
        target = tmp_path / f"{name}.onnx"
        stats = eopt.optimize_file(
            source, target, dims={"n": (1, 8)}, cost=cost, external_data=external_data, verify=True
        )
        assert (kind in kinds(stats)) == (cost is PATIENT)
        private[name] = private_mib(target, rows(8))
    assert private["patient"] < share * private["hasty"]


TIED = "t = Transpose(table)  y = MatMul(h, t)"
EXPORTED_TWICE = "y = MatMul(h, head)"


@pytest.mark.parametrize("head", [TIED, EXPORTED_TWICE], ids=["tied", "exported twice"])
def test_a_table_is_stored_once_and_held_once(tmp_path, head):
    table = np.random.default_rng(0).standard_normal((40_000, 256), np.float32)
    weights = {"table": table} | ({"head": table.T.copy()} if head == EXPORTED_TWICE else {})
    text = f"g (int64[n] ids) => (float[n,40000] y) {{ e = Gather(table, ids)  h = Tanh(e)  {head} }}"
    onnx.save(model := model_of(text, **weights), source := tmp_path / "model.onnx")
    target, feeds = tmp_path / "small.onnx", {"ids": np.arange(16)}
    eopt.optimize_file(source, target, dims={"n": 16}, cost=PATIENT, external_data=True)
    assert (tmp_path / "small.onnx.data").stat().st_size < 1.01 * table.nbytes
    assert private_mib(target, feeds) < table.nbytes / MIB / 2 < private_mib(source, feeds) / 4
    wanted, got = (session(one, defaults=True).run(None, feeds)[0] for one in (model, onnx.load(target)))
    np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_the_optimizer_holds_no_more_for_more_weights(tmp_path):
    def peak_mib(layers):
        source = feed_forward(tmp_path / "model.onnx", layers, stored_as="float16")
        stats, target = tmp_path / "stats.json", tmp_path / "small.onnx"
        arguments = "extract", source, "-o", target, "--cost", "size", "--stats", stats
        subprocess.run([sys.executable, "-m", "eopt", *arguments], check=True, capture_output=True)
        assert target.stat().st_size < 0.51 * source.stat().st_size
        return (
            max(stage["peak_memory_bytes"] for stage in json.loads(stats.read_text())["stages"].values())
            / MIB
        )

    assert peak_mib(layers=14) < peak_mib(layers=2) + 16  # 96 MiB more
