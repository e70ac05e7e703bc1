import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, defs, helper

from eopt.ir.constants import Constant, ints
from eopt.ir.graph import Op, RawAttribute, TensorType
from eopt.ir.onnx import forms
from eopt.ir.onnx.schemas import canonical


def lift(name, opset, inputs=("x",), outputs=("y",), **attributes):
    return forms.lift(helper.make_node(name, inputs, outputs, **attributes), {"": opset})


def lowered(op, operands, outputs, opsets):
    constants = {f"c{i}": value for i, value in enumerate(operands) if isinstance(value, Constant)}
    names = [f"c{i}" if isinstance(value, Constant) else value for i, value in enumerate(operands)]
    node = forms.lower(op, names, outputs, opsets, constants.get)
    return node.input[:], {a.name: helper.get_attribute_value(a) for a in node.attribute}


def can_lower(op, operands, opset):
    constants = [value if isinstance(value, Constant) else None for value in operands]
    return forms.can_lower(op, constants, [bool(value) for value in operands], {"": opset})


@pytest.mark.parametrize(
    ("name", "opset", "attributes", "values"),
    [
        ("Squeeze", 11, {"axes": [-1]}, [[-1]]),
        ("Squeeze", 11, {}, []),
        ("ReduceMean", 17, {"axes": [0, 2], "keepdims": 0}, [[0, 2]]),
        ("Split", 11, {"split": list(range(100))}, [list(range(100))]),
        ("Slice", 9, {"starts": [1], "ends": [3], "axes": [2]}, [[1], [3], [2]]),
        ("Pad", 10, {"pads": [1, 1], "value": 2.0}, [[1, 1], 2.0]),
        ("Clip", 9, {"max": 6.0}, ["", 6.0]),
        ("TopK", 9, {"k": 3}, [[3]]),
        ("Dropout", 10, {"ratio": 0.25}, [0.25]),
        ("DFT", 17, {}, ["", 1]),
        ("Upsample", 7, {"scales": [1.0, 2.0]}, [[1.0, 2.0]]),
    ],
)
def test_attributes_become_operands_and_go_back(name, opset, attributes, values):
    op, operands = lift(name, opset, **attributes)
    assert [operand and operand.array().tolist() for operand in operands[1:]] == values
    assert lowered(op, operands, ["y"], {"": opset}) == (["x"], attributes)


def test_no_version_of_any_operator_gains_an_attribute():
    for known in defs.get_all_schemas_with_history():
        opsets = {known.domain: max(known.since_version, 0 if known.domain else 7)}
        schema = defs.get_schema(known.name, opsets[known.domain], known.domain)
        inputs = ["x"] * schema.min_input
        op, operands = forms.lift(helper.make_node(schema.name, inputs, ["y"], domain=schema.domain), opsets)
        assert canonical(op) == op
        written, attributes = lowered(op, operands, ["y"], opsets)
        assert (written, attributes.keys() - {"num_outputs"}) == (inputs, set()), schema.name


@pytest.mark.parametrize("name", ["Reshape", "Shape", "ReduceSum", "DequantizeLinear", "AveragePool"])
def test_equal_meaning_gives_equal_operators(name):
    assert lift(name, 10)[0] == lift(name, 21)[0] == canonical(Op(name))


def test_canonical_values_are_those_of_a_file():
    assert canonical(Op.of("LeakyRelu", alpha=0.1)) == lift("LeakyRelu", 16, alpha=0.1)[0]
    assert lowered(Op.of("Elu", alpha=2), ["x"], ["y"], {"": 16})[1]["alpha"].hex() == (2.0).hex()
    one = helper.make_tensor("named", TensorProto.INT64, [1], [1])
    assert canonical(Op.of("ConstantOfShape", value=ints([1]))) == lift("ConstantOfShape", 9, value=one)[0]


