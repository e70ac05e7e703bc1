"""False shapes, declared or inferred, must not make the runtime reuse a buffer of another size."""

import numpy as np
import onnx.parser
import pytest
from case_checks import session

import eopt


def model(opset, declared):
    return onnx.parser.parse_model(f"""<ir_version: 7, opset_import: ["" : {opset}]>
        g (float[n] x) => (float[1] z) <int64[1] zero = {{0}}, int64[1] two = {{2}} {declared}> {{
          a = Exp(x)  b = Slice(a, zero, two, zero)  y = ReduceMax(b)
          c = Add(a, y)  d = Mul(c, a)  e = Sin(d)  f = Add(e, d)  z = ReduceMax(f)
        }}""")


def shapes(result):
    return {
        v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim]
        for v in result.graph.value_info
    }


@pytest.mark.parametrize("declared", ["", ", float[n] b", ", float[k] a, float[k] b, float[k] c"])
@pytest.mark.parametrize("opset", [10, 13])
def test_a_slice_is_not_taken_for_its_operand(opset, declared):
    feed = {"x": np.linspace(0, 1, 9, dtype="float32")}
    result = eopt.optimize(model(opset, declared), dims={"n": 9})
    np.testing.assert_allclose(session(result).run(None, feed), session(model(13, "")).run(None, feed), 1e-5)


def test_true_names_stay_and_false_sizes_go():
    result = eopt.optimize(model(13, ", float[k] a, float[9] b, float[k] c, float[n] d"), dims={"n": 9})
    assert shapes(result) == {"a": ["k"], "c": ["k"], "d": ["n"]}


def test_axes_of_an_early_opset_are_sorted_and_counted_from_the_front():
    original = onnx.parser.parse_model("""<ir_version: 4, opset_import: ["" : 9]>
        g (float[n,3,1] x) => (float[?,?,?,?] y) {
          a = Squeeze<axes=[-1]>(x)  b = Softmax(a)  y = Unsqueeze<axes=[3,0]>(b) }""")
    result = eopt.optimize(original, dims={"n": 9})
    onnx.checker.check_model(result, full_check=True)
    assert [a.ints for node in result.graph.node for a in node.attribute if a.name == "axes"] == [[2], [0, 3]]
