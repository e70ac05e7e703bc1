import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

from eopt.ir.constants import FileRange
from eopt.ir.errors import ModelError
from eopt.ir.onnx import wire
from eopt.ir.onnx.load import load
from eopt.ir.onnx.save import to_proto

WEIGHT = np.arange(1000, dtype=np.float32)


def parse(body, inputs="float[2] x", ir=9, opset=18):
    return parse_model(
        f'<ir_version: {ir}, opset_import: ["" : {opset}]> g ({inputs}) => (float[2] y) {body}'
    )


def weighted(tensor=None):
    model = parse("{ y = Add (x, w) }")
    model.graph.initializer.append(tensor or numpy_helper.from_array(WEIGHT, "w"))
    return model


def external(path, location):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1000])
    wire.refer(tensor, "location", location, 0, WEIGHT.nbytes)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(weighted(tensor).SerializeToString())
    return path


def nested(depth):
    model = parse("{ y = Relu (x) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["x"], output=[f"t{level}"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "branch"
    return model


def test_weights_stay_in_the_file(tmp_path):
    large = np.arange(1 << 21, dtype=np.float32)
    model = weighted(numpy_helper.from_array(large, "w"))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(-large)))
    model.graph.initializer.append(helper.make_tensor("listed", TensorProto.FLOAT, [1000], WEIGHT))
    onnx.save(model, tmp_path / "m.onnx")
    tracemalloc.start()
    constants = load(tmp_path / "m.onnx").graph.constants
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 8
    for name, expected in ("w", large), ("c", -large), ("listed", WEIGHT):
        assert isinstance(constants[name].source, FileRange)
        np.testing.assert_array_equal(constants[name].array(), expected)


def test_nodes_are_sorted_and_inner_names_made_unique():
    proto = parse("""{
        y = If (x) <then_branch = t () => (float[2] r) { x = Neg (late) r = Abs (x) },
                    else_branch = e () => (float[2] r) { r = Abs (x) }>
        late = Relu (x)
    }""")
    before = proto.SerializeToString()
    graph = load(proto).graph
    assert [node.op.name for node in graph.nodes] == ["Relu", "If"]
    then, otherwise = graph.nodes[1].op.get("then_branch"), graph.nodes[1].op.get("else_branch")
    assert (list(then.producers), then.captures) == (["x_1", "r"], ("late",))
    assert (otherwise.outputs, otherwise.captures) == (("r_1",), ("x",))
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(("ir", "inputs", "defaults"), [(3, ("x",), []), (4, ("x", "w"), ["w"])])
def test_initializers_that_are_inputs(ir, inputs, defaults):
    graph = load(parse("<float[2] w = {1, 2}> { y = Add (x, w) }", "float[2] x, float[2] w", ir, 8)).graph
    assert (graph.inputs, list(graph.defaults), "w" in graph.constants) == (inputs, defaults, not defaults)


def test_constant_nodes_of_every_kind():
    body = """{ a = Constant <value_ints = [1, 2]> () b = Constant <value_string = "é"> ()
                c = Constant <value_strings = ["p", ""]> () y = Constant <value_float = 0.5> () }"""
    values = {name: value.array().tolist() for name, value in load(parse(body)).graph.constants.items()}
    assert values == {"a": [1, 2], "b": "é", "c": ["p", ""], "y": 0.5}


def test_the_hugging_face_cache_layout(tmp_path):
    external(tmp_path / "blobs/aa", "model.onnx_data")
    WEIGHT.tofile(tmp_path / "blobs/bb")
    folder = tmp_path / "snapshots/rev/onnx"
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/aa")
    (folder / "model.onnx_data").symlink_to("../../../blobs/bb")
    np.testing.assert_array_equal(load(folder / "model.onnx").graph.constants["w"].array(), WEIGHT)


def test_external_data_cannot_leave_the_folder(tmp_path):
    WEIGHT.tofile(tmp_path / "other")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link").symlink_to(tmp_path / "other")
    for location in "../other", str(tmp_path / "other"), "link":
        with pytest.raises(ModelError, match="outside the model's folder"):
            load(external(tmp_path / "model/m.onnx", location))


