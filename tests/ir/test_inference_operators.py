"""Single operators on an axis of every small length, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from shape_checks import disagreements, inference_of, run_all, session_of


def floats(*shape):
    return np.ones(shape, np.float32)


def check(kind, shape, operands, attributes, results=1):
    """The operator on a float input of this shape, in which "n" takes each length."""
    names = ["" if operand is None else f"c{slot}" for slot, operand in enumerate(operands)]
    domain, _, name = kind.rpartition(".")
    outputs = [f"y{index}" for index in range(results)]
    graph = helper.make_graph(
        [helper.make_node(name, ["x", *names], outputs, domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [onnx.ValueInfoProto(name="y0")],
        [numpy_helper.from_array(np.asarray(c), n) for n, c in zip(names, operands, strict=True) if n],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    inferred, session, runs = inference_of(proto).annotate().graph, session_of(proto), 0
    for length in range(0 if name in ("Slice", "Conv", "ReduceSum") else 1, 13):
        try:
            values = run_all(session, {"x": floats(*(length if dim == "n" else dim for dim in shape))})
        except (Fail, InvalidArgument, RuntimeException):
            continue
        assert disagreements(inferred, values) == []
        runs += 1
    assert runs
    for tensor in inferred.types_of(outputs):
        assert tensor.dtype
        assert {symbol.name for dim in tensor.shape for symbol in getattr(dim, "symbols", ())} <= {"n"}


PADDINGS = [{"pads": [2, 1]}, {"auto_pad": "VALID"}, {"auto_pad": "SAME_UPPER"}]


@pytest.mark.parametrize(("padding", "stride"), list(itertools.product(PADDINGS, (1, 2, 5))))
def test_windows(padding, stride):
    attributes = {"strides": [stride], **padding}
    check("Conv", [1, 1, "n"], [floats(2, 1, 3)], attributes | {"dilations": [2 if "pads" in padding else 1]})
    check("ConvTranspose", [1, 1, "n"], [floats(1, 2, 3)], attributes | {"output_padding": [stride // 2]})
    for ceil_mode in (0, 1):
        check("MaxPool", [1, 1, "n"], [], attributes | {"kernel_shape": [3], "ceil_mode": ceil_mode})


@pytest.mark.parametrize("step", [1, 3, -1])
def test_slices(step):
    ends = [0, 4, -3, -(2**63)] + [2**63 - 1] * (step > 0)
    for start, end in itertools.product([0, 2, -1, -5, 2**63 - 1], ends):
        check("Slice", ["n"], [[start], [end], [0], [step]], {})


@pytest.mark.parametrize(
    "case",
    [
        ("Split", [2, "n"], [], {"axis": 1, "num_outputs": 3}, 3),
        ("Pad", [2, "n"], [[-1, 3], None, [-1]], {}),
        ("Resize", [1, 1, "n", "n"], [None, np.float32([1, 1, 0.5, 3])], {}),
        ("ReduceSum", [2, "n", 3], [[1]], {}),
        ("TopK", ["n", 5], [[2]], {}, 2),
        ("Einsum", [4, "n", 3], [floats(3, 2)], {"equation": "...j,jk"}),
        ("MatMul", [3], [floats(4, 3, 2)], {}),
        ("Gemm", [3, "n"], [floats(2, 3), floats(2)], {"transA": 1, "transB": 1}),
        ("GatherND", [2, "n", 3], [[[0], [1], [0]]], {}),
        ("Flatten", [2, "n", "n"], [], {"axis": -2}),
        ("SpaceToDepth", [1, 1, "n", 4], [], {"blocksize": 2}),
        ("LayerNormalization", ["n", 4], [floats(4)], {}, 3),
        ("DynamicQuantizeLinear", ["n", 4], [], {}, 3),
        ("STFT", [1, "n", 1], [2, floats(4)], {}),
        ("LSTM", ["n", 2, 3], [floats(1, 20, 3), floats(1, 20, 5)], {"hidden_size": 5}, 3),
        ("Det", ["n", 2, 2], [], {}),
        ("SimplifiedLayerNormalization", ["n", 4], [floats(4)], {}),
        ("com.microsoft.FusedMatMul", [2, 3, "n"], [floats(3, 5)], {"transA": 1}),
        ("com.microsoft.Attention", [1, "n", 4], [floats(4, 12), floats(12)], {"num_heads": 2}),
        ("com.microsoft.MultiHeadAttention", [1, "n", 4], [floats(1, 3, 4)] * 2, {"num_heads": 2}),
        (
            "com.microsoft.MatMulNBits",
            ["n", 16],
            [np.ones((3, 1, 8), "u1"), floats(3)],
            {"K": 16, "N": 3, "block_size": 16},
        ),
    ],
    ids=lambda case: case[0],
)
def test_operator(case):
    check(*case)
