"""`eopt explain --egraph` draws a class between the classes that it reads and those that read it."""

from pathlib import Path

import onnx.parser
import pytest

import eopt

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
    g (float[n,64] x) => (float[n] y) { t = Transpose(x) scores = MatMul(x, t) minus = Neg(scores)
        same = Neg(minus) weights = Softmax(same) y = ReduceMax<axes = [1], keepdims = 0>(weights) }""")


def test_the_neighbours_have_prices_and_one_chosen_node():
    found = eopt.explain(MODEL, "same", dims={"n": 512})
    around = found.egraph
    assert around.own.title == "scores = same: float[n, n]"
    assert {"x", "t"} <= {eclass.label for eclass in around.operands}
    assert "weights" in {eclass.label for eclass in around.readers}
    assert [node.expression for node in around.own.nodes if node.chosen] == ["Gemm(x, x, transB=1)"]
    assert sorted(node.cost for node in around.own.nodes) == sorted(way.cost for way in found.alternatives)
    for eclass in (*around.operands, *around.readers):
        assert sum(node.chosen for node in eclass.nodes) == ("not in the result" not in eclass.notes)


def test_a_tensor_that_a_branch_reads_is_drawn_where_it_is_made():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
        g (float[8] x, bool c) => (float[8] y) { a = Tanh(x) y = If<
            then_branch = t () => (float[8] u) { u = Abs(a) },
            else_branch = e () => (float[8] v) { v = Neg(a) }
        >(c) }""")
    around = eopt.explain(model, "a", cost=eopt.MemoryCost(forbidden_operators=["Tanh"])).egraph
    assert around.own.nodes[0].expression == "Tanh(x) (forbidden)"


def test_boxes_stay_square_and_names_stay_text(command):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    model.graph.node[0].output[0] = model.graph.node[1].input[1] = "<t>\x1b[2J"
    onnx.save(model, "m.onnx")
    out = command("explain", "m.onnx", "scores", "--egraph", "--report", "r.html", "--dim", "n=512").out
    own = [line for line in out.splitlines() if line[:1] in ("+", "|")]
    assert len(own) > 3 and len(set(map(len, own))) == 1 and "\x1b" not in out
    assert own[1].startswith("| * Gemm(x, x, transB=1)") and "+-->+- weights" in out
    page = Path("r.html").read_text(encoding="utf-8")
    assert "&lt;t&gt;" in page and "<t>" not in page and 'class="edge chosen"' in page


def test_a_class_with_many_readers_makes_a_small_drawing():
    nodes = " ".join(f"r{i} = LeakyRelu<alpha = {i + 1}.5>(x)" for i in range(40))
    names = ", ".join(f"r{i}" for i in range(40))
    text = f"g (float[4] x) => (float[160] y) {{ {nodes} y = Concat<axis = 0>({names}) }}"
    around = eopt.explain(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {text}'), "x"
    ).egraph
    assert len(around.readers) == 12 and around.more_readers == 28


@pytest.mark.parametrize("flags", [["--egraph"], ["--report", "r.html"]])
def test_a_drawing_needs_a_tensor(flags, command):
    onnx.save(MODEL, "m.onnx")
    done = command("explain", "m.onnx", *flags)
    assert done.code == 2 and "name the tensor" in done.err
