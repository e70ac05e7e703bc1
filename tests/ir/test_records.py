"""Built-in rules apply only to what was reviewed. rules/README.md says what to do when one of these fails."""

import re
from dataclasses import replace

import pytest
from case_checks import model_of
from onnx import defs

import eopt
from eopt.ir.graph import Op
from eopt.ir.ops import traits
from eopt.ir.ops.opaque import UNTILED
from eopt.ir.ops.records import NEWEST_REVIEWED_OPSET, RECORDS
from eopt.rules.language.rulebook import BUILT_IN


def code_of(path):
    return re.sub(r";.*", "", path.read_text(encoding="utf-8"))


NEWEST = defs.onnx_opset_version()
STANDARD = {schema.name: schema for schema in defs.get_all_schemas() if not schema.domain}
# Every operator that a built-in rule file names, be it in a pattern or in a family.
MATCHED = {word for path in BUILT_IN.glob("*.egg") for word in re.findall(r"\w+", code_of(path))}.union(
    *traits.FAMILIES
) & STANDARD.keys()
TWICE = "g (float[4] x) => (float[4] y) { a = Neg(x)  y = Neg(a) }"


def test_every_operator_of_onnx_has_a_record_or_a_reason_to_be_opaque():
    kinds = {Op(schema.name, domain=schema.domain).kind for schema in defs.get_all_schemas()}
    assert len(kinds) > 200
    assert not kinds - RECORDS.keys()
    assert not [name for name in STANDARD if bool(RECORDS[name].version) == bool(RECORDS[name].opaque)]


def test_every_operator_has_tiling_facts_or_a_reason_for_none():
    words = {word for path in BUILT_IN.glob("tile*.egg") for word in re.findall(r"[\w.-]+", code_of(path))}
    with_facts = words.union(*(family for family in traits.FAMILIES if family.family in words))
    without = {name for name in STANDARD if name not in with_facts and not RECORDS[name].opaque}
    assert without == {name for names in UNTILED for name in names.split()}


def test_the_installed_onnx_brings_no_new_version():
    assert NEWEST <= NEWEST_REVIEWED_OPSET
    reviewed = [RECORDS[name] for name in STANDARD if RECORDS[name].version]
    newer = {r.kind: since for r in reviewed if (since := STANDARD[r.kind].since_version) > r.version}
    assert newer == {r.kind: r.declined_from for r in reviewed if r.declined_from <= NEWEST}


def test_every_operator_with_a_rule_was_reviewed():
    assert len(MATCHED) > 100
    assert not [name for name in MATCHED if not RECORDS[name].version]


def test_the_installed_onnx_brings_no_new_attribute():
    listed = {name: [*RECORDS[name].attributes.split(), *RECORDS[name].named_only] for name in MATCHED}
    assert not [
        (name, key) for name in MATCHED for key in STANDARD[name].attributes if key not in listed[name]
    ]


def test_a_version_that_was_not_reviewed_is_left_to_users_rules(monkeypatch, tmp_path):
    assert len(eopt.optimize(model_of(TWICE)).graph.node) == 1
    monkeypatch.setitem(RECORDS, "Neg", replace(RECORDS["Neg"], version=6))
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
