"""Rules that hold on ordinary tensors and go wrong at some size, rank, type, attribute or value."""

import re
from pathlib import Path

from eopt.commands.rules import check_rules
from eopt.rules.checking.results import RuleVerdict

FOLDER = Path(__file__).with_name("unsound")
TEXT = "".join(path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.egg")))
WRONG = [name for name in dict.fromkeys(re.findall(r':name "(.+?)"', TEXT)) if not name.startswith("find-")]


def test_every_one_is_refuted():
    report = check_rules([FOLDER])
    refuted = {result.name for result in report.results if result.counterexample}
    assert [name for name in WRONG if name not in refuted] == []
    assert {result.verdict for result in report.results} == {RuleVerdict.FAILED, RuleVerdict.FACTS_ONLY}
    # A tiling rule fires on its example, though no rewrite does.
    assert (report.examples, report.example_failures) == (2, ())
