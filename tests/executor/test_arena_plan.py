"""The arena plan's JSON is enough to run a model. `test_running.py` runs its models from that too."""

import json

import numpy as np
import onnx
import pytest
from case_checks import model_of, session
from plan_reader import PlanReader

import eopt


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 4


def refuse(constant):
    raise AssertionError(f"{constant} is no JSON")


def plan_of(model, **inputs):
    return json.loads(eopt.run(model, inputs=inputs, runtime="plain").plan.to_json(), parse_constant=refuse)


def normalized_image(opset):
    text = """g (float[1,1,h,8] x) => (float[1,1,h,8] y) {
        raw = Conv<pads = [1, 1, 1, 1]>(x, up)  wide = Tanh(raw)
        normed = InstanceNormalization(wide, scale, scale)
        y = Conv<pads = [1, 1, 1, 1]>(normed, down) }"""
    return model_of(text, opset, up=floats(128, 1, 3, 3), down=floats(1, 128, 3, 3), scale=floats(128))


@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (11, {"dims": {"h": 512}}),
        (18, {"dims": {"h": 512}, "external_data": True}),
        (18, {"input_shapes": {"x": [1, 1, 601, 8]}, "unroll": True}),
    ],
)
def test_a_tiled_model_runs_from_its_plan_alone(opset, options, tmp_path, command):
    model, feeds, path = normalized_image(opset), {"x": floats(1, 1, 601, 8)}, tmp_path / "m.onnx"
    skip = ["recompute", "tile-by-channel", "tile-by-filter"]
    eopt.optimize_file(model, path, budget="3MiB", runtime="plain", skip=skip, **options)
    sizes = ["--dim", "h=601"] * ("dims" in options)
    assert command("run", str(path), *sizes, "--plan", str(tmp_path / "plan.json")).code == 0
    plan = json.loads((tmp_path / "plan.json").read_bytes())
    reader = PlanReader(plan, tmp_path)
    np.testing.assert_allclose(reader.run(feeds)["y"], session(model).run(None, feeds)[0], atol=1e-4)
    assert "beside" not in {tensor["place"] for tensor in plan["tensors"].values()}
    assert plan["arena_bytes"] < 4 << 20 and not ("unroll" in options and reader.unforeseen)
    assert any("subgraphs" in node for node in plan["order"]) != ("unroll" in options)
    files = {tensor["data"].get("file") for tensor in plan["tensors"].values() if "data" in tensor}
    assert files - {None} == {"m.onnx.data" if "external_data" in options else "m.onnx"}


def test_each_tensor_has_a_type_and_a_place():
    model = model_of(
        """g (float[n,4] x) => (float[?] y) <int64[1] flat = {-1}> {
        a = Relu(x)  b = Reshape(a, flat)  c = Identity(b)  d = Reshape(x, flat)  y = Add(c, d) }"""
    )
    tensors = plan_of(model, x=floats(3, 4))["tensors"]
    assert tensors["x"] == {"dtype": "float", "shape": [3, 4], "place": "input"}
    assert tensors["c"] == {"dtype": "float", "shape": [12], "place": "alias", "alias_of": "a"}
    assert (tensors["d"]["alias_of"], tensors["flat"]["place"]) == ("x", "weight")
    assert {tensors["a"]["offset"], tensors["y"]["offset"]} == {0, 64}


def test_a_size_from_the_sample_run_is_not_stated_as_known():
    model = model_of("g (float[9] x) => (int64[1,?] y) { i = NonZero(x)  y = Neg(i) }")
    plan, fewer = plan_of(model, x=floats(9)), np.eye(9, dtype=np.float32)[4]
    assert (reader := PlanReader(plan)).run({"x": fewer})["y"].tolist() == [[-4]]
    assert reader.unforeseen == {"i"}


def test_nodes_are_given_at_the_models_opset():
    model = model_of("g (float[2,3] x) => (float[2] y) { y = ReduceSum<axes = [1], keepdims = 0>(x) }", 11)
    [node] = (plan := plan_of(model, x=floats(2, 3)))["order"]
    assert (plan["opsets"], node["operands"], len(node["inputs"])) == ({"": 11}, ["x"], 2)
    assert node["attributes"]["axes"] == {"type": "ints", "value": [1]}


def test_attributes_of_every_kind_survive():
    model = model_of(
        """g (float[4] x, int64[1] size) => (float[4] y, float[?] filled, float[4] mapped) {
        y = LeakyRelu(x)
        filled = ConstantOfShape<value = float[1] {2.5}>(size)
        parts = SplitToSequence(x)
        each = SequenceMap(parts) <body = b (float[1] part) => (float[1] sum) { sum = Add(part, bias) }>
        mapped = ConcatFromSequence<axis = 0>(each) }""",
        bias=floats(1),
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("alpha", float("inf")))
    feeds = {"x": floats(4), "size": np.array([3])}
    got = PlanReader(plan_of(model, **feeds)).run(feeds)
    np.testing.assert_equal(list(got.values()), session(model).run(None, feeds))


def test_a_workspace_in_a_loop_is_that_of_the_largest_trip():
    text = """g (float[64] x) => (float[4,1] y)
        <int64 trips = {4}, int64[1] one = {1}, int64[1] step = {16}> {
        y = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, float[1] top) {
            on = Identity(go)  count = Add(i, one)  end = Mul(count, step)  start = Sub(one, one)
            head = Slice(x, start, end)  top, at = TopK(head, one) }> }"""
    whole = "g (float[64] x) => (float[1] y) <int64[1] one = {1}> { y, at = TopK(x, one) }"
    looped, alone = (plan_of(model_of(own), x=floats(64)) for own in (text, whole))
    assert looped["workspace_bytes"] == alone["workspace_bytes"] == alone["order"][0]["workspace_bytes"] > 0
