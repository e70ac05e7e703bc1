"""Rule files as a user writes them: what loads, what each mistake says, and operators of one's own."""

import re

import onnx
import onnx.parser
import pytest

import eopt
from eopt.commands.rules import list_rules
from eopt.executor.verify.compare import verify
from eopt.ir.errors import OptionError, RuleError


@pytest.fixture
def egg(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "own.egg").write_bytes(text.encode(encoding))
        return path

    return write


def model(body, signature="(float[n,4] x) => (float[n,4] y)", imports=""):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18{imports}]> g {signature} {{ {body} }}'
    )


def kinds(proto):
    return [node.op_type for node in proto.graph.node]


# `^` marks where the message must point.
MISTAKES = {
    '^(rewrite (Add a b (Add b a) :name "r")': "never closed",
    '(rewrite (Add a b) (Add b a) :name "r")^)': "one `)` too many",
    '(rewrite (^Ad a b) (Add b a) :name "r")': "did you mean Add",
    '(rewrite (^Matmul a b) a :name "r")': "did you mean MatMul?",
    '(rewrite (Relu a) (^Nge a) :name "r")': "did you mean Neg?",
    '(rewrite ^(Add a) a :name "r")': "write (Add A B)",
    '(rewrite ^(Relu a b) a :name "r")': "too many arguments",
    '(rewrite (Relu input) ^imput :name "r")': "did you mean input?",
    '(rewrite (Softmax a ^:axes 1) a :name "r")': "did you mean axis?",
    '(rewrite (Mul a ^1) a :name "r")': "expected a tensor",
    '^(rewrite (Softmax a k) k :name "r")': "k is an integer, but a tensor is needed",
    '(rewrite (Relu a) a :when (^(= (fill a) 1)) :name "r")': "write 1.0",
    '(rewrite (Relu a) a :when (^= (rank a) 2) :name "r")': "a list of facts is ((...))",
    '(rewrite (Relu a) a :when ((= (dtype a) ^float32)) :name "r")': "did you mean FLOAT?",
    '(rewrite (Relu a) a :when ((floating ^b)) :name "r")': "b is not bound",
    '(rewrite (Relu a) a :when ((= (rank a) ^two)) :name "r")': "equals anything",
    '(rewrite (Transpose a ^[1, 0]) a :name "r")': "(ints 1 2)",
    '(rewrite (Softmax a ^axis=1) a :name "r")': ":NAME VALUE",
    '(rewrite (Add ^a, b) a :name "r")': "not commas",
    '(rewrite (Relu a) (Add a ^none) :name "r")': "Add needs its B",
    '(rewrite (Add a (^Constant)) a :name "r")': "(constant x)",
    '(rewrite (Op a) a :for (Op ^unry) :name "r")': "did you mean unary?",
    '(rewrite (^com.example.Foo a) a :name "r")': "declare it with (operator com.example.Foo",
    '(rewrite (Relu a) a :name "r" ^:name "s")': "given twice",
    '(rewrite (Relu a) a :name "r" ^:wen ())': "did you mean :when?",
    '(rule ((= e (Relu a))) (^(carries e 0 a)) :name "r")': "takes 4 arguments",
    '(define (f x) ^(f x)) (rewrite (Relu a) (f a) :name "r")': "in terms of itself",
    '(rewrite (Relu a) (^py-eval "1") :name "r")': "cannot run Python",
    '(rule ((= e (Relu a))) ((^output "file" e)) :name "r")': "cannot run Python or touch files",
    '^(include "other.egg")': "cannot run Python or touch files",
    '^(input table "rows.tsv")': "cannot run Python or touch files",
    '^(rewrite (Relu a) a :name "commute")': 'the name "commute" is taken at',
    "(relation ^constant (Tensor))": "already declared",
}


