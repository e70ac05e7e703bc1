"""The rule guide's examples pass, and it has the whole vocabulary."""

import re

from eopt.commands.rules import check_rules
from eopt.ir.ops import traits
from eopt.rules.checking.results import RuleVerdict
from eopt.rules.language.functions import FUNCTIONS
from eopt.rules.language.reader import read_rulebook
from eopt.rules.language.rulebook import BUILT_IN, VOCABULARY

PAGES = BUILT_IN / "README.md", *(BUILT_IN.parent / f"docs/{name}.md" for name in ("vocabulary", "operators"))
GUIDE = "".join(page.read_text(encoding="utf-8") for page in PAGES)


def test_the_rules_and_examples_in_the_guide_pass(tmp_path):
    for name, text in re.findall(r"```\w+ (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        (tmp_path / name).write_text(text, encoding="utf-8")
    report = check_rules([tmp_path])
    assert [result.verdict for result in report.results] == [RuleVerdict.PASSED] * 4, str(report)
    assert (report.examples, report.example_failures, report.findings) == (3, (), ())


def test_the_rules_that_no_runtime_can_check_are_valid(tmp_path):
    (text,) = re.findall(r"```lisp\n(.*?)```", PAGES[-1].read_text(encoding="utf-8"), re.DOTALL)
    (path := tmp_path / "own.egg").write_text(text, encoding="utf-8")
    assert len([rule for rule in read_rulebook([path]).rules if not rule.built_in]) == 2


def test_the_guide_has_the_whole_vocabulary():
    declared = [name for name, place in read_rulebook().places.items() if place.path == VOCABULARY]
    families = [trait.family for trait in traits.FAMILIES]
    mentioned = set(re.findall(r"`\(?([\w/-]+)", GUIDE))
    assert {*declared, *families, *FUNCTIONS} - mentioned == set()
