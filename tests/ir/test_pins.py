"""A pin holds a node against ONNX Runtime, which says here what it ran."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from case_checks import model_of
from planning import assert_same_results, planning

from eopt.ir.liveness import as_run
from eopt.ir.targets.ort.target import ONNXRUNTIME
from eopt.ir.targets.target import PLAIN

# The runtime would merge `again` with `first`, and fold `derived`.
MODEL = model_of(
    """g (float[4,8] x) => (float[4,8] y) {
    first = Sin(x)  a = Softmax(first)  again = Sin(x)  b = Max(a, again)
    derived = Cos(w)  y = Sub(b, derived) }""",
    w=np.arange(8, dtype=np.float32),
)


def kernels_run(model, folder):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = ort.InferenceSession(model.SerializeToString(), options)
    session.run(None, {"x": np.full((4, 8), np.nan, np.float32)})
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]


@pytest.mark.parametrize(
    ("marked", "wanted"),
    [
        ((), ["Sin", "Softmax", "Max", "Sub"]),
        (("again",), ["Sin", "Softmax", "Sin", "Max", "Sub"]),
        (("again", "derived"), ["Sin", "Softmax", "Sin", "Max", "Cos", "Sub"]),
    ],
)
def test_a_pinned_node_runs_where_it_is_listed(tmp_path, marked, wanted):
    with planning(MODEL) as (space, _, written):
        original = space.input.planned
        graph = replace(original, nodes=[replace(n, pinned=n.outputs[0] in marked) for n in original.nodes])
        pinned = ONNXRUNTIME.pinned(graph, original, space.context)
        result = written(replace(space.input, graph=pinned))
        plain = PLAIN.pinned(graph, original, space.context)
    predicted = [node.op.name for node in as_run(pinned, ONNXRUNTIME).graph.nodes]
    for order in (predicted, kernels_run(result, tmp_path)):
        assert [name for name in order if name in wanted] == wanted
    assert [(node.op, node.pinned) for node in plain.nodes] == [(node.op, False) for node in original.nodes]
    assert_same_results(MODEL, result, x=(4, 8))
