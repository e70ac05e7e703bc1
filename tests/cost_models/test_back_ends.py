"""Cost models that price single nodes and forbid operators, from TOML and from Python files."""

from pathlib import Path

import onnx.parser
import pytest

import eopt
from benchmarks import synthetic

SQUARE = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    g (float[64,512] x) => (float[64,512] y) { a = Abs(x) y = Mul(a, a) }""")
RULE = "(rewrite (Mul a a) (Pow (Sqrt a) (like a 4.0)))"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pow.egg").write_text(RULE, encoding="utf-8")
    onnx.save(SQUARE, "square.onnx")


def saved(text, name="cost.toml"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def kinds(graph):
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return {node.op_type for node in graph.node}.union(*map(kinds, inner))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("", "Mul"),
        ('forbidden_operators = ["Mul"]', "Pow"),
        ('supported_operators = ["Abs", "Sqrt", "ai.onnx.Pow"]', "Pow"),
        ('supported_operators = ["*", "com.example.*"]', "Mul"),
        ('[[operator_prices]]\noperator = "Mul"\nfactor = 1000', "Pow"),
        ('[[operator_prices]]\noperator = "Mul"\nextra_ns_per_element = 100\ndtype = "float32"', "Pow"),
        ('[[operator_prices]]\noperator = "Mul"\nextra_ns = 1e9\ndtype = "float16"', "Mul"),
    ],
)
def test_a_cost_file_steers_the_choice(text, kind):
    text = f'model = "flops"\n{text}'
    assert kinds(eopt.optimize(SQUARE, cost=saved(text), rules="pow.egg").graph) - {"Sqrt"} == {"Abs", kind}


def test_a_price_is_the_nodes_time():
    cost = saved('ns_per_node = 10\n[[operator_prices]]\noperator = "*"\nfactor = 0\nextra_ns = 500')
    assert eopt.optimize_with_stats(SQUARE, cost=cost)[1].before.work == pytest.approx(2 * 510)


def test_an_operator_that_must_stay_fails_the_run(command):
    done = command("extract", "square.onnx", "--cost", saved('forbidden_operators = ["Abs"]'))
    assert done.code == 1 and "forbids Abs (for 'a')" in done.err
    assert not Path("square.opt.onnx").exists()


@pytest.mark.parametrize(
    "forbidden", ["Loop", "Scan", "If", "Shape", "ArgMin", "Range", "SequenceConstruct", "Concat"]
)
def test_eopt_brings_in_no_forbidden_operator(forbidden):
    synthetic.merged_dims(Path("model.onnx"))
    cost, shape = eopt.MemoryCost(forbidden_operators=[forbidden]), {"x": [4, 16, 64, 64]}
    result, stats = eopt.optimize_with_stats("model.onnx", cost=cost, input_shapes=shape)
    assert forbidden not in kinds(result.graph)
    assert forbidden == "Concat" or stats.after.peak_bytes < stats.before.peak_bytes / 2


def test_loops_stay_for_open_sizes_without_if_and_scan():
    synthetic.merged_dims(Path("model.onnx"))
    cost = eopt.MemoryCost(forbidden_operators=["If", "Scan"])
    result, stats = eopt.optimize_with_stats("model.onnx", cost=cost, dims={"a": 4, "b": 16, "c": 64})
    assert kinds(result.graph) & {"If", "Scan", "Loop"} == {"Loop"}
    assert stats.after.peak_bytes < stats.before.peak_bytes / 2


SLOW_MUL = """
from __future__ import annotations
import eopt

class SlowMul(eopt.FlopsCost):
    factor: float = 1000

    def node_time(self, node: eopt.NodeInfo, estimate: float) -> float:
        assert node.inputs[0].shape == (64, 512) and node.outputs[0].dtype == "float"
        return estimate * (self.factor if node.operator == "Mul" else 1)