def test_changed_defaults_and_names_keep_their_meaning():
    assert lift("RoiAlign", 10)[0].get("coordinate_transformation_mode") == "output_half_pixel"
    assert lift("GridSample", 16, mode="bicubic")[0] == lift("GridSample", 20, mode="cubic")[0]
    op, operands = lift("Resize", 10, ["x", "scales"])
    assert (op.get("legacy"), operands) == (1, ["x", "", "scales"])


def test_old_softmax_is_modern_only_on_the_last_axis():
    op, _ = lift("Softmax", 11)
    assert forms.modernized(op, [TensorType(1, (2, 3, 4))]).get("legacy") == 1
    modern = forms.modernized(op, [TensorType(1, (2, 3))])
    assert modern == lift("Softmax", 13)[0]
    assert lowered(modern, ["x"], ["y"], {"": 11}) == (["x"], {"axis": -1})
    assert not can_lower(Op.of("Softmax", axis=1), ["x"], 11)


def test_old_clip_is_modern_only_on_float32():
    op, _ = lift("Clip", 9, min=0.0)
    assert forms.modernized(op, [TensorType(TensorProto.FLOAT)]) == Op("Clip")
    assert forms.modernized(op, [TensorType(TensorProto.DOUBLE)]).get("legacy") == 1


@pytest.mark.parametrize(("opset", "attributes"), [(11, {}), (13, {}), (18, {"num_outputs": 2})])
def test_split_without_sizes(opset, attributes):
    op, _ = lift("Split", opset, outputs=["a", "b"], **attributes)
    assert op == Op.of("Split", axis=0, num_outputs=2)
    for made in op, Op("Split"):
        assert lowered(made, ["x"], ["a", "b"], {"": opset}) == (["x"], attributes)


@pytest.mark.parametrize(
    ("op", "operands", "since"),
    [
        (Op("Gelu"), ["x"], 20),
        (Op("Gemm"), ["a", "b"], 11),
        (Op.of("Reshape", allowzero=1), ["x", "shape"], 14),
        (Op("Unsqueeze"), ["x", "axes"], 13),
        (Op("Unsqueeze"), ["x", ints([-1])], 11),
        (Op("Slice"), ["x", ints([0]), ints([4]), "", ints([2])], 10),
        (Op("Pad"), ["x", "pads", "", "axes"], 18),
        (Op("Clip"), ["x", Constant.of(np.array(0.1))], 11),
        (Op("Resize"), ["x", "", "scales"], 13),
    ],
)
def test_can_lower_from_the_opset_that_has_the_form(op, operands, since):
    assert can_lower(op, operands, since)
    assert not can_lower(op, operands, since - 1)


def test_unknown_operators_keep_every_bit():
    for attributes in {"a": 1}, {"a": 1.0}, {"a": -0.0}, {"a": b"\xff"}, {"a": [0.5]}, {"legacy": 1}:
        node = helper.make_node("Thing", ["x", ""], ["y"], domain="custom", **attributes)
        op, operands = forms.lift(node, {"custom": 1})
        written = forms.lower(op, operands, ["y"], {"custom": 1}, {}.get)
        assert written.SerializeToString() == node.SerializeToString()


def test_references_to_function_attributes_stay_as_written():
    node = helper.make_node("ReduceMean", ["x"], ["y"])
    node.attribute.add(name="axes", ref_attr_name="over", type=AttributeProto.INTS)
    op, operands = forms.lift(node, {"": 13})
    assert op.get("legacy") and isinstance(op.get("axes"), RawAttribute) and not forms.is_pure(op)
    assert forms.lower(op, operands, ["y"], {"": 13}, {}.get) == node


def test_purity():
    assert forms.is_pure(Op("Relu")) and forms.is_pure(Op("CategoryMapper", domain="ai.onnx.ml"))
    assert forms.is_pure(Op("Dropout"), ["x", "ratio"])
    assert not forms.is_pure(Op("Dropout"), ["x", "", "training"])
    assert not forms.is_pure(Op("BatchNormalization"), ["x"], ["y", "mean"])
    assert not any(map(forms.is_pure, [Op("Bernoulli"), Op("Mine"), Op("Relu", domain="local")]))
