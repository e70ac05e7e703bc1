"""The Python functions leave the caller's process as they found it."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import onnx
import pytest
from case_checks import model_of

import eopt

WEIGHT_BYTES = 1 << 24
LAYER = "g (float[2,2048] x) => (float[2,2048] y) { t = Transpose(w)  y = MatMul(x, t) }"
CALLS = {
    "optimize": lambda model, _: eopt.optimize(model),
    "exact": lambda model, _: eopt.optimize(model, exact=True),
    "optimize_file": lambda model, path: eopt.optimize_file(model, path, verify=True),
    "frontier": lambda model, _: eopt.frontier(model),
    "inspect": lambda model, _: eopt.inspect(model),
    "explain": lambda model, _: eopt.explain(model, "t"),
    "run": lambda model, _: eopt.run(model),
}


def layer(fill):
    return model_of(LAYER, w=np.full((2048, 2048), fill, np.float32))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_weight_and_no_thread_outlasts_a_call(call, tmp_path, monkeypatch):
    call(layer(1), tmp_path / "m.onnx")  # imports
    model, threads = layer(2), threading.enumerate()
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("the collector was turned off"))
    tracemalloc.start()
    try:
        call(model, tmp_path / "m.onnx")
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < WEIGHT_BYTES / 4
    finally:
        tracemalloc.stop()
    assert threading.enumerate() == threads


def test_children_start_whatever_the_site_prints_and_the_path_holds(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    onnx.save(model_of("g (float[2] x) => (float[2] y) { a = Identity(x)  y = Sin(a) }"), tmp_path / "m.onnx")
    program = """if True:
        import pathlib, sys, eopt.commands.extract
        sys.path += [pathlib.Path("somewhere"), None, b"bytes"]
        stats = eopt.optimize_file("m.onnx", "out.onnx", exact=True, measure=True)
        assert (stats.after.nodes, stats.warnings) == (1, [])"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )
    assert done.returncode == 0