fair = SlowMul(factor=1)
"""


@pytest.mark.parametrize(("name", "kind"), [("SlowMul", "Pow"), ("fair", "Mul")])
def test_a_class_in_a_python_file(command, name, kind):
    cost = f"{saved(SLOW_MUL, 'mine.py')}:{name}"
    assert command("extract", "square.onnx", "--cost", cost, "--rules", "pow.egg").code == 0
    assert kind in kinds(onnx.load("square.opt.onnx").graph)
    assert command("extract", "square.onnx", "--cost", cost, "--stats", "mine.py").code == 2
    assert Path("mine.py").read_text(encoding="utf-8") == SLOW_MUL


def test_a_class_may_import_its_neighbour_and_keeps_its_lists(command):
    saved("PRICES = [{'operator': 'Sqrt', 'factor': 2}]", "device_prices.py")
    text = f"""import device_prices\n{CLASS}
    operator_prices: list = device_prices.PRICES
    forbidden_operators: list = ["Mul"]
    def allows_operator(self, operator): return operator != "Sin"
    """
    assert (
        command("extract", "square.onnx", "--cost", f"{saved(text, 'c.py')}:C", "--rules", "pow.egg").code
        == 0
    )
    assert kinds(onnx.load("square.opt.onnx").graph) == {"Abs", "Sqrt", "Pow"}


def test_a_name_that_nearly_fits_gets_a_warning():
    with pytest.warns(UserWarning, match="did you mean com.microsoft.QuickGelu"):
        eopt.optimize(SQUARE, cost=eopt.MemoryCost(forbidden_operators=["com.microsoft.QuickGELU"]))


CLASS = "import eopt\nclass C(eopt.MemoryCost):\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", 'forbidden_operators = ["loop"]', "did you mean Loop?"),
        ("c.toml", 'forbidden_operators = ["BiasGelu"]', "did you mean com.microsoft.BiasGelu?"),
        ("c.toml", 'forbidden_operators = "Loop"', "takes a list"),
        ("c.toml", 'forbid = ["Loop"]', "forbidden_operators"),
        ("c.toml", "[operator_prices.Mul]\nfactor = 2", "[[operator_prices]]"),
        ("c.toml", "[[operator_prices]]\nfactor = 2", "operator needs a value"),
        ("c.toml", '[[operator_prices]]\noperator = "Mul"\nwork_weight = 2', "above the first"),
        ("c.toml", '[[operator_prices]]\noperator = "Mul"\nfactor = -1', "greater than or equal to 0"),
        ("c.toml", 'forbidden_operators = ["com.microsoft"]', "write com.microsoft.*"),
        ("c.toml", 'forbidden_operators = ["com.microsoft::Gelu"]', "write com.microsoft.Gelu"),
        ("c.py:C", CLASS + '  forbidden_operators: tuple[str, ...] = ("loop",)', "did you mean Loop?"),
        ("c.py:C", CLASS + "  def node_time(self, node): return 1", "must take (self, node, estimate)"),
        ("c.py:C", CLASS + "  def allows_operator(self, operator): pass", "return True or False"),
        ("c.py", CLASS + "  pass", "name the class too"),
        ("c.py:D", CLASS + "  pass", "it has C"),
        ("c.py:C", CLASS + "  def (", "c.py:3: "),
        ("c.py:C", "import nowhere", "c.py:1: ModuleNotFoundError"),
        ("c.py:C", CLASS + "  gain: float", "gain needs a value"),
        ("c.py:C", CLASS + "  def score(self, usage): return usage.bytes", "c.py:3: AttributeError"),
        ("c.py:C", CLASS + "  def score(self, usage): pass", "gave None"),
        ("c.py:C", CLASS + "  def node_time(self, node, estimate): return -1", "gave -1 for a"),
        ("c.py:C", "import eopt\nclass C(eopt.CostModel): pass", "does not define score"),
    ],
)
def test_a_mistake_gets_a_message(command, name, text, message):
    saved(text, name.partition(":")[0])
    done = command("extract", "square.onnx", "--cost", name)
    assert done.code == 2 and message in done.err
