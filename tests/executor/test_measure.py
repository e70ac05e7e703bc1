import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

from eopt.executor.measure import child as meter
from eopt.executor.measure.runs import measure, observe_shapes
from eopt.ir.errors import ModelError
from eopt.ir.onnx.load import load

MIB = 1 << 20


def parse(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text)


@pytest.fixture
def chain(tmp_path):
    """Two tensors of the requested size are live at a time, beside 16 MiB of weights."""
    model = parse("""
    g (int64[1] size) => (float[1] y) {
      a = ConstantOfShape (size)  b = Sin (a)  c = Cos (b)  d = Sin (c)
      e = ReduceMax (d)  f = Mul (e, w)  y = ReduceMax (f)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4 * MIB, "float32"), "w"))
    onnx.save(model, tmp_path / "chain.onnx")
    return tmp_path / "chain.onnx"


def test_plain_settings_measure_the_live_tensors(chain):
    found = measure(chain, {"size": np.array([8 * MIB])}, settings="plain")
    assert found.working_bytes == pytest.approx(64 * MIB, rel=0.05)
    assert found.loaded_bytes > 16 * MIB and found.seconds > 0


def test_default_settings_take_at_least_the_live_tensors(chain):
    assert 62 * MIB < measure(chain, {"size": np.array([8 * MIB])}).working_bytes < 256 * MIB


def test_a_failing_run_names_its_cause(chain):
    with pytest.raises(ModelError, match=r"cannot measure .*size"):
        measure(chain, {})


def sampled_growth():
    meter.reset_high_water = lambda: False
    np.ones(128 * MIB, "uint8")
    before = meter.settled()
    with meter.Peak() as peak:
        held = np.ones(64 * MIB, "uint8")
        time.sleep(0.3)
        del held
    return peak.bytes - before


def test_sampling_finds_a_peak_below_an_old_high_water_mark():
    # In a fresh process, as the measurement is: this one's heap depends on the tests before it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(sampled_growth).result()
    assert growth == pytest.approx(64 * MIB, rel=0.1)


def test_observed_shapes_include_those_that_depend_on_data():
    model = parse("""
    g (float[n] x) => (float[?] y) <int64 i = {0}> {
      found = NonZero (x)  items = SequenceConstruct (x, x)  first = SequenceAt (items, i)
      row = Gather (found, i)  y = Gather (first, row)
    }""")
    shapes = observe_shapes(load(model), {"x": np.float32([1, 0, 2, 0, 3])})
    assert shapes == {"x": (5,), "i": (), "found": (1, 3), "first": (5,), "row": (3,), "y": (3,)}
