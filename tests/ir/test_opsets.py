"""`opset` converts rightly or refuses. ONNX Runtime is the judge."""

from contextlib import suppress

import conformance
import numpy as np
import onnx
import pytest
from case_checks import loads_at_defaults, model_of, session

import eopt

IMAGE = np.random.default_rng(0).standard_normal((2, 4, 5, 5), np.float32)
UP, DOWN = "float[4] s = {1, 1, 1.7, 2.5}", "float[4] s = {1, 1, 0.7, 0.5}"
GROUPS = "float[2] s = {2, 3}, float[2] b = {1, -1}"
ONE_IN = 45


def on_an_image(opset, constants, nodes):
    return model_of(f"g (float[2,4,5,5] x) => (float[?,?,?,?] y) <{constants}> {{ {nodes} }}", opset)


@pytest.mark.parametrize(
    ("source", "target", "constants", "nodes"),
    [
        *(
            (*opsets, "", f"y = {kind}{axis}(x)")
            for opsets in ((11, 13), (13, 11), (18, 9))
            for kind in ("Softmax", "LogSoftmax", "Hardmax")
            for axis in ("", "<axis = 1>")
        ),
        (9, 13, UP, 'y = Upsample<mode = "linear">(x, s)'),
        (10, 11, UP, "y = Resize(x, s)"),
        (10, 18, DOWN, "y = Resize(x, s)"),
        (10, 9, UP, "y = Resize(x, s)"),
        (9, 13, "", "y = Clip<min = -0.5>(x)"),
        (13, 9, "float high = {0.5}", 'y = Clip(x, "", high)'),
        (18, 11, "int64[1] a = {-1}", "y = ReduceMax(x, a)"),
        (18, 13, "", "z, y = Split<axis = 2, num_outputs = 2>(x)"),
        (18, 21, GROUPS, "y = GroupNormalization<num_groups = 2>(x, s, b)"),
    ],
)
def test_a_change_of_meaning_is_crossed(source, target, constants, nodes):
    model = on_an_image(source, constants, nodes)
    result = eopt.optimize(model, opset=target)
    onnx.checker.check_model(result, full_check=True)
    assert result.opset_import[0].version == target
    (wanted,), (got,) = (session(m).run(None, {"x": IMAGE}) for m in (model, result))
    np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("source", "target", "constants", "nodes"),
    [
        (13, 10, UP, 'y = Resize<mode = "linear">(x, "", s)'),
        (10, 9, DOWN, "y = Resize(x, s)"),
        (20, 18, "", "y = Gelu(x)"),
        (19, 18, "", 'y = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [1, 1], strides = [3, 3]>(x)'),
        (19, 18, "int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}", 'y = Pad<mode = "wrap">(x, p)'),
        (18, 19, "", "y = AveragePool<kernel_shape = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)"),
        (19, 18, "", "y = AveragePool<kernel_shape = [99, 2], strides = [99, 1], count_include_pad = 1>(x)"),
    ],
)
def test_a_node_without_an_equal_is_named(source, target, constants, nodes):
    model = on_an_image(source, constants, nodes)
    with pytest.raises(eopt.OptionError, match=f"the {model.graph.node[0].op_type} that gives 'y'"):
        eopt.optimize(model, opset=target)


@pytest.mark.parametrize(
    ("target", "constants", "node", "operands"),
    [
        (22, "float[1,4,1,1] w = {1, 2, 3, 4}", 'y = Conv(x, w, "")', 3),
        (13, "int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}", 'y = Pad(x, p, "", "")', 3),
        (9, "", 'y = Clip(x, "", "")', 1),
    ],
)
def test_empty_operand_names_stay_where_they_can(target, constants, node, operands):
    """The runtime gives a Conv its blocked kernel, which rounds differently, only without them."""
    model = on_an_image(18, constants, node)
    result = eopt.optimize(model, opset=target, exact=True)
    onnx.checker.check_model(result, full_check=True)
    assert [len(node.input) for node in result.graph.node] == [operands]


def test_a_conversion_that_the_runtime_would_not_load_is_refused():
    """From opset 21 it moves a signed quantization past a Reshape, and then fails on its own node."""
    model = model_of(
        """g (float[n] x) => (float[?] y) <float s = {0.125}, int8 z = {3}, int64[1] flat = {-1}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  r = Reshape(d, flat)
        y = ReduceMax(r) }""",
        18,
    )
    try:
        result = eopt.optimize(model, opset=22)
    except eopt.OptionError as refusal:
        assert "would not load" in str(refusal)
    else:
        assert loads_at_defaults(result)


def test_a_sample_of_node_tests_passes_at_other_opsets():
    converted, wrong = 0, []
    for index, case in enumerate(conformance.node_tests()[::ONE_IN]):
        _, model, feeds = next(conformance.variants(case))
        for opset in ((10, 18), (12, 21))[index % 2] if conformance.passes(case, model, feeds) else ():
            with suppress(eopt.OptionError):
                result, converted = eopt.optimize(model, opset=opset), converted + 1
                wrong += [(case.name, opset)] * (not conformance.passes(case, result, feeds))
    assert not wrong
    assert converted > 25


def test_exact_refuses_an_opset_at_which_the_runtime_rounds_otherwise():
    model = on_an_image(18, "", "y = AveragePool<kernel_shape = [2, 3], strides = [2, 2]>(x)")
    assert eopt.optimize(model, opset=19).opset_import[0].version == 19
    assert eopt.optimize(model, opset=17, exact=True).opset_import[0].version == 17
    with pytest.raises(eopt.OptionError, match="rounds differently"):
        eopt.optimize(model, opset=19, exact=True)
