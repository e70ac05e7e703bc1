import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from eopt.ir.constants import Constant
from eopt.ir.elements import byte_size, numpy_dtype, onnx_dtype

NUMERIC = {name: dtype for name, dtype in TensorProto.DataType.items() if name not in ("UNDEFINED", "STRING")}
each_type = pytest.mark.parametrize("dtype", NUMERIC.values(), ids=NUMERIC)


@each_type
def test_types_and_widths_are_those_of_the_onnx_package(dtype):
    assert numpy_dtype(dtype) == helper.tensor_dtype_to_np_dtype(dtype)
    assert onnx_dtype(numpy_dtype(dtype)) == dtype
    assert byte_size(dtype, 8) == len(numpy_helper.from_array(np.ones(8, numpy_dtype(dtype))).raw_data)


@each_type
@pytest.mark.parametrize("values", [[[1, -2], [0, 127]], [], 1])
def test_listed_numbers_give_the_bytes_of_raw_ones(dtype, values):
    array = np.array(values).astype(numpy_dtype(dtype))
    listed = helper.make_tensor("t", dtype, array.shape, array.ravel())
    assert Constant.from_proto(listed).proto("t") == numpy_helper.from_array(array, "t")
