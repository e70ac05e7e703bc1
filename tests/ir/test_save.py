import errno
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

from eopt.ir.constants import Constant
from eopt.ir.errors import OutputError
from eopt.ir.graph import TensorType
from eopt.ir.host.outputs import Outputs
from eopt.ir.onnx import wire
from eopt.ir.onnx.load import load
from eopt.ir.onnx.save import PAGE_BYTES, save, to_proto
from eopt.ir.shapes.dims import symbol

X = np.arange(500, dtype=np.float32)


def run(model, **feeds):
    onnx.checker.check_model(model)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return [value.tolist() for value in ort.InferenceSession(source).run(None, feeds)]


def branching(ir=9, opset=18):
    """y = x + w + v if flag, with w in the main graph and v in a branch."""
    proto = parse_model(f"""<ir_version: {ir}, opset_import: ["" : {opset}]>
    g (float[500] x, bool flag) => (float[500] y) {{
        t = Add (x, w)
        y = If (flag) <then_branch = a () => (float[500] p) {{ p = Add (t, v) }},
                       else_branch = b () => (float[500] q) {{ q = Neg (t) }}>
    }}""")
    proto.graph.initializer.append(numpy_helper.from_array(X, "w"))
    proto.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(2 * X, "v"))
    return load(proto)


def assert_right(model):
    assert run(model, x=X, flag=np.array(True)) == [(4 * X).tolist()]


def with_weight(model, compute):
    return replace(model, graph=replace(model.graph, constants={"w": Constant(1, (500,), compute)}))


def test_a_round_trip_changes_nothing(tmp_path):
    proto = parse_model("""<ir_version: 10, opset_import: ["" : 11, "unused" : 3, "local" : 1],
        doc_string: "words", metadata_props: ["key" : "value"]>
    g (float[N,1] x) => (float[N] y) <float[N] s> { [first] s = Squeeze <axes = [1]> (x) y = local.F (s) }
    <domain: "local", opset_import: ["" : 11]> F (a) => (b) { b = Neg (a) }""")
    proto.graph.node[0].doc_string = "note"
    proto.graph.node[0].metadata_props.add(key="origin", value="layer")
    proto.graph.node[0].ClearField("domain")
    proto.functions[0].node[0].ClearField("domain")
    values, indices = numpy_helper.from_array(X[:1], "sparse"), numpy_helper.from_array(np.array([2]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    model = load(proto)
    save(model, tmp_path / "m.onnx")
    assert to_proto(model) == onnx.load(tmp_path / "m.onnx") == proto
    assert to_proto(model).ByteSize() == (tmp_path / "m.onnx").stat().st_size


def test_ir_version_3_stays_valid():
    proto = to_proto(branching(ir=3, opset=9))
    assert (proto.ir_version, [value.name for value in proto.graph.input]) == (3, ["x", "flag", "w"])
    assert_right(proto)


def test_branches_may_return_outer_values_constants_and_one_value_twice():
    model = load(
        parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (float[1] x, bool flag) => (float[1] y, float[1] z) {
            y, z = If (flag) <then_branch = a () => (float[1] x, float[1] k) <float[1] k = {7}> {},
                              else_branch = b () => (float[1] q, float[1] q) { q = Neg (x) }>
        }""")
    )
    assert run(to_proto(model), x=X[1:2], flag=np.array(True)) == [[1], [7]]
    assert run(to_proto(model), x=X[1:2], flag=np.array(False)) == [[-1], [-1]]


def test_an_undeclared_output_is_declared_from_its_type():
    model = load(
        parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (float[N] x) => (float[N] y) { t = Neg (x) y = Abs (t) }""")
    )
    types = {"t": TensorType(TensorProto.FLOAT, (symbol("N", 1), symbol("other", 1), 3))}
    proto = to_proto(replace(model, graph=replace(model.graph, outputs=("t",), types=types).pruned()))
    assert proto.graph.output[:] == [helper.make_tensor_value_info("t", TensorProto.FLOAT, ["N", None, 3])]
    assert not proto.graph.value_info


def test_lazy_constants_are_computed_once_and_only_to_be_written(tmp_path):
    calls = []
    model = with_weight(branching(), lambda: calls.append(1) or X)
    assert calls == []
    save(model, tmp_path / "m.onnx")
    assert calls == [1]
    assert_right(tmp_path / "m.onnx")


def test_external_data_is_aligned_and_may_replace_its_own_source(tmp_path):
    path = tmp_path / "m.onnx"
    save(branching(), path, external_data=True)
    first = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert len(first["m.onnx.data"]) == PAGE_BYTES + X.nbytes
    save(load(path), path, external_data=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == first
    assert_right(path)


def test_past_the_message_limit_data_is_external(tmp_path, monkeypatch):
    model = branching()
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 3000)
    with pytest.raises(OutputError, match="write it to a path"):
        to_proto(model)
    save(model, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 3000
    assert_right(tmp_path / "m.onnx")


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), OutputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_the_old_output_alone(tmp_path, failure, raised, external_data):
    def fail():
        raise failure

    (tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(raised):
        save(with_weight(branching(), fail), tmp_path / "m.onnx", external_data=external_data)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_the_data_file_is_put_back_if_the_model_cannot_follow(tmp_path, monkeypatch):
    rename = Path.replace

    def refuse_model(source, target):
        if target.name == "m.onnx":
            raise PermissionError(errno.EPERM, "not permitted")
        return rename(source, target)

    (tmp_path / "m.onnx.data").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refuse_model)
    with pytest.raises(OutputError, match="not permitted"):
        save(branching(), tmp_path / "m.onnx", external_data=True)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("m.onnx.data", b"old")]


def test_a_link_is_replaced_and_its_target_kept(tmp_path):
    blob, link = tmp_path / "blob", tmp_path / "link"
    blob.write_bytes(b"old")
    link.symlink_to(blob)
    with Outputs() as outputs, outputs.file(link) as file:
        file.write(b"new")
    assert (blob.read_bytes(), link.read_bytes()) == (b"old", b"new")
    assert link.stat().st_mode == blob.stat().st_mode


def test_bad_destinations(tmp_path):
    for path, cause in (tmp_path, "is a folder"), (tmp_path / "absent/m.onnx", "no folder"):
        with pytest.raises(OutputError, match=cause):
            save(branching(), path)
