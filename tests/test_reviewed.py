"""Built-in rules apply only to what was reviewed. rules/README.md says what to do when one of these fails."""

import re

import pytest
from case_checks import model_of
from onnx import defs

import eopt
from eopt.ir.onnx import reviewed, versions
from eopt.ir.ops.site import SHAPE_FUNCTIONS
from eopt.rules.language.rulebook import BUILT_IN


def code_of(path):
    return re.sub(r";.*", "", path.read_text(encoding="utf-8"))


NEWEST = defs.onnx_opset_version()
STANDARD = {schema.name: schema for schema in defs.get_all_schemas() if not schema.domain}
# Every operator that a built-in rule file names, be it in a pattern or in a family.
MATCHED = {
    word for path in BUILT_IN.glob("*.egg") for word in re.findall(r"\w+", code_of(path))
} & STANDARD.keys()
TWICE = "g (float[4] x) => (float[4] y) { a = Neg(x)  y = Neg(a) }"


def test_the_installed_onnx_brings_no_new_version():
    assert NEWEST <= reviewed.NEWEST_REVIEWED_OPSET
    newer = {
        name: STANDARD[name].since_version
        for name, version in reviewed.VERSIONS.items()
        if name in STANDARD and STANDARD[name].since_version > version
    }
    assert newer == {name: opset for name, opset in reviewed.DECLINED.items() if opset <= NEWEST}


def test_every_operator_with_a_rule_or_a_shape_function_is_listed():
    assert len(MATCHED) > 100
    assert not (MATCHED | (SHAPE_FUNCTIONS.keys() & STANDARD.keys())) - reviewed.VERSIONS.keys()


def test_the_installed_onnx_brings_no_new_attribute():
    known = reviewed.ATTRIBUTES, reviewed.NAMED_ONLY
    unknown = {
        (name, attribute)
        for name in MATCHED
        for attribute in versions.form_at("", name, NEWEST).schema.attributes
        if not any(attribute in table.get(name, ()) for table in known)
    }
    assert not unknown


def test_a_version_that_was_not_reviewed_is_left_to_users_rules(monkeypatch, tmp_path):
    assert len(eopt.optimize(model_of(TWICE)).graph.node) == 1
    monkeypatch.setitem(reviewed.VERSIONS, "Neg", 6)
    with pytest.warns(UserWarning, match="not known to hold at opset 21 for Neg"):
        assert [node.op_type for node in eopt.optimize(model_of(TWICE)).graph.node] == ["Neg", "Neg"]
        (tmp_path / "own.egg").write_text('(rewrite (Neg (Neg x)) x :name "mine")')
        assert len(eopt.optimize(model_of(TWICE), rules=[tmp_path / "own.egg"]).graph.node) == 1


@pytest.mark.skipif(NEWEST < 25, reason="Attention has no window yet")
def test_dots_in_a_users_rule_match_every_attribute(tmp_path):
    text = """g (float[1,2,8,4] q) => (float[1,2,8,4] y) { y = Attention<left_window_size = 2>(q, q, q) }"""
    (tmp_path / "own.egg").write_text('(rewrite (Attention q k v ...) v :name "mine")')
    _, stats = eopt.optimize_with_stats(model_of(text, 25), rules=[tmp_path / "own.egg"])
    assert stats.egraph.rules["mine"].matches


@pytest.mark.skipif(NEWEST < 25, reason="Attention has no window yet")
def test_the_checker_tries_the_attributes_that_dots_pass_over(tmp_path):
    rule = """(rule ((= e (Attention q k v :is_causal 0 ...)) (= (rank q) 4))
        ((carries e 2 q 2) (shares e 2 k) (shares e 2 v) (rounds e 2)) :name "mine")"""
    (tmp_path / "own.egg").write_text(rule)
    (tmp_path / "own.txt").write_text("""=== fires mine
        <ir_version: 10, opset_import: ["" : 25]>
        g (float[1,2,n,4] q, float[1,2,8,4] k) => (float[1,2,n,4] y) { y = Attention(q, k, k) }""")
    (result,) = eopt.check_rules([tmp_path / "own.egg"]).results
    assert (result.verdict.name, "window_size" in str(result)) == ("FAILED", True), result