@pytest.mark.parametrize(("marked", "advice"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_shown_at_its_place_before_the_model_is_read(egg, marked, advice):
    line = marked.replace("^", "")
    path = egg(f";; größer\n\n{line}\n")
    with pytest.raises(RuleError) as raised:
        eopt.optimize("missing.onnx", rules=[path])
    first, shown, pointer = str(raised.value).splitlines()
    assert first.startswith(f"{path}:3:{marked.index('^') + 1}: ")
    assert advice in first
    assert ('(in rule "r")' in first) == ('"r"' in line)
    assert (shown, pointer) == (f"  {line}", " " * (2 + marked.index("^")) + "^")


def test_several_mistakes_are_shown_together(egg):
    with pytest.raises(RuleError, match=r"(?s):1:11: .*:2:19: "):
        list_rules([egg("(rewrite (Rleu a) a)\n(rewrite (Relu a) b)")])


@pytest.mark.parametrize("option", ["skip", "enable"])
def test_an_unknown_name_gets_a_close_match(option):
    with pytest.raises(OptionError, match=r"did you mean commute\?"):
        eopt.optimize(model("y = Relu(x)"), **{option: ["comute"]})


def test_unreadable_files_are_named(tmp_path, egg):
    for path, cause in [(tmp_path / "no.egg", "cannot read"), (egg("(rule () ())", "utf-16"), "not UTF-8")]:
        with pytest.raises(RuleError, match=cause) as raised:
            list_rules([path])
        assert str(path) in str(raised.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_from_any_editor_loads(egg, newline):
    text = ';; −(−x) = x, 二重否定\n(rewrite\t(Sign (Sign x))\n (Sign x) :name "naïve \\" (name)")\n'
    path = egg(text.replace("\n", newline), "utf-8-sig")
    (own,) = [rule for rule in list_rules([path]) if rule.file == path]
    assert (own.name, own.equation) == ('naïve " (name)', "−(−x) = x, 二重否定")
    assert kinds(eopt.optimize(model("s = Sign(x) y = Sign(s)"), rules=[path])) == ["Sign"]


def test_the_shortest_file_is_valid(egg):
    original = model("s = Sin(x) y = Add(s, x)")
    assert verify(original, eopt.optimize(original, rules=[egg("(rewrite (Add a b) (Add b a))")])).ok


def test_rewriting_an_operator_of_ones_own(egg):
    rules = egg("""(operator com.example.Flip (x) (axis int 0) (mode string "fast") :like x)
                   (rewrite (com.example.Flip (com.example.Flip x a "fast") a "fast") x)""")
    for second, left in [("axis=0", 0), ("axis=1", 2), ('mode="slow"', 2)]:
        body = f"a = com.example.Flip(x) b = com.example.Flip<{second}>(a) y = Exp(b)"
        result = eopt.optimize(model(body, imports=', "com.example" : 1'), rules=[rules])
        assert kinds(result) == ["Flip"] * left + ["Exp"]


QUICK_GELU = """(operator com.microsoft.QuickGelu (x) (alpha float 1.702) :like x)
    (rewrite (Mul x (Sigmoid x)) (com.microsoft.QuickGelu x 1.0) :when ((= (dtype x) FLOAT)))"""


def test_rewriting_into_an_operator_imports_its_domain_only_if_it_is_used(egg):
    original = model("s = Sigmoid(x) y = Mul(x, s)")
    result = eopt.optimize(original, rules=[egg(QUICK_GELU)], cost="size")
    assert kinds(result) == ["QuickGelu"]
    assert [(entry.domain, entry.version) for entry in result.opset_import] == [
        ("", 18),
        ("com.microsoft", 1),
    ]
    assert verify(original, result).ok
    assert len(eopt.optimize(model("y = Sigmoid(x)"), rules=[egg(QUICK_GELU)]).opset_import) == 1


def test_subsume_forces_a_rewrite_inside_a_function(egg):
    original = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[4] x) => (float[4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : 18]> F (a) => (b) { b = Relu(a) }""")
    rules = egg("(operator npu.Ramp (x) :like x :opset 3) (rewrite (Relu x) (npu.Ramp x) :subsume)")
    result = eopt.optimize(original, rules=[rules])
    onnx.checker.check_model(result)
    assert re.search(r'"npu" : 3.*npu\.Ramp.*', onnx.printer.to_text(result), re.DOTALL)
    assert "Relu" not in onnx.printer.to_text(result)


@pytest.mark.parametrize("right", ["(Not x)", "(Relu (Relu x))"], ids=["ill-typed", "cyclic"])
def test_a_subsumed_node_stays_if_nothing_can_replace_it(egg, right):
    rules = egg(f"(rewrite (Relu x) {right} :subsume)")
    assert kinds(eopt.optimize(model("r = Relu(x) y = Sin(r)"), rules=[rules])) == ["Relu", "Sin"]


GELU = "(operator com.microsoft.Gelu (x) :like x)"
WIDE_GELU = model(
    "s = MatMul(x, k) t = com.microsoft.Gelu(s) y = MatMul(t, x)",
    "(float[n,4] x, float[4,n] k) => (float[n,4] y)",
    ', "com.microsoft" : 1',
)


@pytest.mark.parametrize(
    "fact",
    [
        "(family unary com.microsoft.Gelu)",
        "(rule ((= e (com.microsoft.Gelu x)) (has-axis e i)) ((carries e i x i)))",
    ],
)
def test_one_rule_makes_an_operator_tileable(egg, fact):
    options = {"dims": {"n": 2048}, "skip": ["tile.contributed"]}
    result, stats = eopt.optimize_with_stats(WIDE_GELU, rules=[egg(GELU + fact)], **options)
    assert stats.after.peak_bytes < stats.before.peak_bytes / 8
    assert verify(WIDE_GELU, result, dims={"n": 301}).ok


def test_explain_counts_tiling_rules_and_names_what_blocks_tiles(egg):
    blocked = eopt.explain(WIDE_GELU, "s", rules=[egg(GELU)], dims={"n": 2048}, skip=["tile.contributed"])
    assert "No rule lets it be tiled through com.microsoft.Gelu." in blocked.reasons[-1]
    fact = '(rule ((= e (com.microsoft.Gelu x)) (has-axis e i)) ((carries e i x i)) :name "tile-gelu")'
    assert eopt.explain(WIDE_GELU, rules=[egg(GELU + fact)], dims={"n": 2048}).fired["tile-gelu"] == 2


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ("(x, x)", "2 operands, but 1 are declared"),
        ("<mode=1>(x)", "'mode', which is not declared"),
        ("<axis=0.5>(x)", "'axis', but not as the declared int"),
    ],
)
def test_a_node_that_does_not_fit_its_declaration_is_named(egg, call, problem):
    rules = egg("(operator com.example.Flip (x) (axis int 0)) (rewrite (com.example.Flip x ...) x)")
    with pytest.warns(UserWarning, match=f"com.example.Flip alone: .*{problem}"):
        result = eopt.optimize(
            model(f"y = com.example.Flip{call}", imports=', "com.example" : 1'), rules=[rules]
        )
    assert kinds(result) == ["Flip"]
