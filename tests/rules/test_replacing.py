"""A user's copy of a built-in rule file takes its place only if it says so."""

import onnx.parser
import pytest

import eopt
from eopt.rules.language.reader import read_rulebook
from eopt.rules.language.rulebook import BUILT_IN, VOCABULARY

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    g (float[4] x) => (float[4] y) { a = Neg(x) b = Neg(a) c = Exp(b) d = Softplus(c) y = Softplus(d) }""")
ARITHMETIC = (BUILT_IN / "arithmetic.egg").read_text(encoding="utf-8")
CLAIM = '(replaces "arithmetic.egg")\n'


def saved(folder, text, name="arithmetic.egg"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def kinds(**options):
    return [node.op_type for node in eopt.optimize(MODEL, cost="size", **options).graph.node]


def test_a_copy_has_its_own_rules_and_not_the_originals(tmp_path):
    start = ARITHMETIC.rindex("\n(rewrite", 0, ARITHMETIC.index('"cancel-negations"'))
    edited = ARITHMETIC[:start] + ARITHMETIC[ARITHMETIC.index("\n\n", start) :]
    copy = saved(tmp_path, f"{CLAIM}{edited}(rewrite (Softplus (Softplus x)) (Softplus x))", "mine.egg")
    assert kinds() == ["Exp", "Softplus", "Softplus"]
    assert kinds(rules=copy) == ["Neg", "Neg", "Exp", "Softplus"]
    assert (
        kinds(rules=copy, skip=["arithmetic"])
        == kinds(rules=copy, skip=["mine"])
        == kinds(skip=["arithmetic"])
    )
    assert sum(not rule.built_in for rule in read_rulebook([copy]).rules) == 1


def test_a_file_that_only_shares_the_name_adds(tmp_path):
    own = saved(tmp_path, "(rewrite (Softplus (Softplus x)) (Softplus x))")
    assert kinds(rules=own) == ["Exp", "Softplus"]
    with pytest.raises(eopt.RuleError, match=r'add \(replaces "arithmetic.egg"\)'):
        eopt.list_rules(saved(tmp_path, ARITHMETIC))


def test_every_file_can_be_replaced_and_each_of_its_rules_edited(tmp_path):
    for path in set(BUILT_IN.glob("*.egg")) - {VOCABULARY}:
        edited = path.read_text(encoding="utf-8").replace(':name "', ':when () :name "')
        saved(tmp_path, f"(replaces {path.stem})\n{edited}", path.name)
    book = read_rulebook([tmp_path])
    assert [rule.name for rule in book.rules] == [rule.name for rule in read_rulebook().rules]
    assert not any(rule.built_in for rule in book.rules)
    assert eopt.optimize(MODEL, rules=tmp_path) == eopt.optimize(MODEL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('(replaces "layuot.egg")', "did you mean layout?"),
        ("(replaces vocabulary)", "no built-in file of rules"),
        ("(replaces)", "malformed"),
        ("(replaces layout) (replaces views)", "one built-in file only"),
        ("(replaces tile)", "unknown operator or function"),  # the other tile.*.egg need what it declares
    ],
)
def test_mistakes(tmp_path, text, message):
    with pytest.raises(eopt.RuleError, match=message):
        eopt.list_rules(saved(tmp_path, text))


def test_two_copies_of_one_file_are_refused(tmp_path):
    with pytest.raises(eopt.RuleError, match=r"replaces arithmetic\.egg already"):
        eopt.list_rules([saved(tmp_path, CLAIM, name) for name in ("a.egg", "b.egg")])


def test_a_copy_with_the_librarys_own_names_is_told_how_to_replace_it(tmp_path):
    copy = tmp_path / "mine.egg"
    copy.write_bytes((BUILT_IN / "indices.egg").read_bytes())
    with pytest.raises(eopt.RuleError, match=r'eopt/\S+ is already declared .* \(replaces "indices.egg"\)'):
        read_rulebook([copy])
