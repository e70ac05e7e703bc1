"""Tensors are found wherever a model keeps them, and what names a tensor stays true."""

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from onnx import external_data_helper, helper, numpy_helper

import eopt

WEIGHT = np.arange(512, dtype=np.float32)
CHAIN = """g (float[4] x) => (float[4] y) <float scale = {0.5}> {
    a = Sin(x)  b = Identity(a)  unused = Exp(x)  y = Cos(b) }"""


def put_outside(tensor, folder):
    (folder / "w.bin").write_bytes(tensor.raw_data)
    external_data_helper.set_external_data(tensor, "w.bin")
    tensor.ClearField("raw_data")


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("function_opset", [21, 13], ids=["inlined", "kept"])
def test_the_default_of_a_function_may_be_external(tmp_path, function_opset, external_data):
    model = model_of(f"""g (float[512] x) => (float[512] y) {{ y = local.F(x) }}
        <domain: "local", opset_import: ["" : {function_opset}]>
        F (a) => (b) {{ w = Constant<value: tensor = @w>()  b = Add(a, w) }}""")
    model.functions[0].attribute_proto.append(helper.make_attribute("w", numpy_helper.from_array(WEIGHT)))
    put_outside(model.functions[0].attribute_proto[0].t, tmp_path)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "out").mkdir()
    eopt.optimize_file(tmp_path / "m.onnx", tmp_path / "out/m.onnx", external_data=external_data)
    (tmp_path / "w.bin").unlink()
    (got,) = session(eopt.optimize(tmp_path / "out/m.onnx")).run(None, {"x": WEIGHT})
    np.testing.assert_array_equal(got, 2 * WEIGHT)


def test_operands_that_shape_inference_reads_stay_in_the_model_file(tmp_path):
    parts = ", ".join(f"p{i}" for i in range(200))
    text = f"g (float[400] x) => (float[2] y) {{ {parts} = Split(x, sizes)  y = Sum({parts}) }}"
    model = model_of(text, sizes=np.full(200, 2))
    eopt.optimize_file(model, tmp_path / "m.onnx", external_data=True)
    assert eopt.verify(model, tmp_path / "m.onnx").ok


def test_an_annotation_stays_with_its_scale_or_goes_with_a_warning():
    model = model_of(CHAIN)
    for name in ("y", "unused"):
        annotation = model.graph.quantization_annotation.add(tensor_name=name)
        annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    with pytest.warns(UserWarning, match="quantization annotation of 'unused' was dropped"):
        result = eopt.optimize(model)
    assert list(result.graph.quantization_annotation) == [model.graph.quantization_annotation[0]]
    assert [tensor.name for tensor in result.graph.initializer] == ["scale"]


def test_a_sharding_spec_names_only_its_nodes_tensors():
    model = model_of(CHAIN)
    model.ir_version = 11
    model.configuration.add(name="pair", num_devices=2)
    for node in model.graph.node[0], model.graph.node[-1]:
        configuration = node.device_configurations.add(configuration_id="pair")
        configuration.sharding_spec.extend(
            onnx.ShardingSpecProto(tensor_name=name) for name in (*node.input, *node.output)
        )
    with pytest.warns(UserWarning, match="sharding spec of 'b' was dropped"):
        result = eopt.optimize(model)
    specs = [[s.tensor_name for s in n.device_configurations[0].sharding_spec] for n in result.graph.node]
    assert specs == [["x", "a"], ["y"]]


def test_training_info_goes_with_a_warning():
    model = model_of(CHAIN)
    model.training_info.add().update_binding.add(key="scale", value="y")
    with pytest.warns(UserWarning, match="training_info was dropped"):
        assert not eopt.optimize(model).training_info
