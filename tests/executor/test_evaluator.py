import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir.graph import Op


def run(op, *inputs, opset=21, outputs=(True,)):
    return RuntimeEvaluator({"": opset}).run(op, inputs, outputs)


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_attribute_operands_work_at_every_opset(opset):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    (total,) = run(Op.of("ReduceSum", keepdims=0), x.T, np.array([1]), opset=opset)
    assert total.tolist() == [3, 5, 7]
    halves = run(Op.of("Split"), x, opset=opset, outputs=(True, True))
    assert [half.tolist() for half in halves] == [[[0, 1, 2]], [[3, 4, 5]]]


def test_scalars_stay_scalars_and_operands_may_be_omitted():
    (clipped,) = run(Op.of("Clip"), np.float32(5), None, np.array(2, np.float32))
    assert (clipped.shape, clipped.item()) == ((), 2)


@pytest.mark.parametrize("dtype", [T.FLOAT16, T.BFLOAT16, T.FLOAT8E4M3FN, T.INT4, T.UINT4])
def test_narrow_types_go_in_and_come_out(dtype):
    values = np.array([1, 2, 7], np.float32)
    (narrow,) = run(Op.of("Cast", to=dtype), values)
    assert narrow.dtype == helper.tensor_dtype_to_np_dtype(dtype)
    assert run(Op.of("Cast", to=T.FLOAT), narrow)[0].tolist() == [1, 2, 7]


def test_strings():
    (picked,) = run(Op.of("Gather"), np.array(["a", "é"], object), np.array([1, 0]))
    assert picked.tolist() == ["é", "a"]
    assert run(Op.of("Identity"), np.array(["a"], object))[0].tolist() == ["a"]


def test_failures_give_none_and_print_nothing(capfd):
    one, lowest = np.array([1]), np.array([np.iinfo(np.int64).min])
    assert run(Op.of("Div"), one, one * 0) is None
    assert run(Op.of("Mod"), lowest, -one) is None
    assert run(Op.of("Gather"), one, one * 9) is None
    assert run(Op.of("NoSuchOperator"), one) is None
    assert run(Op.of("SequenceConstruct"), one) is None
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("opset", "op", "inputs", "output", "expected"),
    [
        (18, Op.of("Gemm"), [T.FLOAT, T.FLOAT], T.FLOAT, True),
        (18, Op.of("Gemm"), [T.FLOAT16, T.FLOAT16], T.FLOAT16, True),
        (18, Op.of("Gemm"), [T.INT64, T.INT64], T.INT64, False),
        (18, Op.of("Add"), [T.FLOAT, T.DOUBLE], T.FLOAT, False),
        (13, Op.of("Relu"), [T.INT32], T.INT32, False),
        (14, Op.of("Relu"), [T.INT32], T.INT32, True),
        (18, Op.of("Gelu"), [T.FLOAT], T.FLOAT, False),
        (18, Op.of("Mish"), [T.FLOAT], T.FLOAT, True),
        (11, Op.of("Unsqueeze"), [T.FLOAT, T.INT64], T.FLOAT, True),
        (18, Op.of("Resize"), [T.FLOAT, 0, T.FLOAT], T.FLOAT, True),
        (18, Op("Gelu", domain="com.microsoft"), [T.FLOAT], T.FLOAT, True),
    ],
)
def test_supports(opset, op, inputs, output, expected):
    assert RuntimeEvaluator({"": opset, "com.microsoft": 1}).supports(op, inputs, [output]) is expected