def test_external_data_that_is_missing_short_or_not_loaded(tmp_path):
    path = external(tmp_path / "m.onnx", "w.bin")
    with pytest.raises(ModelError, match="is missing"):
        load(path)
    WEIGHT[1:].tofile(tmp_path / "w.bin")
    with pytest.raises(ModelError, match="is cut off"):
        load(path)
    WEIGHT.tofile(tmp_path / "w.bin")
    proto = onnx.load(path, load_external_data=False)
    with pytest.raises(ModelError, match="not loaded"):
        load(proto)
    np.testing.assert_array_equal(load(proto, base=tmp_path).graph.constants["w"].array(), WEIGHT)


BAD_FILES = {
    "is empty": b"",
    "is cut off": weighted().SerializeToString()[:2000],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\n<!DOCTYPE html><html></html>",
    "zip archive": b"PK\x03\x04" + bytes(40),
    "pickle": pickle.dumps({"weight": 1}, 2),
    "safetensors": (8).to_bytes(8, "little") + b'{"a": 1}',
    "not an ONNX model": b"some words",
    "cycle: tensor '[ab]'": parse("{ y = Neg (a) a = Neg (b) b = Neg (a) }"),
    "'q' is read by a Neg node": parse("{ y = Neg (q) }"),
    "'y' is read by graph": parse("{ z = Neg (x) }"),
    "'y' is defined twice": parse("{ y = Neg (x) y = Abs (x) }"),
    "opset 6": parse("{ y = Neg (x) }", opset=6),
    "has 4,000 bytes and needs 8": weighted(
        TensorProto(name="w", data_type=1, dims=[2], raw_data=bytes(4000))
    ),
    "does not fit": weighted(TensorProto(name="w", data_type=1, dims=[2], float_data=[1])),
    "unknown element type": weighted(TensorProto(name="w", data_type=99)),
    "nested more than": nested(wire.MAX_DEPTH + 1),
    "more than 30 deep": nested(wire.MAX_DEPTH + 10),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_are_named(tmp_path, cause):
    content = BAD_FILES[cause]
    (tmp_path / "m.onnx").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(ModelError, match=cause):
        load(tmp_path / "m.onnx")


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(ModelError, match="No such file"):
        load(tmp_path / "absent.onnx")


def test_limits(tmp_path, monkeypatch):
    onnx.save(nested(wire.MAX_DEPTH), tmp_path / "m.onnx")
    assert len(list(load(tmp_path / "m.onnx").graph.walk())) == wire.MAX_DEPTH + 1
    monkeypatch.setattr(wire, "MAX_NODES", 5)
    with pytest.raises(ModelError, match="more than 5 nodes"):
        load(tmp_path / "m.onnx")


def test_damage_anywhere_gives_a_model_or_a_model_error(tmp_path):
    model = parse("<float[2] w = {1, 2}> { t = Squeeze <axes = [0]> (x) y = Add (t, w) }", opset=11)
    data, rng = model.SerializeToString(), np.random.default_rng(0)
    refused = 0
    for position in [*range(len(data))] * 8:
        (tmp_path / "m.onnx").write_bytes(data[:position] + rng.bytes(1) + data[position + 1 :])
        try:
            to_proto(load(tmp_path / "m.onnx"))
        except ModelError:
            refused += 1
    assert refused > len(data)


@pytest.mark.parametrize("node", ["y = MatMul(x)", "y = MatMul(x, x, x)", "y = Slice()", "y = TopK(x, x)"])
def test_a_wrong_number_of_operands_or_results_is_refused(node):
    text = f'<ir_version: 9, opset_import: ["" : 18]> g (float[2,2] x) => (float[2,2] y) {{ {node} }}'
    with pytest.raises(ModelError, match="which opset 18 does not allow"):
        load(onnx.parser.parse_model(text))
